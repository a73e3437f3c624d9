"""Write what the pretrain_tiny config trains on: generated stories, and a SentencePiece model for them."""

import gzip
import io
import json
import random
import re

import sentencepiece

from packtune.shipped import ROOT

STORIES = 4000
# A story keeps its choice for a name in capitals, so a model must look back to predict it the second time.
GRAMMAR = {
    "story": "{opening} {wish} {journey} {meeting} {talk} {ending}"
    "|{opening} {meeting} {wish} {talk} {ending}",
    "opening": "{when}, {HERO} the {TRADE} lived {near} the {HOME}."
    "|There was once a {mood} {TRADE} named {HERO}, whose house stood {near} the {HOME}.",
    "wish": "{HERO} had lost a {COLOUR} {THING}, and could not {rest} without it."
    "|More than anything, {HERO} wanted a {COLOUR} {THING}.",
    "journey": "So {HERO} {went} to the {PLACE}, although it was {weather}."
    "|It was {weather} when {HERO} left the {HOME} and {went} to the {PLACE}.",
    "meeting": "At the {PLACE}, a {mood} {ANIMAL} was {doing}.|A {ANIMAL} was {doing} {near} the {PLACE}.",
    "talk": '"Have you seen a {COLOUR} {THING}?" asked {HERO}. "Look {near} the {spot}," said the {ANIMAL}.'
    '|"What brings a {TRADE} to the {PLACE}?" asked the {ANIMAL}. '
    '"A {THING}," said {HERO}, "a {COLOUR} one."',
    "ending": "They found the {THING} together, and {HERO} {went} back to the {HOME}."
    "|The {ANIMAL} fetched the {COLOUR} {THING}, and from that day on it was {HERO}'s friend.",
    "when": "Long ago|One winter|Last spring|In the year of the flood|Before the roads were built",
    "hero": "Ada|Boris|Chen|Dara|Emil|Farah|Gus|Hana|Ivo|Juno|Kofi|Lena|Milo|Nora|Omar|Pia|Quinn|Rosa",
    "trade": "baker|weaver|sailor|teacher|gardener|painter|doctor|miller|shepherd|clockmaker",
    "home": "harbour|orchard|old bridge|market|lighthouse|chapel|river|school",
    "place": "forest|mountain|lake|valley|castle|meadow|island|marsh",
    "spot": "well|gate|tall oak|stone wall|haystack|fountain",
    "animal": "fox|heron|badger|goat|rabbit|crow|turtle|bear|mouse|wolf",
    "thing": "key|lantern|scarf|kite|book|whistle|boat|ring|basket|drum",
    "colour": "red|blue|green|yellow|silver|golden|white|black|purple",
    "mood": "cheerful|quiet|clever|tired|proud|gentle|curious|stubborn",
    "near": "near|behind|beside|below|beyond",
    "went": "walked|hurried|rode|wandered|ran",
    "rest": "sleep|work|sing|eat|think",
    "weather": "raining|snowing|very dark|bitterly cold|hot and still",
    "doing": "counting pebbles|washing its face|singing to itself|watching the clouds|digging a hole",
}


def expand(name: str, rng: random.Random, chosen: dict[str, str]) -> str:
    if name.islower() or name not in chosen:
        form = rng.choice(GRAMMAR[name.lower()].split("|"))
        chosen[name] = re.sub(r"\{(\w+)\}", lambda match: expand(match[1], rng, chosen), form)
    return chosen[name]


def main() -> None:
    rng, folder = random.Random(0), ROOT / "configs/tiny_llama"
    stories = [expand("story", rng, {}) for _ in range(STORIES)]
    rows = "".join(json.dumps({"text": story}) + "\n" for story in stories)
    (ROOT / "configs/tiny_stories.jsonl.gz").write_bytes(gzip.compress(rows.encode(), mtime=0))

    # The quickstart's chats lend it some everyday English, and bytes stand in for whatever else it meets.
    chats = map(json.loads, (ROOT / "configs/quickstart_chats.jsonl").read_bytes().splitlines())
    said = [
        line for chat in chats for message in chat["messages"] for line in message["content"].splitlines()
    ]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(stories[:100] + said),
        model_writer=model,
        model_type="bpe",
        vocab_size=json.loads((folder / "config.json").read_bytes())["vocab_size"],
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


if __name__ == "__main__":
    main()
