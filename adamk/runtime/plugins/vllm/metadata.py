"""vLLM's descriptions of a step to its layers of attention, which differ from backend to backend."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

BACKENDS = {"FLASH_ATTN", "TRITON_ATTN", "FLASH_ATTN_MLA", "TRITON_MLA"}
"""Others lay their pages out differently, or keep their tables elsewhere."""


@dataclass(frozen=True)
class Described:
    """All that the plugin reads, under the names that FlashAttention's metadata has."""

    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    """Negative in a row that vLLM skips."""
    query_start_loc: Tensor
    max_seq_len: int
    max_query_len: int


def described(metadata: Any) -> Described | None:
    """None for latent attention over a prompt. Its metadata has the decoding rows apart, and lengths only for those."""
    rows = getattr(metadata, "decode", metadata)
    if rows is not metadata and metadata.num_prefills:
        return None
    whole = metadata.slot_mapping, metadata.query_start_loc, metadata.max_seq_len, metadata.max_query_len
    return Described(rows.seq_lens, rows.block_table, *whole)


@contextmanager
def describing(context: Any, step: Described) -> Iterator[None]:
    """Meanwhile the layers run that step, without CUDA graphs, which would read their own buffers."""
    tokens = len(step.slot_mapping)
    # Without FlashAttention's plan for other lengths, it makes its own.
    changes = vars(step) | {"num_actual_tokens": tokens, "scheduler_metadata": None}
    latent = changes | dict.fromkeys(("num_reqs", "num_decodes", "num_decode_tokens"), tokens)

    def changed(metadata: Any) -> Any:
        """Each layer keeps its other fields, such as buffers that suit its heads."""
        if hasattr(metadata, "decode"):
            return _with(metadata, latent | {"decode": _with(metadata.decode, changes)})
        return _with(metadata, changes) if hasattr(metadata, "block_table") else metadata

    during = {
        "attn_metadata": {name: changed(it) for name, it in context.attn_metadata.items()},
        "slot_mapping": dict.fromkeys(context.slot_mapping, step.slot_mapping),
        "is_padding": None if context.is_padding is None else context.is_padding.new_zeros(tokens),
        "cudagraph_runtime_mode": type(context.cudagraph_runtime_mode).NONE,
    }
    before = {name: getattr(context, name) for name in during}
    vars(context).update(during)
    try:
        yield
    finally:
        vars(context).update(before)


def _with(metadata: Any, changes: Mapping[str, Any]) -> Any:
    return replace(metadata, **{it.name: changes[it.name] for it in fields(metadata) if it.name in changes})
