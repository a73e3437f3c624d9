"""Check what a config points at, without the network and without reading rows or loading weights."""

from pathlib import Path
from typing import Any

from packtune.config import Config, DistillConfig
from packtune.config.data import MockSource
from packtune.config.model_file import read_generation_config
from packtune.data.files.find import find_files
from packtune.data.shapes.columns import column_map
from packtune.data.store.mock import mock_lengths
from packtune.data.store.sources import megatron_pairs
from packtune.data.tokenizer import NoTokenizer, load_tokenizer
from packtune.errors import UserError
from packtune.hub import is_hub_id
from packtune.model.weights import open_weights
from packtune.training.reporting.loggers import check_loggers
from packtune.training.setup import read_model, read_teacher


def validate(cfg: Any, ranks: int) -> str:
    """Raise what a run of `cfg` would, as far as that is known beforehand. The config checked itself."""
    if not isinstance(cfg, Config):
        return "The config is valid."
    check_loggers(cfg.log)
    if ranks > 1:
        cfg.parallel.require_ranks(ranks)
    if cfg.output_dir and Path(cfg.output_dir).expanduser().is_file():
        raise UserError(f"output_dir {cfg.output_dir} is a file. Name a folder.")

    sources = [*cfg.data.train_sources(), *cfg.data.eval_sources()]
    remote = {source.path for source in sources if source.path.startswith("hf://")}
    teacher = cfg.teacher.path if isinstance(cfg, DistillConfig) else None
    remote |= {path for path in (cfg.model.path, cfg.tokenizer.path, teacher) if path and is_hub_id(path)}
    texts = []
    for source in sources:
        column_map(source)
        if isinstance(source, MockSource):
            mock_lengths(source)
        elif source.path not in remote and not megatron_pairs(find_files(source.path)):
            texts.append(source.path)
    template = cfg.tokenizer.chat_template
    if template and template != "chatml" and not Path(template).expanduser().is_file():
        raise UserError(f"{template}: no such file. Set tokenizer.chat_template to a Jinja file or chatml.")
    if cfg.model.path not in remote:
        architecture = read_model(cfg, device=None)
        read_generation_config(cfg.model.path, architecture.config)
        if cfg.model.init == "pretrained":
            open_weights(architecture, cfg.model.path)
    notes = [f"Not looked up on the hub: {', '.join(sorted(remote))}."] if remote else []
    if cfg.tokenizer.path not in remote:
        tokenizer = load_tokenizer(cfg.tokenizer, cfg.model.path)
        if isinstance(cfg, DistillConfig) and remote.isdisjoint((teacher, cfg.model.path)):
            read_teacher(cfg, tokenizer, architecture)
        if texts and isinstance(tokenizer, NoTokenizer):
            notes.append(f"{cfg.model.path} has no tokenizer, so {texts[0]} must hold ready input_ids.")
    return " ".join(["The config is valid.", *notes])
