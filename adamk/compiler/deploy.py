"""A build that keeps to its lock file, and keeps that file up to date."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from adamk.artifact.plan import Plan
from adamk.artifact.record import Record
from adamk.checkpoint import Checkpoint, open_checkpoint
from adamk.checkpoint.bundling import with_weights
from adamk.compiler import BuildResult, Progress, build_deployment, plan_deployment
from adamk.compiler.draft import open_draft
from adamk.compiler.inputs import Change, Inputs, changes
from adamk.compiler.lock import Lock, lock_of, lock_path, lock_text, read_lock, require_ours, write_lock
from adamk.compiler.target import resolve_target
from adamk.config import load_deployment
from adamk.errors import CheckError, InputError, UnavailableError
from adamk.spec import Deployment

_REMEDY = "Run `adamk deploy` on the deployment file, and commit the lock."


class StaleError(CheckError):
    """The lock file does not describe what its deployment builds now."""

    def __init__(self, path: Path, stale: Sequence[Change]) -> None:
        super().__init__(path, stale)
        self.path, self.stale = path, stale

    def __str__(self) -> str:
        lines = ["{}: locked {}, now {}".format(change.key, *change.texts()) for change in self.stale]
        lines.append(_REMEDY)
        lines += [f"Or build with adamk {change.old}." for change in self.stale if change.key == "tools.adamk"]
        return "\n  ".join([f"{self.path} is stale.", *lines])


@dataclass(frozen=True)
class Source:
    """A deployment file and overrides, with the lock beside the file."""

    written: Deployment
    path: Path | None
    """Where the lock belongs."""
    lock: Lock | None

    @classmethod
    def load(cls, overrides: Sequence[str], file: Path | None, update: bool = False) -> "Source":
        """With `update`, as though there were no lock yet."""
        path = lock_path(file)
        deployment = load_deployment(overrides, file)
        if path and update:
            require_ours(path)
        return cls(deployment, path, read_lock(path) if path and not update else None)

    @property
    def deployment(self) -> Deployment:
        return self.lock.pin(self.written) if self.lock else self.written

    def checkpoint(self) -> Checkpoint:
        deployment = self.deployment
        with self._naming_the_pin():
            checkpoint = open_checkpoint(deployment.model)
            return with_weights(checkpoint) if deployment.bundle_weights else checkpoint

    def plan(self, progress: Progress, dump: Path | None = None) -> Plan:
        if self.deployment != self.written:
            with self._naming_the_pin():
                open_checkpoint(self.deployment.model)
        return plan_deployment(self.deployment, dump=dump, progress=progress)

    @contextmanager
    def _naming_the_pin(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self.deployment != self.written:
                error.add_note(f"{self.path} holds the model at one commit. `adamk deploy --update` takes the newest.")
            raise

    def require_current(self, inputs: Inputs) -> Lock:
        """All that can be checked without building."""
        if self.path is None:
            raise InputError("A lock lies beside a deployment file. Give one with -f FILE.")
        if self.lock is None:
            raise CheckError(f"{self.path} is missing. {_REMEDY}")
        stale = self.lock.stale(inputs)
        followed = (
            Change("model.revision", self.lock.follows, self.written.model.revision),
            Change("model.adapter_revision", self.lock.adapter_follows, self.written.model.adapter_revision),
            Change("speculation.revision", self.lock.draft_follows, self.written.speculation.revision),
        )
        stale = stale or [change for change in followed if change.old != change.new]
        if stale:
            raise StaleError(self.path, stale)
        return self.lock


@dataclass(frozen=True)
class Deployed:
    result: BuildResult
    lock: Path | None
    """The lock file, if it now describes this build."""
    lock_written: bool = False


def deploy(
    overrides: Sequence[str],
    file: Path | None,
    out: Path | None,
    *,
    locked: bool = False,
    update: bool = False,
    dump: Path | None = None,
    allow_miss: bool = False,
    progress: Progress | None = None,
) -> Deployed:
    if locked and update:
        raise InputError("--locked forbids the change that --update asks for. Give one of them.")
    progress = progress or Progress()
    source = Source.load(overrides, file, update)
    if source.path is None and not locked:
        result = build_deployment(source.written, out, dump=dump, allow_miss=allow_miss, progress=progress)
        return Deployed(result, None)

    progress.begin("checkpoint")
    checkpoint = source.checkpoint()
    deployment = source.deployment
    if checkpoint.revision:
        # The build opens the checkpoint again, and a branch may move in between.
        deployment = replace(deployment, model=replace(deployment.model, revision=checkpoint.revision))
    if checkpoint.adapter and checkpoint.adapter.revision:
        deployment = replace(deployment, model=replace(deployment.model, adapter_revision=checkpoint.adapter.revision))
    if (draft := open_draft(deployment, checkpoint, resolve_target(deployment, checkpoint))) and draft.settled.revision:
        deployment = replace(deployment, speculation=replace(deployment.speculation, revision=draft.settled.revision))
    accept = _acceptor(source, Inputs.of_deployment(deployment, checkpoint)) if locked else None
    result = build_deployment(deployment, out, dump=dump, allow_miss=allow_miss, progress=progress, accept=accept)
    if locked:
        return Deployed(result, source.path)
    # A catalogue's file may have been replaced during the build.
    inputs = Inputs.of_deployment(replace(deployment, catalogues={}), checkpoint)
    inputs = replace(inputs, deployment=replace(inputs.deployment, catalogues=result.artifact.catalogues))
    return _keep(source, inputs, result, bool(overrides), progress)


def _acceptor(source: Source, inputs: Inputs) -> Callable[[Record, str], None]:
    lock = source.require_current(inputs)

    def accept(record: Record, digest: str) -> None:
        now = {"tools": asdict(record.tools), "kernel_digest": record.kernel_digest, "digest": digest}
        if stale := changes(lock.model_dump(include=set(now)), now):
            assert source.path is not None
            raise StaleError(source.path, stale)

    return accept


def _keep(source: Source, inputs: Inputs, result: BuildResult, overridden: bool, progress: Progress) -> Deployed:
    path, old, written = source.path, source.lock, source.written
    assert path is not None
    asked = {"follows": written.model.revision, "draft_follows": written.speculation.revision, "overridden": overridden}
    asked |= {"adapter_follows": written.model.adapter_revision} if written.model.adapter else {}
    tools = asdict(result.artifact.record.tools)
    text = lock_text(inputs, {"digest": result.digest, "kernel_digest": result.kernel_digest, **asked, "tools": tools})
    new = lock_of(text)
    if old and old in (new, new.model_copy(update={"overridden": False})):
        return Deployed(result, path)
    if old and overridden and not old.overridden:
        progress.note(f"{path} is left as it is, because of the overrides. Move them into the file, or add --update.")
        return Deployed(result, None)
    try:
        write_lock(path, text)
    except OSError as error:
        raise UnavailableError(
            f"Cannot write {path}: {error.strerror}. The artifact is complete, in {result.path}, but no lock records "
            "it. Make the lock writable, and deploy again."
        ) from error
    return Deployed(result, path, lock_written=True)
