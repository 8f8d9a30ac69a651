"""What a build knows about its model: a preset's architecture, a folder, or a repository on the hub."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from adamk.artifact.engines import WRAPPER
from adamk.artifact.record import WeightFile
from adamk.checkpoint.config import canonical_config, declared_dtype, end_tokens
from adamk.checkpoint.files import (
    TEXT_FILES,
    VOCABULARIES,
    Files,
    choose_weight_files,
    is_hub_id,
    refuse_other_formats,
    some,
    stored_tensors,
)
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.heads import HEAD_KEY, head_kind, head_of, match_head, read_head
from adamk.checkpoint.quantisation.matrices import SCALE, one_storage, take_matrices
from adamk.checkpoint.quantisation.methods import UnreadMethod, scheme_of
from adamk.checkpoint.quantisation.settings import KEY, Scheme, Storage, settings_in, settings_in_config
from adamk.checkpoint.requested import requested_formats
from adamk.checkpoint.tensors.accounting import match_tensors, refuse_packed
from adamk.checkpoint.tensors.cache_scales import cache_scales
from adamk.checkpoint.tensors.expert_layouts import cut_stored, routers_of, stored_names, unfused
from adamk.checkpoint.tensors.headers import FLOATS, StoredTensor
from adamk.checkpoint.tensors.lora import NEEDS_16_BITS, Adapter, open_adapter, text_folder
from adamk.errors import InputError, listed
from adamk.graph import Graph, Op
from adamk.graph.heads import DraftHead
from adamk.graph.quantised import HEAD, linears, with_formats
from adamk.spec import ADAPTER_FOLDER, DType, ModelSpec

_ANY_POSITIONS = 1 << 20
"""For plain Mamba-2, which has no positions."""
_TORCH_NAMES: Mapping[DType, str] = {"fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]
    """config.json in canonical form. Its `dtype` is the one to run in. It has all the settings for quantisation."""
    dtype: DType
    end_tokens: tuple[int, ...] = ()
    """From config.json and generation_config.json, ascending."""
    notes: tuple[str, ...] = ()
    folder: Path | None = None
    hub_id: str | None = None
    revision: str | None = None
    """For a checkpoint read from the hub, the commit."""
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict, repr=False)
    """Empty without weights."""
    source: Files | None = field(default=None, repr=False)
    """None for a preset."""
    asked: ModelSpec = field(default=ModelSpec("model"), repr=False)
    """What the operator wrote."""
    scheme: Scheme | None = field(default=None, repr=False, compare=False)
    """None unless the checkpoint is quantised."""
    lm_head: tuple[Op, ...] = field(default=(), repr=False)
    """For a draft head that has none of its own, the ops after its model's last norm."""
    adapter: Adapter | None = field(default=None, repr=False)

    @property
    def head(self) -> DraftHead | None:
        return head_of(self.config)

    @property
    def architecture(self) -> dict[str, Any]:
        """The config of the 16-bit model, or of a draft head's trunk."""
        return {key: value for key, value in self.config.items() if key not in (KEY, HEAD_KEY)}

    @property
    def max_positions(self) -> int:
        """The longest context that the model was made for; 2048 where config.json does not say."""
        unstated = _ANY_POSITIONS if self.config.get("model_type") == "mamba2" else 2048
        positions: int = self.config.get("max_position_embeddings", unstated)
        rope = self.config.get("rope_parameters", {})
        if rope.get("rope_type") in ("yarn", "linear") and rope.get("factor"):
            # These stretch the context, and their users often leave max_position_embeddings as it was.
            stretched = rope["factor"] * (rope.get("original_max_position_embeddings") or positions)
            return max(positions, int(stretched))
        return positions

    def weight_files(self) -> Mapping[str, WeightFile]:
        """The hashes of the files that hold the tensors. Unchanged files are not read again."""
        names = sorted({tensor.file for tensor in self.tensors.values()})
        return self.source.hashes(names) if self.source else {}

    def text_files(self) -> Mapping[str, WeightFile] | None:
        """The hashes of the tokenizer's files and the sampling defaults. None where the weights have none either."""
        if not (self.source and self.tensors):
            return None
        return self.source.hashes(sorted(TEXT_FILES.intersection(self.source.names)))

    def settled(self) -> ModelSpec:
        """As an artifact records it. A folder leaves no path: its config and its weights' hashes stand for it."""
        model = replace(self.asked, source=self.hub_id, revision=self.revision, dtype=self.dtype, architecture=None)
        if self.adapter:
            return replace(model, adapter=self.adapter.hub_id or ADAPTER_FOLDER, adapter_revision=self.adapter.revision)
        return model

    def text_folder(self) -> Folder | None:
        """With the tokenizer that the artifact's digest covers. None if it covers none."""
        names = self.text_files()
        own = self.source.download(names) if self.source and names is not None else None
        folder = text_folder(own, self.adapter) if self.adapter else own
        return folder if folder and VOCABULARIES & folder.names else None

    def quantised(self, graph: Graph) -> Graph:
        """The captured graph with the formats that the checkpoint has, and those that the operator asks for."""
        stored = self._storages(graph, self.scheme) if self.scheme else {}
        formats = requested_formats(graph, self.asked, {name: storage.form for name, storage in stored.items()})
        if self.asked.cache_quantization:
            if graph.caches_latents:
                raise InputError(
                    "model.cache_quantization does not work with latent attention, whose cache has only a 16-bit form. "
                    "Set it to none."
                )
            graph = graph.with_cache_scales(*cache_scales(graph.layers, self.tensors, self.source))
        return with_formats(graph, formats, [name for name in stored if stored[name].ordered], untie=HEAD in stored)

    def with_settings(self, settings: Mapping[str, Any], where: str) -> "Checkpoint":
        """With a checkpoint's settings for quantisation, if it has any."""
        if not settings:
            return self
        scheme, config = scheme_of(settings, self.dtype, where), dict(sorted({**self.config, KEY: settings}.items()))
        return replace(self, config=config, scheme=scheme, notes=self.notes + scheme.notes)

    def account_for(self, graph: Graph) -> None:
        """Raises InputError if a tensor is missing, left over or misshapen. Without weights, there is none to check."""
        if self.adapter and self.scheme:
            raise InputError(NEEDS_16_BITS)
        if self.adapter:
            self.adapter.fitted(graph)
        if self.source and self.tensors and self.head:
            match_head(self.head, graph, self.tensors, self.source.label)
        elif self.source and self.tensors:
            match_tensors(graph, self.tensors, self.source, self.scheme)

    def _storages(self, graph: Graph, scheme: Scheme) -> dict[str, Storage]:
        """Of the packed matrices. Without weights, the settings alone say which those are."""
        own = [name for name, _, _ in linears(graph)]
        if self.source and self.tensors:
            label = self.source.label
            tensors = unfused(graph, self.tensors, label, cut_stored)
            names = stored_names(graph, tensors)
            matrices = take_matrices(graph, scheme, tensors, label)
            stored = {name: replace(matrix.storage, form=matrix.form) for name, matrix in matrices.items()}
            own += routers_of(graph)  # Only here: most tools leave them in 16 bits, and do not say so.
        else:
            label, names = "config.json", stored_names(graph, [json.dumps(self.config[KEY])])
            sources = (source for name in own for source in names.get(name, [name]))
            stored = {source: it for source in sources if (it := scheme.storage_of(source.removesuffix(".weight")))}
        found = {
            name: one_storage({it: stored.get(it) for it in names[name]}, label) if name in names else stored.get(name)
            for name in own
        }
        return {name: storage for name, storage in found.items() if storage}


