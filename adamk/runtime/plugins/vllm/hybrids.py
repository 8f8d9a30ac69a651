"""What a hybrid needs beyond the adapter: vLLM's recurrent state, and its larger blocks of keys and values.

vLLM gives every layer's cache blocks of one size, so a block of attention has hundreds of tokens to match a state.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.states import HostedStates, RowStates
from adamk.runtime.plugins.vllm.metadata import Described

_BLOCKS = {"GDNAttentionMetadata": "non_spec_state_indices_tensor", "Mamba2AttentionMetadata": "state_indices_tensor_d"}
"""By the class of a layer's metadata, its field with each decoding row's block."""
_PROBED_ROWS = 2
_IDLE_BLOCK = 1
"""Of a trial's state. vLLM would skip a row in the null block, and leave any numbers as its result."""


def is_recurrent(layer: Any) -> bool:
    return hasattr(layer, "get_state_shape")


def check_hybrid(config: Any) -> None:
    cache = config.cache_config
    unsupported = {
        "speculative decoding": config.speculative_config is not None,
        "ReplaySSM": cache.use_replayssm,
        "VLLM_SSM_CONV_STATE_LAYOUT=DS": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT") == "DS",
    }
    if found := [name for name, used in unsupported.items() if used]:
        raise InputError(f"The kernel cannot serve a hybrid with {' or '.join(found)}.")
    if cache.mamba_ssm_cache_dtype != "float32":
        raise InputError("The kernel keeps recurrent state in float32. Give vLLM --mamba-ssm-cache-dtype float32.")


