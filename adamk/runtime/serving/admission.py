"""What steps take, and how large a batch the SLO allows."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from adamk.artifact.artifact import Artifact
from adamk.artifact.plan import Plan
from adamk.runtime.eager.batch import Row
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving.routes import Routes
from adamk.runtime.serving.sequences import CheckedRequest
from adamk.runtime.serving.speculation import StepMs
from adamk.spec import WIDEST_BEAM

_SHORTEST_CONTEXT = 128
_TIMED_PREFILLS = 3


@dataclass(frozen=True)
class BatchLimit:
    longest: Mapping[int, int]
    """By the number of rows, from 1 up: the longest that any of them may grow. A lone request always runs."""

    @property
    def rows(self) -> int:
        return len(self.longest)

    def allows(self, rows: int, longest: int) -> bool:
        return longest <= self.longest.get(rows, 0)


def rows_fit(requests: Sequence[CheckedRequest], routes: Routes | None) -> bool:
    """Whether the beams of these requests can share steps with each other and with the rest. A lone request can."""
    if len(requests) == 1 or not (beams := sum(request.most_rows for request in requests if request.search)):
        return True
    if beams > WIDEST_BEAM:  # A step holds the logits of all its rows.
        return False
    rows, longest = sum(request.most_rows for request in requests), max(request.longest for request in requests)
    return routes is None or routes.budget_ms is None or routes.ms(rows, longest) <= routes.budget_ms


def step_budget_ms(artifact: Artifact) -> float | None:
    """What the SLO leaves for a decode step, by its time for a token and its time for a request."""
    slo, latency = artifact.slo, artifact.plan.latency
    budgets = [slo.tpot_ms] if slo.tpot_ms else []
    if slo.request_ms and latency and latency.output_tokens > 1:
        budgets.append(max(slo.request_ms - latency.ttft.predicted_ms, 0) / (latency.output_tokens - 1))
    return min(budgets, default=None)


def predicted_ms(plan: Plan, batch: int, context: int) -> float:
    """With the plan's margin, so that an artifact which meets its SLO keeps its whole batch."""
    ranges = [variant for variant in plan.variants if variant.batch >= batch and variant.context >= context]
    variant = ranges[0] if ranges else plan.variants[-1]
    return variant.predicted_ms * (1 + (plan.latency.margin if plan.latency else 0))


def batch_limit(
    sizes: Sequence[int],
    most_rows: int,
    max_context: int,
    budget_ms: float | None,
    step_ms: Callable[[int, int], float],
) -> BatchLimit:
    """`step_ms` is the time of a variant of that batch size, with every row at that context."""
    contexts = [max_context]
    while contexts[0] > _SHORTEST_CONTEXT:
        contexts.insert(0, 1 << (contexts[0] - 1).bit_length() - 1)
    longest = {1: max_context}
    for size in sorted(sizes):
        if len(longest) >= min(size, most_rows):
            continue
        reach = 0
        for context in contexts:
            if context > longest[len(longest)] or (budget_ms is not None and step_ms(size, context) > budget_ms):
                break
            reach = context
        if not reach:
            break
        longest |= dict.fromkeys(range(len(longest) + 1, min(size, most_rows) + 1), reach)
    return BatchLimit(longest)


def describe(limit: BatchLimit, most_rows: int, max_context: int, budget_ms: float) -> list[str]:
    """A note, if the SLO holds the batch back."""
    if limit.allows(most_rows, max_context):
        return []
    rows_by_reach = {reach: rows for rows, reach in limit.longest.items()}
    steps = ", ".join(f"{rows} up to {reach:,} tokens" for reach, rows in rows_by_reach.items())
    return [f"The SLO leaves {budget_ms:.3g} ms for a step, which limits the requests that run at once: {steps}."]


def step_ms_of(runner: ModelRunner) -> StepMs:
    """A CPU goes by the plan, and so makes the choices that the artifact's GPU would."""
    return runner.step_ms if runner.cache.device.type == "cuda" else partial(predicted_ms, runner.artifact.plan)


def step_times(runner: ModelRunner, measure: StepMs | None = None) -> StepMs:
    """For any number of rows, on a line from the shortest context to the longest."""
    longest, measure = runner.artifact.max_context, measure or step_ms_of(runner)
    ends = {size: (measure(size, 1), measure(size, longest)) for size in runner.kernels}

    def step_ms(rows: int, context: int) -> float:
        least, most = ends[runner.batch_for(rows)]
        return least + (most - least) * context / longest

    return step_ms


def routes_of(runner: ModelRunner) -> Routes:
    """With kernels that take trees on a GPU, this times the kernels and prefill: call it before any page is in use."""
    artifact, sizes, trees = runner.artifact, list(runner.kernels), runner.tree_rows
    step_ms = step_times(runner, None if trees else partial(predicted_ms, artifact.plan))
    return Routes(sizes, trees, step_ms, _prefill_ms(runner) if trees else 0, step_budget_ms(artifact))


def _prefill_ms(runner: ModelRunner) -> float:
    """For the few tokens that a step could take instead. So few are bound by the weights, and all take as long."""
    artifact = runner.artifact
    if runner.cache.device.type != "cuda":
        return artifact.plan.latency.ttft.predicted_ms if artifact.plan.latency else 0
    count = min(runner.tree_rows[-1], runner.capacity.chunk_tokens, artifact.max_context)
    row = Row([token % artifact.graph.vocabulary for token in range(count)], 0, range(runner.row_pages))
    kernel, times = runner.kernels[runner.tree_rows[-1]], []
    for _ in range(_TIMED_PREFILLS):
        kernel.check()
        start = time.perf_counter()
        runner.prefill.forward([row])
        kernel.check()
        times.append((time.perf_counter() - start) * 1e3)
    return min(times)