def open_checkpoint(model: ModelSpec, drafts_for: Checkpoint | None = None) -> Checkpoint:
    """Reads settings and headers, never weights. Only as a draft for another model may it be a draft head."""
    checkpoint = replace(_open(model, drafts_for), asked=model)
    if not model.adapter:
        return checkpoint
    adapter = open_adapter(model.adapter, model.adapter_revision)
    ends = tuple(sorted({*checkpoint.end_tokens, *end_tokens_in(adapter.files, ["generation_config.json"])}))
    notes = (*checkpoint.notes, *adapter.notes(checkpoint.hub_id, checkpoint.revision))
    return replace(checkpoint, adapter=adapter, end_tokens=ends, notes=notes)


def _open(model: ModelSpec, drafts_for: Checkpoint | None) -> Checkpoint:
    if model.architecture is not None:
        where = f"The preset {model.name}"
        preset = _describe(model.architecture, where, {}, model.dtype)
        preset = preset.with_settings(settings_in_config(model.architecture), where)
        # The config makes a folder's path absolute, so what lies in the working folder cannot reach the digest.
        if not model.source or is_hub_id(model.source):
            return replace(preset, hub_id=model.source, revision=model.revision)
        if not os.path.isdir(folder := Path(os.path.expanduser(model.source))):
            raise InputError(_no_such_folder(model.source))
        return replace(preset, folder=folder.resolve())  # Its weights are checked when they load.
    if not model.source:
        raise InputError(f"The model {model.name} has no source. Set model.source to a folder or a hub id.")

    path = Path(os.path.expanduser(model.source))
    if os.path.exists(path):
        local = _read(Folder(path), model.dtype, drafts_for)
        ignored = (f"model.revision is ignored, as {path} is a folder.",) if model.revision else ()
        return replace(local, folder=path.resolve(), notes=local.notes + ignored)
    if not is_hub_id(model.source) or os.path.isdir(path.parent):
        raise InputError(_no_such_folder(model.source))

    from adamk.checkpoint.hub import open_repository  # The hub's client takes a quarter of a second to import.

    repository = open_repository(model.source, model.revision)
    return replace(_read(repository, model.dtype, drafts_for), hub_id=model.source, revision=repository.commit)


def end_tokens_in(files: Files, names: Sequence[str] = ("config.json", "generation_config.json")) -> set[int]:
    """Every end token in the files that may name some."""
    present = (name for name in names if name in files.names)
    return {token for name in present for token in end_tokens(files.json(name), f"{files.label}/{name}")}