@dataclass(frozen=True)
class SplitBlocks:
    """A pool whose blocks hold several of the kernel's pages. A page's number counts pages' strides, with gaps."""

    whole: Pool
    page_tokens: int

    def __post_init__(self) -> None:
        if self.whole.page_tokens % self.page_tokens or self.whole.strides[0] % self._page_stride:
            raise InputError(
                f"vLLM's KV blocks of {self.whole.page_tokens} tokens do not divide into the kernel's pages. "
                f"Give it --block-size {self.page_tokens}, which it rounds up to a multiple."
            )

    @property
    def pool(self) -> Pool:
        blocks, heads, tokens, size = self.whole.shape
        shape = (blocks - 1) * self._block_pages + tokens // self.page_tokens, heads, self.page_tokens, size
        return replace(self.whole, shape=shape, strides=(self._page_stride, *self.whole.strides[1:]))

    def tables(self, blocks: Tensor) -> Tensor:
        pages = torch.arange(self.whole.page_tokens // self.page_tokens, dtype=torch.int32, device=self.whole.device)
        return torch.add(pages, blocks[:, :, None], alpha=self._block_pages).flatten(1)

    def step(self, step: Step, states: RowStates) -> Step:
        tables = self.tables(step.key_tables)
        return replace(step, key_tables=tables, value_tables=tables, states=states)

    @property
    def _page_stride(self) -> int:
        return self.page_tokens * self.whole.strides[2]

    @property
    def _block_pages(self) -> int:
        return self.whole.strides[0] // self._page_stride


class Hybrid:
    def __init__(self, layers: Sequence[Any], host: HostedStates, page_tokens: int, engine: Host) -> None:
        self._layers, self._host, self._page_tokens = layers, host, page_tokens
        tokens = -(-engine.max_context // page_tokens) * page_tokens
        self.empty_pool = Pool((), (), (host.seats, 0, tokens, 0), (tokens, 0, 1, 0), engine.dtype, engine.device)
        """Goes with `no_attention`. Each row has one block, which holds nothing."""

    def no_attention(self, context: Any) -> Described:
        """For a model that has none. The kernel still holds a row's length to its table's."""
        metadata = context.attn_metadata[self._layers[0].prefix]
        rows, slots = len(metadata.seq_lens), getattr(metadata, _field_of(metadata)).flatten() - 1
        numbers = torch.arange(rows + 1, dtype=torch.int32, device=slots.device)
        return Described(metadata.seq_lens, numbers[:rows, None], slots, numbers, self.empty_pool.page_tokens, 1)

    def decodes(self, context: Any) -> bool:
        """To vLLM, a prompt of one token is no decoding row: it has no state yet."""
        return not context.attn_metadata[self._layers[0].prefix].num_prefills

    def over(
        self, context: Any, pool: Pool, step: Step, trial: Callable[[Pool, Step], Trial]
    ) -> tuple[Pool, Step, Callable[[], Trial]]:
        """The same as the kernel needs them. vLLM skips a row whose state is in the null block, as in a warm-up."""
        split = SplitBlocks(pool, self._page_tokens)
        described = [context.attn_metadata[layer.prefix] for layer in self._layers]
        blocks = torch.stack([getattr(it, _field_of(it))[: step.rows].reshape(step.rows) for it in described])
        states = self._states([layer.kv_cache for layer in self._layers], blocks)
        step = replace(step, lengths=step.lengths * (blocks[0] > 0))
        return split.pool, split.step(step, states), lambda: self._trial(context, split, step, trial)

    def _states(self, caches: Sequence[Sequence[Tensor]], blocks: Tensor) -> RowStates:
        return RowStates.of(self._host, [cache[1] for cache in caches], [cache[0] for cache in caches], blocks)

    def _trial(self, context: Any, split: SplitBlocks, step: Step, trial: Callable[[Pool, Step], Trial]) -> Trial:
        """At start-up only the null block may have memory. So its rows' state has its own, and they are few."""
        lengths = step.lengths.clone()
        lengths[:-_PROBED_ROWS] = 0
        plain = trial(split.whole, replace(step, lengths=lengths))
        live = plain.step.lengths > 0
        blocks = (_IDLE_BLOCK + live.cumsum(0) * live).int()
        caches = _spare_caches(self._layers[0].kv_cache, len(self._layers), int(blocks.max()) + 1)

        def through_engine() -> Tensor:
            with self._decoding_from(context, caches, blocks):
                return plain.engine()

        return Trial(split.step(plain.step, self._states(caches, blocks.expand(len(caches), -1))), through_engine)

    @contextmanager
    def _decoding_from(self, context: Any, caches: Sequence[tuple[Tensor, ...]], blocks: Tensor) -> Iterator[None]:
        described, own = context.attn_metadata, [layer.kv_cache for layer in self._layers]
        metadata = described[self._layers[0].prefix]
        rows, name = len(blocks), _field_of(metadata)
        changes = {
            name: blocks.view(rows, *getattr(metadata, name).shape[1:]),
            "non_spec_query_start_loc": torch.arange(rows + 1, dtype=torch.int32, device=blocks.device),
            **dict.fromkeys(("num_decodes", "num_decode_tokens", "num_actual_tokens"), rows),
        }
        metadata = replace(metadata, **{it.name: changes[it.name] for it in fields(metadata) if it.name in changes})
        context.attn_metadata = {**described, **{layer.prefix: metadata for layer in self._layers}}
        try:
            for layer, cache in zip(self._layers, caches, strict=True):
                layer.kv_cache = cache
            yield
        finally:
            context.attn_metadata = described
            for layer, cache in zip(self._layers, own, strict=True):
                layer.kv_cache = cache


def _field_of(metadata: Any) -> str:
    if (kind := type(metadata).__name__) not in _BLOCKS:
        raise InputError(f"vLLM describes a recurrent layer's step with {kind}, which the plugin does not know.")
    return _BLOCKS[kind]


def _spare_caches(like: Sequence[Tensor], layers: int, blocks: int) -> list[tuple[Tensor, ...]]:
    return list(zip(*(part.new_zeros((layers, blocks, *part.shape[1:])) for part in like), strict=True))
