"""No rank holds the whole model while it is built, filled and checked."""

import re

import pytest
import tiny
from training.jobs import LORA, succeed

pytestmark = pytest.mark.slow
MEASURE = """
from itertools import accumulate
from pathlib import Path
from packtune import training
build_model = training.build_model
def measured(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        model = build_model(run)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    # The profiler counts a mapped file too, although only the pages that are read take memory.
    folders = Path(run.cfg.model.path), Path(run.cfg.output_dir)
    files = {file.stat().st_size for folder in folders for file in folder.rglob("*.safetensors")}
    peak = max(accumulate(size for size in sizes if abs(size) not in files))
    os.write(1, f"share {peak / (4 * run.architecture.parameters)}\\n".encode())
    return model
training.build_model = measured
"""


@pytest.fixture(scope="module")
def options(chats, tmp_path_factory):
    """The weights are most of the memory. Experts are stored one by one, and are stacked as they load."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 12, "num_local_experts": 8}
    folder = tiny.write_model(tmp_path_factory.mktemp("deep"), "mixtral", **shape)
    tiny.write_tokenizer(folder)
    return [f"model.path={folder}", f"data.train={chats}", "batch.size=2", "train.precision=fp32"]


def assert_about_half(*options, **job):
    output = succeed(*options, ranks=2, before=MEASURE, **job)
    shares = list(map(float, re.findall(r"share (\S+)", output)))
    # Beside its half, a rank holds the few layers that are being read or gathered.
    assert len(shares) == 2 and all(0.5 <= share < 0.9 for share in shares), shares
    return output


def test_loading_and_resuming(options, tmp_path):
    options = [*options, "optimizer.schedule=constant", f"output_dir={tmp_path}"]
    assert_about_half(*options, "train.steps=1")
    assert "Resuming" in assert_about_half(*options, "train.steps=2")


def test_random_weights(options, tmp_path):
    assert_about_half(*options, "model.init=random", "train.steps=1", f"output_dir={tmp_path}")


def test_lora(options, tmp_path):
    assert_about_half(*options, "lora.rank=1", "train.steps=1", f"output_dir={tmp_path}", script=LORA)
