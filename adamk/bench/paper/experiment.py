"""Runs the experiment: builds and baselines side by side, and then the serving engine alone, without HTTP."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import format_name, release_memory
from adamk.bench.paper.requests import (
    CONTEXT,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    Result,
    last_logits,
    likeliest_error,
    prompts_of,
    round_ms,
)
from adamk.bench.paper.rivals import Rivals, time_rivals
from adamk.bench.peers.rows import beside_vllm
from adamk.bench.prepare import prepare, processes
from adamk.bench.results import measure_each
from adamk.compiler import Progress
from adamk.errors import CheckError
from adamk.measure.local import local_deployment
from adamk.measure.prompts import weights_of
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import MAX_LOGPROBS, Event, Options, Request, Sampling
from adamk.spec import Deployment

MODELS = ("qwen3-1.7b", "qwen2.5-1.5b")
BATCHES = (1, 2, 4, 8, 16)
_RIVAL_BYTES = 7 << 30
"""What a process of baselines takes of the card, for the paper's models."""


def deployments_of(overrides: Sequence[str], device: torch.device) -> list[Deployment]:
    """One for each line. Overrides may name another model, format or batch sizes."""
    keys = {word.lstrip("+").partition("=")[0] for word in overrides}
    models = [[]] if keys & {"model", "model.source"} else [[f"+model={name}"] for name in MODELS]
    packed = [] if "model.quantization" in keys else ["model.quantization=w4a16"]
    lines = []
    for model in models:
        deployment = local_deployment([*model, *overrides, *packed], CONTEXT, device)
        for batch in deployment.batch.sizes if keys & {"batch", "batch.sizes"} else BATCHES:
            lines.append(replace(deployment, batch=replace(deployment.batch, sizes=(batch,))))
    return lines


def run_paper(
    overrides: Sequence[str],
    device: torch.device,
    baselines: bool,
    peer: str | None,
    progress: Progress,
    on_result: Callable[[Result], None],
) -> None:
    """A line that fails is raised once the others have been measured."""
    lines = deployments_of(overrides, device)
    with TemporaryDirectory(prefix="adamk-") as folder, processes(_rivals_at_once(lines, device)) as pool:
        jobs = [pool.submit(time_rivals, each, device, Path(folder)) for each in lines if baselines]
        built = prepare(lines, device, False, progress)
        rivals = {_name(line): _awaited(job, line, progress) for job, line in zip(jobs, lines, strict=False)}
    graph = None
    weights: dict[str, Tensor] = {}

    def measure(artifact: Artifact, line: Deployment) -> None:
        nonlocal graph, weights
        if artifact.graph != graph:
            weights.clear()
            release_memory()
            graph, weights = artifact.graph, weights_of(artifact.graph, device)
        result = _time_served(artifact, weights, line.batch.sizes[0], device)
        times, failures = rivals.get(_name(line), ((), ()))
        finish(artifact, replace(result, baselines=times, baseline_failures=failures))

    with beside_vllm(peer, device, progress, on_result) as finish:
        try:
            measure_each([(_name(line), line) for line in lines], built, measure, progress.note)
        finally:
            weights.clear()


def _rivals_at_once(lines: Sequence[Deployment], device: torch.device) -> int:
    """The size of another model is not known before its build, so its processes go one at a time."""
    if device.type != "cuda" or lines[0].model.name not in MODELS:
        return 1
    return max(min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info(device)[0] // _RIVAL_BYTES), 1)


def _awaited(job: Future[Rivals], line: Deployment, progress: Progress) -> Rivals:
    progress.begin("baselines")
    try:
        times, failures = job.result()
    except Exception as error:
        times, failures = (), (f"the baselines could not run. {error}",)
    found = ", ".join(f"{each.format} {each.request_ms:.2f} ms" for each in times)
    progress.end(f"{_name(line)}: {found or 'none ran'}")
    for failure in failures:
        progress.note(failure)
    return times, failures


def _name(line: Deployment) -> str:
    return f"{line.model.name}, batch {line.batch.sizes[0]}"


def _time_served(artifact: Artifact, weights: Mapping[str, Tensor], batch: int, device: torch.device) -> Result:
    prompts, first_ms = prompts_of(artifact.graph, batch), []
    steps: SimpleQueue[tuple[float, list[Event]]] = SimpleQueue()
    # Every round has the same prompts, and must really prefill them.
    options = Options(prefix_reuse=False, chunk_tokens=batch * PROMPT_TOKENS)
    service = open_service(artifact, weights, device, options)

    def run(sampling: Sampling) -> list[list[Event]]:
        replies: list[list[Event]] = [[] for _ in prompts]
        requests = [Request(str(row), each, OUTPUT_TOKENS, sampling, True) for row, each in enumerate(prompts)]
        start = latest_first = perf_counter()
        service.submit(requests)
        while not all(reply and reply[-1].finish_reason for reply in replies):
            arrival, events = steps.get()
            for event in events:
                if event.error:
                    raise CheckError(f"A request of {artifact.model_name} at batch {batch} failed. {event.error}")
                replies[int(event.request)].append(event)
                latest_first = arrival if event.admission else latest_first
        first_ms.append((latest_first - start) * 1e3)
        return replies

    try:
        service.start(lambda events: steps.put((perf_counter(), list(events))))
        replies = run(Sampling(logprobs=MAX_LOGPROBS))
        first_ms.clear()
        request_ms = round_ms(lambda: run(Sampling()), device)
    finally:
        service.close()
    tokens = [[event.token or 0 for event in reply] for reply in replies]
    error = likeliest_error([reply[-1] for reply in replies], last_logits(artifact.graph, weights, prompts, tokens))
    return Result(artifact.model_name, format_name(artifact.graph), batch, median(first_ms), request_ms, error)
