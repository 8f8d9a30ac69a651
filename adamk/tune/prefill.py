"""Times passes of prefill, and finds the rates that best explain them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from random import Random
from statistics import fmean
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from adamk.artifact.artifact import Artifact
from adamk.compiler import Progress
from adamk.config import load_deployment
from adamk.measure.local import build_in_cache
from adamk.measure.prompts import Prompter, prompting, weights_of
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving.admission import prefill_cost
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.scheduling.prefill_routes import Span
from adamk.scheduling.rows import LONG_CHUNK_TOKENS, Row, buckets_up_to
from adamk.spec import BatchSpec, BeamSpec, Deployment, GpuSpec, PrefillRates, SearchSpec, SloSpec, SpeculationSpec

_LAYERS = "model.architecture.num_hidden_layers"
_PROBES = (
    ("model=smollm2", "batch.max_context=8192"),
    ("model=llama3.2-1b",),
    ("model=qwen2.5-1.5b", "model.quantization=w4a16"),
    ("model=mistral7b", f"{_LAYERS}=12"),
    ("model=mistral7b", f"{_LAYERS}=8", "model.quantization=w4a16"),
    ("model=gemma2-2b", f"{_LAYERS}=12", "batch.max_context=8192"),
    ("model=gpt-oss-20b", f"{_LAYERS}=6"),
    ("model=qwen3-30b-a3b", f"{_LAYERS}=6"),
    ("model=mixtral", f"{_LAYERS}=2"),
    ("model=qwen3.5-9b", f"{_LAYERS}=8"),
)
"""For a calibration that is to hold for any model. Between them, they take every route that has a rate. The large ones
have fewer layers, so that any card holds them."""
PROBE_CONTEXT = 16384
_ROUNDS = 3
_OUTLIER = 0.1
"""A larger error counts less than its square, as a library's choice of kernel makes some sizes slow."""
_SERVED_TOKENS = (16, 32, 256)
_PULL, _REACH = 0.02, 3.0
"""Moving a rate by a factor of e costs as much as the first error in one pass. In log units, it may move the second."""


@dataclass(frozen=True)
class TimedPass:
    work: PrefillWork
    span: Span
    ms: float
    served: bool = False
    """It is a whole prompt, timed through the engine up to its first token."""

    def predicted_ms(self, rates: PrefillRates) -> float:
        cost = PrefillCost(self.work, rates, self.work.pass_tokens)
        return cost.first_token_ms(self.span[1]) if self.served else cost.pass_ms([self.span])


def probes(gpu: GpuSpec) -> list[Deployment]:
    return [load_deployment(words, default_gpu=gpu) for words in _PROBES]


def spans_up_to(context: int, longest: int = LONG_CHUNK_TOKENS) -> Iterator[Span]:
    """Each doubling of a first pass and one size between, and then three sizes at ever later positions."""
    most = min(longest, context)
    yield from ((0, tokens) for tokens in buckets_up_to(most) if tokens.bit_count() == 1 or tokens in (384, most))
    while context >= 2 * most:
        yield from ((context - tokens, context) for tokens in (most, most // 8, most // 64))
        context //= 2


def time_passes(deployment: Deployment, context: int, device: torch.device) -> list[TimedPass]:
    """In a build of its model with random weights."""
    artifact = build_probe(deployment, context)
    with prompting(artifact, weights_of(artifact.graph, device), device) as prompter:
        return passes_of(prompter)


def build_probe(deployment: Deployment, context: int) -> Artifact:
    context = min(context, deployment.batch.max_context or context)
    batch = BatchSpec((1,), context, deployment.batch.page_tokens, chains="never")  # It would take the shortest prompt.
    bare = replace(deployment, batch=batch, slo=SloSpec())
    bare = replace(bare, speculation=SpeculationSpec(), beam=BeamSpec(), catalogues={}, bundle_weights=False)
    # Without copies, a quantised model bears on more of the rates.
    bare = replace(bare, model=replace(bare.model, packing="none"), search=SearchSpec())
    return build_in_cache(bare, Progress())


def passes_of(prompter: Prompter) -> list[TimedPass]:
    """By the host's clock. Each has the least time of its rounds, as other work on the host or the card only adds."""
    runner, device = prompter.runner, prompter.runner.cache.device
    context, backend = runner.artifact.max_context, torch.get_device_module(device)
    work, pages = prefill_cost(runner.artifact, runner.capacity).work, range(runner.row_pages)
    tokens = Random(0).choices(range(work.graph.vocabulary), k=context)

    def least_ms(run: Callable[[], object]) -> float:
        times = []
        for _ in range(_ROUNDS):
            backend.synchronize(device)
            began = perf_counter()
            run()
            backend.synchronize(device)
            times.append((perf_counter() - began) * 1e3)
        return min(times)

    timed = []
    for count in (it for it in _SERVED_TOKENS if it < context):
        ms = least_ms(partial(prompter.first_token, tokens[:count]))
        timed.append(TimedPass(_as_routed(work, runner), (0, count), ms, served=True))
    runner.fill(Row(tokens, 0, pages))
    for start, end in spans_up_to(context, work.pass_tokens):
        rows = [Row(tokens[start:end], start, pages)]
        ms = least_ms(partial(runner.prefill.forward, rows))
        timed.append(TimedPass(_as_routed(work, runner), (start, end), ms))
    return timed


def _as_routed(work: PrefillWork, runner: ModelRunner) -> PrefillWork:
    """As its last pass was. Random weights have favourite experts, which must not pass for a quick card."""
    if not work.graph.route:
        return work
    choices = runner.prefill.expert_choices().flatten(1).tolist()
    return replace(work, experts=fmean(len(set(choices[layer])) for layer in work.graph.routed_layers))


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
    found = least_squares(residuals, np.zeros(len(most)), bounds=(-_REACH, most), loss="soft_l1", f_scale=_OUTLIER)
    rates = PrefillRates(*(float(f"{value:.4g}") for value in astuple(rates_of(found.x))))
    return rates, round(float(np.abs(np.expm1(errors(rates))).max()), 4)
