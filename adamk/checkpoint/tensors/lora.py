"""A PEFT LoRA adapter, and what it does to each of a checkpoint's tensors.

An artifact always holds its adapter's files, so a host needs only the base model. They are merged as that loads.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from io import BufferedReader
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Blob, Content, OnDisk
from adamk.artifact.manifest import ADAPTER
from adamk.artifact.record import WeightFile
from adamk.checkpoint.files import TEXT_FILES, TOKENIZER_FILES, VOCABULARIES, Files, is_hub_id, some
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.quantisation.matrices import StoredMatrix, StoredStack
from adamk.checkpoint.quantisation.settings import Settings
from adamk.checkpoint.tensors.accounting import Stored, same_values
from adamk.checkpoint.tensors.expert_layouts import stacks_of, stored_names
from adamk.checkpoint.tensors.headers import FLOATS, StoredTensor, plain_name
from adamk.checkpoint.tensors.lora_settings import MERGE_WITH_PEFT, LoraSettings
from adamk.checkpoint.tensors.multimodal import text_names
from adamk.errors import InputError
from adamk.graph import PACKED_COPY, Graph
from adamk.graph.quantised import HEAD

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
NEEDS_16_BITS = (
    "model.adapter cannot be merged into weights that are quantised already. Use the base model's 16-bit checkpoint, "
    "and set model.quantization to round the merged weights."
)

_NAME = re.compile(r"base_model\.model\.(.+?)\.((?:lora_|base_layer\.).*|weight|bias)")
_ROLES = {
    "weight": ("weight", "whole"), "base_layer.weight": ("weight", "whole"),
    "bias": ("bias", "whole"), "base_layer.bias": ("bias", "whole"),
    "lora_A.weight": ("weight", "a"), "lora_B.weight": ("weight", "b"), "lora_B.bias": ("bias", "b"),
    "lora_embedding_A": ("weight", "a"), "lora_embedding_B": ("weight", "b"),
    "lora_magnitude_vector": ("weight", "magnitude"), "lora_magnitude_vector.weight": ("weight", "magnitude"),
}  # fmt: skip
"""By the end of a tensor's name: the module's tensor that it changes, and its field in the `Change`."""
_ONE_ADAPTER = "Use the settings and the tensors of one and the same adapter."


@dataclass(frozen=True)
class Change:
    """`whole` replaces the tensor, and then `scale * b @ a` is added. A bias has no `a`."""

    module: str
    """As the adapter names it."""
    whole: StoredTensor | None = None
    a: StoredTensor | None = None
    b: StoredTensor | None = None
    magnitude: StoredTensor | None = None
    """DoRA's: the length that each row is given last."""
    scale: float = 1.0
    transposed: bool = False
    """An embedding's product is."""


@dataclass(frozen=True)
class AdaptedTensor(StoredTensor):
    """A checkpoint's tensor, or some of its rows, to be changed once it is read."""

    change: Change
    adapter: Folder
    start: int
    """The whole tensor's offset."""

    @property
    def rows(self) -> slice:
        first = (self.offset - self.start) // (self.size // self.shape[0])
        return slice(first, first + self.shape[0])


