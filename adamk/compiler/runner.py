"""Runs the passes in order, with a stop after the plan so that a refused deployment compiles nothing."""

from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from adamk.artifact.bundle import Bundle
from adamk.artifact.plan import Plan
from adamk.checkpoint import Checkpoint
from adamk.compiler.progress import Progress
from adamk.compiler.target import check_graph, check_timings, explain_refusal
from adamk.errors import InputError
from adamk.ir.opgraph import OpGraph
from adamk.ir.schedule import Schedules
from adamk.passes.base import Pass, Value
from adamk.passes.pipeline import load_passes, run_pass
from adamk.spec import Deployment, Target
from adamk.store.writing import cannot_write

T = TypeVar("T")


class Runner:
    def __init__(
        self, deployment: Deployment, checkpoint: Checkpoint, target: Target, dump: Path | None, progress: Progress
    ) -> None:
        self._values: dict[type, Any] = {Deployment: deployment, Checkpoint: checkpoint, Target: target}
        self._dump = dump
        self._progress = progress
        self._done = 0
        progress.begin("load")
        if target.tuning:
            for note in check_timings(target.tuning):
                progress.note(note)
        self._passes = load_passes(deployment.pipeline, given=self._values, wanted=(Plan, Bundle))
        progress.end(f"{len(self._passes)} passes")

    @property
    def passes(self) -> tuple[Pass, ...]:
        return tuple(self._passes)

    def value(self, kind: type[T]) -> T:
        """Runs through the last pass that gives a `kind`."""
        if not (count := self._last_to_give(kind)):
            raise InputError(f"pipeline: no pass gives {kind.__name__}. Add one that does.")
        self._run_to(count)
        value: T = self._values[kind]
        return value

    def plan(self) -> Plan:
        return self.value(Plan)

    def bundle(self) -> Bundle:
        self._run_to(len(self._passes))
        bundle: Bundle = self._values[Bundle]
        return bundle

    def _last_to_give(self, kind: type) -> int:
        """Counted from 1, and 0 if none does."""
        return max((number for number, step in enumerate(self._passes, 1) if step.gives is kind), default=0)

    def _run_to(self, count: int) -> None:
        for step in self._passes[self._done : count]:
            self._progress.begin(step.name)
            value = self._values[step.gives] = self._run(step)
            self._done += 1
            if self._dump is not None:
                _dump(self._dump / f"{self._done:02}-{step.name}", value)
            self._progress.end(value.summary())
            if (record := self._values[Target].tuning) and self._done == self._last_to_give(OpGraph):
                check_graph(record, self._values[OpGraph].graph, self._values[Deployment].model.name)

    def _run(self, step: Pass) -> Value:
        try:
            return run_pass(step, self._values)
        except InputError as error:
            if step.gives is Schedules and (target := self._values[Target]).tuning:
                raise explain_refusal(target.tuning, target, error) from None
            raise


def _dump(folder: Path, value: Value) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in value.files().items():
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts:
                raise InputError(f"{type(value).__name__}.files() names {name!r}. Use a path inside its folder.")
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(data)
    except OSError as error:
        raise cannot_write(folder, "--dump", error) from error
