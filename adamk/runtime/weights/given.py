"""A graph's weights on a device, where there is no checkpoint: the caller's tensors, or made-up ones."""

import zlib
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from adamk.checkpoint.files import some
from adamk.checkpoint.tensors.expert_layouts import stacks_of, stored_names, unfused
from adamk.checkpoint.tensors.interleaved import biased_stacks
from adamk.checkpoint.tensors.multimodal import usual_name
from adamk.errors import InputError
from adamk.graph import PACKED_COPY, Graph
from adamk.graph.codecs import WeightFormat
from adamk.graph.ops import ExpertProduct, Norm, Recurrent
from adamk.runtime.device.megakernel import COPY_ALIGNMENT
from adamk.runtime.weights.converting import quantise_packed
from adamk.runtime.weights.dtypes import tensor_types, torch_dtype

_DENSE = torch.contiguous_format


def random_weights(
    graph: Graph, device: torch.device | str, seed: int = 0, names: Collection[str] | None = None
) -> dict[str, Tensor]:
    """Weights that keep activations and logits of order 1. They repeat for a seed on one kind of device.

    A packed matrix is the 16-bit one of the same seed, quantised. `names` picks some of the graph's tensors.
    """
    spreads = {}  # The mean and the standard deviation.
    gain_sizes = _query_gains(graph)
    for op, layer in graph.unrolled():
        for weight in op.weights:
            if op.is_a(Norm) and weight is op.weights[0]:
                size = gain_sizes.get((op.output, layer), 1.0)
                spread = size - op.attrs.get("offset", 0.0), 0.1 * size
            elif op.kind == "learned_scale":  # A residual that shrank from layer to layer would drown in rounding.
                spread = 1.04, 0.1
            elif "gains" in op.attrs:
                spread = 1.0, 0.3
            elif isinstance(op.definition, Recurrent):
                spread = op.definition.spreads(op)[op.weights.index(weight)]
            elif op.kind == "embedding":
                spread = 0.0, 1.0
            elif op.kind == "attention":  # A sink then takes a good share from hundreds of tokens.
                spread = 4.0, 2.0
            elif op.is_a(ExpertProduct) and weight is not op.weights[0]:
                spread = 0.0, 0.3
            else:
                spread = 0.0, weight.shape[-1] ** -0.5 if len(weight.shape) > 1 else 0.1
            # A tied table ends up with the head's scale. At 1, its logit for the input token would dwarf all others.
            spreads[weight.in_layer(layer).removesuffix(PACKED_COPY)] = spread

    generator = torch.Generator(device)
    formats, orders, types = graph.formats(), graph.orders(), tensor_types(graph)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        source = name.removesuffix(PACKED_COPY)
        generator.manual_seed(zlib.crc32(f"{seed} {source}".encode()))
        if name in orders:
            return torch.randperm(shape[0], generator=generator, dtype=torch.int32, device=device)
        tensor = torch.empty(
            shape, dtype=torch_dtype(graph.dtype) if name in formats else types[name][0], device=device
        )
        tensor.normal_(*spreads[source], generator=generator)
        return quantise_packed(tensor, formats[name]) if name in formats else tensor

    return {name: draw(name, shape) for name, shape in graph.tensors().items() if names is None or name in names}


def _query_gains(graph: Graph) -> dict[tuple[str, int], float]:
    """By a value on the way to the queries, and the layer: a norm's gain that keeps the scores of order 1.

    It is for attention that leaves the scaling to such gains. At 1, a few tokens would take all, and rounding would
    decide which.
    """
    sizes = {}
    for attention, layer in graph.layer_ops():
        if attention.kind == "attention" and attention.attrs["scale"] == 1:
            producers, name = {op.output: op for op in graph.layer(layer)}, attention.inputs[0]
            while name in producers and producers[name].definition.on_heads:
                sizes[name, layer], name = attention.attrs["head_dim"] ** -0.5, producers[name].inputs[0]
    return sizes


def adopt_weights(given: Mapping[str, Tensor], graph: Graph, device: torch.device) -> dict[str, Tensor]:
    """The caller's tensors, copied only where device, type or layout demand it. On a CPU, float32 stays float32.

    They are a 16-bit model's, which are quantised as the graph says, or the `weights` of an engine with this graph.
    """
    if others := [name for name, tensor in given.items() if not isinstance(tensor, Tensor) or tensor.is_meta]:
        raise InputError(f"The given weights must be torch tensors that hold values, and {some(others)} is not one.")
    shapes, formats, orders = graph.tensors(), graph.formats(), graph.orders()
    given, experts = take_experts({usual_name(name): tensor for name, tensor in given.items()}, graph)
    given = {name: given[source] for name in shapes if (source := name.removesuffix(PACKED_COPY)) in given} | {**given}
    if all(tensor.is_floating_point() for tensor in given.values()):  # The columns are in the model's own order.
        given |= {name: torch.arange(shapes[name][0], dtype=torch.int32) for name in orders}
    _check_given(given, graph)

    exact = device.type == "cpu" and all(
        it.dtype == torch.float32 for it in map(given.__getitem__, shapes) if it.is_floating_point()
    )
    types = tensor_types(graph, torch.float32 if exact else None)

    def adopted(name: str) -> Tensor:
        tensor, (dtype, _) = given[name].detach(), types[name]
        if name in experts:
            return stacked(experts[name], formats.get(name), device, dtype)
        if name in formats and tensor.is_floating_point():
            return quantise_packed(tensor, formats[name], device)
        return tensor.to(device, dtype, copy=not usable(tensor, device, dtype), memory_format=_DENSE)

    return {name: adopted(name) for name in shapes}


