"""Sets cards, counts, batch sizes and weight formats against one workload."""

import os
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from math import inf
from multiprocessing import get_context
from pathlib import Path

from adamk.checkpoint.bundling import with_weights
from adamk.compiler.catalogues import catalogue_layers, open_catalogues, with_room_for_trees
from adamk.compiler.deploy import Source
from adamk.compiler.draft import open_draft, with_lm_head, with_room_for
from adamk.compiler.driver import open_target
from adamk.compiler.pass_runner import Progress, Runner
from adamk.config.deployment import record_file
from adamk.config.yaml_text import parse_override
from adamk.errors import InputError, UnavailableError
from adamk.graph import Graph
from adamk.ir.opgraph import OpGraph
from adamk.ir.stages import Stages
from adamk.passes.plan.options import Option, options_for
from adamk.spec import GPU_COUNTS, Deployment, GpuSpec, SloSpec, Target

FORMATS = ("none", "fp8", "w4a16")
BATCHES = (1, 2, 4, 8, 16, 32, 64)
_VARIED = ("gpu",), ("gpu", "count"), ("batch", "sizes"), ("model", "quantization"), ("search", "record")
_SIMULATED = 36
"""Options in all, but at least one for each card and format."""
_MOST_WORKERS = 8
"""Each holds PyTorch."""

_Divided = dict[int, tuple[Stages, Target]]


@dataclass(frozen=True)
class Question:
    overrides: Sequence[str]
    file: Path | None
    prices: Mapping[str, float | None]
    """For one card, by what `gpu=` calls each that is to be tried."""
    formats: Sequence[str] | None = None
    counts: Sequence[int] | None = None
    batches: Sequence[int] | None = None
    """With both this and `counts`, every pair is tried."""

    @property
    def kept(self) -> list[str]:
        """The overrides, but for those that an offer replaces."""
        sizes = re.compile(r"\+*batch=[\[\d]")
        return [word for word in self.overrides if parse_override(word)[0] not in _VARIED and not sizes.match(word)]


@dataclass(frozen=True)
class Offer:
    gpu: GpuSpec
    format: str
    option: Option
    cost: float | None
    """Of all its cards, in the unit of the prices."""
    overrides: tuple[str, ...]

    @property
    def cards(self) -> int:
        return self.option.replicas * self.option.count


@dataclass(frozen=True)
class Comparison:
    deployment: Deployment
    """On the first card."""
    offers: Sequence[Offer]
    """Cheapest first. Those without a price follow, the fewest cards first."""


def compare(question: Question, progress: Progress) -> Comparison:
    """It goes by quick estimates of each kernel, as a plan's advice does."""
    cards = {name: _load(question, f"gpu={name}", "gpu.count=1") for name in question.prices}
    first = next(iter(cards))
    if not (slo := cards[first].slo).goals and not slo.requests_per_s:
        raise InputError("There is no workload to compare for. Set slo.requests_per_s, or a time such as slo.tpot_ms.")
    models = dict(_models(question, first, progress))
    jobs = [(name, form) for name in cards for form in models]
    batches = sorted(set(question.batches or BATCHES))
    most = len(batches) * len(GPU_COUNTS) if question.counts and question.batches else _SIMULATED // len(jobs)
    arguments = [(cards[name].gpu, models[form], slo, batches, max(most, 1)) for name, form in jobs]
    record = ("search.record=null",) * bool(record_file(question.kept, question.file))
    progress.begin("compare")
    offers = []
    for done, ((name, form), options) in enumerate(zip(jobs, _each(arguments), strict=True), 1):
        progress.advance(done / len(jobs))
        for it in options:
            words = f"gpu={name}", f"gpu.count={it.count}", f"batch.sizes=[{it.batch}]", f"model.quantization={form}"
            cost = None if (price := question.prices[name]) is None else round(price * it.replicas * it.count, 6)
            offers.append(Offer(cards[name].gpu, form, it, cost, words + record))
    progress.end(f"{len(offers)} ways to pass, from {len(cards)} cards and {len(models)} formats")
    order = list(models)

    def rank(offer: Offer) -> tuple[float, ...]:
        """At one cost, wider weights lose less."""
        cost = inf if offer.cost is None else offer.cost
        return cost, offer.cards, order.index(offer.format), -offer.option.requests_per_s

    return Comparison(cards[first], sorted(offers, key=rank))


def _load(question: Question, *words: str) -> Deployment:
    """A tuning record holds for one card and one workload."""
    return Source.load([*question.kept, *words, "search.record=null"], question.file).deployment


def _models(question: Question, card: str, progress: Progress) -> Iterator[tuple[str, _Divided]]:
    """A format or a count that the operator did not ask for is left out if the model does not take it."""
    seen, first_error = list[list[Graph]](), None
    for form in dict.fromkeys(question.formats or FORMATS):
        progress.begin("model")
        divided: _Divided = {}
        for count in sorted(set(question.counts or GPU_COUNTS)):
            try:
                deployment = _load(question, f"gpu={card}", f"gpu.count={count}", f"model.quantization={form}")
                divided[count] = _staged(deployment)
            except InputError as error:
                first_error = first_error or error
                if question.formats and question.counts:
                    raise
        if not divided and first_error and (question.formats or not seen):
            raise first_error
        graphs = [stages.graph for stages, _ in divided.values()]
        if graphs and graphs not in seen:
            seen.append(graphs)
            progress.end(f"model.quantization={form}, on {', '.join(map(str, divided))} cards")
            yield form, divided


def _staged(deployment: Deployment) -> tuple[Stages, Target]:
    """The target has room for the catalogues and the draft, whose kernels are not searched."""
    quiet = Progress()
    checkpoint, target = open_target(deployment, quiet)
    if deployment.catalogues:
        texts = with_weights(checkpoint) if deployment.bundle_weights else checkpoint
        target = with_room_for_trees(target, catalogue_layers(open_catalogues(deployment, texts), texts, target, quiet))
    runner = Runner(deployment, checkpoint, target, None, quiet)
    if draft := open_draft(deployment, checkpoint, target):
        if draft.checkpoint.head and not draft.checkpoint.head.own_lm_head:
            draft = with_lm_head(draft, runner.value(OpGraph).graph)
        graph = Runner(draft.deployment, draft.checkpoint, draft.target, None, quiet).value(OpGraph).graph
        target = with_room_for(target, draft, graph)
    return runner.value(Stages), target


def _each(arguments: Sequence[tuple[GpuSpec, _Divided, SloSpec, list[int], int]]) -> Iterator[list[Option]]:
    """In order. A few are not worth starting processes for."""
    columns = list(zip(*arguments, strict=True))
    if (workers := min(len(os.sched_getaffinity(0)), len(arguments) // 3, _MOST_WORKERS)) < 2:
        yield from map(options_for, *columns)
        return
    # The parent ends the pool on Ctrl-C, without a traceback from each worker.
    pool = ProcessPoolExecutor(workers, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield from pool.map(options_for, *columns)
    except BrokenExecutor:
        raise UnavailableError(
            "A worker process was killed, most likely for lack of memory. Use fewer cores, with `taskset`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
