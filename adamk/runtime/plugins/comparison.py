"""Runs one step through the engine and through the kernel, and compares logits and the KV that each wrote."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial, reduce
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
    """One for each of `own`. Leaves the rows' pages as they were."""
    before = [row.last_pages() for row in live]

    def outcome(path: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
        try:
            for row, pages in zip(live, before, strict=True):
                blank = pages.clone()
                blank[..., row.new_slots, :] = 0  # What an earlier run wrote must not pass for this one's.
                row.set_last_pages(blank)
            return path().clone(), [row.last_pages() for row in own]
        finally:
            for row, pages in zip(live, before, strict=True):
                row.set_last_pages(pages)

    (expected, engine_pages), (logits, kernel_pages) = outcome(trial.engine), outcome(kernel)
    step, found = trial.step, []
    for row, wanted, got in zip(own, engine_pages, kernel_pages, strict=True):
        keys, values = map(_distance, got[..., row.new_slots, :], wanted[..., row.new_slots, :])
        far = _distance(logits[row.row], expected[row.row, : logits.shape[1]])
        got[..., row.new_slots, :] = wanted[..., row.new_slots, :]
        strays = not torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
        found.append(Comparison(step.rows, row.length, far, keys, values, strays, chains=step.tree is not None))
    return found


def _worst(rows: Iterable[Comparison]) -> Comparison:
    return reduce(Comparison.or_worse, rows)


@contextmanager
def seeded_history(
    graph: Graph, weights: Mapping[str, Tensor], pool: Pool, rows: Sequence[RowPages], seed: int
) -> Iterator[None]:
    """Fills the rows' pages, for the time being, with the model's own keys and values for seeded tokens.

    A pool at start-up holds zeros, which look the same in any layout. Noise will not do either: a trained model
    leans on what it cached for its first token, and magnifies rounding without it.
    """
    count = min(max(row.count for row in rows), -(-_HISTORY_TOKENS // pool.page_tokens))
    cache = PagedCache(graph, count, pool.page_tokens, pool.device, pool.dtype)
    tokens = Random(seed).choices(range(graph.vocabulary), k=count * pool.page_tokens)
    Interpreter(graph, weights, cache).forward([Row(tokens, 0, range(count))])
    # On the host, since the engine may have left the device no room for a long row.
    saved = [(view, pages, view[pages].cpu()) for row in rows for view, pages in row.parts()]
    try:
        for row in rows:
            order = torch.arange(row.count, device=pool.device) % count
            for (view, pages), source in zip(row.parts(), (*cache.keys, *cache.values), strict=True):
                view[pages] = source[order]
        yield
    finally:
        for view, pages, content in saved:
            view[pages] = content.to(pool.device)


def _distance(got: Tensor, wanted: Tensor) -> float:
    got, wanted = got.double(), wanted.double()
    if torch.equal(got, wanted) and wanted.isfinite().all():
        return 0.0
    return float(((got - wanted).norm() / wanted.norm()).nan_to_num(torch.inf, torch.inf))


Network = tuple[Graph, Mapping[str, Tensor]]


def run_trial(
    trial: Trial, kernel: StepKernel, pool: Pool, ours: Network, theirs: Network | None, seeded: bool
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
        kernel.step(step.tokens, step.lengths, step.key_tables, value_tables=step.value_tables, tree=step.tree)
        if word := int(kernel.fault):
            raise CheckError(kernel.explain(word))
        return kernel.logits

    through_graph = partial(interpret, *ours, pool, step)

    def history(seed: int | None) -> AbstractContextManager[None]:
        return nullcontext() if seed is None else seeded_history(*ours, pool, live, seed)

    def by_row() -> list[Comparison]:
        if theirs is None:
            return compare(trial, through_kernel, live, own)
        # The two paths rightly differ by adamk's rounding, so each is held to the graph on its own weights.
        engines = compare(trial, partial(interpret, *theirs, pool, step), live, own)
        return list(map(Comparison.or_worse, engines, compare(Trial(step, through_graph), through_kernel, live, own)))

    def by_row_on(seed: int | None) -> list[Comparison]:
        with history(seed):
            return by_row()

    if ours[0].route:
        return _despite_ties(map(by_row_on, (0 if seeded else None, *range(1, _HISTORIES))))
    with history(0 if seeded else None):
        comparison = _worst(by_row())
        if comparison.doubtful:
            with suppress(torch.OutOfMemoryError, DoesNotFitError):
                exact = Trial(step, partial(through_graph, float32=True))
                comparison = comparison.given_rounding(_worst(compare(exact, through_graph, live, own)).logits)
    return comparison


def _despite_ties(attempts: Iterator[list[Comparison]]) -> Comparison:
    """For a mixture, from the same step on one history after another.

    Where two experts nearly tie, rounding chooses, and the paths rightly differ. Among many experts that happens in
    most rows and moves them a little. Among a few it is rare and moves a row far, but not again on another history,
    as a wrong layout would.
    """

    def unsettled(row: Comparison) -> bool:
        return _CEILING < max(row.logits, row.keys, row.values) < torch.inf and not row.strays

    rows = next(attempts)
    while any(map(unsettled, rows)) and (again := next(attempts, None)):
        rows = [new if unsettled(old) else old for old, new in zip(rows, again, strict=True)]
    return replace(_worst(rows), allowed=_CEILING)


def interpret(graph: Graph, weights: Mapping[str, Tensor], pool: Pool, step: Step, float32: bool = False) -> Tensor:
    """Runs the step with PyTorch, and writes its keys and values to the pool. Only last rows get logits."""
    logits = torch.zeros((step.rows, graph.vocabulary), dtype=torch.float32, device=pool.device)
    if not (live := live_rows(pool, step)):
        return logits
    *firsts, pages = accumulate((row.count for row in live), initial=0)
    cache = PagedCache(graph, pages, pool.page_tokens, pool.device, torch.float32 if float32 else pool.dtype)
    rows = []
    for row, first in zip(live, firsts, strict=True):
        row.copy_to(cache, first)
        rows.append(Row(step.tokens[row.rows].tolist(), row.start, range(first, first + row.count)))
    logits[[row.row for row in live]] = Interpreter(graph, _Widened(weights) if float32 else weights, cache).forward(
        rows
    )
    for row, first in zip(live, firsts, strict=True):
        row.take_new_tokens(cache, first)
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
