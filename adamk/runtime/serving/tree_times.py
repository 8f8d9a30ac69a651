"""What a step with trees takes on this device. A sequence's rows share their reads, so that is less than a batch's."""

import time

from adamk.runtime.runner import ModelRunner
from adamk.scheduling.routes import TreeMs
from adamk.scheduling.rows import Row
from adamk.scheduling.speculation import StepMs

_FEWEST_ROWS = 2
_TIMED_STEPS, _TIMED_ROUNDS = 2, 2


def tree_times(runner: ModelRunner, step_ms: StepMs) -> TreeMs | None:
    """It times a short and a full chain in each kernel, at both ends of the context: call it before any page is used.

    None where `step_ms` must do: with recurrent state, and where the context cannot hold such chains.
    """
    sizes, longest = runner.tree_rows, runner.artifact.max_context
    if runner.cache.recurrent or not sizes or longest <= sizes[-1]:
        return None
    corners = {
        size: [[_chain_ms(runner, size, rows, end) for end in (rows, longest)] for rows in (_FEWEST_ROWS, size)]
        for size in sizes
        if size >= _FEWEST_ROWS
    }

    def tree_ms(rows: int, sequences: int, context: int) -> float:
        size = next(size for size in corners if size >= rows)
        few, full = (near + (far - near) * context / longest for near, far in corners[size])
        chain = few + (full - few) * (rows - _FEWEST_ROWS) / max(size - _FEWEST_ROWS, 1)
        return chain + max(step_ms(size, context) - full, 0) * (sequences - 1) / (size - 1)

    return tree_ms


def _chain_ms(runner: ModelRunner, size: int, rows: int, end: int) -> float:
    # Tokens that differ go to different experts.
    tokens = [token % runner.artifact.graph.vocabulary for token in range(rows)]
    inputs, times = runner.inputs([Row(tokens, end - rows, range(runner.row_pages))]), []
    runner.kernels[size].check()
    for _ in range(_TIMED_ROUNDS):
        start = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            runner.queue(inputs, size)
        runner.kernels[size].check()
        times.append(time.perf_counter() - start)
    return min(times) / _TIMED_STEPS * 1e3
