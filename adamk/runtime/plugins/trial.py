"""Holds a kernel's step to the engine's: which paths are compared, and how much rounding they are allowed."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial

import torch
from torch import Tensor

from adamk.artifact.graph import Graph
from adamk.errors import CheckError, DoesNotFitError
from adamk.runtime.plugins.comparison import Comparison, Trial, compare, rows_to_compare, seeded_history
from adamk.runtime.plugins.interpreted import interpret
from adamk.runtime.plugins.kernel import Kernel
from adamk.runtime.plugins.pool import Pool

Network = tuple[Graph, Mapping[str, Tensor]]


def run_trial(
    trial: Trial, kernel: Kernel, pool: Pool, ours: Network, theirs: Network | None, seeded: bool
) -> Comparison | None:
    """None where the step has no row to compare.

    `ours` is what the kernel computes, and `theirs` what the engine does, if adamk has rounded its weights.
    With `seeded`, the rows' pages hold a made-up history for the length of the trial.
    """
    step = trial.step
    live, own = rows_to_compare(pool, step)
    if not own:
        return None

    def through_kernel() -> Tensor:
        kernel.step(step.tokens, step.lengths, step.key_tables, value_tables=step.value_tables)
        if word := int(kernel.fault):
            raise CheckError(kernel.explain(word))
        return kernel.logits

    through_graph = partial(interpret, *ours, pool, step)
    with seeded_history(*ours, pool, live) if seeded else nullcontext():
        if theirs is None:
            comparison = compare(trial, through_kernel, live, own)
        else:  # The two paths rightly differ by adamk's rounding, so each is held to the graph on its own weights.
            comparison = compare(trial, partial(interpret, *theirs, pool, step), live, own)
            comparison = comparison.or_worse(compare(Trial(step, through_graph), through_kernel, live, own))
        if comparison.doubtful:
            with suppress(torch.OutOfMemoryError, DoesNotFitError):
                exact = Trial(step, partial(through_graph, float32=True))
                comparison = comparison.given_rounding(compare(exact, through_graph, live, own).logits)
    return comparison
