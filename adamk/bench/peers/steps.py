"""A decode step's time, from when an engine delivered each token of a batch, and a first token's time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from time import perf_counter

from adamk.errors import CheckError

_REACH = 64
_PREFILL_CHUNK = 4096
"""The fewest prompt tokens that an engine is taken to admit in a step."""
_EDGE_STEPS = 2
"""Left out at each end, where an engine that schedules ahead fills or drains its queue."""
_LEAST_STEPS = 8
_LEAST_DISTINCT = 0.75
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_MS = 3, 15, 500


@dataclass(frozen=True)
class Delivery:
    """What one of the engine's steps gave."""

    time_s: float
    tokens: Mapping[str, Sequence[int]]
    """The new ones, by sequence."""


def request_shape(batch: int, context: int) -> tuple[int, int]:
    """The tokens of a prompt and of its answer, whose steps lie on both sides of `context`.

    Long prompts join the batch many steps apart, so their answers must be longer to overlap.
    """
    reach = min(_REACH + batch * context // _PREFILL_CHUNK, context - 1)
    return context - reach, max(2 * reach, 1)


def timed_steps(deliveries: Sequence[Delivery], batch: int, prompt_tokens: int, context: int) -> range:
    """Consecutive deliveries in which every sequence decoded one token, at a mean context of `context`."""
    made: Counter[str] = Counter()
    contexts = {}
    for index, delivery in enumerate(deliveries):
        # A sequence's first token comes from its prefill.
        if sum(len(tokens) == 1 and made[name] > 0 for name, tokens in delivery.tokens.items()) == batch:
            contexts[index] = prompt_tokens + made.total() / batch
        made.update({name: len(tokens) for name, tokens in delivery.tokens.items()})
    below, above = context - min(contexts.values(), default=context), max(contexts.values(), default=context) - context
    reach = min(below, above) - _EDGE_STEPS
    steps = [index for index, mean in contexts.items() if abs(mean - context) <= reach]
    if len(steps) < _LEAST_STEPS or steps[-1] - steps[0] >= len(steps):
        raise CheckError(
            f"It did not decode the whole batch for {_LEAST_STEPS} consecutive steps around a context of {context}. "
            "Either the context is too short for that, or its KV cache cannot hold the batch."
        )
    return range(steps[0], steps[-1] + 1)


def step_ms(deliveries: Sequence[Delivery], steps: range) -> float:
    """The difference between the times of two output lengths, over the steps between them."""
    return (deliveries[steps[-1]].time_s - deliveries[steps[0] - 1].time_s) / len(steps) * 1e3


def repeated_ms(run: Callable[[], object]) -> float:
    """The median, by the host's clock. `run` has been warmed up. It starts and ends with its tokens on the host."""
    times: list[float] = []
    while len(times) < _FEWEST_ROUNDS or (len(times) < _MOST_ROUNDS and sum(times) < _ENOUGH_MS):
        start = perf_counter()
        run()
        times.append((perf_counter() - start) * 1e3)
    return median(times)


def require_distinct_tokens(deliveries: Sequence[Delivery], steps: range) -> None:
    """Under dummy weights a token alone picks its experts, so sequences that converge would read too few of them."""
    rows = [[tokens[0] for tokens in deliveries[index].tokens.values()] for index in steps]
    if fmean(len(set(row)) / len(row) for row in rows) < _LEAST_DISTINCT:
        raise CheckError("Its sequences converged on the same tokens, and so read fewer experts than a real batch.")
