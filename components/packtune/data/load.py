"""From the data settings to datasets that are ready to train on."""

from collections.abc import Sequence
from pathlib import Path

from packtune.data.blend import count_held_out, hold_out
from packtune.data.cache import cached_store
from packtune.data.config import DataConfig
from packtune.data.dataset import Dataset, RowSource, Subset
from packtune.data.describe import describe_stage
from packtune.data.ledger import Account, Ledger, find_faults
from packtune.data.report import format_ledger, printable
from packtune.data.rows import Stage
from packtune.errors import UserError


def load_data(
    cfg: DataConfig, stages: Sequence[Stage], seed: int, quiet: bool = False
) -> tuple[Dataset, Dataset | None]:
    """The training and evaluation rows after `stages`, from the cache if they are there.

    Every rank may call this: a file lock lets one of them do the work, and all come to the same verdict.
    """
    ledgers = open_ledgers(cfg, stages)
    refusals = [
        "\n".join([format_ledger(ledger, listed=10), *map(printable, faults)])
        for ledger in ledgers
        if (faults := find_faults(ledger, cfg))
    ]
    if refusals:
        raise UserError("The data cannot be used as it is.\n" + "\n\n".join(refusals))
    if not quiet:
        print("\n".join(map(format_ledger, ledgers)), flush=True)

    trained: list[RowSource] = []
    evaluated: list[RowSource] = [account.rows for ledger in ledgers[1:] for account in ledger.accounts]
    for account in ledgers[0].accounts:
        if account.held_out:
            rest, held = hold_out(len(account.rows), account.held_out)
            trained.append(Subset(account.rows, rest))
            evaluated.append(Subset(account.rows, held))
        else:
            trained.append(account.rows)
    train = Dataset(trained, ledgers[0].weights, seed if cfg.shuffle else None)
    return train, Dataset(evaluated) if evaluated else None


def open_ledgers(cfg: DataConfig, stages: Sequence[Stage]) -> list[Ledger]:
    """Prepare every source. Gives the ledger of `data.train`, then that of `data.eval` if it is set."""
    if not cfg.train:
        raise UserError("data.train is not set. Name your data, as in data.train=my.jsonl.")
    described = [describe_stage(stage) for stage in stages]
    ledgers = [
        Ledger(setting, [Account(s, cached_store(s, stages, described, cfg.cache_dir)) for s in sources])
        for setting, sources in (("data.train", cfg.train_sources()), ("data.eval", cfg.eval_sources()))
        if sources
    ]
    train = ledgers[0]
    if cfg.eval:
        _refuse_leak(*ledgers)
    counts = count_held_out([len(a.rows) for a in train.accounts], cfg.eval_share, bool(train.weights))
    for account, count in zip(train.accounts, counts, strict=True):
        account.held_out = count
    return ledgers


def _refuse_leak(train: Ledger, evaluation: Ledger) -> None:
    """Refuse a folder or glob that sweeps up an evaluation file. Naming a file twice is no accident."""
    evaluated = {Path(file).resolve() for account in evaluation.accounts for file in account.rows.files}
    for account in train.accounts:
        files = {Path(file).resolve() for file in account.rows.files}
        if files & evaluated and files - evaluated:
            raise UserError(
                f"data.train ({account.source.path}) takes in {min(files & evaluated)}, which is data.eval. "
                "Move that file elsewhere, or list the training files."
            )
