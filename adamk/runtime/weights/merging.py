"""Merges an adapter's change into a tensor that has just been read, in the steps and the types of peft's own merge."""

from collections.abc import Callable

import torch
from torch import Tensor

from adamk.checkpoint.tensors.headers import StoredTensor
from adamk.checkpoint.tensors.lora import AdaptedTensor
from adamk.errors import InputError

_PIECE_NUMBERS = 1 << 22
"""So that the float32 values in between take little memory."""


def merge(stored: AdaptedTensor, tensor: Tensor, read: Callable[[StoredTensor], Tensor]) -> None:
    """In place. `read` gives one of the adapter's tensors in float32, on the tensor's device."""
    change = stored.change
    a, b = (read(it) if it else None for it in (change.a, change.b))
    magnitude = read(change.magnitude) if change.magnitude else None
    step = max(_PIECE_NUMBERS // tensor[0].numel(), 1)
    for number, piece in enumerate(torch.split(tensor, step)):
        first = stored.rows.start + number * step
        rows = slice(first, first + len(piece))
        if change.whole:
            piece.copy_(read(change.whole.cut(rows)))
        if b is not None:
            term = b[rows] if a is None else (b @ a[:, rows]).T if change.transposed else b[rows] @ a
            term = term * change.scale
            merged = piece + (term.to(piece.dtype) if change.transposed else term)
            if magnitude is not None:
                merged *= (magnitude[rows] / torch.linalg.norm(merged, dim=1))[:, None]
            piece.copy_(merged)
        if not piece.isfinite().all():
            raise InputError(
                f"Merging the adapter into '{change.module}' gives weights that are not finite in {tensor.dtype}. "
                "Use an earlier checkpoint of the training run, or model.dtype=bf16 if it overflows in fp16."
            )
