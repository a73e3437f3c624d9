"""The `packtune` command. It imports little, so that help and listings are instant."""

import ast
import gc
import sys
from pathlib import Path

from packtune.atomic import drafting
from packtune.commands.entry import friendly_errors, parse_run_arguments, run_file
from packtune.errors import ArgumentParser, UserError, printable
from packtune.shipped import ROOT, did_you_mean, find_file, find_shipped, shipped_files, user_path

TOOLS = {"inspect": "inspect_lengths", "eval": "score"}
TOOLS |= {name: name for name in ("prepare", "verify", "export", "generate")}
HELP = """\
usage: packtune COMMAND ...

Fine-tune and pretrain language models on packed, padding-free batches.

commands:
  run RECIPE --config CONFIG [--nproc N] [key=value ...]   train, or resume
  ls                                                       list the recipes and configs that ship
  cp NAME DEST                                             copy one of them, to edit
  validate RECIPE --config CONFIG [key=value ...]          check the settings without training
  inspect [RECIPE] FILE... --tokenizer MODEL [--show N]    show lengths, dropped rows and trained tokens
  prepare [RECIPE] --config CONFIG [key=value ...]         tokenize the data ahead of a run
  verify [RECIPE] --config CONFIG [key=value ...]          compare packed and padded gradients and speed
  export CHECKPOINT DEST                                   turn a checkpoint into a Hugging Face folder
  eval MODEL data.eval=FILE [--json]                       score a model, and list the rows of highest loss
  generate MODEL [--chat FILE] [--prompt TEXT]             stream an answer from a model, a run or an adapter

RECIPE and CONFIG are paths or shipped names. `packtune COMMAND --help` says more. To start:
  packtune run full_sft --config quickstart"""


def main() -> None:
    gc.set_threshold(2000, 10, 100)  # Full collections would add a second to the imports.
    command, *argv = sys.argv[1:] or ["--help"]
    parser = ArgumentParser(prog=f"packtune {command}", allow_abbrev=False)
    with friendly_errors():
        if command in ("run", "validate"):
            run(parser, argv if command == "run" else [*argv, "--validate"])
        elif command == "ls":
            parser.parse_args(argv)
            print_listing()
        elif command == "cp":
            parser.add_argument("name", metavar="NAME", help="a recipe or config from `packtune ls`")
            parser.add_argument("dest", metavar="DEST", help="a new file, or a folder")
            print(printable(f"Wrote {copy(**vars(parser.parse_args(argv)))}"))
        elif command in TOOLS:
            run_file(ROOT / f"tools/{TOOLS[command]}.py", argv)
        elif command in ("-h", "--help", "help"):
            print(HELP)
        elif command == "--version":
            from importlib.metadata import version

            print("packtune", version("packtune"))
        else:
            guess = did_you_mean(command, ["run", "ls", "cp", "validate", *TOOLS])
            raise UserError(f"{command} is not a command.{guess} `packtune --help` lists them.")


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a Python file, or the name of one that ships")
    args = parse_run_arguments(parser, argv)
    if "=" in args.recipe and not Path(args.recipe).exists():
        raise UserError(f"Name the recipe before the settings: {parser.prog} full_sft {args.recipe} ...")
    if args.recipe.endswith(".yaml") or args.recipe in [file.stem for file in shipped_files("config")]:
        raise UserError(f"{args.recipe} is not a recipe. Try: {parser.prog} RECIPE --config {args.recipe}")
    recipe = find_file(args.recipe, "recipe")
    if recipe.suffix != ".py" or b"run_recipe" not in recipe.read_bytes():
        raise UserError(f"{recipe} is not a recipe, which is a Python file that ends by calling run_recipe.")
    if schema := stock_config(recipe):  # then mistakes need not wait for the recipe to import torch
        from packtune import config
        from packtune.config.load import load_config

        load_config(getattr(config, schema), args.config, args.overrides)
    argv.remove(args.recipe)
    run_file(recipe, argv)


def stock_config(recipe: Path) -> str | None:
    """The name of the recipe's config class, if that is one of packtune's. The recipe is not run."""
    tree = ast.parse(recipe.read_bytes(), recipe)
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    names = {alias.name for node in imports if node.module == "packtune.config" for alias in node.names}
    names -= {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    return next((name for name in names if f"run_recipe(main, {name})" in ast.unparse(tree)), None)


def print_listing() -> None:
    for kind in ("recipe", "config"):
        print(f"{kind}s:")
        for file in shipped_files(kind):
            print(f"  {file.stem:<18}", file.read_text(encoding="utf-8").partition("\n")[0].strip('#" '))


def copy(name: str, dest: str) -> Path:
    source, target = find_shipped(name, "recipe", "config"), Path(user_path(dest)).expanduser()
    if target.is_dir() or dest.endswith("/"):
        target /= source.name
    if target.exists():
        raise UserError(f"{target} exists. Choose another name, or remove it first.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with drafting(target) as draft:
        draft.write_bytes(source.read_bytes())
    return target
