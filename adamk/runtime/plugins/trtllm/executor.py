"""What the plugin adds to the engine's executor, which runs even where a graph is replayed.

It announces each step, and fails the request whose logits are not finite: the sampler would end the CUDA context.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from adamk.runtime.plugins.reporting import NOT_FINITE, log


@dataclass(frozen=True)
class _Flags:
    """For each row of a step's logits, whether it had a NaN."""

    host: Tensor
    copied: torch.cuda.Event | None
    owners: list[Any]
    """The request of each row, but for those that pad a graph."""

    @classmethod
    def take(cls, batch: Any, logits: Tensor) -> "_Flags":
        """Leaves zeros in the NaNs' place, and does not wait for the device."""
        host = logits.amax(-1).isnan().to("cpu", non_blocking=True)
        logits.nan_to_num_(0, torch.inf, -torch.inf)
        owners = [
            request
            for request in batch.context_requests
            for _ in range(request.context_chunk_size if request.py_return_context_logits else 1)
        ]
        copied = torch.cuda.current_stream().record_event() if logits.is_cuda else None
        return cls(host, copied, [*owners, *batch.generation_requests])

    def failed(self) -> list[Any]:
        if self.copied:
            self.copied.synchronize()
        return [request for request, bad in zip(self.owners, self.host.tolist(), strict=False) if bad]


def extend_executor() -> None:
    """Can be called again.

    The executor queues a step's sampling before it reads the last step's tokens. A request may be ended only after
    both, and must be before its tokens are sent.
    """
    executor = import_module("tensorrt_llm._torch.pyexecutor.py_executor").PyExecutor
    if hasattr(executor, "adamk_failed"):
        return
    hooks: dict[str, Callable[..., Any]] = {
        "_forward_step": _announce,
        "_sample_async": _sample,
        "_update_requests": _update,
        "_handle_responses": _respond,
    }
    stock = {name: getattr(executor, name) for name in (*hooks, "_handle_errors")}  # All, or none is replaced.
    for name, hook in hooks.items():
        setattr(executor, name, _around(stock[name], hook))
    executor.adamk_failed = ()


def _around(stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(executor: Any, *arguments: Any, **keywords: Any) -> Any:
        return hook(lambda: stock(executor, *arguments, **keywords), executor, *arguments)

    return method


def _announce(stock: Callable[[], Any], executor: Any, *_: Any) -> Any:
    if adapter := getattr(executor.model_engine.model, "adamk", None):
        adapter.delegate.before_step()
    return stock()


def _sample(stock: Callable[[], Any], executor: Any, batch: Any, outputs: Any) -> Any:
    adapter = getattr(executor.model_engine.model, "adamk", None)
    if outputs is None or adapter is None or adapter.delegate.declined:  # Its rows may then be beams or drafts.
        return stock()
    with torch.inference_mode():
        flags = _Flags.take(batch, outputs["logits"])
    if (state := stock()) is not None:
        state.adamk_flags = flags
    return state


def _update(stock: Callable[[], Any], executor: Any, state: Any, *_: Any) -> Any:
    if flags := getattr(state, "adamk_flags", None):
        executor.adamk_failed = (*executor.adamk_failed, *flags.failed())
    return stock()


def _respond(stock: Callable[[], Any], executor: Any, *_: Any) -> Any:
    if executor.adamk_failed:
        failed, executor.adamk_failed = set(map(id, executor.adamk_failed)), ()
        for request in [request for request in executor.active_requests if id(request) in failed]:
            log.error("Request %s has failed. %s", request.py_request_id, NOT_FINITE)
            executor._handle_errors(NOT_FINITE, requests=[request], charge_budget=False)
    return stock()
