"""Sets speculation up for an artifact: who drafts, and what its rounds take."""

from dataclasses import replace

from adamk.checkpoint.heads import head_of
from adamk.runtime.model import Model
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving import admission
from adamk.runtime.serving.draft_heads import HEADS
from adamk.runtime.serving.draft_model import DraftModel, SmallerModel
from adamk.scheduling.routes import Routes
from adamk.scheduling.speculation import Speculation


def open_drafter(model: Model, runner: ModelRunner, cuda_graphs: bool) -> DraftModel | None:
    """`runner` is the model's."""
    if not (draft := model.draft):
        return None
    capacity = replace(runner.capacity, rows=min(runner.capacity.rows, draft.artifact.largest_batch), window_pages=0)
    own = draft.runner(capacity, cuda_graphs)
    if not (head := head_of(draft.artifact.model_config)):
        return SmallerModel(own, runner.capacity.rows)
    return HEADS[head.kind](head, own, draft.weights, runner)


def timed_speculation(runner: ModelRunner, drafter: DraftModel | None, routes: Routes) -> Speculation | None:
    if (spec := runner.artifact.record.deployment.speculation).draft == "none":
        return None
    draft_ms = admission.step_times(drafter.runner) if drafter else None
    head = drafter.head if drafter else None
    return replace(_timed(runner, routes), tokens=spec.tokens, draft_ms=draft_ms, head=head)


def grammar_speculation(runner: ModelRunner, routes: Routes) -> Speculation | None:
    """For an artifact without a draft. If it has kernels that take trees, they take what grammars force."""
    return replace(_timed(runner, routes), guesses=False) if runner.tree_rows else None


def forced_speculation(runner: ModelRunner, drafter: DraftModel | None) -> Speculation:
    """Drafts two tokens, whatever that takes."""
    plain = Speculation(runner.tree_rows, _untimed, 2)
    return replace(plain, draft_ms=_untimed, head=drafter.head) if drafter else plain


def _timed(runner: ModelRunner, routes: Routes) -> Speculation:
    budget_ms, clock = routes.budget_ms, admission.clock_of(runner)
    return Speculation(runner.tree_rows, routes.step_ms, budget_ms=budget_ms, clock=clock, tree_ms=routes.tree_ms)


def _untimed(rows: int, context: int) -> float:
    return 1
