"""From a deployment to its plan or its artifact. A cache hit imports no pass, and so no torch."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Content
from adamk.artifact.manifest import ADAPTER, DRAFT
from adamk.artifact.plan import Plan
from adamk.artifact.record import Record
from adamk.artifact.store import keep, open_artifact
from adamk.cache import cache_folder
from adamk.checkpoint import Checkpoint, open_checkpoint
from adamk.checkpoint.bundling import with_weights
from adamk.checkpoint.files import VOCABULARIES
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.generation import sampling_notes
from adamk.checkpoint.tensors.lora import adapter_of
from adamk.compiler.build_cache import BuildCache
from adamk.compiler.catalogues import catalogue_layers, open_catalogues, recorded, with_room_for_trees
from adamk.compiler.draft import Draft, account_for_mtp, open_draft, with_lm_head, with_room_for
from adamk.compiler.pass_runner import Progress, Runner
from adamk.compiler.target import resolve_target
from adamk.errors import DoesNotFitError, InputError
from adamk.spec import Deployment, Target
from adamk.store.blobs import from_store
from adamk.store.places import adding, remember_folder
from adamk.store.writing import cannot_write, require_writable, write_folder


@dataclass(frozen=True)
class BuildResult:
    artifact: Artifact
    cached: bool
    """Whether an earlier build's files were used, so that no pass ran."""
    takes_text: bool = True
    """False where the artifact's own files rule out a tokenizer, and so serving."""

    @property
    def digest(self) -> str:
        return self.artifact.digest

    @property
    def path(self) -> Path:
        return self.artifact.path

    @property
    def kernel_digest(self) -> str:
        return self.artifact.kernel_digest

    @property
    def plan(self) -> Plan:
        return self.artifact.plan

    def __fspath__(self) -> str:
        """So that `adamk.load(adamk.build(...))` works."""
        return str(self.path)


def plan_deployment(deployment: Deployment, *, dump: Path | None = None, progress: Progress | None = None) -> Plan:
    """The plan, whatever its verdict."""
    progress = progress or Progress()
    checkpoint, target = open_target(deployment, progress)
    if deployment.catalogues and deployment.bundle_weights:
        checkpoint = with_weights(checkpoint)  # for its tokenizer
    draft = open_draft(deployment, checkpoint, target)
    deployment = replace(deployment, speculation=draft.settled) if draft else deployment
    catalogues = open_catalogues(deployment, checkpoint)
    deployment = replace(deployment, catalogues={})
    cache = BuildCache(deployment, checkpoint, draft, recorded(catalogues))
    plan = None if dump else cache.plan()
    if plan is None:
        target = with_room_for_trees(target, catalogue_layers(catalogues, checkpoint, target, progress))
        plan = _runners(deployment, checkpoint, target, draft, dump, progress)[0].value(Plan)
        cache.keep_plan(plan)
    return plan


def build_deployment(
    deployment: Deployment,
    out: str | Path | None = None,
    *,
    dump: Path | None = None,
    allow_miss: bool = False,
    progress: Progress | None = None,
    accept: Callable[[Record, str], None] | None = None,
) -> BuildResult:
    """Writes the artifact into a folder of its own under `out`. Raises RefusedError on a bad verdict.

    `accept` gets the record and the digest before anything is written under `out`, and may raise.
    """
    progress = progress or Progress()
    out = Path(os.path.expanduser("artifacts" if out is None else out)).absolute()
    checkpoint, target = open_target(deployment, progress)
    if deployment.bundle_weights:
        checkpoint = with_weights(checkpoint)
    draft = open_draft(deployment, checkpoint, target)
    deployment = replace(deployment, speculation=draft.settled) if draft else deployment
    catalogues = open_catalogues(deployment, checkpoint)
    deployment = replace(deployment, catalogues={})
    cache = BuildCache(deployment, checkpoint, draft, recorded(catalogues))

    found = None
    if not dump and (plan := cache.plan()):
        enforce(plan, allow_miss)
        found = cache.artifact()
    if found:
        record, digest, files = found.record, found.digest, found.folder.contents()
    else:
        try:
            require_writable(out)  # Saves a build that could not be kept.
        except OSError as error:
            raise cannot_write(out, "--out", error) from error
        layers = catalogue_layers(catalogues, checkpoint, target, progress)
        target = with_room_for_trees(target, layers)
        runner, drafting = _runners(deployment, checkpoint, target, draft, dump, progress)
        plan = runner.value(Plan)
        cache.keep_plan(plan)
        enforce(plan, allow_miss)
        bundle = runner.bundle().with_draft(drafting.bundle()) if drafting else runner.bundle()
        bundle = bundle.with_catalogues(recorded(catalogues), layers) if catalogues else bundle
        record, digest, files = bundle.record, bundle.digest, dict(bundle.contents())
    if accept:
        accept(record, digest)

    artifact = _write(out / record.folder_name(digest), files)
    _remember(artifact, checkpoint, progress)
    if not found:
        cache.keep_artifact(artifact.digest)
    if obstacle := _obstacle_to_serving(artifact):
        progress.note(f"This artifact cannot serve, and takes only token ids. {obstacle}")
    if not passes(artifact.plan):
        progress.note("This deployment misses its SLO. It was built because of --allow-miss.")
    return BuildResult(artifact, cached=found is not None, takes_text=obstacle is None)


