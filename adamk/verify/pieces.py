"""Bounds the memory that transformers takes for a long text, by giving it a piece at a time."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn

_FEWEST_TOKENS, _MOST_TOKENS, _SCORES = 512, 2048, 1 << 27
_SCANNED_TOKENS = 256
_SCAN = "mamba2_chunk_scan"
_CONTINUES_STATES = (5, 15)
"""From this version on, every hybrid can take its recurrent state on by several tokens."""


def piece_tokens(config: Any, length: int, hybrid: bool) -> int:
    """As many as attention's scores leave room for, since every piece widens each weight and visits each expert."""
    if hybrid and tuple(map(int, transformers.__version__.split(".")[:2])) < _CONTINUES_STATES:
        return length
    heads: int = getattr(config.get_text_config(), "num_attention_heads", 1)
    return min(max(_SCORES // (heads * length), _FEWEST_TOKENS), _MOST_TOKENS)


def short_scans(model: nn.Module) -> AbstractContextManager[object]:
    """Some versions' Mamba-2 multiplies before it sums, which takes 4 MiB for each token of Nemotron 3 Nano."""
    code = sys.modules[type(model).__module__]
    return patch.object(code, _SCAN, partial(_scan, getattr(code, _SCAN))) if hasattr(code, _SCAN) else nullcontext()


def _scan(
    scan: Callable[..., tuple[Tensor, Tensor]],
    x: Tensor,
    steps: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    *,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same `scan`, of a few tokens at a time."""
    results, states, size = [], initial_states, max(_SCANNED_TOKENS // len(x), 1)
    for own in zip(*(torch.split(it, size, dim=1) for it in (x, steps, keys, queries)), strict=True):
        chunk = {"chunk_size": min(options["chunk_size"], size)}  # It pads the tokens to whole chunks.
        result, states = scan(
            *own[:2], rates, *own[2:], initial_states=states, return_final_states=True, **options | chunk
        )
        results.append(result)
    assert states is not None
    return (torch.cat(results, dim=1), states) if return_final_states else torch.cat(results, dim=1)
