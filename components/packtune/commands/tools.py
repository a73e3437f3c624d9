"""What `inspect`, `prepare` and `verify` share: the settings, stages and objective of a recipe."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packtune.commands import entry
from packtune.config import Config, PretrainConfig
from packtune.config.load import implied_recipe, load_config, load_shipped_config
from packtune.data import Stage, Tokenizer, standard_stages
from packtune.errors import ArgumentParser, UserError
from packtune.shipped import find_file, find_shipped, shipped_files


class Recipe(NamedTuple):
    cfg: Config
    stages: Callable[[Config, Tokenizer], Sequence[Stage]]
    objective: Any = None  # or the recipe's `make_objective`; None for cross-entropy


def tool_parser(tool: str, description: str | None, words: str = "[RECIPE] key=value") -> ArgumentParser:
    parser = ArgumentParser(prog=f"packtune {tool}", description=description, allow_abbrev=False)
    parser.add_argument("words", nargs="*", default=[], metavar=words, help="as for `packtune run`")
    parser.add_argument("--config", help="a YAML file, or the name of one that ships")
    return parser


def take_recipe(args: argparse.Namespace) -> str | None:
    """Remove the recipe from the command's words, if the first of them is one."""
    first = next(iter(args.words), "")
    is_shipped = first in [file.stem for file in shipped_files("recipe")] and not Path(first).exists()
    return args.words.pop(0) if is_shipped or (first.endswith(".py") and "=" not in first) else None


def with_recipe(
    recipe: str | None, config: str | None, overrides: Sequence[str], tool: Callable[[Recipe], None]
) -> None:
    """Call `tool` with what `recipe` would run. Without one, the settings tell which shipped one it is."""
    if recipe is None and (implied := implied_recipe(config, overrides)) in ("dpo", "distill"):
        recipe = str(find_shipped(implied, "recipe"))
    if recipe is None:
        cfg = load_shipped_config(config, overrides)
        pretraining = isinstance(cfg, PretrainConfig)
        return tool(Recipe(cfg, lambda cfg, tokenizer: standard_stages(cfg.data, tokenizer, pretraining)))

    def in_place_of_training(main: Any, schema: Any) -> None:
        if "stages" not in (names := main.__globals__):
            raise UserError(f"{recipe} has no function `stages`. Copy a recipe anew with `packtune cp`.")
        objective = names.get("make_objective", names.get("objective"))
        tool(Recipe(load_config(schema, config, overrides), names["stages"], objective))
        sys.exit()

    # It runs as it would to train, so that its stages have the same key in the cache.
    entry.TOOL.set(in_place_of_training)
    entry.run_file(find_file(recipe, "recipe"), [])
    raise UserError(f"{recipe} is not a recipe, which is a Python file that ends by calling run_recipe.")
