"""Show what a run would make of the data: lengths, dropped rows and trained tokens. Needs no weights."""

import argparse
import glob
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np

from packtune.commands.entry import friendly_errors
from packtune.commands.tools import Recipe, take_recipe, tool_parser, with_recipe
from packtune.config.batch import DEFAULT_ROWS
from packtune.config.model_file import read_config, stated_context, stated_vocab_size
from packtune.data.ledger import Ledger, find_faults, format_ledger
from packtune.data.load import open_ledgers
from packtune.data.rows import Row, Sample
from packtune.data.store.blend import LARGE, take_rows
from packtune.data.store.dataset import Dataset
from packtune.data.store.token_store import Tally
from packtune.data.tokenizer import Tokenizer, load_tokenizer
from packtune.errors import UserError, printable
from packtune.shipped import user_path

PADDING_ROWS = 20_000  # the padding is estimated from this many rows at most
COLOURS = "\x1b[1;32m", "\x1b[0m"
MARKS = "[[", "]]"


def main() -> None:
    args = parse_arguments()
    with_recipe(take_recipe(args), args.config, overrides(args), partial(inspect, args))


def inspect(args: argparse.Namespace, recipe: Recipe) -> None:
    config: dict[str, Any] = {}
    with suppress(UserError):  # A tokenizer will do, without a model.
        config = read_config(recipe.cfg.model.path)
    context, vocab_size = stated_context(config), stated_vocab_size(config)
    cfg = recipe.cfg.for_context(context)
    tokenizer = load_tokenizer(cfg.tokenizer, cfg.model.path)
    stages = recipe.stages(cfg, tokenizer)
    known = tokenizer.rows_needed(vocab_size or tokenizer.vocab_size)
    train, *evaluation = ledgers = open_ledgers(cfg.data, stages, known)

    if args.json:
        extra = {"eval": as_json(evaluation[0], args.show)} if evaluation else {}
        if cfg.data.split:
            trained = sum(account.trained for account in train.accounts)
            extra["split"] = {"train": trained, "eval": train.held_out, "test": train.test}
        print(json.dumps(as_json(train, args.show) | extra))
    else:
        for ledger in ledgers:
            print(format_ledger(ledger, listed=None, bins=12))
            print_limits(ledger.total, cfg.data.max_length)
            if context and any(account.rows.longest_sample > context for account in ledger.accounts):
                print(f"Some kept rows are longer than the model's context of {context:,} tokens.")
        print_padding(train, cfg.batch.size or DEFAULT_ROWS)
        print_rows(train, args.show, tokenizer)
    if args.plot:
        plot(train.total, cfg.data.max_length, args.plot)
    limit = vocab_size and known
    faults = [f"{each.setting}: {fault}" for each in ledgers for fault in find_faults(each, cfg.data, limit)]
    if faults:
        sys.stdout.flush()
        raise UserError(printable("\n".join(["A run would refuse this data.", *faults])))


def parse_arguments() -> argparse.Namespace:
    parser = tool_parser("inspect", __doc__, "[RECIPE] FILE|key=value")
    parser.add_argument("--tokenizer", metavar="MODEL", help="a hub id, a folder or a SentencePiece file")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print the first N kept rows")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument("--plot", metavar="FILE", help="draw the histogram, as .png, .svg or .pdf")
    args = parser.parse_intermixed_args()
    if not 0 <= args.show <= 10**15:
        raise UserError(f"--show must be 0 or more and at most 1e15, not {args.show}.")
    args.plot = args.plot and user_path(args.plot)
    return args


def overrides(args: argparse.Namespace) -> list[str]:
    # A path may hold an equals sign too, as in split=train/*.parquet.
    given_settings = [word for word in args.words if re.match(r"[\w.\[\]]+=", word) and not glob.glob(word)]  # noqa: PTH207
    files = [word for word in args.words if word not in given_settings]
    if not (args.config or args.tokenizer or any(word.startswith("model.path=") for word in given_settings)):
        raise UserError("Name a tokenizer: packtune inspect FILE --tokenizer MODEL. Or give --config.")
    given = {
        "data.train": files[0] if len(files) == 1 else files,
        "tokenizer.path" if args.config else "model.path": args.tokenizer,
    }
    settings = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items() if value]
    return settings + given_settings


def kept_rows(ledger: Ledger) -> Iterator[tuple[int, Row]]:
    """Each kept row, with its number among all the rows read."""
    before = 0
    for account in ledger.accounts:
        store = account.rows
        yield from ((before + store.number(row), store[row]) for row in range(len(store)))
        before += store.tally.rows


def as_json(ledger: Ledger, show: int) -> dict[str, Any]:
    total = ledger.total
    return {
        "rows": total.rows,
        "kept": total.kept,
        "dropped": dict(total.dropped),
        "locations": {
            reason: [row.location._asdict() | {"cause": row.cause} for row in ledger.dropped_rows(reason)]
            for reason in total.dropped
        },
        "truncated": total.truncated,
        "quoted": total.quoted,
        "held_out": ledger.held_out,
        "also_trained": ledger.also_trained,
        "samples": total.samples,
        "tokens": total.tokens,
        "loss_tokens": total.loss_tokens,
        "lengths": total.percentiles(),
        "shown": [
            {"row": number, "input_ids": ids.tolist(), "trained": (trained != 0).tolist()}
            | ({} if trained.dtype == bool else {"weights": trained.tolist()})
            | ({"answer": answer} if answer else {})
            for number, row in islice(kept_rows(ledger), show)
            for (ids, trained), answer in named_samples(row)
        ],
    }