def _read(files: Files, wanted: DType | None, drafts_for: Checkpoint | None) -> Checkpoint:
    if "config.json" not in files.names:
        if not any(name.startswith("model") and name.endswith(".safetensors") for name in files.names):
            refuse_other_formats(files)
        inner = files.inner_checkpoints() if isinstance(files, Folder) else []
        advice = f"Did you mean {some(inner)}?" if inner else "Give the folder that save_pretrained wrote."
        raise InputError(f"{files.label} has no config.json. {advice}")

    raw, where = files.json("config.json"), f"{files.label}/config.json"
    if drafts_for and head_kind(raw):
        return _read_head(files, raw, where, drafts_for)
    settings = settings_in(files)
    _check_method(_describe(raw, where, {}, wanted), *settings)  # First, so that it is refused by its name.
    names, notes = choose_weight_files(files)
    tensors = stored_tensors(files, names)
    described = _describe(raw, where, tensors, wanted).with_settings(*settings)
    if not described.scheme:
        refuse_packed(tensors, files.label)
    ends = tuple(sorted(end_tokens_in(files)))
    return replace(described, end_tokens=ends, notes=described.notes + notes, source=files)


def _check_method(described: Checkpoint, settings: Mapping[str, Any], where: str) -> None:
    """Nobody should fetch another checkpoint, only to learn that the model is refused in any format."""
    try:
        described.with_settings(settings, where)
    except UnreadMethod as error:
        from adamk.capture import obstacles_to  # torch and transformers take seconds to import.

        if others := obstacles_to(described.architecture):
            raise InputError(f"The model cannot be compiled: {listed([str(error), *others])}") from None
        raise


def _read_head(files: Files, raw: Mapping[str, Any], where: str, model: Checkpoint) -> Checkpoint:
    """It runs in its model's dtype, and at all of its model's positions."""
    names, notes = choose_weight_files(files)
    tensors = stored_tensors(files, names)
    trunk, head = read_head(raw, tensors, model.config, where)
    described = _describe(trunk, where, tensors, model.dtype)
    positions = max(described.config.get("max_position_embeddings", 1), model.max_positions)
    config = dict(sorted({**described.config, "max_position_embeddings": positions, HEAD_KEY: head}.items()))
    return replace(described, config=config, notes=described.notes + notes, source=files)


def _describe(
    raw: Mapping[str, Any], where: str, tensors: Mapping[str, StoredTensor], wanted: DType | None
) -> Checkpoint:
    config = canonical_config(raw, where)
    dtype, notes = _choose_dtype(declared_dtype(raw, where), tensors, wanted)
    if raw.get("auto_map"):
        notes.append(
            f"{where} names code of its own ('auto_map'), which adamk never runs. "
            f"The model is built as transformers defines '{config['model_type']}'."
        )
    if WRAPPER in config:
        notes.append(f"Only the text model of this '{config[WRAPPER]}' checkpoint runs, so it takes no image or sound.")
    config = dict(sorted({**config, "dtype": _TORCH_NAMES[dtype]}.items()))
    return Checkpoint(config, dtype, tuple(sorted(end_tokens(raw, where))), tuple(notes), tensors=tensors)


def _choose_dtype(
    declared: str | None, tensors: Mapping[str, StoredTensor], wanted: DType | None
) -> tuple[DType, list[str]]:
    # By count of values, since trainers often keep the norms' gains in float32 beside 16-bit matrices.
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS and not SCALE.fullmatch(name):
            sizes[FLOATS[tensor.dtype][0]] += tensor.size // FLOATS[tensor.dtype][1]
    stored = max(sorted(sizes), key=sizes.__getitem__, default=declared)
    dtype: DType = wanted or ("fp16" if stored == "float16" else "bf16")

    notes = []
    if declared and declared != stored:
        notes.append(f"config.json says {declared}, but the weights are stored in {stored}.")
    if stored is None and wanted is None:
        notes.append("config.json names no dtype, so the model runs in bf16. Set model.dtype to choose.")
    elif stored and stored != _TORCH_NAMES[dtype]:
        risk = " Values above 65,504 overflow in fp16, which fails the request." if dtype == "fp16" else ""
        notes.append(f"The checkpoint is in {stored} and runs in {dtype}.{risk}")
    return dtype, notes


def _no_such_folder(source: str) -> str:
    if "://" in source:
        return f"model.source: {source} is a URL. Give a hub id as OWNER/NAME, or download it to a folder."
    path = Path(os.path.expanduser(source))
    missing = f"model.source: the folder {path} does not exist."
    if is_hub_id(source):
        missing += f" It is not taken for a hub id, because there is a folder {path.parent} here."
    siblings = [sibling.name for sibling in path.parent.glob("*/")] if os.path.isdir(path.parent) else []
    if close := get_close_matches(path.name, sorted(siblings), n=1):
        return f"{missing} Did you mean {path.parent / close[0]}?"
    return f"{missing} Give a checkpoint's folder, or a hub id as OWNER/NAME."
