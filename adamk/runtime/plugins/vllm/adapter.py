"""Turns vLLM's batches into steps for the binding layer, and brings the kernel's logits to vLLM's sampler.

A model's `forward` gives hidden states, of which vLLM passes some rows to `compute_logits`. The kernel has the logits
already. So its steps give states that hold their own row's number, and `logits_of` looks the rows up.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adamk.errors import CheckError, InputError
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.reporting import log
from adamk.runtime.plugins.takeover import Takeover
from adamk.runtime.plugins.vllm.probe import probe
from adamk.runtime.plugins.vllm.support import check_config, check_layers


class Adapter:
    def __init__(self, takeover: Takeover, config: Any) -> None:
        self.takeover = takeover
        self._config = config
        self._model_config = config.model_config.hf_config.to_dict()  # Building the model edits it.
        self._layers: list[Any] = []
        self._numbered: dict[int, Tensor] = {}
        self._logits: Tensor | None = None  # The current step's, if it is the kernel's.
        self._captured: dict[int, Tensor | None] = {}  # The same for each full CUDA graph, by its rows.

    def start(self, model: torch.nn.Module) -> None:
        self._layers = [module for module in model.modules() if hasattr(module, "get_attn_backend")]
        parameters, settings = dict(model.named_parameters(remove_duplicate=False)), self._config.model_config
        if self.takeover.own and not self.takeover.declined:  # Declining is too late: the graphs keep the kernel.
            raise CheckError(
                "vLLM has reloaded its weights, and the megakernel's packed copy cannot follow. Restart it."
            )
        if not self.takeover.settings.weights and os.path.isdir(settings.model):
            self.takeover.settings = replace(self.takeover.settings, weights=settings.model)
        with self.takeover.declining():
            check_config(self._config, quantised=bool(self.takeover.artifact.graph.formats()))
            check_layers(self._layers)
        device = next(iter(parameters.values())).device
        self.takeover.start(Host(device, settings.dtype, settings.max_model_len, config=self._model_config), parameters)

    def expect(self, replayed_rows: int | None) -> None:
        """Call before every step, with the rows of its full CUDA graph if it has one: a replay skips `forward`."""
        self._logits = None if replayed_rows is None else self._captured.get(replayed_rows)

    def decode(
        self,
        context: Any,
        tokens: Tensor,
        positions: Tensor,
        layers: Callable[..., Tensor],
        head: Callable[..., Tensor],
    ) -> Tensor | None:
        """The step's hidden states, or None if it is the engine's. `layers` and `head` are the engine's own path."""
        rows, mode = len(tokens), context.cudagraph_runtime_mode.name
        logits = None
        # A piecewise graph serves prompts too, whatever it is captured on. While vLLM profiles, it has no metadata.
        if self.takeover.compiled(rows) and mode != "PIECEWISE" and context.attn_metadata:
            logits = self._through_kernel(context, tokens, positions, lambda *inputs: head(layers(*inputs)))
        if mode == "FULL":
            self._captured[rows] = logits
        self._logits = logits
        return None if logits is None else self._numbered[rows]

    def leave_to_engine(self) -> None:
        self._logits = None
        self.takeover.count_engine_step()

    def logits_of(self, hidden: Tensor) -> Tensor | None:
        """A copy, which the sampler may edit; or None if the step was the engine's."""
        self.takeover.check()
        return None if self._logits is None else look_up(self._logits, hidden)

    def _through_kernel(
        self, context: Any, tokens: Tensor, positions: Tensor, engine: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor | None:
        rows, pool = len(tokens), None
        metadata, *others = (context.attn_metadata[layer.layer_name] for layer in self._layers)
        if metadata.max_query_len != 1 or len(metadata.seq_lens) != rows:
            return None
        with self.takeover.declining():
            if any(other.block_table.data_ptr() != metadata.block_table.data_ptr() for other in others):
                raise InputError("vLLM keeps several block tables. Give it --disable-hybrid-kv-cache-manager.")
            pool = pool_of([layer.kv_cache for layer in self._layers])
        if pool is None:
            return None
        step, longest = step_of(tokens, metadata), self._config.model_config.max_model_len
        if not self.takeover.accepts(
            rows, pool, lambda: probe(context, metadata, step, pool.page_tokens, longest, engine)
        ):
            return None
        if rows not in self._numbered:  # A size is first accepted outside a capture.
            if not self._numbered and pool.shape[1] > 1 and pool.strides[2] != 2 * pool.shape[3]:
                log.info("The kernel reads this KV layout token by token. VLLM_KV_CACHE_LAYOUT=LBHNC is faster.")
            self._numbered[rows] = numbered(rows, self.takeover.artifact.graph.prologue[-1].width, pool)
        # vLLM writes nothing for the rows of a warm-up, so there is nothing to compare with.
        eager = context.cudagraph_runtime_mode.name == "NONE"
        comparable = self.takeover.settings.compare and eager and bool((metadata.slot_mapping >= 0).all())
        return self.takeover.decode(step, (lambda: engine(tokens, positions)) if comparable else None)


def pool_of(caches: Sequence[Tensor]) -> Pool:
    """A layer's cache is `[blocks, kv_heads, block_size, 2 * head_dim]` in any physical order, each key first."""
    if any(cache.dim() != 4 for cache in caches):
        raise InputError(f"vLLM's KV cache is {list(caches[0].shape)}, and the plugin knows only one with four axes.")
    size = caches[0].shape[-1] // 2
    return Pool.of([cache[..., :size] for cache in caches], [cache[..., size:] for cache in caches])


def step_of(tokens: Tensor, metadata: Any) -> Step:
    """Rows that pad a graph have the length 0. Those of a warm-up write to the null block, which no request reads."""
    return Step(tokens.int(), metadata.seq_lens, metadata.block_table, metadata.block_table)


def numbered(rows: int, width: int, pool: Pool) -> Tensor:
    """Hidden states whose first eight bytes are the row's number. vLLM only copies them."""
    hidden = torch.zeros((rows, width), dtype=pool.dtype, device=pool.device)
    hidden.view(torch.int64)[:, 0] = torch.arange(rows)
    return hidden


def look_up(logits: Tensor, hidden: Tensor) -> Tensor:
    return logits.index_select(0, hidden.view(torch.int64)[:, 0])
