"""A model's tokenizer, with its special tokens and chat template."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path

from packtune.config.data import TokenizerConfig
from packtune.data.chat.answers import ChatSplitter
from packtune.data.chat.template import ChatTemplate
from packtune.data.chat.traits import learn_traits
from packtune.data.tokens import files
from packtune.data.tokens.encoder import Encoder, any_of
from packtune.errors import UserError

# How templates spell their markers, as in <|im_end|> and <end_of_turn>. Tags such as <think> can stay text.
_MARKER = re.compile(r"<[\w▁]*(?:[|\uff5c]|_of_)[\w▁|\uff5c]*>")
_NAME_ONE = "Set tokenizer.chat_template to a Jinja file, or to chatml for the one that ships."
# The part of chatml.jinja that only serving reaches. It decides no token, so the fingerprint leaves it out.
_SERVING_ONLY = re.compile(r"(?s) *\{#- Arguments that come as JSON text.*?as an object: -#\}\n")


class Tokenizer:
    """A vocabulary with its special tokens (by name, such as "eos_token") and chat templates (by name)."""

    def __init__(self, read: files.TokenizerFiles, cfg: TokenizerConfig, new_markers: Sequence[str]) -> None:
        backend, special, templates, settings, _ = self._files = read
        self._backend, self.special, self.templates = backend, special, templates
        self._now, self.options = datetime.fromisoformat(cfg.date), dict(cfg.chat_template_kwargs)
        new = [*new_markers, *(token for token in cfg.special_tokens if backend.token_to_id(token) is None)]
        backend.add_special_tokens([*new_markers, *cfg.special_tokens])
        added, eos = backend.get_added_tokens_decoder(), special["eos_token"]
        ids: dict[str, int] = {token.content: i for i, token in added.items()}
        self.vocab_size: int = backend.get_vocab_size()
        self.new_ids = [ids[token] for token in new]
        self.eos_id, self.bos_id = ids[eos], ids.get(special.get("bos_token", ""))
        self.start_ids = files.start_ids(backend)

        traits, self._no_chats = None, f"The data holds chats, but the tokenizer has no template. {_NAME_ONE}"
        if templates:
            try:
                template = ChatTemplate(templates, special, self._now).with_options(self.options)
                traits = learn_traits(template, ids, eos)
            except UserError as error:  # documents can be trained all the same
                self._no_chats = f"No chat can be trained: {error}. {_NAME_ONE}"
        written = {eos, *(traits.markers if traits else ())}
        sources = "".join([*templates.values(), *(traits.markers if traits else ())])
        template_ids = [i for token, i in ids.items() if token.strip() and token in sources]
        # The user's own tokens get rows and are taught, as the template's are.
        self.template_ids = list(dict.fromkeys([*template_ids, *(ids[each] for each in cfg.special_tokens)]))
        rows = settings.get("vocab_size")
        self.id_limit: int | None = rows and self.rows_needed(rows)  # the model's, which may be larger
        # Found before normalizing, a special token is itself wherever it stands, even straight after a word.
        control = {t.content: t for t in added.values() if t.special or t.content in written}
        backend.add_tokens([files.added_token(t.__getstate__(), normalized=False) for t in control.values()])

        ends = [traits.answer_stop, traits.calls.stop, eos] if traits else [eos]
        self.stop_ids = [ids[token] for token in dict.fromkeys(ends)]  # those that training teaches
        own_stops = [token for token in control if ids[token] in settings.get("stop_ids", ())]
        self.stops = tuple(dict.fromkeys([*ends, *sorted(own_stops)]))
        # In a row's text these stay text. Any other special token is one that the writer means.
        fillers = {special.get(name) for name in ("pad_token", "unk_token")}
        bos, replies = special.get("bos_token", ""), traits.calls.reply_markers if traits else ()
        markers = control.keys() & {*written, *self.stops, *replies, *fillers, bos}
        self.marker_ids = sorted(ids[marker] for marker in markers)
        self.encoder = Encoder(backend, sorted(markers), written)
        # A document that starts with one of these has been through a template.
        self.openers = any_of({*(markers if traits else control)} - {*self.stops, *fillers} | markers & {bos})
        self._splitter = traits and ChatSplitter(template, traits, self.encoder, bos, self.stops)

    @property
    def takes_chats(self) -> bool:
        return bool(self.templates and self._splitter)

    @property
    def splitter(self) -> ChatSplitter:
        if not self._splitter:
            raise UserError(self._no_chats)
        return self._splitter

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, template and settings. Checkpoints store it, so its form is fixed."""
        templates = {name: _SERVING_ONLY.sub("", source) for name, source in self.templates.items()}
        parts = [self.special, templates, self._now.isoformat(), self.id_limit, *filter(None, [self.options])]
        settings = json.dumps(parts, sort_keys=True, default=str)
        return hashlib.sha256((settings + self._backend.to_str()).encode()).hexdigest()

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def rows_needed(self, rows: int) -> int:
        """A model's vocabulary of `rows`, grown for the template's tokens if it lacks only added ones."""
        fits = self._backend.get_vocab_size(with_added_tokens=False) <= rows
        return max(rows, 1 + max(self.template_ids, default=0)) if fits else rows

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with special tokens recognised and none added."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        return str(self._backend.decode([int(i) for i in ids], skip_special_tokens=False))

    def save(self, folder: str | Path) -> None:
        """Write files from which transformers and llama.cpp load the same tokens and templates."""
        files.write_files(Path(folder), self._files, self.stops[0])


