"""Checks every batch size's kernel, in every range of contexts, against transformers.

Each row decodes a different stretch of one seeded text, so one pass of the reference serves them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from random import Random

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.measure.reference import distance, same_bits
from adamk.runtime import Engine
from adamk.runtime.eager.batch import Row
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

    @property
    def longest(self) -> int:
        return self.starts[-1] + self.steps

    @property
    def positions(self) -> list[int]:
        return [start + step for step in range(self.steps) for start in self.starts]


def cases_of(artifact: Artifact) -> list[Case]:
    cases = []
    for batch in sorted({kernel.batch for kernel in artifact.kernels}):
        ends = {variant.context for variant in artifact.plan.variants if variant.batch == batch}
        lower = 0
        for upper in sorted({end for end in ends if end < artifact.max_context} | {artifact.max_context}):
            steps = min(ceil(_TOKENS / batch), upper - lower)
            last = min(upper, max(lower + steps, _USUAL_LONGEST)) - steps
            cases.append(Case(batch, upper, tuple(last * (row + 1) // batch for row in range(batch)), steps))
            lower = upper
    return cases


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
    prompt, decoded = choices[: -case.steps], choices[-case.steps :]
    rows = []
    for row, start in enumerate(case.starts):
        own = torch.cat([*(it[:, :start] for it in prompt), *(it[:, row, None] for it in decoded)], dim=1)
        positions, following = range(start, start + case.steps), Following(own)
        rows.append([model.logits_at(text[: positions.stop], positions, wide, following) for wide in (False, True)])
    rounded, exact = (torch.stack(each, dim=1).flatten(0, 1) for each in zip(*rows, strict=True))
    distances = distance(logits, exact), distance(rounded, exact)
    return LogitsCheck(case.starts[-1], case.steps, *distances, same_bits(logits, again))


def _decode(engine: Engine, case: Case, text: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """Logits in the order of `case.positions`. For a mixture, also the experts of the prompt and of each step."""
    runner, short_context = engine.runner, engine.graph.short_context
    tables = [range(row * runner.row_pages, (row + 1) * runner.row_pages) for row in range(case.batch)]
    chunks = runner.fill(Row(text[: case.starts[-1]], 0, tables[-1]))
    choices = [torch.cat(chunks, dim=1)] if chunks else []
    (runner.group or runner.cache).fork(case.starts, runner.row_pages)  # Every row takes its prompt from the longest.
    steps = (
        [Row([text[start + step]], start + step, pages) for start, pages in zip(case.starts, tables, strict=True)]
        for step in range(case.steps)
    )
    logits = []
    for number, step in enumerate(steps):
        for row in step:  # Under longrope, what the cache holds depends on the row's own length.
            if short_context and row.start and (row.start == short_context or not number):
                runner.fill(Row(text[: row.start], 0, row.pages, following=1))
        own, chosen = runner.decode(step)
        logits.append(own)
        choices += chosen
    return torch.cat(logits), choices
