"""The chain kernel: one more kernel for an artifact that has none for trees, to take short prompts and forced tokens.

It is searched after the others and apart from them, and reads only the packed copies that they read. So it changes
neither their code nor the plan's memory.
"""

from collections.abc import Sequence
from dataclasses import replace

from adamk.artifact.plan import Chains
from adamk.errors import DoesNotFitError, InputError
from adamk.ir.schedule import Schedule, Winner
from adamk.ir.stages import Stages
from adamk.passes.search.costs import Costs
from adamk.passes.search.searcher import Searcher
from adamk.passes.smem.solve import solve
from adamk.scheduling.routes import CHAIN_HOST_MS
from adamk.spec import Target

MOST_CHAIN_ROWS = 16
"""Up to here, a dense model's step is still bound by its weights."""
_LEAST_GAIN = 2
"""A full chain must be predicted to be so many times as quick as a step for each of its tokens."""


def chain_kernel(
    stages: Stages, target: Target, costs: Costs, winners: Sequence[Winner], beam_width: int
) -> tuple[Chains | None, Schedule | None]:
    """What the plan says, and the schedule if there is one. `winners` are those of the other kernels."""
    if target.chains == "never" or target.tree_rows:
        return None, None
    optional, step_ms = target.chains == "auto", winners[0].predicted_ms

    def without(reason: str) -> tuple[Chains, None]:
        if not optional:
            raise InputError(f"batch.chains is always, but {reason}. Set batch.chains=auto.")
        return Chains(reason=reason), None

    if stages.graph.recurrences:
        return without("only speculation.draft gives recurrent state room for chains")
    if optional and step_ms < CHAIN_HOST_MS:
        return without("a step is predicted to take less time than the host needs to put a chain together")
    # A kernel is known by its rows.
    if not (rows := max(set(range(2, MOST_CHAIN_ROWS + 1)) - set(target.batch_sizes), default=0)):
        return without(f"batch.sizes has every size from 2 to {MOST_CHAIN_ROWS}")
    packed = tuple(sorted({name for winner in winners for name in winner.schedule.packed_matrices}))
    own = replace(target, batch_sizes=(), tree_rows=(rows,), packing="auto", packable=packed)
    try:
        schedule, chain_ms, batch_ms, prompt_ms = Searcher(solve(stages, own), own, costs, beam_width).for_trees(rows)
    except (DoesNotFitError, InputError):
        pinned = " with search.pin" * bool(target.pin)
        return without(f"no layout of {rows} rows fits the card's shared memory and registers{pinned}")
    if optional and chain_ms * _LEAST_GAIN > rows * step_ms:
        return without(f"a chain of {rows} tokens is predicted to take as long as {chain_ms / step_ms:.0f} steps")
    return Chains(rows, chain_ms, batch_ms, prompt_ms=prompt_ms), schedule
