"""Read a run's model and data, and refuse what cannot work, before any weight is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from packtune.config import Config, DistillConfig, DpoConfig
from packtune.config.adapter_file import read_adapter_config
from packtune.config.data import TokenizerConfig
from packtune.config.model import LoraConfig
from packtune.config.model_file import stated_context
from packtune.data import Stage, Tokenizer, load_data, load_tokenizer
from packtune.data.store.dataset import Dataset
from packtune.data.tokenizer import NoTokenizer
from packtune.errors import UserError
from packtune.kernels.device import has_compiler
from packtune.model import Architecture, read_architecture, scheduling_cost
from packtune.model.architecture import freeze
from packtune.model.lora import adapted_matrices, adapted_tables
from packtune.model.lora.peft import trained_tokens
from packtune.model.weights import open_weights
from packtune.model.weights.quantized import quantized_matrices
from packtune.model.weights.vocabulary import grow_vocabulary, untrained_tokens
from packtune.packing import count_steps
from packtune.packing.prefixes import shared_lengths
from packtune.training.ranks.world import World
from packtune.training.reporting.loggers import check_loggers

Stages = Callable[[Config, Tokenizer], Sequence[Stage]]  # a recipe's `stages`


class Teacher(NamedTuple):
    architecture: Architecture
    frozen: LoraConfig


@dataclass(frozen=True)
class Setup:
    cfg: Config  # as it was read, but with data.max_length filled in
    world: World
    architecture: Architecture
    tokenizer: Tokenizer
    data: Dataset
    eval_data: Dataset | None
    teacher: Teacher | None = field(default=None, kw_only=True)

    @property
    def lora(self) -> LoraConfig | None:
        return self.cfg.adapters

    @property
    def has_pairs(self) -> bool:
        return isinstance(self.cfg, DpoConfig)

    def longest_piece(self) -> tuple[int, bool]:
        """The most tokens that are computed together in training, and whether ranks can split them."""
        data, batch = self.data, self.cfg.batch
        if not self.has_pairs:
            return data.longest_sample, batch.packing and self.world.stages == 1
        pairs = [data[row].samples for row in data.row_tokens.argsort()[-100:]]  # the likeliest
        shares = batch.packing and batch.share_prefixes
        sizes = [sum(len(ids) for ids, _ in pair) - shares * sum(shared_lengths(pair)) for pair in pairs]
        return max(data.longest_sample, *sizes), False

    @property
    def longest_sample(self) -> int:
        return max(data.longest_sample for data in (self.data, self.eval_data) if data)

    def template_options(self) -> dict[str, Any]:
        """The chat_template_kwargs with which most rows are trained, and so the model is to be prompted."""
        tallies = [source.tally for source in self.data.sources]
        shares = np.array(self.data.weights or [tally.kept for tally in tallies])
        largest = self.cfg.data.train_sources()[int(shares.argmax())]
        options = self.cfg.tokenizer.chat_template_kwargs | largest.chat_template_kwargs
        reasoning = np.average([each.reasoning / max(each.kept, 1) for each in tallies], weights=shares)
        if reasoning > 0.5 and self.tokenizer.takes_chats:
            return self.tokenizer.splitter.thinking_on(options) or {}
        return options

    def count_steps(self) -> int:
        return self.cfg.train.steps or count_steps(self.data, self.cfg.batch, self.cfg.train.epochs)

    @property
    def adapter_tokens(self) -> list[int]:
        return _adapter_tokens(self.cfg)

    def untrained_tokens(self) -> list[int]:
        """The chat template's and the user's tokens that the base model has yet to learn."""
        if self.cfg.model.init == "random" or not self.cfg.teaches_tokens:
            return []
        architecture, weights = self.architecture, open_weights(self.architecture, self.cfg.model.path)
        tokens = sorted(
            {*untrained_tokens(architecture, weights, self.tokenizer, self.data), *self.adapter_tokens}
        )
        need = f"The model has yet to learn {self.tokenizer.decode(tokens)}"
        if tokens and architecture.frozen & architecture.tables:
            raise UserError(f"{need}, so its embedding and head cannot be frozen. Narrow train.freeze.")
        if tokens and self.lora and adapted_tables(self.lora, architecture):
            raise UserError(
                f"{need}. Those rows are trained whole, and peft cannot hold that beside an adapter on the "
                "same table. Take embed_tokens and lm_head out of lora.target_modules."
            )
        return tokens


def _adapter_tokens(cfg: Config) -> list[int]:
    """Those whose rows `lora.adapter` has trained."""
    folder = cfg.adapters and cfg.adapters.adapter
    return trained_tokens(read_adapter_config(folder)) if folder else []


def read_model(cfg: Config, device: torch.device | None) -> Architecture:
    """The model's architecture, once it is known to work with these settings, on this `device` or on any."""
    check_loggers(cfg.log)
    architecture = freeze(read_architecture(cfg.model.path), cfg.train.freeze)
    if device and cfg.train.compile and not has_compiler(device):
        raise UserError(
            "train.compile needs a compiler and Python's headers, and on a GPU Triton. Install g++ (or set "
            "CXX) and python3-dev, or unset train.compile."
        )
    if cfg.adapters:
        adapted_matrices(cfg.adapters, architecture)
    unused = dict(architecture.network.named_parameters()).keys() - architecture.shapes.keys()
    if cfg.model.init == "random" and unused:
        raise UserError(
            f"model.init=random would leave {min(unused)} unset, since text does not pass through it. "
            "Give a folder whose config.json is that of the text model alone."
        )
    if cfg.train.float8:
        _check_float8(architecture, device)
    if cfg.log.samples and cfg.parallel.stages > 1:
        raise UserError("A pipeline cannot generate. Unset log.samples, and use packtune generate.")
    if cfg.train.qat:
        quantized_matrices(architecture)
    has_held_out = cfg.data.eval or cfg.data.eval_share or (cfg.data.split and cfg.data.split[1])
    if (cfg.train.patience or cfg.log.samples) and not has_held_out:
        key = "train.patience" if cfg.train.patience else "log.samples"
        raise UserError(f"{key} needs held-out rows. Set data.eval or data.eval_share.")
    return architecture


