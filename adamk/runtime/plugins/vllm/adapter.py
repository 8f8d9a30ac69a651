"""Turns vLLM's batches into steps for the binding layer, and brings the kernel's logits to vLLM's sampler.

A model's `forward` gives hidden states, of which vLLM passes some rows to `compute_logits`. The kernel has the logits
already. So its steps give states that hold their own row's number, and `logits_of` looks the rows up.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adamk.errors import CheckError, InputError
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.delegate import Delegate
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.reporting import log

_NULL_BLOCK, _NO_SLOT = 0, -1
BACKENDS = {"FLASH_ATTN"}
"""Others lay their pages out differently, or keep their tables elsewhere."""
_PARALLELISM = ("tensor", "pipeline", "data", "prefill_context", "decode_context")


class Adapter:
    def __init__(self, delegate: Delegate, config: Any) -> None:
        self.delegate = delegate
        self._config = config
        self._model_config = config.model_config.hf_config.to_dict()  # Building the model edits it.
        self._layers: list[Any] = []
        self._numbered: dict[int, Tensor] = {}
        self._logits: Tensor | None = None  # The current step's, if it is the kernel's.
        self._captured: dict[int, Tensor | None] = {}  # The same for each full CUDA graph, by its rows.

    def start(self, model: torch.nn.Module) -> None:
        self._layers = [module for module in model.modules() if hasattr(module, "get_attn_backend")]
        parameters, settings = dict(model.named_parameters(remove_duplicate=False)), self._config.model_config
        if self.delegate.own and not self.delegate.declined:  # Declining is too late: the graphs keep the kernel.
            raise CheckError(
                "vLLM has reloaded its weights, and the megakernel's packed copy cannot follow. Restart it."
            )
        if not self.delegate.settings.weights and os.path.isdir(settings.model):
            self.delegate.settings = replace(self.delegate.settings, weights=settings.model)
        with self.delegate.declining():
            check_config(self._config, quantised=bool(self.delegate.artifact.graph.formats()))
            check_layers(self._layers)
        device = next(iter(parameters.values())).device
        self.delegate.start(Host(device, settings.dtype, settings.max_model_len, config=self._model_config), parameters)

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
        if self.delegate.compiled(rows) and mode != "PIECEWISE" and context.attn_metadata:
            logits = self._through_kernel(context, tokens, positions, lambda *inputs: head(layers(*inputs)))
        if mode == "FULL":
            self._captured[rows] = logits
        self._logits = logits
        return None if logits is None else self._numbered[rows]

    def leave_to_engine(self) -> None:
        self._logits = None
        self.delegate.count_engine_step()

    def logits_of(self, hidden: Tensor) -> Tensor | None:
        """A copy, which the sampler may edit; or None if the step was the engine's."""
        self.delegate.check()
        return None if self._logits is None else look_up(self._logits, hidden)

    def _through_kernel(
        self, context: Any, tokens: Tensor, positions: Tensor, engine: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor | None:
        rows, pool = len(tokens), None
        metadata, *others = (context.attn_metadata[layer.layer_name] for layer in self._layers)
        if metadata.max_query_len != 1 or len(metadata.seq_lens) != rows:
            return None
        with self.delegate.declining():
            if any(other.block_table.data_ptr() != metadata.block_table.data_ptr() for other in others):
                raise InputError("vLLM keeps several block tables. Give it --disable-hybrid-kv-cache-manager.")
            pool = pool_of([layer.kv_cache for layer in self._layers])
        if pool is None:
            return None
        step, longest = step_of(tokens, metadata), self._config.model_config.max_model_len
        if not self.delegate.accepts(
            rows, pool, lambda: probe(context, metadata, step, pool.page_tokens, longest, engine)
        ):
            return None
        if rows not in self._numbered:  # A size is first accepted outside a capture.
            if not self._numbered and pool.shape[1] > 1 and pool.strides[2] != 2 * pool.shape[3]:
                log.info("The kernel reads this KV layout token by token. VLLM_KV_CACHE_LAYOUT=LBHNC is faster.")
            self._numbered[rows] = numbered(rows, self.delegate.artifact.graph.prologue[-1].width, pool)
        # vLLM writes nothing for the rows of a warm-up, so there is nothing to compare with.
        eager = context.cudagraph_runtime_mode.name == "NONE"
        comparable = self.delegate.settings.compare and eager and bool((metadata.slot_mapping >= 0).all())
        return self.delegate.decode(step, (lambda: engine(tokens, positions)) if comparable else None)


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


def check_config(config: Any, quantised: bool) -> None:
    model, offload = config.model_config, config.offload_config
    for kind in _PARALLELISM:
        if (size := getattr(config.parallel_config, f"{kind}_parallel_size")) > 1:
            raise InputError(f"vLLM has {kind}_parallel_size={size}, and the artifact is built for one GPU.")
    unsupported = {
        "a pooling model": model.runner_type != "generate",
        "prompt embeddings": model.enable_prompt_embeds,
        "speculative decoding": config.speculative_config is not None,
        "LoRA": config.lora_config is not None,
        "a KV connector": config.kv_transfer_config is not None,
        "weights offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "a quantised KV cache": config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"),
        "a quantised model in sleep mode": quantised and model.enable_sleep_mode,
        "weight transfers to a quantised model": quantised and config.weight_transfer_config is not None,
        "batch invariance": os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0"),
    }
    if found := [name for name, used in unsupported.items() if used]:
        raise InputError(f"The kernel cannot serve {' or '.join(found)}.")
    if (mode := config.compilation_config.cudagraph_mode.name) in ("PIECEWISE", "FULL"):
        raise InputError(
            f"With cudagraph_mode={mode}, decode steps share their graphs with prompts. "
            "Use FULL_AND_PIECEWISE or FULL_DECODE_ONLY."
        )


def check_layers(layers: Sequence[Any]) -> None:
    if others := {layer.get_attn_backend().get_name() for layer in layers} - BACKENDS:
        raise InputError(f"vLLM's attention backend is {', '.join(others)}. Give it --attention-backend FLASH_ATTN.")
