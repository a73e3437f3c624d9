import multiprocessing

import pytest
import tiny
from training.jobs import succeed


@pytest.fixture(autouse=True)
def no_ranks_left_behind():
    yield
    for rank in multiprocessing.active_children():
        rank.kill()


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", 13, 0)


@pytest.fixture(scope="session")
def settings(tiny_model, chats, tmp_path_factory):
    """Three epochs of steps of 6, 6 and 1 rows, with 3 rows to evaluate on."""
    held_out = tiny.write_chats(tmp_path_factory.mktemp("eval") / "eval.jsonl", 3, 1)
    return [
        f"model.path={tiny_model}",
        f"data.train={chats}",
        f"data.eval={held_out}",
        "batch.size=6",
        "optimizer.lr=3e-3",
        "optimizer.weight_decay=0.1",
        "optimizer.warmup=2",
        "train.epochs=3",
        "train.eval_every=4",
        "train.precision=fp32",
    ]


@pytest.fixture(scope="session")
def unbroken(settings, tmp_path_factory):
    """The folder of a run on one process that nothing disturbed."""
    folder = tmp_path_factory.mktemp("unbroken")
    succeed(*settings, "checkpoint.every=4", f"output_dir={folder}")
    return folder
