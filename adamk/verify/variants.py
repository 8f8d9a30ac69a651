"""Checks every batch size's kernel, in every range of contexts, against transformers.

Each row decodes a different stretch of one seeded text, so one pass of the reference serves them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, pairwise
from math import ceil
from random import Random

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.measure.reference import distance, same_bits
from adamk.runtime import Engine
from adamk.runtime.runner import ModelRunner
from adamk.scheduling.memory.window_size import WindowSize
from adamk.scheduling.rows import Row
from adamk.verify.logits import LogitsCheck
from adamk.verify.upstream import Following, Upstream

_TOKENS = 64
"""Decoded for each variant, over all of its rows."""
_USUAL_LONGEST = 4096
"""The reference's work grows with the square of the length, so only a range that starts later goes beyond."""


@dataclass(frozen=True)
class Case:
    batch: int
    context: int
    """The upper end of the variant's range."""
    starts: tuple[int, ...]
    """The position of each row's first decoded token. The last row is the longest, and picks the range."""
    steps: int
    chained: bool = False
    """Whether the rows are one sequence's tokens, each after the one before, as when a draft is verified."""

    @property
    def longest(self) -> int:
        return self.starts[-1] + self.steps

    @property
    def positions(self) -> list[int]:
        return [start + step for step in range(self.steps) for start in self.starts]


def cases_of(artifact: Artifact) -> list[Case]:
    cases = []
    for info in artifact.engine_kernels:
        ends = {variant.context for variant in artifact.plan.variants if variant.batch == info.batch}
        lower = 0
        for upper in sorted({end for end in ends if end < artifact.max_context} | {artifact.max_context}):
            if info in artifact.batch_kernels:
                cases.append(_batch_case(artifact, info.batch, lower, upper))
            if info.takes_trees:
                steps = min(_TOKENS, upper - lower)
                last = min(upper, max(lower + steps, _USUAL_LONGEST)) - steps
                cases.append(Case(info.batch, upper, (last,), steps, chained=True))
            lower = upper
    return cases


