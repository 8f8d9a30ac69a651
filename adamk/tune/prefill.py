"""Times passes of prefill, and finds the rates that best explain them."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from statistics import median
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from adamk.compiler import Progress
from adamk.config import load_deployment
from adamk.measure.local import build_in_cache
from adamk.runtime.model import open_model
from adamk.runtime.runner import Capacity
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.scheduling.prefill_routes import Span
from adamk.scheduling.rows import LONG_CHUNK_TOKENS, Row, buckets_up_to
from adamk.spec import BatchSpec, BeamSpec, Deployment, GpuSpec, PrefillRates, SearchSpec, SloSpec, SpeculationSpec

_PROBES = (
    ("model=llama3.2-1b",),
    ("model=qwen2.5-1.5b", "model.quantization=w4a16"),
    ("model=qwen3-8b",),
    ("model=gemma2-2b", "batch.max_context=8192"),
    ("model=gpt-oss-20b",),
    ("model=qwen3.5-9b",),
)
"""For a calibration that is to hold for any model. Between them, they take every route that has a rate."""
PROBE_CONTEXT = 16384
_ROUNDS = 3
_PULL, _REACH = 0.02, 3.0
"""Moving a rate by a factor of e costs as much as the first error in one pass. In log units, it may move the second."""


@dataclass(frozen=True)
class TimedPass:
    work: PrefillWork
    span: Span
    """It fills its bucket."""
    ms: float

    def predicted_ms(self, rates: PrefillRates) -> float:
        return PrefillCost(self.work, rates, self.span[1] - self.span[0]).pass_ms([self.span])


def probes(gpu: GpuSpec) -> list[Deployment]:
    return [load_deployment(words, default_gpu=gpu) for words in _PROBES]


def spans_up_to(context: int) -> Iterator[Span]:
    """Each doubling of a pass at the start of a prompt, and then three sizes at ever later positions."""
    most = min(LONG_CHUNK_TOKENS, context)
    yield from ((0, tokens) for tokens in buckets_up_to(most) if tokens.bit_count() == 1 or tokens == most)
    while context >= 2 * most:
        yield from ((context - tokens, context) for tokens in (most, most // 8, most // 64))
        context //= 2


def time_passes(deployment: Deployment, context: int, device: torch.device) -> list[TimedPass]:
    """In a build of its model with random weights, by the host's clock, as a request waits for them."""
    context = min(context, deployment.batch.max_context or context)
    bare = replace(deployment, batch=BatchSpec((1,), context, deployment.batch.page_tokens), slo=SloSpec())
    bare = replace(bare, speculation=SpeculationSpec(), beam=BeamSpec(), catalogues={}, bundle_weights=False)
    # Without copies, a quantised model bears on more of the rates.
    bare = replace(bare, model=replace(bare.model, packing="none"), search=SearchSpec())
    artifact = build_in_cache(bare, Progress())
    capacity = Capacity(-(-context // artifact.page_tokens), 1, min(LONG_CHUNK_TOKENS, context))
    runner, backend = open_model(artifact, "random", device).runner(capacity, True), torch.get_device_module(device)
    work, timed = PrefillWork(artifact.graph, artifact.gpu, 0, context), []
    tokens = torch.randint(artifact.graph.vocabulary, [context], generator=torch.Generator().manual_seed(0)).tolist()
    runner.fill(Row(tokens, 0, range(capacity.pages)))
    for start, end in spans_up_to(context):
        times = []
        for _ in range(_ROUNDS):
            backend.synchronize(device)
            began = perf_counter()
            runner.prefill.forward([Row(tokens[start:end], start, range(capacity.pages))])
            backend.synchronize(device)
            times.append((perf_counter() - began) * 1e3)
        timed.append(TimedPass(work, (start, end), median(times)))
    return timed


def fit_rates(passes: Sequence[TimedPass]) -> tuple[PrefillRates, float]:
    """Least squares on log time, and its worst error as a share. A rate that no pass bears on keeps its default."""
    defaults = np.array(astuple(PrefillRates()))

    def rates_of(logs: NDArray[np.float64]) -> PrefillRates:
        return PrefillRates(*map(float, defaults * np.exp(logs)))

    def errors(rates: PrefillRates) -> NDArray[np.float64]:
        return np.array([np.log(it.predicted_ms(rates) / it.ms) for it in passes])

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([errors(rates_of(logs)), _PULL * logs])

    # Nothing beats the datasheet.
    most = [
        min(-np.log(value), _REACH) if name.endswith("_share") else _REACH
        for name, value in vars(PrefillRates()).items()
    ]
    found = least_squares(residuals, np.zeros(len(most)), bounds=(-_REACH, most))
    rates = PrefillRates(*(float(f"{value:.4g}") for value in astuple(rates_of(found.x))))
    return rates, round(float(np.abs(np.expm1(errors(rates))).max()), 4)
