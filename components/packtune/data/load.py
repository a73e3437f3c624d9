"""From the data settings to datasets that are ready to train on."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from packtune.config.data import DataConfig, MockSource, Source
from packtune.data.ledger import Account, Ledger, find_faults, format_ledger
from packtune.data.rows import Stage
from packtune.data.store import held_out
from packtune.data.store.dataset import Dataset, RowSource, Subset
from packtune.data.store.describe import describe_stage
from packtune.data.store.held_out import Parts, split_at_random, split_in_ranges
from packtune.data.store.sources import open_source
from packtune.data.store.token_store import TokenStore
from packtune.errors import UserError, printable


def load_data(
    cfg: DataConfig,
    stages: Sequence[Stage],
    seed: int,
    quiet: bool = False,
    vocab_size: int | None = None,
    split_by_position: bool = False,
    setting: str = "data.train",
) -> tuple[Dataset, Dataset | None]:
    """The training and evaluation rows after `stages`, from the cache if they are there.

    Every rank may call this: a file lock lets one of them do the work, and all come to the same verdict.
    Mock tokens are drawn from the model's `vocab_size`, and all others are checked against it.
    `split_by_position` is for runs begun with packtune 0.1, which let equal rows fall on both sides,
    and read no row's weight. `setting` is what messages call `cfg.train`.
    """
    ledgers = open_ledgers(cfg, stages, vocab_size, split_by_position)
    ledgers[0].setting = setting
    refusals = [
        "\n".join([format_ledger(ledger, listed=10), *map(printable, faults)])
        for ledger in ledgers
        if (faults := find_faults(ledger, cfg, vocab_size))
    ]
    if refusals:
        raise UserError("The data cannot be used as it is.\n" + "\n\n".join(refusals))
    if not quiet:
        print("\n".join(map(format_ledger, ledgers)), flush=True)

    trained = [
        Subset(account.rows, account.parts.train) if cfg.split or len(account.parts.held) else account.rows
        for account in ledgers[0].accounts
    ]
    held = ledgers[1].accounts if ledgers[1:] else [a for a in ledgers[0].accounts if len(a.parts.held)]
    evaluated: list[RowSource] = [a.rows if ledgers[1:] else Subset(a.rows, a.parts.held) for a in held]
    tokens = sum(int(source.row_tokens.sum()) for source in evaluated)
    if cfg.eval_tokens and (every := -(-tokens // cfg.eval_tokens)) > 1:
        evaluated = [Subset(source, range(0, len(source), every)) for source in evaluated]
        if not quiet:
            print(f"Evaluating on one held-out row in {every:,}. For all of them, set data.eval_tokens=null.")
    train = Dataset(trained, ledgers[0].weights, seed if cfg.shuffle else None, _names(ledgers[0].accounts))
    return train, Dataset(evaluated, names=_names(held)) if evaluated else None


def _names(accounts: list[Account]) -> list[str]:
    """What to call each source: its file's name, with its place in the list if another has that too."""
    paths = [account.source.path for account in accounts]
    names = [path if path.startswith("hf://") else Path(path).name or path for path in paths]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{number}" for number, name in enumerate(names)]


def open_ledgers(
    cfg: DataConfig, stages: Sequence[Stage], vocab_size: int | None = None, split_by_position: bool = False
) -> list[Ledger]:
    """Prepare every source. Gives the ledger of `data.train`, then that of `data.eval` if it is set."""
    if not cfg.train:
        raise UserError("data.train is not set. Name your data, as in data.train=my.jsonl.")
    described = [describe_stage(stage) for stage in stages]

    def open_ledger(setting: str, sources: list[Source]) -> Ledger:
        opened = [(each, open_source(each, stages, described, cfg.cache_dir, vocab_size)) for each in sources]
        for _, rows in opened:
            if split_by_position and isinstance(rows, TokenStore):
                rows.forget_weights()
        return Ledger(setting, [Account(source, rows, Parts(range(len(rows)))) for source, rows in opened])

    train = open_ledger("data.train", cfg.train_sources())
    if not (sources := cfg.eval_sources()):
        _hold_out(train, cfg, split_by_position)
        return [train]
    evaluation = open_ledger("data.eval", sources)
    trained = _files(train)
    if not split_by_position and (shared := trained.keys() & _files(evaluation).keys()):
        raise UserError(
            f"data.train and data.eval both take in {trained[min(shared)]}. Leave it out of one, or set "
            "data.eval_share in place of data.eval. To score training rows on purpose, evaluate on a copy."
        )
    evaluation.also_trained = held_out.count_shared(evaluation.hashes("train"), train.hashes("train"))
    return [train, evaluation]


def _hold_out(ledger: Ledger, cfg: DataConfig, by_position: bool) -> None:
    """Split each source by row number. If that puts duplicates on both sides, split again by content."""
    sizes, weighted = [len(account.rows) for account in ledger.accounts], bool(ledger.weights)
    counts = held_out.count_held_out(sizes, cfg.eval_share, weighted)
    for account, size, count in zip(ledger.accounts, sizes, counts, strict=True):
        account.parts = split_in_ranges(size, cfg.split) if cfg.split else split_at_random(size, count)
    shared = ledger.held_out and held_out.count_shared(ledger.hashes("held"), ledger.hashes("train"))
    if by_position or not shared:
        ledger.also_trained = shared
        return
    known = [(each, each.rows.row_hashes) for each in ledger.accounts if each.rows.row_hashes is not None]
    accounts, hashes = zip(*known, strict=True)
    parts = held_out.keep_equal_rows_together([a.parts for a in accounts], hashes, bool(cfg.split), weighted)
    for account, own in zip(accounts, parts, strict=True):
        account.parts = own


def _files(ledger: Ledger) -> dict[Path, str]:
    read = [account.rows for account in ledger.accounts if not isinstance(account.source, MockSource)]
    return {Path(file).resolve(): file for rows in read for file in rows.files if Path(file).is_file()}