def _check_given(given: Mapping[str, Tensor], graph: Graph) -> None:
    needed, orders = graph.tensors(), graph.orders()
    if missing := [name for name in needed if name not in given]:
        foreign = any(name.endswith((".qweight", ".weight_packed")) for name in given)
        advice = " For a quantised checkpoint, give its folder." * foreign
        raise InputError(f"The given weights lack the tensor {some(missing)}.{advice}")
    for name, (dtype, shape) in tensor_types(graph).items():
        tensor = given[name]
        # FP8 counts as floating point, but means nothing without its scales.
        numbers = name not in orders and tensor.is_floating_point() and tensor.element_size() > 1
        if (tensor.dtype, tuple(tensor.shape)) != (dtype, shape) and not (numbers and tensor.shape == needed[name]):
            wanted = [f"floating-point numbers in the shape {list(needed[name])}"] * (name not in orders)
            wanted += [f"{dtype} {list(shape)}"] * (not dtype.is_floating_point)
            raise InputError(
                f"The given tensor '{name}' is {tensor.dtype} {list(tensor.shape)}, "
                f"but the model needs {', or '.join(wanted)}."
            )
        if name in orders and not torch.equal(tensor.sort().values.cpu(), torch.arange(len(tensor), dtype=dtype)):
            raise InputError(f"The given tensor '{name}' must hold each column's number once.")
    table = given[graph.prologue[0].weights[0].name]
    # A tied model's state_dict lists the table a second time, as the head.
    if extra := sorted(name for name in given.keys() - needed.keys() if not _same(given[name], table)):
        raise InputError(f"The given weights hold the tensor {some(extra)}, which the model does not use.")


def usable(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a weight serves as it is. One cut from a flat buffer, as FSDP's are, may start anywhere."""
    aligned = tensor.data_ptr() % COPY_ALIGNMENT == 0
    return (tensor.device, tensor.dtype) == (device, dtype) and tensor.is_contiguous() and aligned


def _same(one: Tensor, other: Tensor) -> bool:
    return (one.device, one.dtype) == (other.device, other.dtype) and torch.equal(one, other)


def take_experts(given: Mapping[str, Tensor], graph: Graph) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
    """The tensors under the graph's names, and the matrices of each stack that is not among them as one tensor.

    In the first, such a stack is its first matrix repeated, which takes no memory.
    """
    shapes, experts = stacks_of(graph), {}
    # transformers' down_proj is a stack as it is, unless it has a bias.
    whole = {name.removesuffix(".weight"): name for name in shapes.keys() - given.keys() - biased_stacks(graph).keys()}
    renamed = {whole.get(name, name): tensor for name, tensor in given.items()}
    tensors = unfused(graph, renamed, "The given mapping of weights", _cut)
    for name, sources in stored_names(graph, tensors).items():
        if name in tensors:
            continue
        if missing := [source for source in sources if source not in tensors]:
            foreign = any(it.endswith((".qweight", ".weight_packed")) for it in tensors)
            advice = " For a quantised checkpoint, give its folder." * foreign
            raise InputError(f"The given weights lack the tensor {some(missing)}.{advice}")
        if name not in shapes:
            tensors[name] = tensors.pop(sources[0])
            continue
        experts[name] = [tensors.pop(source) for source in sources]
        for source, matrix in zip(sources, experts[name], strict=True):
            if matrix.shape != shapes[name][1:] or not matrix.is_floating_point() or matrix.element_size() == 1:
                raise InputError(
                    f"The given tensor '{source}' is {matrix.dtype} {list(matrix.shape)}, but the model needs "
                    f"floating-point numbers in the shape {list(shapes[name][1:])}."
                )
        tensors[name] = experts[name][0].expand(shapes[name])
    return tensors, experts


def stacked(matrices: Sequence[Tensor], form: WeightFormat | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Filled a matrix at a time."""
    shape = form.stored_shape(*matrices[0].shape) if form else matrices[0].shape
    stack = torch.empty((len(matrices), *shape), dtype=dtype, device=device)
    for place, matrix in zip(stack, matrices, strict=True):
        place.copy_(quantise_packed(matrix.detach(), form, device) if form else matrix.detach())
    return stack.flatten(0, 1) if form else stack


def _cut(tensor: Tensor, expert: int, part: int, parts: int) -> Tensor:
    return tensor[expert].chunk(parts)[part]
