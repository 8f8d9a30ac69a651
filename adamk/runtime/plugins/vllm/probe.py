"""The step on which vLLM and the kernel are compared at start-up, as the rows of a warm-up hold too little."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.pool import Step

_NULL_BLOCK, _NO_SLOT = 0, -1


def probe(
    context: Any, metadata: Any, step: Step, page_tokens: int, longest: int, engine: Callable[[Tensor, Tensor], Tensor]
) -> Trial:
    """A step as large as `step`. `engine` takes tokens and positions, and gives logits.

    Most of the pool has no memory behind it during start-up. So a row gets only the null block, which always has, and
    the block that its row of `step` writes to. Without any such block, the last one has the null block alone.
    """
    tables = torch.full_like(step.key_tables, _NULL_BLOCK)
    lengths, slots = [0] * step.rows, [_NO_SLOT] * step.rows
    for row, length in enumerate(step.lengths.tolist()):
        if length and longest > page_tokens and (block := int(step.key_tables[row, (length - 1) // page_tokens])):
            place = (page_tokens // 2 + row) % min(page_tokens, longest - page_tokens)
            tables[row, 1], lengths[row], slots[row] = block, page_tokens + place + 1, block * page_tokens + place
    if not any(lengths):
        lengths[-1] = min(page_tokens, longest)
        slots[-1] = _NULL_BLOCK * page_tokens + lengths[-1] - 1

    tokens = torch.arange(1, step.rows + 1, dtype=torch.int32, device=tables.device)
    trial = Step(tokens, tables.new_tensor(lengths), tables, tables)
    seen = trial.lengths.clamp(min=1)  # To vLLM, an idle row is one token that has no slot.
    own = replace(
        metadata,
        seq_lens=seen,
        max_seq_len=max(metadata.max_seq_len, *lengths),
        block_table=tables,
        slot_mapping=metadata.slot_mapping.new_tensor(slots),
        scheduler_metadata=None,  # FlashAttention's plan for other lengths; without one it makes its own
    )

    def through_engine() -> Tensor:
        try:
            with _metadata_replaced(context, own):
                return engine(tokens, seen.long() - 1)
        except Exception as error:
            raise InputError(f"vLLM could not run the step to compare with: {error!r}.") from error

    return Trial(trial, through_engine)


@contextmanager
def _metadata_replaced(context: Any, metadata: Any) -> Iterator[None]:
    before = context.attn_metadata, context.slot_mapping, context.is_padding
    context.attn_metadata = dict.fromkeys(context.attn_metadata, metadata)
    context.slot_mapping = dict.fromkeys(context.slot_mapping, metadata.slot_mapping)
    context.is_padding = None if context.is_padding is None else torch.zeros_like(context.is_padding)
    try:
        yield
    finally:
        context.attn_metadata, context.slot_mapping, context.is_padding = before
