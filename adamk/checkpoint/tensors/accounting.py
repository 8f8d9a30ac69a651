"""Matches a checkpoint's tensors to the ones that a graph reads. None may be missing and none left over."""

import re
from collections.abc import Mapping
from typing import Any, cast

from adamk.checkpoint.config import NOT_A_DRAFT
from adamk.checkpoint.files import Files, choose_weight_files, some, stored_tensors
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.quantisation.matrices import (
    FOR_ACTIVATIONS,
    StoredMatrix,
    StoredStack,
    one_storage,
    take_matrices,
    unpacked_on_loading,
)
from adamk.checkpoint.quantisation.methods import scheme_of
from adamk.checkpoint.quantisation.settings import KEY, OTHER_CHECKPOINT, Scheme, settings_in
from adamk.checkpoint.tensors.expert_layouts import cut_stored, stacks_of, stored_names, unfused
from adamk.checkpoint.tensors.headers import FLOATS, StoredTensor
from adamk.errors import InputError
from adamk.graph import PACKED_COPY, Graph
from adamk.graph.codecs import WeightFormat
from adamk.graph.heads import MTP
from adamk.graph.quantised import HEAD
from adamk.spec import DType

_BASE = "model."
_OLD_HEAD = "embed_out.weight"  # GPT-NeoX was published with this name.

# Tables that older versions of transformers saved, and that every version works out from config.json.
_HARMLESS = re.compile(r".*\brotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)")
# AutoAWQ divides Falcon's activations by these, and leaves them at one.
_DIVISORS = re.compile(r".*\.act\.scales")
_ONE = {"F16": b"\x00\x3c", "BF16": b"\x80\x3f", "F32": b"\x00\x00\x80\x3f"}
_COMPARED_BYTES = 1 << 22

Stored = StoredTensor | StoredMatrix | StoredStack
_OWN_BUILD = "Build an artifact for these weights, with model.source set to their folder."


def refuse_packed(tensors: Mapping[str, StoredTensor], label: str) -> None:
    """For tensors that no quantisation settings account for."""
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS and not _HARMLESS.fullmatch(name):
            raise InputError(
                f"{label}/{tensor.file} stores '{name}' as {tensor.dtype}, so it is quantised, but no settings say "
                "how. Restore the 'quantization_config' in config.json or the quantize_config.json that came with the "
                "weights, or use the model's 16-bit checkpoint."
            )


def scheme_in(files: Files, dtype: DType, built: Mapping[str, Any] | None = None) -> Scheme | None:
    """`built` is an artifact's config, which stands in where the files have no settings."""
    settings, where = settings_in(files)
    if not settings and built and "config.json" not in files.names:
        settings = built.get(KEY, {})
    return scheme_of(settings, dtype, where) if settings else None


def find_tensors(graph: Graph, files: Files, built: Mapping[str, Any] | None = None) -> dict[str, Stored]:
    """As `match_tensors`, for a checkpoint that must have weights. `built` is as in `scheme_in`."""
    scheme = scheme_in(files, graph.dtype, built)
    names, _ = choose_weight_files(files)
    if not names:
        raise InputError(f"{files.label} holds no weights. Give a folder with the model's safetensors files.")
    return match_tensors(graph, stored_tensors(files, names), files, scheme)


def match_tensors(
    graph: Graph, tensors: Mapping[str, StoredTensor], files: Files, scheme: Scheme | None
) -> dict[str, Stored]:
    """Where each of the graph's weights is stored. Orders are not: they follow from the matrices."""
    tensors = unfused(graph, _without_draft(tensors, graph.layers), files.label, cut_stored)
    orders, stacks, names = graph.orders(), stacks_of(graph), stored_names(graph, tensors)
    wanted = {name: names.get(name, (name,)) for name in graph.tensors() if name not in orders}
    shapes = {it: shape[name in stacks :] for name, shape in graph.tensors().items() for it in wanted.get(name, ())}
    formats = {it: form for name, form in graph.formats().items() for it in wanted[name]}
    found = _match_matrices(graph, shapes, formats, tensors, files, scheme)
    return {
        name: _stack({it: found[it] for it in parts}, files.label) if name in stacks else found[parts[0]]
        for name, parts in wanted.items()
    }


def _without_draft(tensors: Mapping[str, StoredTensor], layers: int) -> dict[str, StoredTensor]:
    """Some checkpoints hold a head that guesses further tokens (MTP). As in transformers, the model does without it."""
    following = f"{_BASE}layers.{layers}."
    heads = (MTP, *[following] * (f"{following}eh_proj.weight" in tensors))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(heads)}


def plain_experts(stored: Stored | None) -> list[StoredTensor]:
    """The matrices of a stack that is not stored quantised."""
    return [it for it in stored.experts if isinstance(it, StoredTensor)] if isinstance(stored, StoredStack) else []


def _stack(experts: Mapping[str, StoredTensor | StoredMatrix], label: str) -> StoredStack:
    one_storage({name: it.storage if isinstance(it, StoredMatrix) else None for name, it in experts.items()}, label)
    return StoredStack(cast(tuple[StoredTensor, ...] | tuple[StoredMatrix, ...], tuple(experts.values())))


