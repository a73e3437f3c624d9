"""Tokenize a config's data into the cache, so that a run starts at once. Needs no weights."""

from packtune.config_file import read_tool_arguments
from packtune.data.load import load_data
from packtune.data.stages import standard_stages
from packtune.data.tokenizer import load_tokenizer
from packtune.launch import friendly_errors
from packtune.model.spec import read_spec


def main() -> None:
    cfg = read_tool_arguments("prepare", __doc__)
    cfg.data.max_length = cfg.data.max_length or read_spec(cfg.model.path).context_length
    load_data(cfg.data, standard_stages(cfg.data, load_tokenizer(cfg.tokenizer)), cfg.train.seed)
    print("The data is in the cache, ready to train on.")


if __name__ == "__main__":
    with friendly_errors():
        main()
