"""Run packtune as a user would: in a process of its own."""

import os
import subprocess
import sys

PACKTUNE = [sys.executable, "-m", "packtune"]


def run(*command, cwd=None, env=None):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


def packtune(*args, **options):
    return run(*PACKTUNE, *args, **options)


def succeeds(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(result):
    """The one message of a command that must fail without a traceback."""
    assert result.returncode != 0
    assert result.stderr.startswith("Error: "), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr
