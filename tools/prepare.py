"""Tokenize a config's data into the cache, so that a run starts at once. Needs no weights."""

import argparse

from packtune.config_file import load_shipped_config
from packtune.data.load import load_data
from packtune.data.stages import standard_stages
from packtune.data.tokenizer import load_tokenizer
from packtune.launch import friendly_errors
from packtune.model.spec import read_spec


def main() -> None:
    parser = argparse.ArgumentParser(prog="packtune prepare", description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", help="a YAML file, or the name of one that ships")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as for `packtune run`")
    args = parser.parse_intermixed_args()

    cfg = load_shipped_config(args.config, args.overrides)
    cfg.data.max_length = cfg.data.max_length or read_spec(cfg.model.path).context_length
    load_data(cfg.data, standard_stages(cfg.data, load_tokenizer(cfg.tokenizer)), cfg.train.seed)
    print("The data is in the cache, ready to train on.")


if __name__ == "__main__":
    with friendly_errors():
        main()
