import compileall
import gc
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import tiny
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Tests must neither find nor leave tokens in the user's cache folder. Downloaded models stay where they are.
CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface")
os.environ["XDG_CACHE_HOME"] = CACHE.name

# Inductor would first build and load a test program for each instruction set of this CPU.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"

# Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile packtune anew.
compileall.compile_dir(Path(__file__).parents[1] / "components", quiet=2)

# With so many libraries loaded, a full collection takes a second.
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        seen[item.function] += 1
        if (mark := item.get_closest_marker("slow_after")) and seen[item.function] > mark.args[0]:
            item.add_marker("slow")


def pytest_runtest_setup():
    gc.collect(1)
    gc.freeze()


# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_tokens_cached(tmp_path_factory):
    """No test finds what another one cached, in the user's folder or beside the data of a shared fixture."""
    base = tmp_path_factory.getbasetemp()
    shared = [base / entry.name for entry in os.scandir(base) if not entry.name.startswith("test_")]
    for folder in (Path(CACHE.name, "packtune"), *shared):
        for cache in sorted(folder.rglob("index-cache"), reverse=True):  # One may lie inside another.
            shutil.rmtree(cache)


@pytest.fixture(autouse=True)
def compile_errors_are_raised():
    """A run that an earlier test planned in this process has turned them into warnings."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.suppress_errors = False


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A Hugging Face folder: a tiny random Llama with tied embeddings, a tokenizer and a ChatML template."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.write_model(folder, tie_word_embeddings=True)
    tiny.write_tokenizer(folder)
    return folder