@dataclass(frozen=True)
class Adapter:
    files: Files
    settings: LoraSettings
    changes: Mapping[str, Change]
    """By the name of the text model's tensor."""
    hub_id: str | None = None
    revision: str | None = None

    def hashes(self) -> Mapping[str, WeightFile]:
        """Of the files that go into an artifact. Trainers save the tokenizer that they used beside an adapter."""
        return self.files.hashes([SETTINGS, TENSORS, *sorted(TEXT_FILES.intersection(self.files.names))])

    def contents(self) -> dict[str, Content]:
        """By path in the artifact. This is where tensors from the hub are downloaded."""
        folder = self.files.download(hashes := self.hashes())
        blobs = {name: Blob(f"sha256:{file.sha256}", file.size) for name, file in hashes.items()}
        return {f"{ADAPTER}/{name}": OnDisk(folder.path / name, blob) for name, blob in blobs.items()}

    def notes(self, hub_id: str | None, revision: str | None) -> list[str]:
        """The arguments are the model's. Names differ between mirrors, so another is no error."""
        base, commit = (self.settings.settings.get(key, str, "") for key in ("base_model_name_or_path", "revision"))
        notes = []
        if hub_id and is_hub_id(base) and base.lower() != hub_id.lower():
            notes.append(f"The adapter was trained on {base}, and is merged into {hub_id}. Those must be one model.")
        elif hub_id and commit and commit != "main" and not (revision or "").startswith(commit):
            notes.append(f"The adapter was trained on revision {commit} of its model. model.revision chooses that.")
        if own := sorted(TEXT_FILES.intersection(self.files.names)):
            notes.append(f"The adapter's {some(own)} take the place of the model's.")
        return notes

    def fitted(self, graph: Graph) -> dict[str, tuple[Change | None, ...]]:
        """For each of the graph's tensors, its change, or its experts' changes. Raises unless all have a place."""
        changes, label = self._without_tied_head(graph), self.files.label
        names, stacks, found = stored_names(graph, changes), stacks_of(graph), {}
        unused = set(changes)
        for name, shape in graph.tensors().items():
            sources = names.get(name, [name.removesuffix(PACKED_COPY)])
            unused.difference_update(sources)
            found[name] = tuple(map(changes.get, sources))
            for change in filter(None, found[name]):
                _check_shapes(change, shape[name in stacks :], label)
        if unused:
            raise InputError(
                f"The adapter {label} changes {some(sorted(unused))}, which the model does not have. "
                "Set model.source to the model that it was trained on."
            )
        return found

    def applied(self, graph: Graph, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        """`stored` is from `find_tensors`. The adapter must be in a folder."""
        fitted, folder = self.fitted(graph), self.files.download(())

        def adapted(tensor: StoredTensor | StoredMatrix, change: Change | None) -> StoredTensor:
            if isinstance(tensor, StoredMatrix):
                raise InputError(NEEDS_16_BITS)
            if change is None:
                return tensor
            return AdaptedTensor(**asdict(tensor), change=change, adapter=folder, start=tensor.offset)

        return {
            name: StoredStack(tuple(map(adapted, it.experts, fitted[name])))
            if isinstance(it, StoredStack)
            else adapted(it, *fitted[name])
            for name, it in stored.items()
        }

    def _without_tied_head(self, graph: Graph) -> dict[str, Change]:
        changes, name = dict(self.changes), graph.prologue[0].weights[0].name
        if HEAD in graph.tensors() or not changes.keys() & {HEAD, name}:
            return changes
        match changes.pop(HEAD, None), changes.get(name):
            case Change(whole=StoredTensor() as head, b=None), Change(whole=StoredTensor() as table, b=None):
                if same_values(head, table, self.files):
                    return changes
        raise InputError(
            f"The adapter {self.files.label} changes the embedding or the head apart from the other "
            "('target_modules' or 'modules_to_save'), but the model ties the two. Untie them in the base model: store "
            f"'{HEAD}' as a copy of '{name}', and set 'tie_word_embeddings' to false."
        )


def open_adapter(source: str, revision: str | None) -> Adapter:
    """Reads settings and the header, never the tensors."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return read_adapter(Folder(path))
    if not is_hub_id(source) or os.path.isdir(path.parent):
        raise InputError(f"model.adapter: the folder {path} does not exist. Give a folder, or a hub id as OWNER/NAME.")

    from adamk.checkpoint.hub import open_repository  # The hub's client takes a quarter of a second to import.

    repository = open_repository(source, revision, SETTINGS)
    return replace(read_adapter(repository), hub_id=source, revision=repository.commit)


def adapter_of(artifact: Artifact) -> Adapter | None:
    if not artifact.record.deployment.model.adapter:
        return None
    folder = Folder(artifact.path / ADAPTER)
    return read_adapter(Layered(folder.path, dict.fromkeys(artifact.adapter_files, folder)))


def read_adapter(files: Files) -> Adapter:
    if SETTINGS not in files.names:
        inner = sorted(str(it.parent) for it in files.path.glob(f"*/{SETTINGS}")) if isinstance(files, Folder) else []
        advice = f"Did you mean {some(inner)}?" if inner else "Give the folder that peft's save_pretrained wrote."
        raise InputError(f"model.adapter: {files.label} has no {SETTINGS}. {advice}")
    settings = LoraSettings(Settings(files.json(SETTINGS), f"{files.label}/{SETTINGS}"))
    settings.check()
    if TENSORS not in files.names:
        pickled = " adamk never opens adapter_model.bin, since a pickle can run code." * (
            "adapter_model.bin" in files.names
        )
        raise InputError(f"{files.label} has no {TENSORS}.{pickled} Save the adapter with peft's save_pretrained.")
    if not (changes := _changes(files, settings)):
        raise InputError(f"{files.label}/{TENSORS} changes no weight of the text model. Leave model.adapter out.")
    return Adapter(files, settings, changes)


def _changes(files: Files, settings: LoraSettings) -> dict[str, Change]:
    where, changes = f"{files.label}/{TENSORS}", dict[str, Change]()
    for name, tensor in files.header(TENSORS).items():
        parts = _NAME.fullmatch(plain_name(name))
        if not parts or parts[2] not in _ROLES or tensor.dtype not in FLOATS or not tensor.size:
            raise InputError(
                f"{where} holds '{name}' as {tensor.dtype} {list(tensor.shape)}, which is no part of a LoRA adapter "
                f"as peft saves it. {MERGE_WITH_PEFT}"
            )
        (module, ending), (target, role) = parts.groups(), _ROLES[parts[2]]
        fields = {role: tensor} | ({"transposed": True} if "embedding" in ending else {})
        changes[f"{module}.{target}"] = replace(changes.get(f"{module}.{target}", Change(module)), **fields)  # type: ignore[arg-type]
    for name, change in changes.items():
        if change.a or change.b or change.magnitude:
            _check_parts(changes, change.module, settings, where)
            changes[name] = replace(change, scale=settings.scale(change.module))
    return {own: changes[name] for name, own in text_names(changes).items()}


def _check_parts(changes: Mapping[str, Change], module: str, settings: LoraSettings, where: str) -> None:
    settings.require_target(module)
    matrix, bias = (changes.get(f"{module}.{it}", Change(module)) for it in ("weight", "bias"))
    if not (matrix.a and matrix.b):
        raise InputError(f"{where} has only one of lora_A and lora_B for '{module}'. Save the adapter again.")
    for key, part in (("use_dora", matrix.magnitude), ("lora_bias", bias.b)):
        if settings.flag(key) != bool(part):
            has = "has" if part else "lacks"
            raise settings.settings.error(key, f"But '{module}' {has} the tensor for that. {_ONE_ADAPTER}")
    if matrix.magnitude and matrix.transposed:
        raise settings.settings.error("use_dora", f"adamk does not merge that into an embedding. {MERGE_WITH_PEFT}")
    if matrix.a.shape[:1] != (rank := settings.rank(module),) or matrix.b.shape[1:] != (rank,):
        raise InputError(
            f"{where} has lora_A of '{module}' in the shape {list(matrix.a.shape)} and lora_B in "
            f"{list(matrix.b.shape)}, but 'r' and 'rank_pattern' give it the rank {rank}. {_ONE_ADAPTER}"
        )


def _check_shapes(change: Change, shape: tuple[int, ...], label: str) -> None:
    given = [change.whole.shape] if change.whole else []
    if change.b:
        product = (*change.b.shape[:1], *change.a.shape[1:]) if change.a else change.b.shape
        given.append(product[::-1] if change.transposed else product)
    given += [(*change.magnitude.shape, *shape[1:])] if change.magnitude else []
    if wrong := [it for it in given if it != shape]:
        raise InputError(
            f"The adapter {label} is for '{change.module}' in the shape {list(wrong[0])}, but the model's is "
            f"{list(shape)}. Set model.source to the model that it was trained on. An adapter that adds tokens needs "
            "a base model that was saved with as many."
        )


@dataclass(frozen=True)
class Layered(Folder):
    """Files from several folders as one."""

    places: Mapping[str, Folder]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.places)

    @contextmanager
    def open(self, name: str) -> Iterator[BufferedReader]:
        with self.places[name].open(name) as stream:
            yield stream


def text_folder(model: Folder | None, adapter: Adapter) -> Folder:
    """The tokenizer, the chat template and the sampling defaults: the adapter's where it has them."""
    names = TEXT_FILES.intersection(adapter.files.names)
    own, hidden = adapter.files.download(names), _replaced(adapter.files, names)
    borrowed = dict.fromkeys((TEXT_FILES & model.names).difference(hidden), model) if model else {}
    path = model.path if model and VOCABULARIES.isdisjoint(names) else own.path
    return Layered(path, borrowed | dict.fromkeys(names, own))


def _replaced(files: Files, names: Collection[str]) -> Collection[str]:
    """The model's files that would mix with those of the adapter, or win over them."""
    if not VOCABULARIES.isdisjoint(names):
        return TOKENIZER_FILES
    has_template = "tokenizer_config.json" in names and "chat_template" in files.json("tokenizer_config.json")
    return ["chat_template.jinja"] * has_template
