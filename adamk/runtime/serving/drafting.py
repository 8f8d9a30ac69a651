"""Sets speculation up for an artifact: who drafts, and what its rounds take."""

import time
from dataclasses import replace

from adamk.runtime.model import Model
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving import admission
from adamk.runtime.serving.draft_model import DraftModel
from adamk.runtime.serving.speculation import Speculation


def open_drafter(model: Model, runner: ModelRunner, cuda_graphs: bool) -> DraftModel | None:
    """`runner` is the model's."""
    if not (draft := model.draft):
        return None
    capacity = replace(runner.capacity, rows=min(runner.capacity.rows, draft.artifact.largest_batch))
    return DraftModel(draft.runner(capacity, cuda_graphs), runner.capacity.rows)


def timed_speculation(runner: ModelRunner, drafter: DraftModel | None) -> Speculation | None:
    artifact = runner.artifact
    if (spec := artifact.record.deployment.speculation).draft == "none":
        return None
    draft_ms = admission.step_times(drafter.runner) if drafter else None
    clock = time.perf_counter if runner.cache.device.type == "cuda" else None
    return Speculation(
        runner.tree_rows, admission.step_times(runner), spec.tokens, admission.step_budget_ms(artifact), draft_ms, clock
    )


def forced_speculation(runner: ModelRunner, drafter: DraftModel | None) -> Speculation:
    """Drafts two tokens, whatever that takes."""
    return Speculation(runner.tree_rows, _untimed, 2, draft_ms=_untimed if drafter else None)


def _untimed(rows: int, context: int) -> float:
    return 1
