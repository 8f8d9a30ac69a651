"""A workload's cache, copied into a pool as another engine lays it out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from adamk.bench.workload import Workload
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.vllm.adapter import pool_of, step_of


@dataclass(frozen=True)
class EnginePool:
    pool: Pool
    step: Step
    finite: bool
    """As the adapter passes it to `Takeover.decode`."""
    looks_up: bool
    """Whether the logits reach the sampler by their rows' numbers."""
    memory: Tensor


def trtllm_pool(workload: Workload) -> EnginePool:
    """The first cache manager's: a block has the keys and values of all layers, and tables count pages."""
    cache, layers = workload.cache, workload.graph.layers
    blocks, *page = cache.keys[0].shape
    memory = cache.keys[0].new_empty(blocks, layers, 2, *page)
    for layer in range(layers):
        memory[:, layer, 0], memory[:, layer, 1] = cache.keys[layer], cache.values[layer]
    pages = memory.view(-1, *page)
    views = [pages[2 * layer :][: len(pages) - 2 * (layers - 1)] for layer in range(layers)]
    offsets = torch.stack([workload.tables * 2 * layers + half for half in (0, 1)], dim=1)
    step = Step(workload.tokens, workload.lengths, offsets[:, 0], offsets[:, 1])
    return EnginePool(Pool.of(views, views), step, finite=False, looks_up=False, memory=memory)


def vllm_pool(workload: Workload, tokens_outside: bool) -> EnginePool:
    """Each key lies beside its value. A block is ordered by token and then head, or the other way round."""
    cache, layers = workload.cache, workload.graph.layers
    blocks, heads, tokens, size = cache.keys[0].shape
    memory = cache.keys[0].new_empty(
        layers, blocks, *((tokens, heads) if tokens_outside else (heads, tokens)), 2 * size
    )
    caches = (memory.transpose(2, 3) if tokens_outside else memory).unbind()
    for own, keys, values in zip(caches, cache.keys, cache.values, strict=True):
        own[..., :size], own[..., size:] = keys, values
    metadata = SimpleNamespace(seq_lens=workload.lengths, block_table=workload.tables)
    step = step_of(workload.tokens, metadata)
    return EnginePool(pool_of(caches), step, finite=True, looks_up=True, memory=memory)


LAYOUTS: Mapping[str, Callable[[Workload], EnginePool]] = {
    "trtllm": trtllm_pool,
    "vllm-LBHNC": partial(vllm_pool, tokens_outside=False),
    "vllm-LBNHC": partial(vllm_pool, tokens_outside=True),
}
SERVED = ("trtllm", "vllm-LBHNC")
"""The layouts of the commands that adamk prints. The other is vLLM's default."""