class NoTokenizer(Tokenizer):
    """Stands in where a model comes without a tokenizer, which data that is tokens already does not need."""

    def __init__(self, path: str, rows: int | None) -> None:
        self.path, self.id_limit, self.vocab_size, self.fingerprint = path, rows, rows or 0, f"none, {rows}"
        self.templates, self.template_ids, self.new_ids, self.stop_ids = {}, [], [], []
        self.stops, self.marker_ids = (), []

    def rows_needed(self, rows: int) -> int:
        return rows

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(f" {i}" for i in ids)

    def save(self, folder: str | Path) -> None:
        pass


def load_tokenizer(cfg: TokenizerConfig, model_path: str | None = None) -> Tokenizer:
    """Load from a hub id, a folder or a SentencePiece file. No code in them is run.

    If that is the folder at `model_path` and it has none, the result is a `NoTokenizer`.
    """
    if cfg.path is None:
        raise UserError("Set tokenizer.path to a hub id, a folder or a SentencePiece .model file.")
    path = Path(cfg.path).expanduser()
    path = path if path.is_file() else files.tokenizer_folder(cfg.path)
    settings = files.read_settings(path) if path.is_dir() else {}
    is_missing = path.is_dir() and not any(path.glob("tokenizer*"))
    if is_missing and cfg.path == model_path and not cfg.chat_template:
        return NoTokenizer(cfg.path, settings["vocab_size"])
    read = files.read_files(path, settings)
    if "eos_token" not in read.special:
        raise UserError(f"{cfg.path} names no end-of-text token. Add eos_token to its tokenizer_config.json.")

    templates = read.templates
    if cfg.chat_template == "chatml":
        chatml = files.read_text(Path(__file__).parent / "chat" / "chatml.jinja")
        templates = {"default": "{{ bos_token }}" * bool(files.start_ids(read.backend)) + chatml}
    elif cfg.chat_template:
        templates = {"default": files.read_text(Path(cfg.chat_template).expanduser())}
    # A marker that the model's own template writes as text is one that the model has learnt as text.
    known = {token.content for token in read.backend.get_added_tokens_decoder().values()}
    known.update(_MARKER.findall("".join(read.templates.values())))
    new = [m for m in dict.fromkeys(_MARKER.findall("".join(templates.values()))) if m not in known]
    return Tokenizer(read._replace(templates=templates), cfg, new)
