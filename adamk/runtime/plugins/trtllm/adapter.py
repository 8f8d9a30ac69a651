"""Offers the engine's weights, pages and decode-only batches to the binding layer."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from adamk.errors import CheckError, InputError
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.settings import ARTIFACT
from adamk.runtime.plugins.takeover import Takeover
from adamk.runtime.plugins.trtllm import environment, limits
from adamk.runtime.plugins.trtllm.layout import pool_of, step_of

_OTHER_INPUTS = ("inputs_embeds", "spec_metadata", "lora_params", "mrope_config")


class Adapter:
    """One for each model. It holds neither the cache manager nor its pool, which the engine must be able to free."""

    def __init__(self) -> None:
        if not (settings := environment.received()):
            raise InputError(f"TensorRT-LLM's worker was started before the plugin. Set {ARTIFACT} for the worker.")
        self.takeover = Takeover("TensorRT-LLM", settings)
        self._addresses: list[int] = []
        self._manager: Callable[[], Any] = lambda: None
        self._pool: Pool | None = None
        self._offered: set[int] = set()
        self._warm_up_thread: threading.Thread | None = None

    def loaded(self, model: Any) -> None:
        """Before the engine sizes its cache, so that a quantised model's packed copy is there to be measured."""
        if self.takeover.own and self._offered:
            raise CheckError("TensorRT-LLM reloaded its weights, and the kernel's packed copy is stale. Restart it.")
        self._manager = lambda: None
        if not next(model.parameters()).is_meta:
            with self._declining():
                self._start(model)

    def forward(
        self, model: Any, metadata: Any, tokens: Tensor | None, inputs: Mapping[str, Any], engine: Callable[[], Tensor]
    ) -> Tensor:
        step = None
        if self.takeover.declined is None:
            with self._declining():
                step = self._offer(model, metadata, tokens, inputs)
        # The engine warms up on the thread that builds it, and serves on another.
        self._warm_up_thread = self._warm_up_thread or threading.current_thread()
        self.takeover.set_warm_up(threading.current_thread() is self._warm_up_thread)
        if step and self._pool and self.takeover.accepts(step.rows, self._pool, lambda: Trial(step, engine)):
            # The engine replays each new graph over pages that were never written.
            logits = self.takeover.decode(step, engine, finite=False)
            # Only from a graph does the engine expect a buffer that the next step overwrites.
            return logits if metadata.is_cuda_graph else logits.clone()
        self.takeover.count_engine_step()
        return engine()

    def _offer(self, model: Any, metadata: Any, tokens: Tensor | None, inputs: Mapping[str, Any]) -> Step | None:
        if (manager := metadata.kv_cache_manager) is None:
            return None
        if manager is not self._manager():
            self._start(model)  # Modules may have replaced their weights, and the engine compiled, since `loaded`.
            limits.check_cache(self.takeover.artifact, manager)
            self._pool, self._manager, self._offered = pool_of(metadata), weakref.ref(manager), set()
        limits.check_beams(metadata)
        if tokens is None or any(_given(inputs.get(name)) for name in _OTHER_INPUTS):
            return None
        # Padding for a piecewise graph makes `tokens` the longer.
        if metadata.num_contexts or len(tokens) != metadata.num_generations or not self.takeover.compiled(len(tokens)):
            return None
        step = step_of(metadata, tokens)
        # A size is compared on its first batch. Some warm-ups decode position 0 alone, which shows no rope or history.
        if step.rows not in self._offered and not metadata.is_cuda_graph and int(step.lengths.max()) < 2:
            return None
        self._offered.add(step.rows)
        return step

    def _start(self, model: Any) -> None:
        takeover = self.takeover
        limits.check_version()
        limits.check_model(takeover.artifact, model)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        # Weights that were reloaded in place keep their kernels, which the engine's graphs still launch.
        if (addresses := [parameter.data_ptr() for parameter in parameters.values()]) == self._addresses:
            return
        self._addresses = addresses
        if not takeover.settings.weights and os.path.isdir(folder := model.config._name_or_path):
            takeover.settings = replace(takeover.settings, weights=folder)
        table = model.model.embed_tokens.weight
        longest = model.model_config.max_seq_len or 0  # If it is unset, the cache manager will tell.
        takeover.start(Host(table.device, table.dtype, longest, config=model.config.to_dict()), parameters)

    @contextmanager
    def _declining(self) -> Iterator[None]:
        """All that the plugin reads is private to the engine, and may move in any release."""
        with self.takeover.declining():
            try:
                yield
            except (AttributeError, LookupError, TypeError) as error:
                raise InputError(f"The engine is not built as the plugin expects: {error!r}.") from error


def _given(value: Any) -> bool:
    return value is not None and not (isinstance(value, dict) and not value)
