"""The checkpoint's tokenizer. Where there is a tokenizer.json, that file decides, and transformers has no say."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Backend

from adamk.checkpoint.files import TOKENIZER_FILES
from adamk.checkpoint.folder import Folder
from adamk.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BATCH = 256
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")

_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_SHIFTED = {byte: 256 + place for place, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}
BYTE_LETTERS = "".join(chr(_SHIFTED.get(byte, byte)) for byte in range(256))
"""How a byte-level vocabulary spells each byte: as itself if it is visible in Latin-1, else from U+0100 on."""


class Tokenizer:
    """Several threads may use one. It encodes in batches, even of one text, as only those calls let go of the GIL."""

    def __init__(
        self,
        backend: Backend,
        names: Mapping[str, str],
        chat_template: str | None,
        label: str,
        folder: Folder | None = None,
        tool_template: str | None = None,
    ) -> None:
        """`names` has the special tokens by their roles, such as `eos_token`.

        Some checkpoints have a second chat template, `tool_template`, for chats with tools.
        """
        backend.no_truncation()  # Trainers leave both in the file.
        backend.no_padding()
        self.backend = backend
        self.names = names
        self.chat_template = chat_template
        self.tool_template = tool_template
        self.label = label
        self.folder = folder
        self.added: Mapping[int, AddedToken] = dict(sorted(backend.get_added_tokens_decoder().items()))
        self.special = frozenset(token for token, added in self.added.items() if added.special)
        self.end_token: int | None = backend.token_to_id(names["eos_token"]) if "eos_token" in names else None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """A text from its start. With `special_tokens`, the tokenizer adds its own, such as one that opens a text."""
        require_unicode(text)
        return list(self.backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids)

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Texts that follow other text, so none gets the space that SentencePiece puts before a first word."""
        batches = (texts[first : first + _BATCH] for first in range(0, len(texts), _BATCH))
        encoded = (self._continuing.encode_batch_fast(batch, add_special_tokens=False) for batch in batches)
        return [encoding.ids for batch in encoded for encoding in batch]

    def decode(self, tokens: Sequence[int]) -> str:
        """A text from its start, without special tokens."""
        return str(self.backend.decode(tokens, skip_special_tokens=True))

    def decode_continuations(self, texts: Sequence[Sequence[int]]) -> list[str]:
        """What each adds to the text before it."""
        word, skipped = self.word, len(self.decode(self.word))
        batches = ([[*word, *text] for text in texts[first : first + _BATCH]] for first in range(0, len(texts), _BATCH))
        return [text[skipped:] for batch in batches for text in self.backend.decode_batch(batch)]

    @cached_property
    def word(self) -> Sequence[int]:
        """Stands for the text before some tokens. It ends on a whole character, and not in a run of byte tokens."""
        return next(([token] for token in range(self.backend.get_vocab_size()) if self._is_word(token)), [])

    @cached_property
    def hides_first_space(self) -> bool:
        """Whether a text's first token loses its leading space, as with SentencePiece."""
        (spaced,) = self.encode_continuations([f" {self.decode(self.word).strip()}"])
        return self.decode_continuations([spaced]) == [f" {self.decode(spaced)}"]

    @cached_property
    def literal(self) -> "Tokenizer":
        """For decoding: every added token, special or not, reads as its own name."""
        return self.showing(self.special)

    def showing(self, tokens: frozenset[int]) -> "Tokenizer":
        """For decoding: these special tokens read as their own names."""
        hidden = self.special - tokens
        backend = self.variant(
            AddedToken(it.content, normalized=False, special=token in hidden) for token, it in self.added.items()
        )
        if self.backend.decoder is not None:
            backend.decoder = self.backend.decoder
        return Tokenizer(backend, {}, None, self.label)

    def is_silent(self, token: int) -> bool:
        """Whether `decode` passes over the token."""
        return token in self.special or self._piece(token) is None

    def is_settled(self, last: int, text: str) -> bool:
        """Whether further tokens can only add to a text that ends with the token `last`."""
        # One bad byte spoils a whole run of SentencePiece's byte tokens.
        return not (text.endswith("\N{REPLACEMENT CHARACTER}") or _BYTE_TOKEN.fullmatch(self._piece(last) or ""))

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for amid others, which may be part of a character. A special one gives its name."""
        piece = self._piece(token) or ""
        if token in self.added:
            return piece.encode()
        if self._is_byte_level:
            return bytes(BYTE_LETTERS.index(letter) for letter in piece if letter in BYTE_LETTERS)
        if _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def variant(self, added: Iterable[AddedToken], first_space: bool = True) -> Backend:
        """An encoder with other added tokens, or with no space before a first word. It shares the vocabulary."""
        shell = Backend(models.BPE())
        for stage in ("normalizer", "pre_tokenizer"):
            if (part := getattr(self.backend, stage)) is not None:
                setattr(shell, stage, part)
        if not first_space:
            shell = Backend.from_str(json.dumps(json.loads(shell.to_str(), object_hook=_without_first_space)))
        shell.model = self.backend.model
        shell.add_tokens(list(added))
        return shell

    def _piece(self, token: int) -> str | None:
        """None for a row of the model's table that the tokenizer does not have."""
        piece: str | None = self.backend.id_to_token(token)
        return piece

    def _is_word(self, token: int) -> bool:
        return token not in self.added and (text := self.decode([token])).isalnum() and self.is_settled(token, text)

    @cached_property
    def _continuing(self) -> Backend:
        return self.variant(self.added.values(), first_space=False)

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self.backend.decoder
        return decoder is not None and decoder.decode([f"a{BYTE_LETTERS[ord(' ')]}b"]) == "a b"


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not valid UTF-8 at character {error.start + 1}.") from None


