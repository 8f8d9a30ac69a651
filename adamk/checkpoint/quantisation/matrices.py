"""Gathers the tensors that make up each quantised matrix, and checks their types and shapes against the settings."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from adamk.checkpoint.quantisation.settings import OTHER_CHECKPOINT, Scheme, Storage
from adamk.checkpoint.tensors.expert_layouts import routers_of, stored_names
from adamk.checkpoint.tensors.headers import FLOATS, StoredTensor
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.codecs import BLOCK_COLUMNS, ScaleType, WeightFormat
from adamk.graph.ops import LatentAttention
from adamk.graph.quantised import linears

Shape = tuple[int, ...]
_Spellings = Mapping[str, Mapping[str, Collection[Shape]]]
"""The names that a part of a matrix may have, and for each, its shapes in each type."""

SCALE = re.compile(r".*[._](scales|scale|scale_inv)")
FOR_ACTIVATIONS = re.compile(r".*\.(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)")
"""Tensors that only an engine which quantises activations or the KV cache reads."""
_SCALE_TYPES: Mapping[str, ScaleType] = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}
_WORD_BITS = 32


@dataclass(frozen=True)
class StoredMatrix:
    module: str
    shape: tuple[int, ...]
    storage: Storage
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    groups: StoredTensor | None
    """`g_idx`: each column's group."""
    blocks: StoredTensor | None
    """NVFP4's scale for each 16 columns. `scales` is then the one of the whole matrix."""

    @property
    def form(self) -> WeightFormat:
        """The settings' format, unless the scales are of a type that its own could not hold."""
        form = self.storage.form
        return (
            form if form.scale_type in ("fp32", "e8m0") else replace(form, scale_type=_SCALE_TYPES[self.scales.dtype])
        )


@dataclass(frozen=True)
class StoredStack:
    experts: tuple[StoredTensor, ...] | tuple[StoredMatrix, ...]


def unpacked_on_loading(graph: Graph) -> dict[str, Shape]:
    """The matrices that a checkpoint may have quantised, though the kernel reads them only in 16 bits."""
    layers = ((op, layer) for op, layer in graph.layer_ops() if op.is_a(LatentAttention))
    return {op.weights[0].in_layer(layer): (op.weights[0].shape[0], op.weights[0].shape[1]) for op, layer in layers}


def take_matrices(
    graph: Graph, scheme: Scheme, tensors: dict[str, StoredTensor], label: str
) -> dict[str, StoredMatrix]:
    """The graph's matrices that are stored packed, by a checkpoint's names. Their tensors are removed from `tensors`.

    One that is stored in 16 bits is left there, whatever the settings say: tools skip modules without recording it.
    A stack has a matrix for each expert, so `tensors` must be unfused.
    """
    names = stored_names(graph, tensors)
    shapes = {name: weight.shape for name, weight, _ in linears(graph)} | routers_of(graph) | unpacked_on_loading(graph)
    modules = {
        source: (source.removesuffix(".weight"), shape[-2:])
        for name, shape in shapes.items()
        for source in names.get(name, [name])
    }
    return {
        name: _take_matrix(module, shape, scheme, tensors, label)
        for name, (module, shape) in modules.items()
        if _is_packed(module, tensors)
    }


def one_storage(experts: Mapping[str, Storage | None], label: str) -> Storage | None:
    """What the matrices of a stack share. They are given by name, and None is 16 bits."""
    (first, storage), *others = experts.items()
    for name, other in others:
        if (other and other.form) != (storage and storage.form):
            forms = [it.form if it else "16 bits" for it in (storage, other)]
            raise InputError(
                f"{label} has '{first}' in {forms[0]} and '{name}' in {forms[1]}, but a layer's experts must share "
                f"one format. {OTHER_CHECKPOINT}"
            )
    if ordered := [name for name, it in experts.items() if it and it.ordered]:
        raise InputError(
            f"{label} has '{ordered[0]}' in activation order ('desc_act' or 'actorder'), which adamk does not "
            f"support in experts. {OTHER_CHECKPOINT}"
        )
    return storage


def _is_packed(module: str, tensors: Mapping[str, StoredTensor]) -> bool:
    if f"{module}.qweight" in tensors or f"{module}.weight_packed" in tensors:
        return True
    return f"{module}.weight" in tensors and tensors[f"{module}.weight"].dtype not in FLOATS


