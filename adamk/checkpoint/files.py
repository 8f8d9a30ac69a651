"""Which of a checkpoint's files hold its weights. The same rules serve a folder and a hub repository."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, Protocol

from adamk.artifact.record import WeightFile
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.headers import StoredTensor, plain_name
from adamk.checkpoint.tensors.multimodal import text_names
from adamk.errors import InputError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5,6})\.safetensors")
_NOT_WEIGHTS = re.compile(r"(adapter_model|optimizer|scheduler|rng_state|training_args).*")
_PICKLED = re.compile(
    r"(pytorch_model|consolidated|model)\b.*\.(bin|pt|pth|ckpt)(\.index\.json)?|pytorch_model_.*\.bin"
)
_FOREIGN = re.compile(r".*\.gguf|tf_model.*\.h5|flax_model.*\.msgpack|.*\.distcp")

VOCABULARIES = frozenset({"tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"})
"""A checkpoint has a tokenizer if it has one of these."""
TOKENIZER_FILES = VOCABULARIES | {
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "merges.txt", "special_tokens_map.json",
    "tokenizer_config.json",
}  # fmt: skip
TEXT_FILES = TOKENIZER_FILES | {"generation_config.json"}
"""With the weights, these decide what a prompt's answer is."""


class Files(Protocol):
    """The top level of a checkpoint."""

    @property
    def label(self) -> str:
        """What messages call it."""

    @property
    def names(self) -> Collection[str]: ...

    def json(self, name: str) -> dict[str, Any]: ...

    def header(self, name: str) -> dict[str, StoredTensor]: ...

    def content(self, tensor: StoredTensor) -> bytes:
        """Of a small one."""

    def hashes(self, names: Sequence[str]) -> dict[str, WeightFile]: ...

    def download(self, names: Iterable[str]) -> Folder:
        """A folder that has these files."""


def choose_weight_files(files: Files) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The safetensors files that make up the model (none if it has no weights), and notes on those passed over."""
    candidates = sorted(
        name
        for name in files.names
        if name.endswith(".safetensors") and not name.startswith(".") and not _NOT_WEIGHTS.fullmatch(name)
    )
    if _SINGLE in files.names:  # Before the index, as in transformers.
        chosen = [_SINGLE]
    elif _INDEX in files.names:
        chosen = _indexed(files)
    elif candidates:
        chosen = _unindexed(files, candidates)
    else:
        refuse_other_formats(files)
        return (), ()

    notes = []
    if unused := [name for name in candidates if name not in chosen]:
        source = f"the files in {_INDEX}" if len(chosen) > 1 and _INDEX in files.names else some(chosen)
        notes.append(f"The weights are read from {source}; {some(unused)} in {files.label} is not used.")
    if "adapter_config.json" in files.names:
        notes.append(f"{files.label} also holds an adapter, which is not applied unless model.adapter names it.")
    return tuple(chosen), tuple(notes)


def stored_tensors(files: Files, names: Sequence[str]) -> dict[str, StoredTensor]:
    """Every tensor of the text model in these files, by its plain name."""
    tensors: dict[str, StoredTensor] = {}
    headers = {file: files.header(file) for file in names}
    own = text_names([plain_name(name) for header in headers.values() for name in header])
    for file, header in headers.items():
        if not header:
            raise InputError(f"{files.label}/{file} holds no tensors. Save the model again, gathered on one process.")
        for stored_name, tensor in header.items():
            if (name := own.get(plain_name(stored_name))) is None:
                continue
            if name in tensors:
                raise InputError(
                    f"{files.label} holds the tensor '{name}' twice, in {tensors[name].file} and in {file}. "
                    "Save the model again into an empty folder."
                )
            tensors[name] = tensor
    return tensors


def refuse_other_formats(files: Files) -> None:
    """Raises if the checkpoint has weights in a form that adamk does not read."""
    if "adapter_config.json" in files.names:
        raise InputError(
            f"{files.label} holds a LoRA or other PEFT adapter (adapter_config.json), not a whole model. Give it as "
            "model.adapter, and its base model as model.source."
        )
    if pickled := sorted(filter(_PICKLED.fullmatch, files.names)):
        raise InputError(
            f"{files.label} has its weights only as {some(pickled)}. That is a pickle, which can run code, so adamk "
            "never opens it. If you trust it, convert it to safetensors: "
            "transformers.AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)."
        )
    if foreign := sorted(filter(_FOREIGN.fullmatch, files.names)):
        raise InputError(
            f"{files.label} has its weights only as {some(foreign)}, which adamk does not read. "
            "Use the model's safetensors checkpoint."
        )


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None


def some(names: Sequence[str], shown: int = 3) -> str:
    """A list of names short enough for a message."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _indexed(files: Files) -> list[str]:
    where = f"{files.label}/{_INDEX}"
    weight_map = files.json(_INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(type(file) is str for file in weight_map.values()):
        raise InputError(f"{where} has no 'weight_map' from tensors to files. Download or save it again.")
    shards = sorted({str(PurePosixPath(file)) for file in weight_map.values()})
    if outside := [shard for shard in shards if "/" in shard]:
        raise InputError(f"{where} names {some(outside)}. Shards must lie beside the index, in the same folder.")
    _require(files, shards)
    return shards


def _unindexed(files: Files, candidates: list[str]) -> list[str]:
    shards = [shard for name in candidates if (shard := _SHARD.fullmatch(name))]
    series = {(shard["stem"], shard["count"]) for shard in shards}
    if len(series) == 1:
        ((stem, count),) = series
        first = min(1, *(int(shard["number"]) for shard in shards))
        names = [f"{stem}-{number:05}-of-{count}.safetensors" for number in range(first, first + int(count))]
        _require(files, names)
        return names
    if len(candidates) > 1:
        raise InputError(
            f"{files.label} holds {some(candidates)}, and no {_INDEX} to say which belong to the model. "
            "Restore the index, or move the other files away."
        )
    return candidates


def _require(files: Files, shards: list[str]) -> None:
    if missing := [shard for shard in shards if shard not in files.names]:
        other_way = f", or remove {_INDEX} to build from config.json alone" if missing == shards else ""
        raise InputError(f"{files.label} lacks the shard {some(missing)}. Finish the download or copy{other_way}.")
