"""Turns vLLM's batches into steps for the binding layer, and brings the kernel's logits to vLLM's sampler.

A model's `forward` gives hidden states, of which vLLM passes some rows to `compute_logits`. The kernel has the logits
already. So its steps give states that hold their own row's number, and `logits_of` looks the rows up.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamk.errors import CheckError, InputError
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.delegate import Delegate
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step, chains_of
from adamk.runtime.plugins.reporting import log
from adamk.runtime.plugins.routers import record_runners
from adamk.runtime.plugins.vllm.checks import check_config, check_layers, check_rope
from adamk.runtime.plugins.vllm.hybrids import Hybrid, check_hybrid, is_recurrent
from adamk.runtime.plugins.vllm.metadata import Described, described, describing
from adamk.runtime.plugins.vllm.names import by_graph_names

_NULL_BLOCK, _NO_SLOT = 0, -1
_LEARNT_BUFFERS = (".layer_scalar",)


class _Replay(NamedTuple):
    """A full CUDA graph that holds the kernel."""

    logits: Tensor
    inputs: frozenset[int] | None
    """The addresses of all the metadata that it reads. None for a hybrid, which reads more."""


class Adapter:
    def __init__(self, delegate: Delegate, config: Any) -> None:
        self.delegate = delegate
        self._config = config
        self._model_config = config.model_config.hf_config.to_dict()  # Building the model edits it.
        self._layers: list[Any] = []
        self._hybrid: Hybrid | None = None
        self._numbered: Tensor | None = None
        self._unseen = False  # Whether the current step's layers may have run without the model's `forward`.
        self._made_up = False  # Whether the current step is one of vLLM's warm-ups or captures.
        self._logits: Tensor | None = None  # The current step's, if it is the kernel's.
        self._captured: dict[tuple[int, int], _Replay | None] = {}  # by their tokens and requests
        self._replay: _Replay | None = None  # The current step's.

    def start(self, model: torch.nn.Module) -> None:
        layers = [module for module in model.modules() if hasattr(module, "get_attn_backend")]
        self._layers, recurrent = [it for it in layers if not is_recurrent(it)], list(filter(is_recurrent, layers))
        learnt = {name: it for name, it in model.named_buffers() if name.endswith(_LEARNT_BUFFERS)}
        artifact, settings = self.delegate.artifact, self._config.model_config
        parameters = dict(model.named_parameters(remove_duplicate=False)) | learnt
        graph, parameters = artifact.graph, by_graph_names(parameters, artifact.model_config["model_type"])
        if self.delegate.own and not self.delegate.declined:  # Declining is too late: the graphs keep the kernel.
            raise CheckError("vLLM has reloaded its weights, and the megakernel's own copy cannot follow. Restart it.")
        if not self.delegate.settings.weights and os.path.isdir(settings.model):
            self.delegate.settings = replace(self.delegate.settings, weights=settings.model)
        with self.delegate.declining():
            if recurrent:
                check_hybrid(self._config)
            check_config(self._config, graph, self.delegate.captures_chains)
            check_layers(self._layers, graph, settings.max_model_len)
        runners = [module for module in model.modules() if hasattr(module, "_apply_quant_method")]
        host = replace(self._host(next(iter(parameters.values())).device), recorder=partial(record_runners, runners))
        self.delegate.start(host, parameters)
        with self.delegate.declining():  # Only now, since another model's config is a better reason than its rope.
            tables = [it for name, it in model.named_buffers() if name.endswith("cos_sin_cache")]
            check_rope(tables, graph, settings.max_model_len)
        self.delegate.settle(parameters)
        if self.delegate.states:
            self._hybrid = Hybrid(recurrent, self.delegate.states, artifact.page_tokens, host)

    def _host(self, device: torch.device) -> Host:
        model, cache = self._config.model_config, self._config.cache_config
        fixed = cache.kv_cache_memory_bytes or None  # With it, vLLM ignores its share of the card.
        return Host(
            device,
            model.dtype,
            model.max_model_len,
            config=self._model_config,
            cache_bytes=fixed,
            share=1 if fixed or device.type != "cuda" else cache.resolved_gpu_memory_utilization,
            changes_weights=model.enable_sleep_mode or self._config.weight_transfer_config is not None,
        )

    def expect(self, replayed: tuple[int, int] | None, made_up: bool) -> None:
        """Call before every step, with the tokens and requests of any full CUDA graph: a replay skips `forward`."""
        self._replay = None if replayed is None else self._captured.get(replayed)
        self._logits = self._replay.logits if self._replay else None
        self._made_up, self._unseen = made_up, replayed is None
        if not made_up:
            self.delegate.before_step()

    def replay_reads_only(self, *buffers: Tensor) -> bool:
        """Whether the step is a graph of the kernel that needs none of the metadata which vLLM would make of those."""
        inputs = self._replay.inputs if self._replay else None
        return inputs is not None and inputs <= {buffer.data_ptr() for buffer in buffers}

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
        self._logits, self._unseen = None, False
        # While vLLM profiles, it has no metadata. Its piecewise graphs must hold its own layers.
        if not context.attn_metadata or (mode == "PIECEWISE" and self._made_up):
            return None
        if not (self._hybrid.decodes(context) if self._hybrid else self._layers):
            return None
        if not (metadata := self._attention(context)):
            return None
        chains = metadata.max_query_len != 1 or len(metadata.seq_lens) != rows
        if self.delegate.compiled(rows, chains):
            self._logits = self._through_kernel(
                context, metadata, chains, tokens, positions, lambda *both: head(layers(*both))
            )
        if mode == "FULL":
            read = metadata.seq_lens, metadata.block_table, *[metadata.query_start_loc] * chains
            inputs = None if self._hybrid else frozenset(it.data_ptr() for it in read)
            self._captured[rows, len(metadata.seq_lens)] = (
                None if self._logits is None else _Replay(self._logits, inputs)
            )
        if self._logits is None or self._numbered is None:
            return None
        if mode == "NONE" and self._made_up:  # This may be the warm-up for a piecewise graph.
            layers(tokens, positions)
        return self._numbered[:rows]

    def leave_to_engine(self) -> None:
        self._logits, self._unseen = None, False
        self.delegate.count_engine_step()

    def logits_of(self, hidden: Tensor) -> Tensor | None:
        """A copy, which the sampler may edit; or None if the step was the engine's."""
        if self._unseen:  # A breakable graph is replayed outside `forward`, with recurrent layers between its pieces.
            self._unseen = False
            self.delegate.weights_were_read()
        self.delegate.check()
        return None if self._logits is None else look_up(self._logits, hidden)

    def _attention(self, context: Any) -> Described | None:
        if self._hybrid and not self._layers:
            return self._hybrid.no_attention(context)
        return described(context.attn_metadata[self._layers[0].layer_name])

    def _through_kernel(
        self,
        context: Any,
        metadata: Described,
        chains: bool,
        tokens: Tensor,
        positions: Tensor,
        engine: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor | None:
        rows, longest = len(tokens), self._config.model_config.max_model_len
        each = {id(it): it for it in (context.attn_metadata[layer.layer_name] for layer in self._layers)}
        others = map(described, each.values())

        def on_axes(probed: Tensor, at: Tensor) -> Tensor:  # With M-RoPE, text has the same position on each.
            return engine(probed, at.repeat(*positions.shape[:-1], 1))

        def trial_on(pool: Pool, step: Step, chain_rows: int = rows * chains) -> Trial:
            room = min(pool.page_tokens, longest)
            made = chain_probe(step, chain_rows, room) if chain_rows else batch_probe(step, room, longest)
            return _trial_of(context, metadata, made, pool.page_tokens, on_axes)

        trial: Callable[[], Trial] | None = None
        with self.delegate.declining():
            if any(not it or it.block_table.data_ptr() != metadata.block_table.data_ptr() for it in others):
                raise InputError("vLLM keeps several block tables. Give it --disable-hybrid-kv-cache-manager.")
            caches, step = [layer.kv_cache for layer in self._layers], step_of(tokens, metadata, chains)
            pool = self._hybrid.empty_pool if self._hybrid and not caches else pool_of(caches)
            if self._hybrid:
                pool, step, trial = self._hybrid.over(context, pool, step, trial_on)
            else:
                trial = partial(trial_on, pool, step)
        if trial is None:
            return None
        self.delegate.narrow(pool)  # After its warm-up, vLLM gives up the blocks that it has no memory for.
        eager = context.cudagraph_runtime_mode.name == "NONE"
        # No warm-up need have a short prompt, and the first request with one would then wait for the comparison.
        for size in self.delegate.chain_sizes if eager and self._made_up else ():
            self.delegate.accepts(size, pool, partial(trial_on, pool, step, size), chains=True)
        if not self.delegate.accepts(rows, pool, trial, chains):
            return None
        if self._numbered is None:  # A size is first accepted outside a capture.
            if pool.shape[1] > 1 and pool.strides[2] != 2 * pool.shape[3]:
                log.info("The kernel reads this KV layout token by token. VLLM_KV_CACHE_LAYOUT=LBHNC is faster.")
            artifact = self.delegate.artifact
            self._numbered = numbered(artifact.engine_kernels[-1].batch, artifact.graph.prologue[-1].width, pool)
        # vLLM writes nothing for the rows of a warm-up, so there is nothing to compare with.
        comparable = self.delegate.settings.compare and eager and bool((metadata.slot_mapping >= 0).all())
        return self.delegate.decode(step, (lambda: engine(tokens, positions)) if comparable else None)


def pool_of(caches: Sequence[Tensor]) -> Pool:
    """A layer's cache is `[blocks, kv_heads, block_size, 2 * head_dim]` in any physical order, each key first.

    One of latents has no axis for heads. Each token's latent is followed by its turned key, as the kernel has them.
    """
    caches = [cache[:, None] if cache.dim() == 3 else cache for cache in caches]
    if any(cache.dim() != 4 for cache in caches):
        raise InputError(f"vLLM's KV cache is {list(caches[0].shape)}, and the plugin knows only one with four axes.")
    pool = Pool.of(*zip(*(cache.chunk(2, -1) for cache in caches), strict=True))
    if pool.uneven and not all(cache.is_contiguous() for cache in caches):
        raise InputError("Where the layers' heads differ, the kernel reads one layout. Set VLLM_KV_CACHE_LAYOUT=LBHNC.")
    return pool


def step_of(tokens: Tensor, metadata: Described, chains: bool = False) -> Step:
    """Rows that pad a graph have the length 0. Those of a warm-up write to the null block, which no request reads."""
    lengths, tables = metadata.seq_lens, metadata.block_table
    if not chains:
        return Step(tokens.int(), lengths, tables, tables)
    starts = metadata.query_start_loc[: len(lengths) + 1]
    lengths = torch.maximum(lengths, starts.diff())  # For a graph's warm-up, Triton's backend sets every length to 1.
    # A drafter may pad a draft with -1, which is then rejected whatever its logits.
    return chains_of(tokens.int().clamp(min=0), starts[1:], lengths, tables, tables)


def numbered(rows: int, width: int, pool: Pool) -> Tensor:
    """Hidden states whose first eight bytes are the row's number. vLLM only copies them."""
    hidden = torch.zeros((rows, width), dtype=pool.dtype, device=pool.device)
    hidden.view(torch.int64)[:, 0] = torch.arange(rows)
    return hidden


def look_up(logits: Tensor, hidden: Tensor) -> Tensor:
    return logits.index_select(0, hidden.view(torch.int64)[:, 0])


def batch_probe(step: Step, page_tokens: int, longest: int) -> Step:
    """A step as large as `step`, to compare the two paths on.

    Most of the pool has no memory behind it during start-up. So a row gets only the null block, which always has, and
    the block that its row of `step` writes to. Without any such block, the last one has the null block alone.
    """
    tables = torch.full_like(step.key_tables, _NULL_BLOCK)
    lengths = [0] * step.rows
    for row, length in enumerate(step.lengths.tolist()):
        if length and longest > page_tokens and (block := int(step.key_tables[row, (length - 1) // page_tokens])):
            place = (page_tokens // 2 + row) % min(page_tokens, longest - page_tokens)
            tables[row, 1], lengths[row] = block, page_tokens + place + 1
    if not any(lengths):
        lengths[-1] = page_tokens
    return Step(_probe_tokens(step.rows, tables), tables.new_tensor(lengths), tables, tables)


def chain_probe(step: Step, rows: int, page_tokens: int) -> Step:
    """One chain, which ends the null block."""
    count, tables = min(rows, page_tokens // 2), torch.full_like(step.key_tables[:1], _NULL_BLOCK)
    ends, lengths = tables.new_tensor([count]), tables.new_tensor([page_tokens])
    return chains_of(_probe_tokens(count, tables), ends, lengths, tables, tables)


def _probe_tokens(count: int, like: Tensor) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.int32, device=like.device)


def _trial_of(
    context: Any, metadata: Described, probe: Step, page_tokens: int, engine: Callable[[Tensor, Tensor], Tensor]
) -> Trial:
    """`engine` takes tokens and positions, and gives logits."""
    seen = probe.lengths.clamp(min=1)  # To vLLM, an idle row is one token that has no slot.
    positions = seen.long() - 1
    blocks = probe.key_tables.gather(1, positions[:, None] // page_tokens)[:, 0]
    slots = torch.where(probe.lengths > 0, blocks * page_tokens + positions % page_tokens, _NO_SLOT)
    count = probe.rows if probe.tree else 1
    own = Described(
        seen[count - 1 :].clone(),
        probe.key_tables[count - 1 :].clone(),
        slots.to(metadata.slot_mapping),
        torch.arange(0, probe.rows + 1, count).to(metadata.query_start_loc),
        max(metadata.max_seq_len, int(seen.max())),
        count,
    )

    def through_engine() -> Tensor:
        try:
            with describing(context, own):
                return engine(probe.tokens, positions)
        except Exception as error:
            raise InputError(f"vLLM could not run the step to compare with: {error!r}.") from error

    return Trial(probe, through_engine)
