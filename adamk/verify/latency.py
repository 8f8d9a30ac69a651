"""Times the SLO's request by the clock, as a plan predicts it: prefilled alone, then decoded in a full batch."""

from dataclasses import dataclass
from random import Random
from time import perf_counter

from adamk.errors import CheckError, InputError
from adamk.measure.workload import random_workload
from adamk.runtime import Engine
from adamk.runtime.decoders import NOT_FINITE, Decoder, greedy
from adamk.runtime.device.helper_kernels import load_helpers
from adamk.runtime.device.prefill import open_prefill
from adamk.runtime.eager.batch import Row
from adamk.runtime.serving.api import Options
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


def time_requests(engine: Engine, decoder: Decoder) -> RequestTime:
    """Prefill is the serving engine's. The batch's other rows end at `max_context`. Overwrites the engine's cache."""
    artifact, slo = engine.artifact, engine.artifact.slo
    steps = 0 if slo.request_ms is None else slo.output_tokens - 1
    if slo.prompt_tokens + steps > artifact.max_context:
        raise InputError(
            f"The SLO's request takes {slo.prompt_tokens + steps} tokens of context, and the artifact has "
            f"{artifact.max_context}, so it cannot be timed. Build with a larger batch.max_context, or a smaller "
            "slo.prompt_tokens or slo.output_tokens."
        )
    batch = max(kernel.batch for kernel in artifact.kernels)
    workload = random_workload(engine.graph, engine.cache, batch, artifact.max_context, artifact.max_context)
    tokens, tables = workload.tokens.tolist(), workload.tables.tolist()
    others = [Row([tokens[row]], artifact.max_context - steps, tables[row]) for row in range(1, batch)]
    prompt = Row(Random(0).choices(range(engine.graph.vocabulary), k=slo.prompt_tokens), 0, tables[0])
    size = min(Options().chunk_tokens, prompt.end)
    chunks = [Row(prompt.tokens[at : at + size], at, prompt.pages) for at in range(0, prompt.end, size)]
    if engine.rank_group:
        prefill = engine.rank_group.serve_prefill(size, 1)
    else:
        helpers = load_helpers(artifact, workload.device)
        prefill = open_prefill(artifact, engine.weights, engine.cache, helpers, size, 1)

    def request() -> tuple[float, float]:
        start = perf_counter()
        first = _finite(greedy([prefill([chunk]) for chunk in chunks][-1]))
        first_ms = (perf_counter() - start) * 1e3
        for chosen in decoder.run([Row(first, prompt.end, prompt.pages), *others], steps) if steps else ():
            _finite(chosen)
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
    return RequestTime(slo.prompt_tokens, slo.output_tokens, len(times), slo.percentile, first, judged)


def _finite(tokens: list[int]) -> list[int]:
    """A row that has gone idle is quick, and must not pass for a fast one."""
    if NOT_FINITE in tokens:
        raise CheckError("The logits of a timed request are not finite. For an fp16 artifact, try model.dtype=bf16.")
    return tokens