def load_tokenizer(folder: Folder, config: Mapping[str, Any], hub_id: str | None = None) -> Tokenizer:
    """`config` is the model's."""
    for file in sorted(TOKENIZER_FILES & folder.names):
        with folder.open(file):  # Explains Git LFS pointers and broken links.
            pass
    settings: dict[str, Any] = {}
    for file in ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json"):  # A later one wins.
        settings |= folder.json(file) if file in folder.names else {}
    if "chat_template.jinja" in folder.names:
        settings["chat_template"] = folder.text("chat_template.jinja")
    text = folder.text("tokenizer.json") if "tokenizer.json" in folder.names else None
    try:
        backend, names = _converted(folder, config, hub_id) if text is None else (Backend.from_str(text), {})
        names |= _token_names(backend, settings, config)
        _add_declared_tokens(backend, settings, names.values())
        default, for_tools = _template(settings, "default"), _template(settings, "tool_use")
        return Tokenizer(backend, names, default, hub_id or folder.label, folder, for_tools)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it needs code from the checkpoint, which adamk never runs"
        raise InputError(f"Cannot load the tokenizer in {folder.label}: {reason}. Restore its files.") from None


def _converted(folder: Folder, config: Mapping[str, Any], hub_id: str | None) -> tuple[Backend, dict[str, str]]:
    """From an older format. transformers chooses how by the model's config and, for a few models, by their name."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if "tekken.json" in folder.names:  # AutoTokenizer would hand it to mistral-common, if that is installed.
        wrapper = PreTrainedTokenizerFast.from_pretrained(folder.path, **options)
        special = folder.json("tekken.json")["config"]["default_num_special_tokens"]
        if wrapper.backend_tokenizer.token_to_id(BYTE_LETTERS[0]) != special:  # The bytes follow the special tokens.
            raise ValueError("this version of transformers misnumbers tekken.json, so it needs a tokenizer.json")
    else:
        settings = AutoConfig.for_model(**json.loads(json.dumps({**config, "name_or_path": hub_id or folder.label})))
        wrapper = AutoTokenizer.from_pretrained(folder.path, config=settings, **options)
    if not hasattr(wrapper, "backend_tokenizer"):
        raise ValueError(f"it has no tokenizer.json, and transformers makes none for a {type(wrapper).__name__}")
    return wrapper.backend_tokenizer, {key: it for key, it in wrapper.special_tokens_map.items() if type(it) is str}


def _token_names(backend: Backend, settings: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    names = {}
    for role in ("bos_token", "eos_token"):  # Settings may leave these to the defaults of a class in transformers.
        token = config.get(f"{role}_id")
        if role not in settings and type(token) is int and token in backend.get_added_tokens_decoder():
            names[role] = str(backend.id_to_token(token))
    extra = settings.get("extra_special_tokens")
    for role, given in {**settings, **(extra if isinstance(extra, dict) else {})}.items():
        name = given.get("content") if isinstance(given, dict) else given
        if role.endswith("_token") and isinstance(name, str) and name:
            names[role] = name
    return names


def _add_declared_tokens(backend: Backend, settings: Mapping[str, Any], named: Iterable[str]) -> None:
    """A chat template may use a token that only the settings declare. No token gets another number by this."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, token in sorted((int(key), it) for key, it in (settings.get("added_tokens_decoder") or {}).items()):
        content, own = token["content"], backend.token_to_id(token["content"])
        if content not in known and number == (backend.get_vocab_size() if own is None else own):
            backend.add_tokens([AddedToken(content, **{flag: token[flag] for flag in _FLAGS if flag in token})])
            known.add(content)
    backend.add_special_tokens([name for name in named if name not in known and backend.token_to_id(name) is not None])


def _template(settings: Mapping[str, Any], name: str) -> str | None:
    templates = settings.get("chat_template")
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    template = (templates if isinstance(templates, dict) else {"default": templates}).get(name)
    return str(template) if template else None


def _without_first_space(stage: dict[str, Any]) -> dict[str, Any]:
    match stage.get("type"):
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case "Metaspace":
            return stage | {"prepend_scheme": "never"}
        case "ByteLevel" if "add_prefix_space" in stage:
            return stage | {"add_prefix_space": False}
    return stage
