"""Runs one step through the engine and through the kernel, and compares logits and the state that each wrote."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from functools import reduce
from itertools import accumulate
from math import isfinite
from random import Random

import torch
from torch import Tensor

from adamk.errors import CheckError, DoesNotFitError
from adamk.graph import Graph
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.plugins.copies import StepKernel
from adamk.runtime.plugins.pool import Pool, RowPages, Step, live_rows
from adamk.runtime.plugins.routers import Recorder, recorded_choices
from adamk.scheduling.rows import Row

MAX_DISTANCE = 0.08
"""Relative L2 between the two paths, each of which may be 0.04 from float32."""

_ROUNDING_TIMES, _CEILING = 3, 0.25
_HISTORY_TOKENS, _HISTORIES = 256, 4


@dataclass(frozen=True)
class Trial:
    """A step that the engine can run by itself, too."""

    step: Step
    engine: Callable[[], Tensor]
    """Runs the step through the engine's own layers, which write its KV. Gives logits for each sequence's last row,
    in that row's place."""


@dataclass(frozen=True)
class Comparison:
    """Distances are relative L2 from the engine's result, in the worst row. Not finite counts as infinite."""

    batch: int
    longest: int
    logits: float
    keys: float
    values: float
    strays: bool
    """Whether the paths left different bits in a last page's other slots."""
    allowed: float = MAX_DISTANCE
    chains: bool = False
    """Whether a sequence could have several rows."""
    states: float = 0
    """A hybrid's recurrent state after the step."""

    def given_rounding(self, rounding: float) -> "Comparison":
        """For a step whose logits PyTorch itself, in 16 bits, gets only this near to float32.

        A few steps of a trained model magnify rounding. As in `adamk verify`, each path may then be 1.5 times as far
        from float32 as PyTorch is. A wrong layout lies far above the ceiling.
        """
        if not isfinite(rounding):
            return self
        return replace(self, allowed=min(max(_ROUNDING_TIMES * rounding, MAX_DISTANCE), _CEILING))

    @property
    def doubtful(self) -> bool:
        """Whether rounding could account for its faults."""
        return bool(self.faults) and not replace(self, allowed=_CEILING).faults

    def or_worse(self, other: "Comparison") -> "Comparison":
        return Comparison(*map(max, astuple(self), astuple(other)))

    @property
    def faults(self) -> list[str]:
        distances = {"logits": self.logits, "written keys": self.keys, "written values": self.values}
        distances["recurrent states"] = self.states
        faults = [f"the {name} differ by {far:.3g}" for name, far in distances.items() if far > self.allowed]
        return faults + (["they wrote to different slots"] if self.strays else [])


def rows_to_compare(pool: Pool, step: Step) -> tuple[list[RowPages], list[RowPages]]:
    """The live rows, and those of them that write to a page of their own. An engine's padding rows may share one."""
    live = live_rows(pool, step)
    users = Counter(page for row in live for page in row.key_pages.tolist())
    return live, [row for row in live if all(users[page] == 1 for page in row.key_pages[row.first_written :].tolist())]


