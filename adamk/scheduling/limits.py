"""How large a batch the SLO allows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from adamk.scheduling.routes import Routes
from adamk.scheduling.sequences import CheckedRequest
from adamk.spec import WIDEST_BEAM, SloSpec

QUEUED_REQUESTS = 256
"""The most that wait beyond the batch, unless the operator says otherwise."""
_SHORTEST_CONTEXT = 128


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
    if sum(bool(request.search and request.search.takes_seats) for request in requests) > 1:
        return False
    if beams > WIDEST_BEAM:  # A step holds the logits of all its rows.
        return False
    rows, longest = sum(request.most_rows for request in requests), max(request.longest for request in requests)
    return routes is None or routes.budget_ms is None or routes.ms(rows, longest) <= routes.budget_ms


def token_budget_ms(slo: SloSpec, first_ms: float, output_tokens: int) -> float | None:
    """What the SLO leaves for a token, by its time for a token and its time for a request of that many."""
    budgets = [slo.tpot_ms] if slo.tpot_ms else []
    if slo.request_ms and output_tokens > 1:
        budgets.append(max(slo.request_ms - first_ms, 0) / (output_tokens - 1))
    return min(budgets, default=None)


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