def _check_float8(architecture: Architecture, device: torch.device | None) -> None:
    if architecture.experts:
        raise UserError("float8 does not cover the experts of a mixture of experts. Unset train.float8.")
    if odd := [n for matrix in architecture.matrices for n in (matrix.inputs, matrix.outputs) if n % 16]:
        raise UserError(f"float8 needs sizes that 16 divides; the model has {odd[0]}. Unset train.float8.")
    if device and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError("This GPU has no float8, which needs compute capability 8.9. Unset train.float8.")


def read_teacher(cfg: DistillConfig, tokenizer: Tokenizer, student: Architecture) -> Teacher:
    """The teacher, once its weights are known to be there, and its token ids to mean the student's."""
    path = cfg.teacher.path
    teacher, theirs = read_architecture(path), load_tokenizer(TokenizerConfig(path), path)
    open_weights(teacher, path)
    fault = f"it has {teacher.vocab_size:,} tokens, and the student {student.vocab_size:,}"
    if isinstance(tokenizer, NoTokenizer) or isinstance(theirs, NoTokenizer):
        fits = teacher.vocab_size == student.vocab_size
    elif apart := (vocabulary := tokenizer.vocabulary()).items() ^ theirs.vocabulary().items():
        token, number = min(apart, key=lambda item: item[::-1])
        fits, fault = False, f"only one of the two tokenizers has {token!r} as token {number}"
    else:  # Either head may be padded beyond the tokenizer's tokens.
        fits = teacher.vocab_size >= min(student.vocab_size, len(vocabulary))
    if not fits:
        raise UserError(
            f"The teacher, {path}, does not have the student's vocabulary: {fault}. "
            "Set teacher.path to a model with the same tokenizer."
        )
    return Teacher(teacher, cfg.teacher.frozen)


def set_up(
    cfg: Config, stages: Stages, architecture: Architecture, world: World, split_by_position: bool = False
) -> Setup:
    """Load the tokenizer, and prepare the data or find it in the cache."""
    cfg = cfg.for_context(stated_context(architecture.config))
    tokenizer = load_tokenizer(cfg.tokenizer, cfg.model.path)
    rows = max([tokenizer.rows_needed(architecture.vocab_size), *(i + 1 for i in _adapter_tokens(cfg))])
    architecture = grow_vocabulary(architecture, rows)
    teacher = read_teacher(cfg, tokenizer, architecture) if isinstance(cfg, DistillConfig) else None
    options: dict[str, Any] = {"vocab_size": architecture.vocab_size, "split_by_position": split_by_position}
    datasets = load_data(cfg.data, stages(cfg, tokenizer), cfg.train.seed, not world.is_main, **options)
    setup = Setup(cfg, world, architecture, tokenizer, *datasets, teacher=teacher)
    for name, model in (("This model", architecture), ("The teacher", teacher and teacher.architecture)):
        if model and (most := model.longest_sample) and setup.longest_sample > most:
            raise UserError(
                f"{name} can take samples of up to {most:,} tokens, and the data has one of "
                f"{setup.longest_sample:,}. Set data.max_length={most}."
            )
    if teacher and not scheduling_cost(teacher.architecture, setup.longest_sample).can_share:
        return replace(setup, cfg=replace(cfg, batch=replace(cfg.batch, share_prefixes=False)))
    return setup
