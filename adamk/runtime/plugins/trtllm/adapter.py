"""Offers the engine's weights, pages and batches to the binding layer.

Token t of row b has its keys (kv = 0) or values (kv = 1) in the page at

    pointers[p, 0] + (2 * j + offsets[p, b, kv, t // tokens_per_block]) * page_bytes

where `mapping[layer]` is (p, j). A page is `[kv_heads, tokens_per_block, head_dim]`.
"""

import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import short_window
from adamk.errors import CheckError, InputError
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.delegate import Delegate, capturing
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step, chains_of
from adamk.runtime.plugins.routers import record_gates
from adamk.runtime.plugins.settings import ARTIFACT
from adamk.runtime.plugins.trtllm import environment
from adamk.runtime.plugins.trtllm.executor import extend_executor

_OTHER_INPUTS = ("inputs_embeds", "spec_metadata", "lora_params", "mrope_config")
VERSIONS = ("1.3", "1.4")
_PARALLELISM = {"tp_size": "tensor", "pp_size": "pipeline", "cp_size": "context"}
_FEATURES = {
    "spec_config": "speculative decoding (speculative_config)",
    "lora_config": "LoRA (lora_config)",
    "sparse_attention_config": "sparse attention (sparse_attention_config)",
    "kv_cache_compression_config": "KV cache compression (kv_cache_compression_config)",
}


class Adapter:
    """One for each model. It holds neither the cache manager nor its pool, which the engine must be able to free."""

    def __init__(self) -> None:
        if not (settings := environment.received()):
            raise InputError(f"TensorRT-LLM's worker was started before the plugin. Set {ARTIFACT} for the worker.")
        self.delegate = Delegate("TensorRT-LLM", settings)
        self._storages: list[int] = []
        self._manager: Callable[[], Any] = lambda: None
        self._pool: Pool | None = None
        self._offered: set[int] = set()
        self._has_run = False

    def loaded(self, model: Any) -> None:
        """Before the engine sizes its cache, so that the plugin's own copies are there to be measured."""
        if self.delegate.own and self._offered:
            raise CheckError("TensorRT-LLM reloaded its weights, and the kernel's own copy is stale. Restart it.")
        self._manager = lambda: None
        if not next(model.parameters()).is_meta:
            with self._declining():
                self._start(model)

    def forward(
        self, model: Any, metadata: Any, tokens: Tensor | None, inputs: Mapping[str, Any], engine: Callable[[], Tensor]
    ) -> Tensor:
        if not self._has_run:  # Until now, modules could still rearrange their weights.
            self._has_run, self._storages = True, []
            with self._declining():
                self._start(model)
            self.delegate.settle(dict(model.named_parameters(remove_duplicate=False)))
        with self.delegate.reading_weights():
            return self._step(model, metadata, tokens, inputs, engine)

    def _step(
        self, model: Any, metadata: Any, tokens: Tensor | None, inputs: Mapping[str, Any], engine: Callable[[], Tensor]
    ) -> Tensor:
        step = None
        if self.delegate.declined is None:
            with self._declining():
                step = self._offer(model, metadata, tokens, inputs)
        if step and self._pool:
            last = _last_rows(metadata) if step.tree and not inputs.get("return_context_logits") else None
            by_row = engine if last is None else lambda: _spread(engine(), last, step.rows)
            if self.delegate.accepts(step.rows, self._pool, lambda: Trial(step, by_row), step.tree is not None):
                logits = self.delegate.decode(step, by_row)
                if last is not None:
                    return logits[last]
                # Only from a graph does the engine expect a buffer that the next step overwrites.
                return logits if metadata.is_cuda_graph else logits.clone()
        self.delegate.count_engine_step()
        return engine()

    def _offer(self, model: Any, metadata: Any, tokens: Tensor | None, inputs: Mapping[str, Any]) -> Step | None:
        if (manager := metadata.kv_cache_manager) is None:
            return None
        if manager is not self._manager():
            self._start(model)  # Modules may have replaced their weights, and the engine compiled, since `loaded`.
            check_cache(self.delegate.artifact, manager)
            self._pool, self._manager, self._offered = pool_of(metadata), weakref.ref(manager), set()
        check_beams(metadata)
        if tokens is None or any(_given(inputs.get(name)) for name in _OTHER_INPUTS):
            return None
        chains = metadata.num_contexts > 0
        # Padding for a piecewise graph makes `tokens` the longer.
        if len(tokens) != metadata.num_tokens or not self.delegate.compiled(len(tokens), chains):
            return None
        if chains:
            # Prompts of one token each would show no rope or history in a comparison.
            plain = metadata.num_tokens == metadata.num_seqs
            return None if plain or capturing(tokens.device) else chained_step_of(metadata, tokens)
        step = step_of(metadata, tokens)
        # A size is compared on its first batch. Some warm-ups decode position 0 alone, which shows no rope or history.
        if step.rows not in self._offered and not metadata.is_cuda_graph and int(step.lengths.max()) < 2:
            return None
        self._offered.add(step.rows)
        return step

    def _start(self, model: Any) -> None:
        delegate = self.delegate
        check_version()
        extend_executor()
        check_model(delegate.artifact, model)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        # Weights that were reloaded in place keep their kernels, which the engine's graphs still launch.
        if (storages := [id(parameter.untyped_storage()) for parameter in parameters.values()]) == self._storages:
            return
        self._storages = storages
        if not delegate.settings.weights and os.path.isdir(folder := model.config._name_or_path):
            delegate.settings = replace(delegate.settings, weights=folder)
        table = model.model.embed_tokens.weight
        longest = model.model_config.max_seq_len or 0  # If it is unset, the cache manager will tell.
        gates = partial(record_gates, [module for name, module in model.named_modules() if name.endswith(".gate")])
        host = Host(table.device, table.dtype, longest, config=model.config.to_dict(), recorder=gates)
        delegate.start(host, parameters)

    @contextmanager
    def _declining(self) -> Iterator[None]:
        """All that the plugin reads is private to the engine, and may move in any release."""
        with self.delegate.declining():
            try:
                yield
            except (AttributeError, ImportError, LookupError, TypeError) as error:
                raise InputError(f"The engine is not built as the plugin expects: {error!r}.") from error


