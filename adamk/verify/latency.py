"""Times the SLO's request by the clock, as a plan predicts it: prefilled alone, then decoded in a full batch.

With `beam.width`, the whole request is a beam search that runs alone.
"""

from collections import deque
from dataclasses import dataclass
from random import Random
from time import perf_counter

from adamk.artifact.kernel import NOT_FINITE
from adamk.errors import CheckError, InputError
from adamk.measure.workload import random_workload
from adamk.runtime import Engine
from adamk.runtime.serving.executor import PendingStep
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from adamk.scheduling.steps import Step
from adamk.verify.logits import rank, steps_for

_SECONDS = 20
"""No request starts after this, once there are the fewest."""
_GPU_FEWEST, _CPU_REQUESTS, _WARM_UP = 10, 2, 2


@dataclass(frozen=True)
class Latency:
    median_ms: float
    percentile_ms: float


@dataclass(frozen=True)
class RequestTime:
    prompt_tokens: int
    output_tokens: int
    requests: int
    percentile: float
    first_token: Latency
    whole: Latency | None
    """None unless slo.request_ms is set, as decoding is most of the wait."""
    beam_width: int | None = None


def time_requests(engine: Engine) -> RequestTime:
    """The batch's other rows end at `max_context`. Overwrites the engine's cache."""
    artifact, slo = engine.artifact, engine.artifact.slo
    steps = 0 if slo.request_ms is None else slo.output_tokens - 1
    if slo.prompt_tokens + steps > artifact.max_context:
        raise InputError(
            f"The SLO's request takes {slo.prompt_tokens + steps} tokens of context, and the artifact has "
            f"{artifact.max_context}, so it cannot be timed. Build with a larger batch.max_context, or a smaller "
            "slo.prompt_tokens or slo.output_tokens."
        )
    batch, width = artifact.largest_batch, artifact.record.deployment.beam.width
    workload = random_workload(engine.graph, engine.runner.cache, batch, artifact.max_context, artifact.max_context)
    tables, windows = zip(*map(workload.cache.split, workload.tables.tolist()), strict=True)
    executor = engine.executor
    prompt = Random(0).choices(range(engine.graph.vocabulary), k=slo.prompt_tokens)
    *early, last = engine.runner.chunks(Row(prompt, 0, tables[0], window_pages=windows[0]))
    prompts = [prompt, *[[0] * (artifact.max_context - steps)] * (batch - 1)]

    def request() -> tuple[float, float]:
        """The steps that the scheduler would plan, had the other rows been decoding all along."""
        rows = [
            SequenceState(
                CheckedRequest("", own, steps + 1), False, own, (), row, tables[row], windows[row], launched=2
            )
            for row, own in enumerate(prompts)
        ]
        start = perf_counter()
        for chunk in early:
            executor.launch(Step([], [chunk]))
        _finite(executor.launch(Step(rows[:1], [last])))
        first_ms, pending = (perf_counter() - start) * 1e3, deque[PendingStep]()
        if width and steps:
            return first_ms, _search_ms(engine, prompt, width)
        for _ in range(steps):
            pending.append(executor.launch(Step(rows)))
            if len(pending) == executor.depth:
                _finite(pending.popleft())
        for step in pending:
            _finite(step)
        return first_ms, (perf_counter() - start) * 1e3

    on_gpu = workload.device.type == "cuda"
    for _ in range(_WARM_UP if on_gpu else 0):
        request()
    times: list[tuple[float, float]] = []
    wanted, deadline = steps_for(slo.percentile) if on_gpu else _CPU_REQUESTS, perf_counter() + _SECONDS
    while len(times) < wanted and (len(times) < _GPU_FEWEST or perf_counter() < deadline):
        times.append(request())
    first, whole = (
        Latency(rank(list(each), 50), rank(list(each), slo.percentile)) for each in zip(*times, strict=True)
    )
    judged = None if slo.request_ms is None else whole
    return RequestTime(slo.prompt_tokens, slo.output_tokens, len(times), slo.percentile, first, judged, width)


def _search_ms(engine: Engine, prompt: list[int], width: int) -> float:
    """Over free text that never ends, which has every beam in every step, and the most tokens to choose from."""
    tokens, start = engine.artifact.slo.output_tokens, perf_counter()
    engine.beam_search(prompt, width, max_tokens=tokens, ignore_eos=True)
    return (perf_counter() - start) * 1e3


def _finite(step: PendingStep) -> None:
    """A row that has gone idle is quick, and must not pass for a fast one."""
    if NOT_FINITE in step.wait()[0]:
        raise CheckError("The logits of a timed request are not finite. For an fp16 artifact, try model.dtype=bf16.")
