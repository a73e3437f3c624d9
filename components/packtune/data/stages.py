"""Run stages over chunks of rows, so that no row goes missing. The store and the stream both use this."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial, reduce
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from packtune.config.data import DataConfig, Source
from packtune.data.files.read import parse_records, read_records, unread_columns
from packtune.data.filters import filter_empty_labels, filter_pairs, limit_length, split_ready_ids
from packtune.data.rows import Location, Row, Stage
from packtune.data.tokenize import tokenize, tokenize_pairs
from packtune.data.tokenizer import Tokenizer
from packtune.data.workers import map_in_workers
from packtune.errors import UserError

Files = Sequence[tuple[Path, Source]]

TOKENIZING = (tokenize, tokenize_pairs)
SHIPPED = (*TOKENIZING, split_ready_ids, limit_length, filter_empty_labels, filter_pairs)  # all stateless
# A chunk ends at whichever comes first, which bounds memory for short and long rows alike.
CHUNK_ROWS = 512
CHUNK_CHARACTERS = 1_000_000


class Chunk(NamedTuple):
    file: Path
    source: Source
    data: Any  # records of that file, then rows, then what `finish` makes of the rows
    columns: set[str]  # the names seen in the records


def standard_stages(cfg: DataConfig, tokenizer: Tokenizer, pretraining: bool = False) -> list[Stage]:
    """The stages of the shipped recipes, for commands that must arrive at the same cache entry."""
    return [
        partial(tokenize, tokenizer=tokenizer, train_on=cfg.train_on),
        *[partial(split_ready_ids, max_length=cfg.max_length)] * pretraining,
        partial(limit_length, max_length=cfg.max_length, truncate=cfg.truncate),
        filter_empty_labels,
    ]


def stage_function(stage: Stage) -> Callable[..., list[Row]]:
    return stage_function(stage.func) if isinstance(stage, partial) else stage


def stage_name(stage: Stage) -> str:
    function = stage_function(stage)
    return getattr(function, "__name__", type(function).__name__)


def read_chunks(files: Files) -> Iterator[Chunk]:
    """The records of `files`, not yet parsed."""
    for file in files:
        records, characters = [], 0
        for line, record in read_records(*file):
            records.append((line, record))
            characters += len(record if isinstance(record, str) else pickle.dumps(record))
            if len(records) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
                yield Chunk(*file, records, set())
                records, characters = [], 0
        if records:
            yield Chunk(*file, records, set())


def run_stages[T](
    chunks: Iterator[Chunk],
    stages: Sequence[Stage],
    finish: Callable[[list[Row]], T],
    unread: set[str] | None,
    workers: int = 1,
) -> Generator[T, None, None]:
    """Parse each chunk, apply `stages` and yield `finish(rows)`, in order.

    The workers run `tokenize` and the stateless steps next to it. A user's stage runs in this process, so
    it may remember what it has seen. Given `unread`, each file's columns are checked and noted there.
    """
    pairs = tokenize_pairs in map(stage_function, stages)

    def parse(chunk: Chunk) -> Chunk:
        rows = parse_records(chunk.data, chunk.file, chunk.source, chunk.columns, pairs)
        return chunk._replace(data=list(rows))

    def on_rows(function: Callable[[list[Row]], Any]) -> Callable[[Chunk], Chunk]:
        return lambda chunk: chunk._replace(data=function(chunk.data))

    applied = [(stage_function(stage), on_rows(partial(apply_stage, stage))) for stage in stages]
    steps: list[tuple[Any, Callable[[Chunk], Chunk]]] = [(None, parse), *applied, (None, on_rows(finish))]
    with ExitStack() as stack:
        for _, group in groupby(steps, lambda step: step[0] in (None, *SHIPPED)):
            functions, run = zip(*group, strict=True)
            job = partial(reduce, lambda chunk, step: step(chunk), run)
            mapped = map_in_workers(job, chunks, workers if any(f in TOKENIZING for f in functions) else 1)
            chunks = stack.enter_context(closing(mapped))
        for (file, source), of_one_file in groupby(chunks, lambda chunk: (chunk.file, chunk.source)):
            columns: set[str] = set()
            for chunk in of_one_file:
                columns |= chunk.columns
                yield chunk.data
            if unread is not None:
                unread.update(unread_columns(file, source, columns, pairs))


def apply_stage(stage: Stage, rows: list[Row]) -> list[Row]:
    """Give `stage` the rows not yet dropped. One that it leaves out is dropped under the stage's name."""
    live = [row for row in rows if not row.dropped]
    places = [row.location for row in live]
    made = stage(live) if live else []
    if not isinstance(made, list) or not all(isinstance(row, Row) for row in made):
        raise UserError(f"The stage {stage_name(stage)} must return a list of Row.")
    if len(places) == len(rows) and places == [row.location for row in made]:
        return made

    # A location may stand for several rows, in or out: pieces of a text, or a JSON array on one line.
    to_come = Counter(places)
    made_at: dict[Location, deque[Row]] = defaultdict(deque)
    for row in made:
        made_at[row.location].append(row)
    merged = []
    for row in rows:
        if row.dropped:
            merged.append(row)
            continue
        results = made_at[row.location]
        merged.append(results.popleft() if results else row.drop(stage_name(stage), "left out by this stage"))
        to_come[row.location] -= 1
        if not to_come[row.location]:
            merged.extend(made_at.pop(row.location))
    return merged + [row for results in made_at.values() for row in results]