def _match_matrices(
    graph: Graph,
    shapes: Mapping[str, tuple[int, ...]],
    formats: Mapping[str, WeightFormat],
    tensors: Mapping[str, StoredTensor],
    files: Files,
    scheme: Scheme | None,
) -> dict[str, StoredTensor | StoredMatrix]:
    """By the checkpoint's names, with each expert's matrix apart."""
    plain = {name: tensor for name, tensor in tensors.items() if not _HARMLESS.fullmatch(name)}
    for name in [*filter(_DIVISORS.fullmatch, plain)]:
        divisors = plain.pop(name)
        if divisors.dtype not in _ONE or not _is_filled(divisors, _ONE[divisors.dtype], files):
            raise InputError(
                f"{files.label} divides activations by '{name}', which is not all ones. adamk does not support "
                f"transforms of activations. {OTHER_CHECKPOINT}"
            )
    found: dict[str, StoredMatrix] = {}
    if scheme:
        unpacked = unpacked_on_loading(graph)
        for name, matrix in take_matrices(graph, scheme, plain, files.label).items():
            if name not in unpacked:
                _require_format(matrix, formats.get(name), files.label)
            found[name] = matrix
            # AutoGPTQ gives every module a bias, of zeros where the model has none.
            bias = f"{matrix.module}.bias"
            if bias in plain and bias not in shapes and _is_filled(plain[bias], b"\0", files):
                del plain[bias]
        plain = {name: tensor for name, tensor in plain.items() if not FOR_ACTIVATIONS.fullmatch(name)}
    else:
        refuse_packed(plain, files.label)
    sources = {name: name.removesuffix(PACKED_COPY) for name in shapes if name not in found}
    matched = _match_plain(graph, {source: shapes[name] for name, source in sources.items()}, plain, files)
    return {name: found.get(name) or matched[sources[name]] for name in shapes}


def _require_format(matrix: StoredMatrix, wanted: WeightFormat | None, label: str) -> None:
    """`wanted` must hold the stored codes as they are. Whether it holds the scales shows once they are read."""
    form = matrix.form
    # A group that is stored whole may be split, each part with its scale.
    splits = wanted and (not form.group or (wanted.group and form.group % wanted.group == 0))
    if wanted and splits and wanted.codes == form.codes and (form.symmetric or not wanted.symmetric):
        return
    raise InputError(
        f"{label} has '{matrix.module}' quantised as {form}, but the artifact's kernel reads it as "
        f"{wanted or '16-bit numbers'}. {_OWN_BUILD}"
    )


def _match_plain(
    graph: Graph, needed: Mapping[str, tuple[int, ...]], stored: dict[str, StoredTensor], files: Files
) -> dict[str, StoredTensor]:
    if not any(name.startswith(_BASE) for name in stored):  # Saved from the base model, which has no head around it.
        stored = {_BASE + name if _BASE + name in needed else name: tensor for name, tensor in stored.items()}

    if _OLD_HEAD in stored and _OLD_HEAD not in needed and HEAD not in stored:
        stored[HEAD] = stored.pop(_OLD_HEAD)
    table = graph.prologue[0].weights[0].name
    if HEAD in stored and HEAD not in needed:
        # A tied pair may be stored under either name, or under both.
        head = stored.pop(HEAD)
        if not same_values(stored.setdefault(table, head), head, files):
            raise InputError(
                f"{files.label} stores '{HEAD}' with other values than '{table}', but the model ties the two. "
                "To use the stored head, set 'tie_word_embeddings' to false in config.json and build from that folder."
            )

    if missing := [name for name in needed if name not in stored]:
        raise InputError(f"{files.label} lacks the tensor {some(missing)}. {_advice(missing, stored, needed)}")
    for name, shape in needed.items():
        if stored[name].dtype not in FLOATS:
            raise InputError(
                f"{files.label}/{stored[name].file} stores '{name}' as {stored[name].dtype}, and adamk reads only the "
                "matrices of linear modules quantised. Use a checkpoint that keeps the rest in 16 bits."
            )
        if stored[name].shape != shape:
            raise InputError(
                f"{files.label}/{stored[name].file} has '{name}' in the shape {list(stored[name].shape)}, but the "
                f"model needs {list(shape)}. Use the weights and the config.json of one and the same model."
            )
    if extra := sorted(stored.keys() - needed.keys()):
        raise InputError(
            f"{files.label} holds the tensor {some(extra)}, which the model does not use. Leaving weights out would "
            "change its answers: correct config.json (biases, layers, model_type), or save the model without them."
        )
    return {name: stored[name] for name in needed}


def _advice(missing: list[str], stored: Mapping[str, object], needed: Mapping[str, object]) -> str:
    if any("lora_" in name for name in stored):
        return "It holds LoRA tensors: merge them with peft's merge_and_unload(), and save the model again."
    if any(name.removeprefix(_BASE) == "fc.weight" for name in stored):  # Its config.json is an ordinary Llama's.
        return f"It holds 'fc.weight', as EAGLE's drafts do. {NOT_A_DRAFT}"
    if extra := sorted(stored.keys() - needed.keys()):
        return f"It holds {some(extra)} instead. Use a checkpoint of this causal language model, saved by transformers."
    if missing == [HEAD]:
        return "If the head shares the embedding's weights, set 'tie_word_embeddings' to true in config.json and build."
    return "Use the weights and the config.json of one and the same model."


def same_values(first: StoredTensor, second: StoredTensor, files: Files) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first == second or not isinstance(files, Folder):  # Weights on the hub are compared when they load.
        return True
    with files.open(first.file) as one, files.open(second.file) as other:
        one.seek(first.offset)
        other.seek(second.offset)
        sizes = (min(_COMPARED_BYTES, first.size - done) for done in range(0, first.size, _COMPARED_BYTES))
        return all(one.read(size) == other.read(size) for size in sizes)


def _is_filled(tensor: StoredTensor, value: bytes, files: Files) -> bool:
    if not isinstance(files, Folder):  # Weights on the hub are checked when they load.
        return True
    with files.open(tensor.file) as stream:
        stream.seek(tensor.offset)
        return stream.read(tensor.size) == value * (tensor.size // len(value))
