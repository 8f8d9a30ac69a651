"""Holds a run's rows back until adamk has left the card, and then adds the peer's times to them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from traceback import clear_frames

import torch

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import release_memory
from adamk.bench.peers.vllm_model import model_config
from adamk.bench.peers.vllm_process import time_vllm
from adamk.bench.peers.vllm_run import Job
from adamk.bench.results import Row
from adamk.compiler import Progress
from adamk.errors import InputError

_NAME = "vllm"
_Held = list[tuple[Artifact, Row]]


@contextmanager
def beside_vllm(
    device: torch.device, progress: Progress, on_row: Callable[[Row], None]
) -> Iterator[Callable[[Artifact, Row], None]]:
    """Gives a function that takes a row. However the block ends, every row reaches `on_row`, in order."""
    held: _Held = []
    outcomes: dict[int, float | str] = {}
    try:
        try:
            yield lambda artifact, row: held.append((artifact, row))
        except BrokenPipeError:
            raise
        except Exception as error:
            _drop_locals(error)
            _measure(held, outcomes, device, progress)
            raise
        _measure(held, outcomes, device, progress)
    finally:
        for index, (_, row) in enumerate(held):
            on_row(_with_outcome(row, outcomes.get(index, "The run ended before its turn.")))


def _measure(held: _Held, outcomes: dict[int, float | str], device: torch.device, progress: Progress) -> None:
    """Rows of one model, format and context share an engine. A tree is set against a batch of as many rows."""
    engines: dict[tuple[str, int, bool], list[int]] = {}
    for index, (artifact, row) in enumerate(held):
        try:
            config = json.dumps(model_config(artifact), sort_keys=True)
            engines.setdefault((config, row.context, artifact.graph.caches_fp8), []).append(index)
        except InputError as error:
            outcomes[index] = str(error)
    release_memory()
    for (config, context, fp8_cache), indices in engines.items():
        artifact, first = held[indices[0]]
        batches = sorted({held[index][1].rows for index in indices})
        progress.begin("peer")
        job = Job(json.loads(config), artifact.graph.route is not None, context, batches, fp8_cache)
        result = time_vllm(job, device)
        by_batch = dict(zip(batches, result.outcomes, strict=True))
        outcomes |= {index: by_batch[held[index][1].rows] for index in indices}
        times = (f"batch {n} " + ("failed" if isinstance(it, str) else f"{it:.3f} ms") for n, it in by_batch.items())
        progress.end(f"{f'vLLM {result.version}'.strip()}, {first.model} in {first.format}: {', '.join(times)}")


def _with_outcome(row: Row, outcome: float | str) -> Row:
    if isinstance(outcome, str):
        return replace(row, peer_failures=(f"vLLM has no time for {row.shape}. {outcome}",))
    return replace(row, peers={_NAME: outcome})


def _drop_locals(error: BaseException | None) -> None:
    """A traceback's frames would keep the failed row's weights on the card."""
    while error:
        clear_frames(error.__traceback__)
        error = error.__context__
