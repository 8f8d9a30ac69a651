"""Reads the KV cache as the engine's attention does, which is the same under both of its cache managers.

Token t of row b has its keys (kv = 0) or values (kv = 1) in the page at

    pointers[p, 0] + (2 * j + offsets[p, b, kv, t // tokens_per_block]) * page_bytes

where `mapping[layer]` is (p, j). A page is `[kv_heads, tokens_per_block, head_dim]`.
"""

from typing import Any

from torch import Tensor

from adamk.errors import InputError
from adamk.runtime.plugins.pool import Pool, Step


def pool_of(metadata: Any) -> Pool:
    pointers, mapping = metadata.host_kv_cache_pool_pointers, metadata.host_kv_cache_pool_mapping.tolist()
    if any(pool for pool, _ in mapping) or pointers.dim() != 2:
        raise InputError("The KV cache has several pools, and the kernel takes one table of pages for all layers.")
    # These give the pool's shape and extent, and a second opinion on each address.
    buffers = [metadata.kv_cache_manager.get_buffers(layer, kv_layout="HND") for layer in range(len(mapping))]
    first = buffers[0][0, 0]
    addresses = tuple(int(pointers[0, 0]) + 2 * place * first.nbytes for _, place in mapping)
    for layer, (buffer, address) in enumerate(zip(buffers, addresses, strict=True)):
        if buffer.data_ptr() != address or buffer.shape[1:] != (2, *first.shape) or not buffer[0].is_contiguous():
            raise InputError(f"Layer {layer}'s KV pages are not where the plugin expects them, or not in its layout.")
    pages = max((len(buffer) - 1) * buffer.stride(0) // first.numel() + 2 for buffer in buffers)
    return Pool(
        addresses, addresses, (pages, *first.shape), (first.numel(), *first.stride()), first.dtype, first.device
    )


def step_of(metadata: Any, tokens: Tensor) -> Step:
    """Views of the buffers that the engine fills before each replay."""
    rows = len(tokens)
    tables = metadata.kv_cache_block_offsets[0, :rows]
    return Step(tokens, metadata.kv_lens_cuda[:rows], tables[:, 0], tables[:, 1])
