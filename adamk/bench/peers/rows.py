"""Holds a run's rows back until adamk has left the card, and then adds the peer's times to them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field, asdict, replace
from traceback import clear_frames
from typing import Any, ClassVar, Protocol, TypeVar

import torch

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import release_memory
from adamk.bench.peers.vllm_model import model_config
from adamk.bench.peers.vllm_process import time_vllm
from adamk.bench.peers.vllm_run import Job
from adamk.compiler import Progress
from adamk.errors import InputError

_NAME = "vllm"


class Compared(Protocol):
    """A row of a benchmark."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def shape(self) -> str: ...

    @property
    def peers(self) -> Mapping[str, float]: ...

    @property
    def peer_failures(self) -> tuple[str, ...]: ...

    def job(self, config: dict[str, Any], mixture: bool) -> Job:
        """What the peer is to time for this row alone."""


R = TypeVar("R", bound=Compared)


@contextmanager
def beside_vllm(
    peer: str | None, device: torch.device, progress: Progress, on_row: Callable[[R], None]
) -> Iterator[Callable[[Artifact, R], None]]:
    """Gives a function that takes a row. However the block ends, every row reaches `on_row`, in order."""
    if not peer:
        yield lambda _, row: on_row(row)
        return
    held: list[tuple[Artifact, R]] = []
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


def _measure(
    held: list[tuple[Artifact, R]], outcomes: dict[int, float | str], device: torch.device, progress: Progress
) -> None:
    """Rows of one model and format share an engine. Those of steps must also have one context."""
    engines: dict[str, dict[int, Job]] = {}
    for index, (artifact, row) in enumerate(held):
        try:
            job = row.job(model_config(artifact), artifact.graph.route is not None)
        except InputError as error:
            outcomes[index] = str(error)
            continue
        job = replace(job, fp8_cache=artifact.graph.caches_fp8)
        shared = replace(job, sizes=[], lengths=[], context=job.context if job.timed == "step" else 0)
        engines.setdefault(json.dumps(asdict(shared), sort_keys=True), {})[index] = job
    release_memory()
    for jobs in engines.values():
        sizes = sorted({job.sizes[0] for job in jobs.values()})
        lengths = [each for job in jobs.values() for each in job.lengths]
        longest = max(jobs.values(), key=lambda job: job.context)
        progress.begin("peer")
        result = time_vllm(replace(longest, sizes=sizes, lengths=lengths), device)
        by_size = dict(zip(sizes, result.outcomes, strict=True))
        outcomes |= {index: by_size[job.sizes[0]] for index, job in jobs.items()}
        by_shape = {held[index][1].shape: outcomes[index] for index in jobs}
        form = "{:g} requests a second" if longest.timed == "capacity" else "{:.3f} ms"
        times = (f"{shape} " + ("failed" if isinstance(it, str) else form.format(it)) for shape, it in by_shape.items())
        progress.end(f"{f'vLLM {result.version}'.strip()}, {held[min(jobs)][0].model_name}: {', '.join(times)}")


def _with_outcome(row: R, outcome: float | str) -> R:
    if isinstance(outcome, str):
        return replace(row, peer_failures=(f"vLLM has no time for {row.shape}. {outcome}",))
    return replace(row, peers={_NAME: outcome})


def _drop_locals(error: BaseException | None) -> None:
    """A traceback's frames would keep the failed row's weights on the card."""
    while error:
        clear_frames(error.__traceback__)
        error = error.__context__