def _batch_case(artifact: Artifact, batch: int, lower: int, upper: int) -> Case:
    """Where the sequences share a small cache, the rows are shorter, and then fewer."""
    steps = min(ceil(_TOKENS / batch), upper - lower)
    last = min(upper, max(lower + steps, _USUAL_LONGEST)) - steps
    starts = [last * (row + 1) // batch for row in range(batch)]
    while sum(_page_counts(starts, steps, artifact.page_tokens)) > artifact.cache_pages:
        shorter = [*(start // 2 for start in starts[:-1]), max(starts[-1] // 2, lower)]
        starts = starts[1:] if shorter == starts else shorter
    return Case(batch, upper, tuple(starts), steps)


def _page_counts(starts: Sequence[int], steps: int, page_tokens: int) -> list[int]:
    return [ceil((start + steps) / page_tokens) for start in starts]


def check_variants(engine: Engine) -> list[tuple[Case, LogitsCheck]]:
    """Overwrites the engine's cache."""
    cases = cases_of(engine.artifact)
    text = Random(1).choices(range(engine.graph.vocabulary), k=max(case.longest for case in cases))
    positions = sorted({position for case in cases for position in case.positions})
    model = Upstream.of(engine)
    if engine.graph.route:
        return [(case, _check_mixture(engine, model, case, text)) for case in cases]
    exact, rounded = (model.logits_at(text, positions, float32) for float32 in (True, False))
    checks = []
    for case in cases:
        logits, again = (_decode(engine, case, text)[0] for _ in range(2))
        own = [positions.index(position) for position in case.positions]
        distances = distance(logits, exact[own]), distance(rounded[own], exact[own])
        checks.append((case, LogitsCheck(case.starts[-1], case.steps, *distances, same_bits(logits, again))))
    return checks


def _check_mixture(engine: Engine, model: Upstream, case: Case, text: Sequence[int]) -> LogitsCheck:
    """A token may go to other experts in each row, so here every row has a pass of the reference to itself."""
    (logits, choices), (again, _) = (_decode(engine, case, text) for _ in range(2))
    prompt, decoded = torch.split(torch.cat(choices, dim=1), [case.starts[-1], len(case.positions)], dim=1)
    rows = []
    for row, start in enumerate(case.starts):
        own = torch.cat([prompt[:, :start], decoded[:, row :: len(case.starts)]], dim=1)
        positions, following = range(start, start + case.steps), Following(own, engine.graph)
        rows.append([model.logits_at(text[: positions.stop], positions, wide, following) for wide in (False, True)])
    rounded, exact = (torch.stack(each, dim=1).flatten(0, 1) for each in zip(*rows, strict=True))
    distances = distance(logits, exact), distance(rounded, exact)
    return LogitsCheck(case.starts[-1], case.steps, *distances, same_bits(logits, again))


def _rings(runner: ModelRunner, counts: Sequence[int]) -> list[list[int]]:
    """Each row's `window_pages`. The last, which goes through prefill, has all that the others leave."""
    if not (runner.cache.window and (size := WindowSize.of(runner.artifact))):
        return [[] for _ in counts]
    bounds = [*range(0, len(counts) * size.row_pages, size.row_pages), runner.cache.window.pages]
    return [list(islice(cycle(range(*ring)), count)) for ring, count in zip(pairwise(bounds), counts, strict=True)]


def _fill(
    runner: ModelRunner,
    text: Sequence[int],
    starts: Sequence[int],
    tables: Sequence[range],
    rings: Sequence[Sequence[int]],
) -> list[Tensor]:
    """Every row takes its prompt from the longest: its pages at the end, its window and recurrent state on the way."""
    choices, last, cache, recurrent = [], len(starts) - 1, runner.cache, runner.cache.recurrent
    for seat, (begin, end) in enumerate(pairwise([0, *(starts if recurrent or cache.window else starts[-1:])])):
        row = Row(text[begin:end], begin, tables[-1], starts[-1] - end, seat=last, window_pages=rings[-1])
        choices += runner.fill(row)
        if cache.window:
            seen = slice(max(end - cache.window.tokens, 0) // cache.page_tokens, end // cache.page_tokens + 1)
            pages = torch.tensor([rings[-1][seen], rings[seat][seen]], dtype=torch.int32, device=cache.device)
            runner.copy_pages(pages[0], pages[1], range(cache.page_tokens), 1)
        if recurrent:
            source, target = torch.tensor([[last], [seat]], dtype=torch.int32, device=runner.cache.device)
            runner.copy_states(source, target, end)
    (runner.group or runner.cache).fork(starts, tables)
    return choices


def _decode(engine: Engine, case: Case, text: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """Logits in the order of `case.positions`. For a mixture, also the experts of the prompt and of each step."""
    runner, short_context = engine.runner, engine.graph.short_context
    counts = _page_counts(case.starts, case.steps, engine.artifact.page_tokens)
    tables = [range(*span) for span in pairwise([0, *accumulate(counts)])]
    choices = _fill(runner, text, case.starts, tables, rings := _rings(runner, counts))
    chain_rows = min(case.batch, engine.graph.chain_rows or case.batch) if case.chained else 1
    cuts = {*range(0, case.steps, chain_rows), case.steps}
    if short_context and case.starts[-1] < short_context < case.longest:
        cuts.add(short_context - case.starts[-1])
    logits = []
    for begin, end in pairwise(sorted(cuts)):
        step = [
            Row(text[at + begin : at + end], at + begin, own, window_pages=ring)
            for at, own, ring in zip(case.starts, tables, rings, strict=True)
        ]
        for seat, row in enumerate(step):  # Under longrope, what the cache holds depends on the row's own length.
            if short_context and row.start and (row.start == short_context or not begin):
                runner.fill(Row(text[: row.start], 0, row.pages, following=1, seat=seat))
        own, chosen = runner.decode(step, case.batch)
        logits.append(own)
        choices += chosen
    return torch.cat(logits), choices
