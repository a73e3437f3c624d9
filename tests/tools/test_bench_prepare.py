import json
import runpy
import subprocess
import sys
from itertools import islice

import pytest

from packtune.shipped import ROOT

pytestmark = pytest.mark.slow

BENCH = ROOT / "tools" / "bench" / "prepare.py"


def test_the_benchmark_data_has_no_repeated_rows(tmp_path):
    file = tmp_path / "gsm8k_train.jsonl"
    file.write_text(
        "".join(json.dumps({"question": q, "answer": "#### 4"}) + "\n" for q in ("2+2?", "Legs?"))
    )
    assert len(set(islice(runpy.run_path(str(BENCH))["distinct_problems"](file), 9))) == 9


def test_the_data_path_benchmark_fills_a_row_of_its_table(tiny_model):
    command = [
        sys.executable,
        BENCH.with_name("data_path.py"),
        "Tool",
        "--model",
        tiny_model,
        "--scales",
        "1",
    ]
    *_, header, _, row = subprocess.check_output(command, text=True).splitlines()
    name, *figures = row.strip("|").split("|")
    assert "Tool calls" in name and len(figures) == header.count("|") - 2
    assert all(float(figure.replace(",", "")) >= 0 for figure in figures) and float(figures[0]) > 0


def test_the_scaling_mode_prepares_each_size(tiny_model):
    command = [sys.executable, BENCH, "--model", tiny_model, "--scaling", "10"]
    rows, tokens, *_ = subprocess.check_output(command, text=True).splitlines()[1].split()
    assert rows == "10" and 200 < int(tokens) < 600
