"""Open one source: tokenize its files into the store, or index documents that are tokens already."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from packtune.config.data import MockSource, Source
from packtune.data.files.find import MEGATRON, find_files
from packtune.data.filters import split_ready_ids
from packtune.data.rows import TOO_LONG, Stage
from packtune.data.stages import SHIPPED, Chunk, read_chunks, run_stages, stage_function, stage_name
from packtune.data.store.cache import Cache
from packtune.data.store.describe import hash_file
from packtune.data.store.documents import Corpus, DocumentRows
from packtune.data.store.megatron import MegatronPair
from packtune.data.store.mock import MockCorpus
from packtune.data.store.token_store import Summary, TokenStore, make_block, write_store
from packtune.data.tokenize import tokenize_pairs
from packtune.data.workers import usable_cores
from packtune.errors import UserError

NO_LIMIT = 2**31 - 1
ROWS_PROBED = 32

Described = list[dict[str, Any]]  # what `describe_stage` gives for each stage


def open_source(
    source: Source, stages: Sequence[Stage], described: Described, cache_dir: str | None, vocab: int | None
) -> TokenStore | DocumentRows:
    """The rows of `source` after `stages`, for a model of `vocab` tokens."""
    files = [] if isinstance(source, MockSource) else find_files(source.path)
    cache = Cache(source.path, files, cache_dir)
    corpora: Sequence[Corpus] = megatron_pairs(files)
    if files and not corpora:
        return _tokenized(source, stages, described, cache)

    if tokenize_pairs in map(stage_function, stages):
        raise UserError(f"{source.path} holds documents, not preference rows. Name other data.")
    if own := [stage_name(stage) for stage in stages if stage_function(stage) not in SHIPPED]:
        raise UserError(
            f"The stage {own[0]} cannot run on {source.path}: Megatron and mock data are read in place. "
            "Remove the stage, or save those documents as rows of input_ids."
        )
    if not vocab:
        raise UserError(f"{source.path} needs the size of the model's vocabulary. Give load_data vocab_size.")
    if isinstance(source, MockSource):
        corpora = [MockCorpus(source, vocab)]
    limits = [each["arguments"].get("max_length") for each in described]
    rows = DocumentRows(corpora, min(filter(None, limits), default=NO_LIMIT), vocab, cache)
    # Reading a row checks its ids, so another tokenizer's file most likely shows before the model is loaded.
    for row in range(0, len(rows), 1 + len(rows) // ROWS_PROBED):
        rows[row]
    return rows


def megatron_pairs(files: list[Path]) -> list[MegatronPair]:
    prefixes = dict.fromkeys(file.with_suffix("") for file in files if file.suffix in MEGATRON)
    return list(map(MegatronPair, prefixes))


def _tokenized(source: Source, stages: Sequence[Stage], described: Described, cache: Cache) -> TokenStore:
    names = [str(file) for file in cache.files]
    description = {
        "files": [[file.name, hash_file(file)] for file in cache.files],
        "options": {key: value for key, value in vars(source).items() if key not in ("path", "weight")},
    }

    def write(folder: Path) -> Summary:
        files, unread = [(file, source) for file in cache.files], set[str]()
        chunks = _with_progress(read_chunks(files), cache.files)
        with closing(run_stages(chunks, stages, make_block, unread, usable_cores())) as blocks:
            return write_store(folder, blocks, names, unread)

    # Where no row was too long, what was prepared for fine-tuning serves pretraining too.
    unsplit = [stage for stage in described if stage["name"] != split_ready_ids.__name__]
    if unsplit != described and (entry := cache.find(description | {"stages": unsplit})):
        store = TokenStore(names, *entry)
        if not store.tally.dropped[TOO_LONG] and not store.tally.truncated:
            return store
    return TokenStore(names, *cache.get(description | {"stages": described}, write))


def _with_progress(chunks: Iterator[Chunk], files: Sequence[Path]) -> Iterator[Chunk]:
    # Only JSONL tells its number of rows without being parsed.
    total = sum(map(_count_lines, files)) if all(file.suffix == ".jsonl" for file in files) else None
    with tqdm(desc="Tokenizing", total=total, unit=" rows", delay=0.5, mininterval=0.5) as bar:
        for chunk in chunks:
            bar.update(len(chunk.data))
            yield chunk


def _count_lines(file: Path) -> int:
    with file.open("rb") as stream:
        return sum(block.count(b"\n") for block in iter(partial(stream.read, 1 << 20), b""))
