"""Run stages over chunks of rows, so that no row goes missing."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from packtune.data.config import DataConfig
from packtune.data.filters import filter_empty_labels, limit_length, split_ready_ids
from packtune.data.rows import Chat, Location, Pair, Row, Sample, Stage, Text
from packtune.data.tokenize import tokenize
from packtune.data.tokenizer import Tokenizer
from packtune.errors import UserError

# A chunk ends at whichever comes first, which bounds memory for short and long rows alike.
CHUNK_ROWS = 512
CHUNK_CHARACTERS = 1_000_000
TOKENIZING_THREADS = 2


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


def chunk_rows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += _size(row)
        if len(chunk) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _size(row: Row) -> int:
    match row.content:
        case Chat(messages):  # A template that rewrites history repeats half of the chat for each answer.
            return sum(len(message["content"]) for message in messages) * max(len(messages) // 4, 1)
        case Pair(prompt, answer):
            return len(prompt) + len(answer)
        case Text(whole) | Sample(whole):
            return len(whole)
    return 0


def run_stages(chunks: Iterator[list[Row]], stages: Sequence[Stage]) -> Iterator[list[Row]]:
    """Each chunk after every stage, in order.

    Only `tokenize` runs on threads: one renders templates while the other waits for the tokenizer's native
    code. Any other stage gets one chunk at a time, in order, so it may remember what it has seen.
    """
    for stage in stages:
        mapper = _map_on_threads if stage_function(stage) is tokenize else map
        chunks = mapper(partial(apply_stage, stage), chunks)
    return chunks


def _map_on_threads(stage: Stage, chunks: Iterator[list[Row]]) -> Iterator[list[Row]]:
    # Executor.map would read all the chunks at once.
    with ThreadPoolExecutor(TOKENIZING_THREADS) as pool:
        pending: deque[Future[list[Row]]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(stage, chunk))
            if len(pending) > TOKENIZING_THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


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
