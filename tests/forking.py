"""Have this process start Python by forking, which spares each child seconds of imports."""

import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import torch


def run_as_python(arguments):
    """What `python ARGUMENTS` does once it has started."""
    first, *rest = (str(word) for word in arguments if word != "-u")
    if first in ("-m", "-uPm"):
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")


def _in_place_of_exec(arguments, env):
    os.closerange(3, 2**12)  # Popen waits for one of these to close.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(env or {})
    torch.set_num_threads(1)  # This also replaces a thread pool that the fork has lost.
    status = 1
    try:
        run_as_python(arguments)
        status = 0
    except SystemExit as end:
        status = end.code or 0
        if isinstance(status, str):
            status = print(status, file=sys.stderr) or 1
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def start_python_by_forking():
    def start(self, args, *others, **options):
        if args[0] == sys.executable:
            sys.stdout.flush()
            options["preexec_fn"] = partial(_in_place_of_exec, args[1:], options.get("env"))
        as_usual(self, args, *others, **options)

    as_usual, subprocess.Popen.__init__ = subprocess.Popen.__init__, start