def named_samples(row: Row) -> Iterator[tuple[Sample, str]]:
    """Each sample, and in a preference row the answer that it belongs to."""
    for number, sample in enumerate(row.samples):
        yield sample, "" if not row.chosen else "chosen" if number < row.chosen else "rejected"


def print_limits(tally: Tally, max_length: int | None) -> None:
    """What a few values of `data.max_length` would cost, if longer rows were dropped."""
    if not (points := tally.percentiles()):
        return
    powers = [2**n for n in range(3, 32) if points["p50"] / 2 <= 2**n < 2 * points["max"]]
    if tally.truncated:  # the lengths are those after the cut, and say nothing of a higher limit
        powers = [limit for limit in powers if limit < points["max"]]
    print(f"\n  {'max_length':>10} {'rows over it':>22} {'tokens in them':>26}")
    for limit in sorted({*powers[-6:], *([max_length] if max_length else [])}):
        costs = []
        for counts in (tally.rows_by_length, tally.tokens_by_length):
            over = sum(count for length, count in counts.items() if length > limit)
            costs.append(f"{over:,} {over / counts.total():7.1%}")
        print(f"  {limit:>10,} {costs[0]:>22} {costs[1]:>26}{'  (the limit now)' * (limit == max_length)}")
    print("" if max_length else "  No limit is applied: set data.max_length to try one.\n")


def print_padding(ledger: Ledger, batch_size: int) -> None:
    data = Dataset([account.rows for account in ledger.accounts])
    if not len(data):
        return
    rows = take_rows(len(data), 0, min(len(data), PADDING_ROWS), seed=(0,), large=len(data) > LARGE)
    tokens = slots = 0
    for batch in np.split(rows, range(batch_size, len(rows), batch_size)):
        lengths = [len(sample.input_ids) for row in batch for sample in data[row].samples]
        tokens += sum(lengths)
        slots += max(lengths) * len(lengths)
    print(
        f"Padded batches of {batch_size} rows would be {1 - tokens / slots:.1%} padding, "
        f"and {slots / tokens:.2f} times the tokens to compute. Packs have none."
    )


def print_rows(ledger: Ledger, show: int, tokenizer: Tokenizer) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    start, end = COLOURS if coloured else MARKS
    if show:
        print(f"\nTrained tokens look {start}like this{end}.")
        print("A marker with a backslash after its first character is plain text, not that token.")
    for number, row in islice(kept_rows(ledger), show):
        for sample, answer in named_samples(row):
            size = f"{len(sample.input_ids):,} tokens, {np.count_nonzero(sample.trained):,} trained"
            print(f"\n--- row {number}, {printable(str(row.location))}, {answer and answer + ', '}{size}")
            for text, weight in decode_spans(sample, tokenizer):
                note = "" if weight in (0, 1) else f"(x {weight:g})"
                print(f"{start}{printable(text)}{end}{note}" if weight else printable(text), end="")
            print()


def decode_spans(sample: Sample, tokenizer: Tokenizer) -> Iterator[tuple[str, float]]:
    """The text and weight of each run of like tokens, with a backslash in each spelt-out marker."""
    ids, is_marker = sample.input_ids.tolist(), np.isin(sample.input_ids, tokenizer.marker_ids)
    changes = np.diff(sample.trained) != 0
    edges = [0, *(np.flatnonzero(changes | np.diff(is_marker)) + 1).tolist(), len(ids)]
    for trained, runs in groupby(pairwise(edges), lambda run: float(sample.trained[run[0]])):
        texts = []
        for start, stop in runs:
            # Decoded alone, a run would lose its leading space with some tokenizers.
            lead = max(start - 1, 0)
            text = tokenizer.decode(ids[lead:stop]).removeprefix(tokenizer.decode(ids[lead:start]))
            if tokenizer.marker_ids and not is_marker[start]:
                text = tokenizer.encoder.markers.sub(lambda found: f"{found[0][0]}\\{found[0][1:]}", text)
            texts.append(text)
        yield "".join(texts), trained


def plot(tally: Tally, max_length: int | None, file: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--plot needs matplotlib: pip install 'packtune[plot]'.") from None
    lengths, rows = tally.lengths()
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.hist(lengths, bins=max(min(len(lengths), 60), 1), weights=rows)
    axes.set(xlabel="tokens in a row", ylabel="rows")
    if max_length and max_length <= lengths.max(initial=0):
        axes.axvline(max_length, color="red", label=f"max_length = {max_length:,}")
        axes.legend()
    try:
        figure.savefig(file)
    except ValueError as error:
        raise UserError(f"--plot {file}: {error}") from None


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with friendly_errors():
        main()
