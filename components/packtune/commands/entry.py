"""The last line of every recipe: read the command line, tune the process, and run."""

import argparse
import os
import runpy
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from packtune.commands.ranks import run_ranks, tied_to_launcher
from packtune.errors import EXPECTED, ArgumentParser, UserError, error_message
from packtune.launch import tune_process

TOOL: ContextVar[Callable[[Any, type], None]] = ContextVar("tool")  # takes a recipe's `main` and config class
MOST_RANKS = max(64, os.cpu_count() or 1)


def run_recipe[C](main: Callable[[C], None], schema: type[C]) -> None:
    """Call `main` with the `schema` that the command line describes, here or on `--nproc` ranks."""
    from packtune.config.load import load_config

    if tool := TOOL.get(None):
        return tool(main, schema)
    with friendly_errors(), tied_to_launcher():
        args = parse_run_arguments(ArgumentParser(allow_abbrev=False), sys.argv[1:])
        cfg = load_config(schema, args.config, args.overrides)
        if args.validate:
            from packtune.commands.validate import validate

            print(validate(cfg, args.nproc))
        elif args.nproc > 1:
            config = [] if args.config is None else ["--config", args.config]
            run_ranks([sys.executable, sys.argv[0], *config, *args.overrides], args.nproc)
        else:
            tune_process()
            main(cfg)


def run_file(file: Path, argv: list[str]) -> None:
    """Run a recipe or a tool in this process, as `python FILE` would."""
    sys.argv = [str(file), *argv]
    sys.path.insert(0, str(file.resolve().parent))
    runpy.run_path(str(file), run_name="__main__")


def parse_run_arguments(parser: ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.add_argument("--config", help="a YAML file, or the name of one that ships")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="ranks to start, one to a GPU")
    parser.add_argument("--validate", action="store_true", help="check the settings and stop")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in train.epochs=2")
    args, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        raise UserError(
            f"{unknown[0]} is not an option. The options are --config and --nproc; "
            "settings take no dashes, as in optimizer.lr=1e-4."
        )
    if not 1 <= args.nproc <= MOST_RANKS:
        raise UserError(f"--nproc must be 1 or more, and at most {MOST_RANKS}, not {args.nproc}.")
    if args.nproc > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("torchrun has started the ranks already. Leave out --nproc.")
    return args


@contextmanager
def friendly_errors() -> Iterator[None]:
    """Exit with one message on a user's mistake or a refusal by the system. Bugs keep their traceback."""
    try:
        yield
    except BrokenPipeError:  # as under `| head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except EXPECTED as error:
        print(error_message(error), file=sys.stderr)
        sys.exit(1)
    except Exception:  # A bug's message may quote a file too. It is raised again for debuggers.
        sys.excepthook = lambda _type, error, _traceback: print(error_message(error), file=sys.stderr)
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
