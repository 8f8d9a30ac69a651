"""The ways to ask for the end-to-end benchmark. Each gives its figures as they finish."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import check_context, release_memory
from adamk.bench.prepare import prepare
from adamk.bench.results import measure_each, raise_findings
from adamk.bench.served.alone import Alone, time_alone
from adamk.bench.served.cases import CONTEXT, PAPER, Case, Figure, Measure, case_for, spread
from adamk.bench.served.client import serving
from adamk.bench.served.rounds import Load, Pace, Shape, Timing
from adamk.compiler import Progress
from adamk.measure.local import build_in_cache, local_deployment

_MAX_CONTEXT = 2048
"""A deployment's default."""
_PACES = {"cuda": Pace(warm_up=1, fewest=2, most=200, seconds=6), "cpu": Pace(warm_up=0, fewest=2, most=5, seconds=1)}
_SAMPLED = {"temperature": 0.8, "top_p": 0.95}
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
"""Every value has a limit, so that random weights too get from one to the next."""
_ITEMS: Mapping[Measure, Mapping[str, object]] = {"schema_per_token": _RECORD, "unforced_per_token": {"type": "string"}}
"""A record's forced tokens share their steps, which would hide what a mask costs."""


@dataclass(frozen=True)
class ServedRun:
    device: torch.device
    baselines: bool
    progress: Progress
    on_figure: Callable[[Figure], None]
    seconds: float | None = None
    """How long to repeat each load."""

    def artifact(self, artifact: Artifact, weights: str | None, context: int | None, streams: int | None) -> None:
        if context:
            check_context(artifact, context)
        self.case(artifact, weights, case_for(artifact, self.device.type, context, streams))

    def overrides(self, words: Sequence[str], weights: str | None, context: int | None, streams: int | None) -> None:
        deployment = local_deployment(words, max(2 * (context or CONTEXT), _MAX_CONTEXT), self.device, exact=False)
        artifact = build_in_cache(deployment, self.progress)
        self.artifact(artifact, "random" if weights is None else weights, context, streams)

    def suite(self, cases: Mapping[str, Case]) -> None:
        """A row that fails is raised once the others have been measured."""
        deployments = [local_deployment(case.overrides, _MAX_CONTEXT, self.device) for case in cases.values()]
        built = prepare(deployments, self.device, False, self.progress)
        measure_each([*cases.items()], built, lambda each, case: self.case(each, "random", case), self.progress.note)

    def case(self, artifact: Artifact, weights: str | None, case: Case) -> None:
        with TemporaryDirectory(prefix="adamk-") as folder:
            self.progress.begin("step")
            checkpoint = Path(folder) if case.from_disk else None
            alone = time_alone(artifact, weights, case, self.device, self.baselines, checkpoint)
            release_memory()
            self.progress.end(f"{artifact.model_name}, without the server")

            self.progress.begin("serve")
            weights = folder if case.from_disk else weights
            options = ["--device", str(self.device), *([] if weights is None else [f"--weights={weights}"])]
            with serving([str(artifact.path.resolve()), *options]) as server:
                self.progress.end(f"ready after {server.start_s:.1f} s")
                pace = _PACES[self.device.type]
                if self.seconds is not None:
                    pace = replace(pace, seconds=self.seconds, most=sys.maxsize)
                load = Load(server.url, artifact.graph.vocabulary, pace)
                if not load.sends_text:
                    self.progress.note("The prompts are token ids, as the tokenizer splits the benchmark's words.")
                start = Figure(artifact.model_name, "start", "s", server.start_s, None, 1)
                for figure in chain([start], figures_of(artifact.model_name, load, case, alone)):
                    # A round's tokens arrive together, so a gap between two is no step's time.
                    uneven = figure.measure.endswith("token_gap") and artifact.record.deployment.tree_rows
                    kernel = None if uneven else figure.kernel
                    self.on_figure(replace(figure, kernel=kernel, must=case.musts.get(figure.measure)))
        raise_findings(alone.faults, alone.baseline_failures)


def figures_of(model: str, load: Load, case: Case, alone: Alone) -> Iterator[Figure]:
    def timings(shape: Shape) -> list[Timing]:
        return [timing for each in load.rounds(shape) for timing in each]

    def figure(measure: Measure, shape: Shape, times_ms: Sequence[float], kernel: float | None = None) -> Figure:
        lengths = shape.prompt_tokens, shape.output_tokens, shape.streams
        return Figure(model, measure, "ms", *spread(times_ms), *lengths, kernel)

    for length in case.prompts:
        shape = Shape(length, 1)
        yield figure("first_token", shape, [each.first_ms for each in timings(shape)])
    if single := case.single:
        requests = timings(single)
        yield (free := figure("per_token", single, [each.per_token_ms for each in requests], alone.single))
        yield figure("token_gap", single, [gap for each in requests for gap in each.gaps_ms], alone.single)
        requests = timings(replace(single, sampling=_SAMPLED))
        yield figure("sampled_per_token", single, [each.per_token_ms for each in requests], alone.single)
        for measure, item in _ITEMS.items():
            schema = {"type": "array", "items": item, "minItems": single.output_tokens}
            times_ms = [each.per_token_ms for each in timings(replace(single, schema=schema))]
            yield replace(figure(measure, single, times_ms, alone.single), free=free.median)
    if many := case.many:
        assert alone.many is not None
        rounds = load.rounds(many)
        rates = [many.streams * many.output_tokens / _span_s(each) for each in rounds]
        rate = figure("throughput", many, rates, many.streams / alone.many * 1e3)
        yield replace(rate, unit="tokens/s", p99=None)
        gaps_ms = [gap for each in rounds for timing in each for gap in timing.gaps_ms]
        yield figure("loaded_token_gap", many, gaps_ms, alone.many)
    if case.paper:
        requests = timings(PAPER)
        # Both prefill with PyTorch, so the baseline is granted the server's first token, and pays for no HTTP after it.
        first_ms, steps = median(each.first_ms for each in requests), PAPER.output_tokens - 1
        kernel, baseline = (step_ms and first_ms + steps * step_ms for step_ms in (alone.paper, alone.paper_baseline))
        yield replace(figure("request", PAPER, [each.whole_ms for each in requests], kernel), baseline=baseline)


def _span_s(timings: Sequence[Timing]) -> float:
    """From the first request to the last token, so prefill counts."""
    return max(each.tokens_s[-1] for each in timings) - min(each.sent_s for each in timings)