def compare(
    trial: Trial, kernel: Callable[[], Tensor], live: Sequence[RowPages], own: Sequence[RowPages]
) -> list[Comparison]:
    """One for each of `own`. Leaves the rows' pages and states as they were."""
    before = [(row, row.last_pages(), row.state()) for row in live]

    def outcome(path: Callable[[], Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        try:
            for row, pages, _ in before:
                blank = pages.clone()
                blank[..., row.new_slots, :] = 0  # What an earlier run wrote must not pass for this one's.
                row.set_last_pages(blank)
            return path().clone(), [(row.last_pages(), row.state()) for row in own]
        finally:
            for row, pages, state in before:
                row.set_last_pages(pages)
                row.set_state(state)

    (expected, engines), (logits, kernels) = outcome(trial.engine), outcome(kernel)
    step, found = trial.step, []
    for row, (wanted, wanted_state), (got, state) in zip(own, engines, kernels, strict=True):
        keys, values = map(_distance, got[..., row.new_slots, :], wanted[..., row.new_slots, :])
        far = _distance(logits[row.row], expected[row.row, : logits.shape[1]])
        got[..., row.new_slots, :] = wanted[..., row.new_slots, :]
        strays = not torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
        parts = map(step.states.shape.parts, (state, wanted_state)) if step.states else ((), ())
        states, chains = max(map(_distance, *parts), default=0.0), step.tree is not None
        found.append(Comparison(step.rows, row.length, far, keys, values, strays, chains=chains, states=states))
    return found


def _worst(rows: Iterable[Comparison]) -> Comparison:
    return reduce(Comparison.or_worse, rows)


@contextmanager
def seeded_history(
    graph: Graph, weights: Mapping[str, Tensor], pool: Pool, rows: Sequence[RowPages], seed: int
) -> Iterator[None]:
    """Fills the rows' pages, for the time being, with the model's own keys, values and state for seeded tokens.

    A pool at start-up holds zeros, which look the same in any layout. Noise will not do either: a trained model
    leans on what it cached for its first token, and magnifies rounding without it.
    """
    count = min(max(row.count for row in rows), -(-_HISTORY_TOKENS // pool.page_tokens))
    cache = PagedCache(graph, count, pool.page_tokens, pool.device, pool.dtype)
    tokens = Random(seed).choices(range(graph.vocabulary), k=count * pool.page_tokens)
    Interpreter(graph, weights, cache).forward([Row(tokens, 0, range(count))])
    # On the host, since the engine may have left the device no room for a long row.
    saved = [(view, pages, view[pages].cpu()) for row in rows for view, pages in row.parts()]
    states = [row.state() for row in rows]
    try:
        for row in rows:
            row.take_state(cache, 0, len(tokens))
            order = torch.arange(row.count, device=pool.device) % count
            for (view, pages), source in zip(row.parts(), (*cache.keys, *cache.values), strict=True):
                view[pages] = source[order]
        yield
    finally:
        for view, pages, content in saved:
            view[pages] = content.to(pool.device)
        for row, state in zip(rows, states, strict=True):
            row.set_state(state)


def _distance(got: Tensor, wanted: Tensor) -> float:
    got, wanted = got.double(), wanted.double()
    if torch.equal(got, wanted) and wanted.isfinite().all():
        return 0.0
    return float(((got - wanted).norm() / wanted.norm()).nan_to_num(torch.inf, torch.inf))


Network = tuple[Graph, Mapping[str, Tensor]]


def run_trial(
    trial: Trial,
    kernel: StepKernel,
    pool: Pool,
    ours: Network,
    theirs: Network | None,
    seeded: bool,
    recorder: Recorder | None = None,
) -> Comparison | None:
    """None where the step has no row to compare.

    `ours` is what the kernel computes, and `theirs` what the engine does, if adamk has rounded its weights.
    With `seeded`, the rows' pages hold a made-up history for the length of the trial. `recorder` is the engine's.
    """
    step, mixture = trial.step, ours[0].route is not None
    live, own = rows_to_compare(pool, step)
    if not own:
        return None
    chosen: dict[str, Tensor | None] = {"engine": None, "kernel": None}  # The experts of each path's last run.

    def through_engine() -> Tensor:
        with recorder() if recorder and mixture else nullcontext([]) as recorded:
            logits = trial.engine()
        chosen["engine"] = recorded_choices(*ours, recorded)
        return logits

    def through_kernel() -> Tensor:
        step.launch(kernel)
        if word := int(kernel.fault):
            raise CheckError(kernel.explain(word))
        chosen["kernel"] = kernel.expert_choices() if mixture else None
        return kernel.logits

    def following(path: str, network: Network, float32: bool = False) -> Callable[[], Tensor]:
        return lambda: interpret(*network, pool, step, float32, chosen[path])

    def by_row(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> list[Comparison]:
        return compare(Trial(step, first), second, live, own)

    def on_history(seed: int | None) -> list[Comparison]:
        with nullcontext() if seed is None else seeded_history(*ours, pool, live, seed):
            rows = [] if theirs else by_row(through_engine, through_kernel)
            if theirs or (mixture and _worst(rows).faults):
                # The paths may rightly differ by adamk's rounding of the weights, or by a near-tie of two experts. So
                # each is held to the graph on its own weights, and with its own experts.
                engines = by_row(through_engine, following("engine", theirs or ours))
                rows = list(map(Comparison.or_worse, engines, by_row(through_kernel, following("kernel", ours))))
            if _worst(rows).doubtful:
                with suppress(torch.OutOfMemoryError, DoesNotFitError):
                    rounding = _worst(by_row(following("kernel", ours, True), following("kernel", ours))).logits
                    rows = [row.given_rounding(rounding) for row in rows]
            return rows

    first = 0 if seeded else None
    return _despite_ties(on_history, (first, *range(1, _HISTORIES))) if mixture else _worst(on_history(first))


def _despite_ties(on_history: Callable[[int | None], list[Comparison]], seeds: Sequence[int | None]) -> Comparison:
    """For a mixture, a row that fails is compared again on the next history.

    An engine that shows only its scores may settle an exact tie otherwise than the graph does. That moves a row, but
    not again on another history, as a wrong layout would.
    """

    def unsettled(row: Comparison) -> bool:
        return bool(row.faults) and max(row.logits, row.keys, row.values, row.states) < torch.inf and not row.strays

    rows: list[Comparison] = []
    for seed in seeds:
        try:
            again = on_history(seed)
        except CheckError:  # In a step that magnifies rounding, a choice may not look like a near-tie.
            if seed == seeds[-1]:
                raise
            continue
        rows = [new if unsettled(old) else old for old, new in zip(rows or again, again, strict=True)]
        if not any(map(unsettled, rows)):
            break
    return _worst([row for row in rows if row.faults] or rows)


def interpret(
    graph: Graph,
    weights: Mapping[str, Tensor],
    pool: Pool,
    step: Step,
    float32: bool = False,
    choices: Tensor | None = None,
) -> Tensor:
    """Runs the step with PyTorch, and writes its keys, values and state back. Only last rows get logits.

    `choices` are as for `Interpreter.forward`, and may also cover the idle rows.
    """
    logits = torch.zeros((step.rows, graph.vocabulary), dtype=torch.float32, device=pool.device)
    if not (live := live_rows(pool, step)):
        return logits
    *firsts, pages = accumulate((row.count for row in live), initial=0)
    dtype = torch.float32 if float32 else pool.dtype
    cache, rows = PagedCache(graph, pages, pool.page_tokens, pool.device, dtype, seats=len(live)), []
    for seat, (row, first) in enumerate(zip(live, firsts, strict=True)):
        row.copy_to(cache, first)
        row.give_state(cache, seat)
        rows.append(Row(step.tokens[row.rows].tolist(), row.start, range(first, first + row.count)))
    tokens = [token for row in live for token in range(step.rows)[row.rows]]
    if choices is not None and choices.shape[1] > len(tokens):
        choices = choices[:, tokens]
    interpreter = Interpreter(graph, _Widened(weights) if float32 else weights, cache)
    logits[[row.row for row in live]] = interpreter.forward(rows, choices)
    for seat, (row, first) in enumerate(zip(live, firsts, strict=True)):
        row.take_new_tokens(cache, first)
        row.take_state(cache, seat, row.length)
    return logits


class _Widened(Mapping[str, Tensor]):
    """Float32 copies, each for as long as its op runs."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[name]
        return weight.float() if weight.is_floating_point() else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
