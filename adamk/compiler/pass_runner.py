"""Runs the passes in order, with a stop after the plan so that a refused deployment compiles nothing."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from adamk.artifact.bundle import Bundle
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.plan import Plan
from adamk.checkpoint import Checkpoint
from adamk.compiler.build_cache import BuildCache
from adamk.compiler.target import check_graph, check_timings, explain_refusal
from adamk.errors import InputError
from adamk.ir.opgraph import OpGraph
from adamk.ir.schedule import Schedules
from adamk.ir.stages import Stages
from adamk.passes.base import NO_CACHE, Pass, PassCache, Value
from adamk.passes.pipeline import load_passes, run_pass
from adamk.spec import Deployment, Target
from adamk.store.writing import cannot_write

T = TypeVar("T")


class Progress:
    """Reports to the `adamk` logger. The command line's display overrides every method."""

    def begin(self, step: str) -> None:
        """A pass or another slow step has started. It replaces any step that has not ended."""
        logging.getLogger("adamk").info("%s...", step)

    def advance(self, share: float) -> None:
        """How much of the step is done, where it can tell."""

    def end(self, summary: str) -> None:
        """The step that began last is done."""
        logging.getLogger("adamk").info("  %s", summary)

    def note(self, text: str) -> None:
        """Something that the operator should know, and that does not stop the build."""
        logging.getLogger("adamk").warning("%s", text)


class Runner:
    def __init__(
        self, deployment: Deployment, checkpoint: Checkpoint, target: Target, dump: Path | None, progress: Progress
    ) -> None:
        self._cache = cache = NO_CACHE if dump else BuildCache(deployment, checkpoint)
        self._values: dict[type, Any] = {
            Deployment: deployment,
            Checkpoint: checkpoint,
            Target: target,
            PassCache: cache,
        }
        self._keys: dict[type, str | None] = {Target: _key_of(target)}
        """What stands for a value in the cache's keys. A pass is cached if all that it needs has one."""
        self._dump = dump
        self._progress = progress
        self._done = 0
        progress.begin("load")
        if target.tuning:
            for note in check_timings(target.tuning):
                progress.note(note)
        self.passes = load_passes(deployment.pipeline, given=self._values, wanted=(Plan, Bundle))
        progress.end(f"{len(self.passes)} passes")

    def value(self, kind: type[T]) -> T:
        """Runs through the last pass that gives a `kind`."""
        if not (count := self._last_to_give(kind)):
            raise InputError(f"pipeline: no pass gives {kind.__name__}. Add one that does.")
        self._run_to(count)
        value: T = self._values[kind]
        return value

    def bundle(self) -> Bundle:
        self._run_to(len(self.passes))
        bundle: Bundle = self._values[Bundle]
        return bundle

    def _last_to_give(self, kind: type) -> int:
        """Counted from 1, and 0 if none does."""
        return max((number for number, pass_ in enumerate(self.passes, 1) if pass_.gives is kind), default=0)

    def _run_to(self, count: int) -> None:
        for pass_ in self.passes[self._done : count]:
            self._progress.begin(pass_.name)
            hits = self._cache.hits
            value = self._values[pass_.gives] = self._cached(pass_)
            self._done += 1
            if self._dump is not None:
                _dump(self._dump / f"{self._done:02}-{pass_.name}", value)
            self._progress.end(value.summary() + " (cached)" * (self._cache.hits > hits))
            if (record := self._values[Target].tuning) and self._done == self._last_to_give(OpGraph):
                check_graph(record, self._values[OpGraph].graph, self._values[Deployment].model.name)
            if self._done == self._last_to_give(Stages):
                self._settle_packing()

    def _settle_packing(self) -> None:
        """Here, so that the slow passes are keyed by what may be packed, and not by all that takes memory."""
        from adamk.passes.plan.packing import with_packable  # a build with nothing to do imports no pass

        target = self._values[Target] = with_packable(self._values[Stages], self._values[Target])
        self._keys[Target] = _key_of(target)

    def _cached(self, pass_: Pass) -> Value:
        """Another package's pass may read more than its inputs. What it gives is known only if that is a graph."""
        inputs = [self._keys.get(kind) for kind in pass_.needs]
        if type(pass_).__module__.startswith("adamk.") and all(inputs) and pass_.gives is not OpGraph:
            key = self._keys[pass_.gives] = digest_of(encode([repr(pass_), inputs]))
            return self._cache.cached(key, partial(self._run, pass_))
        value = self._run(pass_)
        self._keys[pass_.gives] = digest_of(encode(value)) if isinstance(value, OpGraph) else None
        return value

    def _run(self, pass_: Pass) -> Value:
        try:
            return run_pass(pass_, self._values)
        except InputError as error:
            if pass_.gives is Schedules and (target := self._values[Target]).tuning:
                raise explain_refusal(target.tuning, target, error) from None
            raise


def _key_of(target: Target) -> str:
    bare = replace(target, cache_tokens=None, draft_bytes=(0, 0), catalogue_bytes=0, beam_width=None, beam_pages=0)
    return digest_of(encode(replace(bare, reserved_bytes=0, packing=target.packing if target.packable else "none")))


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
