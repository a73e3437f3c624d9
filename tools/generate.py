"""Stream a model's answer to a prompt or a chat, through its chat template, for a quick look at a result."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers

from packtune.commands.entry import friendly_errors
from packtune.config.data import Source, TokenizerConfig
from packtune.data import Chat, Location, Pair, Row, Tokenizer, load_tokenizer, tokenize
from packtune.data.files.read import read_rows
from packtune.errors import ArgumentParser, UserError, printable
from packtune.model.generation import generate
from packtune.shipped import user_path
from packtune.training.ranks.world import local_device
from packtune.training.run.results import open_result

ANSWER = {"role": "assistant", "content": "An answer."}


def read_chat(file: str, prompt: str | None, system: str | None) -> Row:
    """The file's one chat, with an answer to come. Without a `prompt`, that replaces any last answer."""
    rows = list(read_rows(Path(user_path(file)).expanduser(), Source(file, system_prompt=system)))
    if rows and rows[0].dropped:
        raise UserError(f"{rows[0].location} cannot be used: {rows[0].cause}.")
    if len(rows) != 1 or not isinstance(chat := rows[0].content, Chat):
        raise UserError(f'{file} must hold one chat, as in {{"messages": [...], "tools": [...]}}.')
    if prompt:
        messages = [*chat.messages, {"role": "user", "content": prompt}]
    else:
        messages = chat.messages[: -1 if chat.messages[-1]["role"] == "assistant" else None]
    return replace(rows[0], content=chat._replace(messages=[*messages, ANSWER]))


def prompt_ids(tokenizer: Tokenizer, chat: str | None, prompt: str, system: str | None) -> list[int]:
    """The tokens after which training would put an answer."""
    if not (tokenizer.templates or chat):
        return tokenizer.start_ids + tokenizer.encode(f"{system}\n\n{prompt}" if system else prompt)
    row = Row(Location("--prompt", 1), Pair(prompt, ANSWER["content"], system))
    (row,) = tokenize([read_chat(chat, prompt, system) if chat else row], tokenizer, "last_turn")
    if row.dropped or not row.samples:
        raise UserError(f"The prompt cannot be used: {row.cause or 'it asks nothing'}.")
    ids, trained = row.samples[-1]
    return list(map(int, ids[: np.flatnonzero(trained)[0]]))


def main() -> None:
    parser = ArgumentParser(prog="packtune generate", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, or the folder of a model, run, checkpoint or adapter")
    add("--prompt", metavar="TEXT", help="the user's message")
    add("--chat", metavar="FILE", help="the history and any tools, as one row of training data")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--base", metavar="MODEL", help="for an adapter: its base model, if that has moved")
    add("--max-tokens", metavar="N", type=int, default=512, help="default: 512")
    add("--temperature", metavar="T", type=float, default=0.0, help="default: 0, greedy")
    args = parser.parse_args()
    is_temperature = args.temperature == 0 or 1e-6 <= args.temperature <= 1e6
    if not ((args.prompt or args.chat) and args.max_tokens > 0 and is_temperature):
        raise UserError(
            "Give a --prompt or --chat, --max-tokens from 1, and a --temperature of 0 or 1e-6 to 1e6."
        )

    result = open_result(user_path(args.model), args.base and user_path(args.base))
    cfg = TokenizerConfig(result.tokenizer, chat_template_kwargs=result.template_options)
    tokenizer = load_tokenizer(cfg)
    ids = prompt_ids(tokenizer, args.chat, args.prompt, args.system)
    if len(ids) >= (context := result.architecture.context_length or sys.maxsize):
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {context:,}. Shorten it.")
    stops = [*result.stop_ids, *tokenizer.stop_ids]
    shown = printable if sys.stdout.isatty() else str  # A pipe gets the answer exactly.

    def decode(new: Any) -> str:
        return shown(tokenizer.decode(i for i in np.ravel(new).tolist() if i not in stops))

    without_stops: Any = SimpleNamespace(decode=decode)
    options = {"do_sample": True, "temperature": args.temperature} if args.temperature else {}
    options["streamer"] = transformers.TextStreamer(without_stops, skip_prompt=True)
    answer = generate(result.load("auto", local_device()), ids, stops, args.max_tokens, **options)
    if answer[-1] not in stops:
        print(f"The answer was cut off after {len(answer):,} tokens.", file=sys.stderr)


if __name__ == "__main__":
    with friendly_errors():
        main()
