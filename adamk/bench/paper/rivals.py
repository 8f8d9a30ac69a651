"""PyTorch's side of one line: on the packed weights, and on the 16-bit ones. Each line has a process of its own.

The processes compile side by side. Then each is timed alone, once no other is at work.
"""

import fcntl
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from adamk.bench.kernel import format_name
from adamk.bench.paper.requests import OUTPUT_TOKENS, Rival, last_logits, prompts_of, round_ms
from adamk.bench.paper.torch_request import Request, TorchRequest
from adamk.bench.prepare import graph_of
from adamk.bench.warm import Turn, taking_turns
from adamk.graph import Graph
from adamk.graph.quantised import unquantised
from adamk.measure.baseline import failure
from adamk.measure.prompts import weights_of
from adamk.measure.reference import distance
from adamk.spec import Deployment

Rivals = tuple[tuple[Rival, ...], tuple[str, ...]]
"""Those that ran, and why the others did not."""


def time_rivals(deployment: Deployment, device: torch.device, locks: Path) -> Rivals:
    (batch,), ready, failures = deployment.batch.sizes, [], []
    with (locks / "work.lock").open("a") as work:
        fcntl.flock(work, fcntl.LOCK_SH)
        torch.compiler.reset()
        packed = graph_of(deployment)
        with taking_turns(locks / "card.lock", device) as turn:
            for graph in (packed, unquantised(packed)) if packed.formats() else (packed,):
                try:
                    ready.append((format_name(graph), *_prepare(graph, batch, device, turn)))
                except Exception as error:
                    failures.append(failure(f"the {format_name(graph)}", error))
        fcntl.flock(work, fcntl.LOCK_UN)
        fcntl.flock(work, fcntl.LOCK_EX)
        rivals = tuple(Rival(name, round_ms(run, device), error) for name, run, error in ready)
    return rivals, tuple(failures)


def _prepare(graph: Graph, batch: int, device: torch.device, turn: Turn) -> tuple[Callable[[], object], float]:
    """A function that serves the batch, and the error of its logits."""
    on_gpu, prompts = device.type == "cuda", prompts_of(graph, batch)
    given = torch.tensor(prompts)
    with turn.taken():
        weights, tokens = weights_of(graph, device), torch.zeros_like(given, device=device)
        lent = dict(weights)
        model = TorchRequest(graph, lent, tokens, OUTPUT_TOKENS)
        weights |= lent  # a 16-bit matrix is now rows of a joined one
        torch.cuda.empty_cache()
    request: Request = _Captured(model.bind(backend=turn.backend({}))) if on_gpu else model.bind()

    def run() -> tuple[list[list[int]], Tensor]:
        tokens.copy_(given)
        replies, logits = request()
        return replies.tolist(), logits

    with turn.taken():
        replies, logits = run()
        error = distance(logits, last_logits(graph, weights, prompts, replies))
        torch.cuda.empty_cache()
    return run, error


class _Captured:
    """A request as one CUDA graph."""

    def __init__(self, request: Request) -> None:
        self._request = request  # holds the tensors and the kernels that the graph only points to
        request()  # compiles and tunes, which it could not while being captured
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._results = request()

    def __call__(self) -> tuple[Tensor, Tensor]:
        self._graph.replay()
        return self._results
