"""Gathers the experts in a caller's tensors into stacks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from adamk.artifact.formats import WeightFormat
from adamk.artifact.graph import Graph
from adamk.checkpoint.experts import stacks_of, stored_names, unfused
from adamk.checkpoint.files import some
from adamk.errors import InputError
from adamk.runtime.quantising import quantise_packed


def take_experts(given: Mapping[str, Tensor], graph: Graph) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
    """The tensors under the graph's names, and the matrices of each stack that is not among them as one tensor.

    In the first, such a stack is its first matrix repeated, which takes no memory.
    """
    shapes, experts = stacks_of(graph), {}
    # transformers' down_proj is a stack as it is.
    whole = {name.removesuffix(".weight"): name for name in shapes if name not in given}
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
    shape = form.packed_shape(*matrices[0].shape) if form else matrices[0].shape
    stack = torch.empty((len(matrices), *shape), dtype=dtype, device=device)
    for place, matrix in zip(stack, matrices, strict=True):
        place.copy_(quantise_packed(matrix.detach(), form, device) if form else matrix.detach())
    return stack.flatten(0, 1) if form else stack


def _cut(tensor: Tensor, expert: int, part: int, parts: int) -> Tensor:
    return tensor[expert].chunk(parts)[part]
