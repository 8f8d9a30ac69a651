"""One side of a diff, from a deployment file, an artifact or a registry. No weights are downloaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import MANIFEST
from adamk.artifact.places import place
from adamk.artifact.plan import Plan
from adamk.artifact.store import open_stored
from adamk.compiler import Progress, plan_deployment
from adamk.config.presets import is_file_name
from adamk.errors import InputError
from adamk.gitops.deploying import Source
from adamk.gitops.inputs import Inputs, installed_tools
from adamk.gitops.lock import SUFFIX, read_lock
from adamk.registry import Access, Reference, fetch_description, is_reference, obtain
from adamk.registry.layout import find_layout


@dataclass(frozen=True)
class Side:
    label: str
    inputs: Inputs
    tools: Mapping[str, Any]
    plan: Plan
    digest: str | None = None
    kernel_digest: str | None = None
    """Both are unknown for a deployment file without a current lock."""
    stale_lock: bool = False
    """Whether the file's lock records something else, so that `deploy --locked` would fail."""


def is_deployment_file(word: str) -> bool:
    """By its name, or by being neither a lock nor an export: `prod.yaml.orig`, `resolved.json` or a pipe."""
    path = Path(os.path.expanduser(word))
    if os.path.isdir(path) or path.suffix == SUFFIX:
        return False
    if is_file_name(word):
        return True
    return os.path.exists(path) and not os.path.exists(path.with_name(MANIFEST)) and find_layout(word) is None


def described(
    word: str, overrides: Sequence[str], access: Access | None, repository: Reference | None = None
) -> Artifact:
    """Of an artifact in a registry, all but the weights. A lock's is sought in the store, and then in `repository`."""
    if overrides:
        raise InputError(f"Overrides apply to a deployment file, and {word} is not one. Leave out {overrides[0]}.")
    if is_reference(word):
        return fetch_description(word, access)
    return _locked(word, access, repository) if word.endswith(SUFFIX) and not os.path.isdir(word) else obtain(word)


def _locked(word: str, access: Access | None, repository: Reference | None) -> Artifact:
    lock = read_lock(Path(os.path.expanduser(word)))
    if lock is None:
        raise InputError(f"There is no lock file {word}. `adamk deploy -f FILE` writes one beside FILE.")
    if os.path.isdir(place("artifacts", lock.digest)):
        return open_stored(lock.digest, whole=False)
    if repository:
        return fetch_description(repository.pinned(lock.digest), access)
    raise InputError(
        f"The artifact that {word} records is not in the local store. Give the deployment file, or the artifact "
        f"in its registry: HOST/REPOSITORY@{lock.digest}"
    )


def open_side(word: str, overrides: Sequence[str], access: Access | None, progress: Progress) -> Side:
    if is_deployment_file(word):
        source = Source.load(overrides, Path(os.path.expanduser(word)))
        return _of_source(word, overrides, source, progress)
    artifact = described(word, overrides, access)
    tools = asdict(artifact.record.tools)
    return Side(word, Inputs.of_artifact(artifact), tools, artifact.plan, artifact.digest, artifact.kernel_digest)


def _of_source(word: str, overrides: Sequence[str], source: Source, progress: Progress) -> Side:
    label, deployment, lock = " ".join([word, *overrides]), source.deployment, source.lock
    inputs = Inputs.of_deployment(deployment, source.checkpoint())
    plan = plan_deployment(deployment, progress=progress)
    if lock and not lock.stale(inputs):
        return Side(label, inputs, lock.tools, plan, lock.digest, lock.kernel_digest)
    return Side(label, inputs, installed_tools(deployment), plan, stale_lock=bool(lock and not overrides))
