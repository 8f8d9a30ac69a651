"""Builds several artifacts and compiles their baselines at once, in processes that have ended before any timing."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from adamk.artifact.artifact import Artifact
from adamk.artifact.encoding import encode
from adamk.artifact.store import open_artifact
from adamk.bench.warm import warm_up
from adamk.compiler import Progress
from adamk.compiler.driver import open_target
from adamk.compiler.pass_runner import Runner
from adamk.graph import Graph
from adamk.ir.opgraph import OpGraph
from adamk.measure.baseline import COMPILER_OPTIONS
from adamk.measure.local import build_in_cache
from adamk.spec import Deployment

_WARM_UP_BYTES = 3 << 30
"""An estimate of what a process takes of the card while it compiles a baseline, on average over the suite."""


def prepare(
    deployments: Sequence[Deployment], device: torch.device, baselines: bool, progress: Progress
) -> list[Artifact | Exception]:
    """Each deployment's artifact, or why it has none. Baselines are compiled for its `max_context`."""
    # More than the cores: a warm-up often waits for the card, and a short second wave would leave most of them idle.
    count = len(os.sched_getaffinity(0)) * 2
    if baselines and device.type == "cuda":
        count = max(min(count, torch.cuda.mem_get_info(device)[0] // _WARM_UP_BYTES), 1)
    pool = processes(count)
    with TemporaryDirectory(prefix="adamk-") as folder, pool:
        progress.begin("build")
        builds = [pool.submit(_build, deployment) for deployment in deployments]
        # A baseline needs only the graph, so it need not wait for the search and NVRTC.
        shapes = {
            _shape_key(each, batch): (each, batch)
            for each in deployments
            for batch in (*each.batch.sizes, *each.tree_rows)
        }
        warming = [
            pool.submit(_warm, deployment, batch, options, device, Path(folder, "card.lock"))
            for options in reversed(list(COMPILER_OPTIONS.values()))  # the slowest first
            for deployment, batch in (shapes.values() if baselines else ())
        ]
        if warming:
            import_module("torch._inductor.compile_fx")  # seconds that the first row would otherwise wait
        results = [_outcome(build) for build in builds]
        progress.end(f"{sum(isinstance(result, Artifact) for result in results)} artifacts")
        if warming:
            progress.begin("baselines")
            failures = [failure for job in warming if (failure := job.exception())]
            progress.end(f"{len(warming) - len(failures)} compiled")
            if failures:
                progress.note(f"{len(failures)} baselines will be compiled in their turn instead: {failures[0]!r}")
    return results


def processes(count: int) -> ProcessPoolExecutor:
    # A forked child could not use CUDA.
    return ProcessPoolExecutor(count, get_context("spawn"), _keep_to_one_core)


def graph_of(deployment: Deployment) -> Graph:
    """Without the rest of a build."""
    checkpoint, target = open_target(deployment, Progress())
    return Runner(deployment, checkpoint, target, None, Progress()).value(OpGraph).graph


def _shape_key(deployment: Deployment, batch: int) -> bytes:
    """Deployments that differ only in their card share their baselines."""
    return encode([deployment.model, deployment.pipeline, batch, deployment.batch.max_context])


def _outcome(build: Future[Path]) -> Artifact | Exception:
    try:
        return open_artifact(build.result())
    except Exception as error:
        return error


def _warm(deployment: Deployment, batch: int, options: Mapping[str, Any], device: torch.device, lock: Path) -> None:
    assert deployment.batch.max_context
    warm_up(graph_of(deployment), batch, deployment.batch.max_context, options, device, lock)
    torch.cuda.empty_cache()  # the process outlives the job, and others need the room


def _build(deployment: Deployment) -> Path:
    return build_in_cache(deployment).path


def _keep_to_one_core() -> None:
    """Left alone, each process would start as many compilers and threads as there are cores."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
