"""Prefill that gives the logits of every token, a few tokens at a time, for a prompt's own log probabilities."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from adamk.runtime.device.prefill import FusedPrefill
from adamk.runtime.eager.batch import Batch
from adamk.runtime.eager.interpreter import Collectives, Interpreter
from adamk.runtime.runner import ModelRunner
from adamk.scheduling.memory.workspace import workspace_in
from adamk.scheduling.prefill_routes import Form, Sharing
from adamk.scheduling.rows import SCORED_TOKENS, Row


class PromptScorer:
    """It takes no memory until it is first used."""

    def __init__(
        self, runner: ModelRunner, weights: Mapping[str, Tensor], collectives: Collectives | None = None
    ) -> None:
        self._runner, self._weights, self._collectives = runner, weights, collectives

    def score(self, row: Row) -> Tensor:
        """Queues a pass of prefill. Gives float32 `[tokens, vocabulary]`, which the next call may overwrite."""
        return self._prefill.forward([row])

    @cached_property
    def _prefill(self) -> FusedPrefill | Interpreter:
        artifact, cache, helpers = self._runner.artifact, self._runner.cache, self._runner.helpers
        if not (helpers and helpers.info.prefill):
            return _InterpretedScores(artifact.graph, self._weights, cache, self._collectives)
        rest = SCORED_TOKENS, SCORED_TOKENS, artifact.max_context, self._collectives, self._runner.products
        workspace = workspace_in(artifact.graph, SCORED_TOKENS, 1, artifact.max_context)
        return FusedScores(artifact.graph, self._weights, cache, helpers, *rest, workspace)


class FusedScores(FusedPrefill):
    """Each token counts as a row's last, so it needs room for as many rows as tokens."""

    def forward(self, rows: Sequence[Row]) -> Tensor:
        super().forward(rows)
        return self._logits[: self._tokens]

    def _describe(self, rows: Sequence[Row], sharing: Sharing) -> tuple[int, Form]:
        shape = super()._describe(rows, sharing)
        torch.arange(self._tokens, out=self._words["last"][: self._tokens])
        return shape


class _InterpretedScores(Interpreter):
    def _logits(self, batch: Batch, choices: Tensor | None) -> Tensor:
        batch.last = torch.arange(len(batch.tokens), device=batch.tokens.device)
        return super()._logits(batch, choices)