def _given(value: Any) -> bool:
    return value is not None and not (isinstance(value, dict) and not value)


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


def chained_step_of(metadata: Any, tokens: Tensor) -> Step:
    """For a batch with prompts, whose sequences come first."""
    count = metadata.num_seqs
    tables, lengths = metadata.kv_cache_block_offsets[0, :count], metadata.kv_lens_cuda[:count]
    return chains_of(tokens, _last_rows(metadata) + 1, lengths, tables[:, 0], tables[:, 1])


def _last_rows(metadata: Any) -> Tensor:
    return torch.cumsum(metadata.seq_lens_cuda[: metadata.num_seqs], 0) - 1


def _spread(logits: Tensor, last: Tensor, rows: int) -> Tensor:
    """The engine gives a row for each sequence."""
    return logits.new_zeros((rows, logits.shape[1])).index_copy_(0, last, logits)


def check_version() -> None:
    version = sys.modules["tensorrt_llm"].__version__
    if ".".join(re.findall(r"\d+", version)[:2]) not in VERSIONS:
        raise InputError(f"This is TensorRT-LLM {version}, and the plugin knows {' and '.join(VERSIONS)}.")


def check_model(artifact: Artifact, model: Any) -> None:
    config = model.model_config
    for name, kind in _PARALLELISM.items():
        if (size := getattr(config.mapping, name)) != 1:
            raise InputError(f"The engine has {kind} parallelism of {size}, and the artifact was built for one GPU.")
    if config.attn_backend.upper() != "TRTLLM":
        raise InputError(f"attn_backend is {config.attn_backend}, and the kernel reads only the pages of TRTLLM.")
    if algorithm := config.quant_config.kv_cache_quant_algo:
        raise InputError(f"The KV cache is quantised ({algorithm}), and the kernel's is 16-bit.")
    for name, feature in _FEATURES.items():
        if getattr(config, name, None) is not None:
            raise InputError(f"The kernel has no {feature}.")
    if hasattr(model.model, "_orig_mod") or hasattr(model.model, "compiled_model"):  # The second compiles only prefill.
        raise InputError("The model is under torch.compile. Leave torch_compile_config out.")
    if window := short_window(artifact.graph, artifact.max_context):
        raise InputError(
            f"The model attends to a window of {window:,} tokens, beyond which the engine may reuse a row's "
            f"pages. Build with batch.max_context={window}."
        )


def check_beams(metadata: Any) -> None:
    """Only a batch that decodes shows them."""
    if metadata.beam_width != 1:
        raise InputError(f"The engine searches {metadata.beam_width} beams, and the kernel follows one for each row.")


def check_cache(artifact: Artifact, manager: Any) -> None:
    if manager.max_seq_len > artifact.max_context:
        raise InputError(
            f"The engine's rows can reach {manager.max_seq_len:,} tokens, and the artifact's {artifact.max_context:,}. "
            f"Set max_seq_len to {artifact.max_context}, or build with batch.max_context={manager.max_seq_len}."
        )
    if any(window and window < manager.max_seq_len for window in manager.max_attention_window_vec):
        raise InputError("The KV cache keeps only a window of each row. Leave max_attention_window out.")
