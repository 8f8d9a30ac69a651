"""A draft head's tensors on its model's device: its own, those that it borrows, and its step's inputs."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from adamk.checkpoint.tensors.accounting import plain_experts
from adamk.checkpoint.tensors.headers import StoredTensor
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.heads import EMBEDDING, MODEL_NORM, OFFSETS, DraftHead
from adamk.graph.ops import Given
from adamk.runtime.weights.sources import FoundWeights
from adamk.runtime.weights.streaming import Reader


def head_weights(
    head: DraftHead, step: Graph, found: FoundWeights | None, model: Graph, model_weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """In the type of the model's. Unless its own were `found`, they are random."""
    table = model_weights[model.prologue[0].weights[0].name]
    inputs = {op.output: table.new_zeros(op.weights[0].shape) for op, _ in step.unrolled() if op.is_a(Given)}
    borrowed = {name: model_weights[name] for name in head.borrowed(step)}
    own = _read(head, found, table) if found else _random(head, step, table)
    return {**inputs, EMBEDDING: table, MODEL_NORM: model_weights[model.epilogue[0].weights[0].name], **borrowed, **own}


def _read(head: DraftHead, found: FoundWeights, like: Tensor) -> dict[str, Tensor]:
    reader = Reader(found.folder, like.device)
    stored = {name: tensor for name, tensor in found.tensors.items() if isinstance(tensor, StoredTensor)}
    offsets = stored.pop(OFFSETS, None)
    weights = dict(zip(stored, reader.read(list(stored.values()), like.dtype), strict=True))
    if stacks := {name: experts for name, it in found.tensors.items() if (experts := plain_experts(it))}:
        weights |= zip(stacks, reader.read_stacks(list(stacks.values()), like.dtype), strict=True)
    if offsets:
        (weights[OFFSETS],) = reader.read([offsets], torch.int64)
        tokens = weights[OFFSETS] + torch.arange(offsets.shape[0], device=like.device)
        if tokens.min() < 0 or tokens.max() >= head.vocabulary:
            raise InputError(
                f"{found.folder.label}: '{OFFSETS}' leads outside the model's vocabulary. It must hold each token's id "
                "less its place, not the id itself."
            )
    return weights


def _random(head: DraftHead, step: Graph, like: Tensor) -> dict[str, Tensor]:
    generator = torch.Generator(like.device)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if name == OFFSETS:
            return like.new_zeros(shape, dtype=torch.int64)
        spread = (0.0, shape[-1] ** -0.5) if shape[1:] else (float("norm" in name), 0.1)
        return like.new_empty(shape).normal_(*spread, generator=generator.manual_seed(zlib.crc32(name.encode())))

    return {name: draw(name, shape) for name, shape in head.tensors(step).items()}