def open_target(deployment: Deployment, progress: Progress) -> tuple[Checkpoint, Target]:
    progress.begin("checkpoint")
    checkpoint = open_checkpoint(deployment.model)
    for note in checkpoint.notes:
        progress.note(note)
    return checkpoint, resolve_target(deployment, checkpoint)


def _runners(
    deployment: Deployment,
    checkpoint: Checkpoint,
    target: Target,
    draft: Draft | None,
    dump: Path | None,
    progress: Progress,
) -> tuple[Runner, Runner | None]:
    """The model's and its draft's. The draft is planned first, as its memory counts in the model's plan."""
    if draft is None:
        return Runner(deployment, checkpoint, target, dump, progress), None
    from adamk.ir.opgraph import OpGraph
    from adamk.passes.plan.packing import most_bytes

    graph = Runner(deployment, checkpoint, target, None, Progress()).value(OpGraph).graph
    if (head := draft.checkpoint.head) and not head.own_lm_head:
        draft = with_lm_head(draft, graph)
    try:
        own = Runner(draft.deployment, draft.checkpoint, draft.target, None, Progress()).value(OpGraph).graph
        account_for_mtp(draft, own, checkpoint)
        beside = replace(draft.target, reserved_bytes=most_bytes(graph, with_room_for(target, draft, own)))
        drafting = Runner(draft.deployment, draft.checkpoint, beside, dump and dump / DRAFT, _ForDraft(progress))
        packed_bytes = drafting.value(Plan).memory.packed_bytes
    except InputError as error:
        raise InputError(f"speculation.draft: {error}") from None
    target = with_room_for(target, draft, own, packed_bytes)
    return Runner(deployment, checkpoint, target, dump, progress), drafting


class _ForDraft(Progress):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def begin(self, step: str) -> None:
        self._progress.begin(step)

    def end(self, summary: str) -> None:
        self._progress.end(f"draft: {summary}")

    def note(self, text: str) -> None:
        self._progress.note(f"The draft: {text}")


def _obstacle_to_serving(artifact: Artifact) -> str | None:
    """Among the files that the digest covers, which no host can put right."""
    path = artifact.own_weights()
    names = Folder(path).names if path else artifact.text_files
    if (adapter := adapter_of(artifact)) and not VOCABULARIES.isdisjoint(adapter.files.names):
        path, names = artifact.path / ADAPTER, None
    if names is not None and VOCABULARIES.isdisjoint(names):
        return "The checkpoint has no tokenizer. Put the model's tokenizer.json beside the weights, and deploy again."
    if path:
        from adamk.checkpoint.tokenizer import load_tokenizer

        try:
            load_tokenizer(folder := Folder(path), artifact.model_config, artifact.hub_id)
            sampling_notes(folder)
        except InputError as error:
            return str(error)
    return None


def _write(folder: Path, files: Mapping[str, Content]) -> Artifact:
    try:
        with adding():
            write_folder(folder, {path: from_store(content) for path, content in files.items()})
    except OSError as error:
        raise cannot_write(folder.parent, "--out", error) from error
    return open_artifact(folder)


def _remember(artifact: Artifact, checkpoint: Checkpoint, progress: Progress) -> None:
    try:
        keep(artifact.folder.contents())
        if checkpoint.folder is not None:
            remember_folder(artifact.digest, checkpoint.folder)
    except OSError as error:
        progress.note(
            f"Cannot write to the cache, {cache_folder()}: {error.strerror}. The artifact is complete, but name it "
            "by its folder and give it --weights. ADAMK_CACHE moves the cache."
        )


class RefusedError(DoesNotFitError):
    """The plan rules the deployment out."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan

    @property
    def headline(self) -> str:
        plan = self.plan
        return f"{plan.model.name} on {plan.gpu} {'misses its SLO' if plan.memory.fits else 'does not fit'}."

    def __str__(self) -> str:
        return "\n  ".join([self.headline, *self.plan.reasons, *self.plan.advice])


def passes(plan: Plan) -> bool:
    return plan.verdict in ("no-slo", "meets")


def enforce(plan: Plan, allow_miss: bool = False) -> None:
    """A slow kernel can still serve; one whose model does not fit cannot, whatever the operator allows."""
    if not plan.memory.fits or not (passes(plan) or allow_miss):
        raise RefusedError(plan)
