"""What steps take on this host, and what the SLO leaves for them."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from adamk.artifact.artifact import Artifact
from adamk.artifact.plan import Plan
from adamk.runtime.runner import Capacity, ModelRunner
from adamk.runtime.serving.tree_times import tree_times
from adamk.scheduling.limits import token_budget_ms
from adamk.scheduling.memory.workspace import pass_tokens, room_bytes
from adamk.scheduling.pacing import Pacer
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import KernelTime, PrefillCost, StepCost
from adamk.scheduling.routes import CHAIN_HOST_MS, Routes
from adamk.scheduling.rows import CHUNK_TOKENS, Row
from adamk.scheduling.speculation import StepMs
from adamk.spec import PrefillRates

_TIMED_PREFILLS = 3


def step_budget_ms(artifact: Artifact) -> float | None:
    latency = artifact.plan.latency
    request = (latency.ttft.predicted_ms, latency.output_tokens) if latency else (0, 1)
    return token_budget_ms(artifact.slo, *request)


def prefill_cost(artifact: Artifact, capacity: Capacity | None = None, chunk_tokens: int = CHUNK_TOKENS) -> PrefillCost:
    """Without a `capacity`, as the plan has it."""
    plan, graph, context = artifact.plan, artifact.graph, artifact.max_context
    rows = capacity.rows if capacity else artifact.largest_batch
    room = capacity.room_bytes if capacity else room_bytes(graph, context, plan.memory.spare_bytes)
    tokens = capacity.chunk_tokens if capacity else pass_tokens(graph, rows, context, room)
    work = PrefillWork(graph, artifact.gpu, plan.memory.unpacked_bytes, context, tokens, rows, room)
    return PrefillCost(
        work, plan.latency.prefill if plan.latency else PrefillRates(), min(chunk_tokens, tokens), tokens
    )


def pacer_of(runner: ModelRunner, chunk_tokens: int) -> Pacer:
    """It starts from the plan's times. On a GPU, the clock then corrects them."""
    artifact, plan = runner.artifact, runner.artifact.plan
    graph, gpu, prefill = artifact.graph, artifact.gpu, prefill_cost(artifact, runner.capacity, chunk_tokens)
    steps = chained = StepCost(graph, gpu, (KernelTime(it.batch, it.context, it.predicted_ms) for it in plan.variants))
    if plan.chains and artifact.record.chain_kernel:
        chained = StepCost(graph, gpu, [KernelTime(plan.chains.rows, artifact.max_context, plan.chains.batch_ms)])

    def step_ms(rows: int, context: int) -> float:
        return min(it.ms(rows, context) for it in (steps, chained if rows > artifact.largest_batch else steps))

    return Pacer(prefill, step_ms, step_budget_ms(artifact), artifact.slo.ttft_ms, clock_of(runner))


def clock_of(runner: ModelRunner) -> Callable[[], float] | None:
    """A CPU's times say nothing of the artifact's GPU."""
    return time.perf_counter if runner.cache.device.type == "cuda" else None


def predicted_ms(plan: Plan, batch: int, context: int) -> float:
    """With the plan's margin, so that an artifact which meets its SLO keeps its whole batch."""
    margin = 1 + (plan.latency.margin if plan.latency else 0)
    if plan.chains and plan.chains.rows == batch:
        return plan.chains.batch_ms * margin
    ranges = [variant for variant in plan.variants if variant.batch >= batch and variant.context >= context]
    variant = ranges[0] if ranges else plan.variants[-1]
    return variant.predicted_ms * margin


def step_ms_of(runner: ModelRunner) -> StepMs:
    """A CPU goes by the plan, and so makes the choices that the artifact's GPU would."""
    return runner.step_ms if runner.cache.device.type == "cuda" else partial(predicted_ms, runner.artifact.plan)


def step_times(runner: ModelRunner, measure: StepMs | None = None) -> StepMs:
    """For any number of rows, on a line from the shortest context to the longest."""
    longest, measure = runner.artifact.max_context, measure or step_ms_of(runner)
    ends = {size: (measure(size, 1), measure(size, longest)) for size in runner.kernels}

    def step_ms(rows: int, context: int) -> float:
        least, most = ends.get(rows) or ends[runner.batch_for(rows)]
        return least + (most - least) * context / longest

    return step_ms


def routes_of(runner: ModelRunner) -> Routes:
    """With kernels that take trees on a GPU, this times the kernels and prefill: call it before any page is in use."""
    artifact, sizes, trees = runner.artifact, list(runner.kernels), runner.tree_rows
    step_ms = step_times(runner, None if trees else partial(predicted_ms, artifact.plan))
    routes = Routes(sizes, trees, step_ms, _prefill_ms(runner) if trees else 0, step_budget_ms(artifact))
    if runner.cache.device.type == "cuda" and (tree_ms := tree_times(runner, step_ms)):
        return replace(routes, tree_ms=tree_ms, cached_ms=_cached_ms(runner), host_ms=CHAIN_HOST_MS)
    return routes


def _cached_ms(runner: ModelRunner) -> float:
    """By the plan: what each cached token adds to a pass of a few."""
    cost, end = prefill_cost(runner.artifact, runner.capacity), runner.artifact.max_context
    tokens = min(runner.tree_rows[-1], runner.capacity.chunk_tokens)
    return (cost.pass_ms([(end - tokens, end)]) - cost.pass_ms([(0, tokens)])) / (end - tokens)


def _prefill_ms(runner: ModelRunner) -> float:
    """For the few tokens that a step could take instead. So few are bound by the weights, and all take as long."""
    artifact = runner.artifact
    if runner.cache.device.type != "cuda":
        # The chain kernel was not asked for, so there it leaves prompts to prefill, which gives transformers' bits.
        latency = None if artifact.record.chain_kernel else artifact.plan.latency
        return latency.ttft.predicted_ms if latency else 0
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