def _take_matrix(
    module: str, shape: Shape, scheme: Scheme, tensors: dict[str, StoredTensor], label: str
) -> StoredMatrix:
    """Removes the module's packed tensors from `tensors`."""
    storage = scheme.storage_of(module) or scheme.default
    if storage is None:
        raise InputError(
            f"{label} stores '{module}' quantised, but its settings give no format for that module. "
            "Use the weights and the config.json of one and the same checkpoint."
        )

    def take(spellings: _Spellings, needed: bool) -> StoredTensor | None:
        name = next((name for name in spellings if f"{module}.{name}" in tensors), None)
        if name is None:
            if needed:
                raise InputError(
                    f"{label} lacks the tensor {module}.{next(iter(spellings))}, which its settings call for "
                    f"({_described(storage)}). Use the weights and the settings of one and the same checkpoint."
                )
            return None
        tensor, allowed = tensors.pop(f"{module}.{name}"), spellings[name]
        if tensor.shape not in allowed.get(tensor.dtype, ()):
            dtype = tensor.dtype if tensor.dtype in allowed else next(iter(allowed))
            raise InputError(
                f"{label}/{tensor.file} has '{module}.{name}' as {tensor.dtype} {list(tensor.shape)}, but a matrix of "
                f"{list(shape)} in {_described(storage)} needs {dtype} {list(next(iter(allowed[dtype])))}. "
                "Use the weights and the settings of one and the same checkpoint."
            )
        return tensor

    needs = (True, True, storage.layout in ("gptq", "gptq_v2") or not storage.form.symmetric, storage.ordered)
    parts = _fp4_parts(storage, *shape) if storage.form.is_fp4 else (*_parts(storage, *shape), {})
    codes, scales, zeros, groups, blocks = map(take, parts, (*needs, bool(storage.form.block_bytes)))
    assert codes and scales
    tensors.pop(f"{module}.weight_shape", None)
    return StoredMatrix(module, shape, storage, codes, scales, zeros, groups, blocks)


def _described(storage: Storage) -> str:
    form = storage.form
    group = f"groups of {form.group}" if form.group else "whole rows"
    if form.is_fp4:
        return f"{storage.layout}, {form}"
    return f"{storage.layout}, {form.codes}, {group}{', activation order' * storage.ordered}"


def _fp4_parts(storage: Storage, rows: int, columns: int) -> tuple[_Spellings, ...]:
    """As `_parts`, and then for the blocks."""
    library = storage.layout == "compressed-tensors"
    codes = {"weight_packed" if library else "weight": {"U8": [(rows, -(-columns // 2))]}}
    if not storage.form.block_bytes:
        return codes, {"weight_scale": {"U8": [(rows, storage.form.groups(columns))]}}, {}, {}, {}
    whole: _Spellings = {"weight_global_scale" if library else "weight_scale_2": {"F32": [(), (1,)]}}
    return codes, whole, {}, {}, {"weight_scale": {"F8_E4M3": [(rows, -(-columns // BLOCK_COLUMNS))]}}


def _parts(storage: Storage, rows: int, columns: int) -> Iterator[_Spellings]:
    """For the codes, scales, zero points and groups in turn."""
    form = storage.form
    groups = form.groups(columns)
    row_words, column_words = (-(-count * form.bits // _WORD_BITS) for count in (rows, columns))
    indices = dict.fromkeys(("I32", "I64"), ((columns,),))
    if storage.layout in ("gptq", "gptq_v2", "awq"):
        yield {"qweight": {"I32": [(columns, row_words) if storage.layout == "awq" else (column_words, rows)]}}
        yield {"scales": dict.fromkeys(_SCALE_TYPES, ((groups, rows),))}
        yield {"qzeros": {"I32": [(groups, row_words)]}}
        yield {"g_idx": indices}
        return

    grid: list[Shape] = [(-(-rows // storage.block_rows), groups)]
    if not form.group:  # One scale for each row, or for the whole matrix.
        grid += [(rows,), (), (1,), (1, 1)]
    if form.codes == "fp8":
        yield {"weight": {"F8_E4M3": [(rows, columns)]}}
    else:
        yield {"weight_packed": {"I32": [(rows, column_words)]}, "weight": {"I8": [(rows, columns)]}}
    names = ("weight_scale_inv", "weight_scale") if storage.layout == "fp8" else ("weight_scale",)
    yield dict.fromkeys(names, dict.fromkeys(_SCALE_TYPES, grid))
    integers: dict[str, list[Shape]] = {"I32": [(row_words, groups)], "I8": grid}
    yield {"weight_zero_point": {"F8_E4M3": grid} if form.codes == "fp8" else integers}
    yield {"weight_g_idx": indices}
