"""Fills `torch.compile`'s caches on disk for one baseline, beside other processes that do the same for others.

Most of a baseline's time goes into compiling, which needs only a core. The rest is the tuner timing its candidates,
which needs the card to itself, or it would settle on slow ones. So a process holds a lock when it first runs compiled
code, and lets go only while Triton compiles the next candidate. Nothing that is reported is timed here.
"""

import fcntl
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import torch

from adamk.graph import Graph, Op
from adamk.measure.baseline import TorchStep
from adamk.measure.workload import random_workload
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import random_weights

_PAGE_TOKENS = 32  # any size will do: the baseline copies its keys and values out of the pages


def warm_up(
    graph: Graph, batch: int, context: int, options: Mapping[str, Any], device: torch.device, lock: Path
) -> None:
    with taking_turns(lock, device) as turn:
        with turn.taken():
            short = _one_layer_of_each_kind(graph)
            cache = PagedCache(short, batch * -(-context // _PAGE_TOKENS), _PAGE_TOKENS, device, seats=batch)
            model = TorchStep(random_weights(short, device), random_workload(short, cache, batch, context, context))
        model.bind(backend=turn.backend(options))()


@contextmanager
def taking_turns(lock: Path, device: torch.device) -> Iterator["Turn"]:
    with lock.open("a") as file, ExitStack() as stack:
        turn = Turn(file, device)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_sharing_while_triton_compiles(turn))
        yield turn


class Turn:
    """The right to use the card. A file lock, so that a process that dies gives it up."""

    def __init__(self, file: IO[str], device: torch.device) -> None:
        self._file, self._device, self._held = file, device, False

    def backend(self, options: Mapping[str, Any]) -> Callable[..., Any]:
        """For `torch.compile`: its own, but compiled code takes the card for its first run, in which it is tuned."""
        from torch import _inductor

        def compile_module(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            compiled, tuned = _inductor.compile(module, inputs, dict(options)), False

            def run(*arguments: Any) -> Any:
                nonlocal tuned
                with nullcontext() if tuned else self.taken():
                    tuned = True
                    return compiled(*arguments)

            return run

        return compile_module

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lets others have the card for a while, if this process has it."""
        if not self._held:
            yield
            return
        self._give()
        try:
            yield
        finally:
            self._take()

    def _take(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._held = True

    def _give(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._held = False
        fcntl.flock(self._file, fcntl.LOCK_UN)


def _sharing_while_triton_compiles(turn: Turn) -> AbstractContextManager[object]:
    """Should PyTorch stop calling `triton.compile`, the processes take longer turns; they still never overlap."""
    import triton  # type: ignore[import-not-found, import-untyped, unused-ignore]

    return patch.object(triton, "compile", turn.lent()(triton.compile))


def _one_layer_of_each_kind(graph: Graph) -> Graph:
    """Layers with the same block, state and formats compile to the same code."""

    def kind(layer: int) -> object:
        formats = (weight.format_in(layer) for op in graph.layer(layer) for weight in op.weights)
        return graph.layer_blocks[layer], graph.states.get(layer), *formats

    kept = list({kind(layer): layer for layer in range(graph.layers)}.values())

    def cut(op: Op) -> Op:
        names = (attr.name for attr in op.definition.attrs if attr.count == "per layer" and attr.name in op.attrs)
        attrs = {**op.attrs, **{name: tuple(op.attrs[name][layer] for layer in kept) for name in names}}
        weights = (replace(it, formats=tuple(map(it.format_in, kept))) if it.formats[1:] else it for it in op.weights)
        return replace(op, attrs=attrs, weights=tuple(weights))

    pattern = tuple(graph.pattern[layer] for layer in kept) if graph.pattern else ()
    return replace(graph, layers=len(kept), body=tuple(map(cut, graph.body)), pattern=pattern)
