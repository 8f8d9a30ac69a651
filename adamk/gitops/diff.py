"""What changes from one deployment, artifact or lock to another, and what follows. No weights are downloaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import MANIFEST
from adamk.artifact.plan import Plan
from adamk.artifact.store import open_stored
from adamk.checkpoint.heads import head_of
from adamk.compiler import Progress, plan_deployment
from adamk.compiler.deploy import Source
from adamk.compiler.inputs import Change, Inputs, changes, installed_tools
from adamk.compiler.lock import SUFFIX, read_lock
from adamk.config.presets import is_file_name
from adamk.errors import InputError
from adamk.registry import Access, Reference, fetch_description, is_reference, obtain
from adamk.registry.sources import find_layout
from adamk.store.places import place

# No pass between capture and codegen reads these. A change to any other key is taken to change every kernel.
_BESIDE_THE_KERNELS = (
    "name", "version", "bundle_weights", "slo", "batch.sizes", "model.name", "model.source", "model.revision",
    "batch.cache_tokens", "catalogues", "speculation", "gpu.name", "gpu.product", "gpu.memory_bytes",
    "model.adapter", "model.adapter_revision", "checkpoint.adapter",
    "checkpoint.draft", "checkpoint.origin", "checkpoint.files", "checkpoint.end_tokens",
    "checkpoint.config.bos_token_id", "checkpoint.config.eos_token_id", "checkpoint.config.pad_token_id", "beam",
)  # fmt: skip
Pair = tuple[float | None, float | None]
"""A figure on the old side and on the new. None where that side has no such thing."""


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


@dataclass(frozen=True)
class Rebuild:
    artifact: bool
    """Whether the digest changes, so that there is something to build, push and roll out."""
    kernels: tuple[int, ...]
    """The batch sizes whose kernel is new."""
    weights: bool
    """Whether hosts need other weights."""
    certain: bool
    """From both sides' digests, rather than worked out from the keys that changed."""


@dataclass(frozen=True)
class Diff:
    old: Side
    new: Side

    @cached_property
    def config(self) -> list[Change]:
        old, new = (
            side.inputs.config() | {"checkpoint": side.inputs.checkpoint(), "tools": side.tools}
            for side in (self.old, self.new)
        )
        return changes(old, new)

    @property
    def rebuild(self) -> Rebuild:
        old, new = self.old, self.new
        certain = bool(old.digest and new.digest)
        return Rebuild(
            old.digest != new.digest if certain else bool(self.config), self._kernels(), self._weights(), certain
        )

    @property
    def memory(self) -> dict[str, Pair]:
        old, new = asdict(self.old.plan.memory), asdict(self.new.plan.memory)
        return {name: (old[name], new[name]) for name in new if old[name] or new[name]}

    @property
    def latency(self) -> dict[str, Pair]:
        """Predicted, where the SLO is judged."""
        old, new = (
            {name: time.predicted_ms for name, time in plan.latency.times.items()} if plan.latency else {}
            for plan in (self.old.plan, self.new.plan)
        )
        return {name: (old.get(name), new.get(name)) for name in new | old}

    @property
    def variants(self) -> dict[tuple[int, int], Pair]:
        """A token's predicted time, by batch and context."""
        plans = self.old.plan, self.new.plan
        old, new = ({(it.batch, it.context): it.predicted_ms for it in plan.variants} for plan in plans)
        return {key: (old.get(key), new.get(key)) for key in sorted(old | new)}

    def to_json(self) -> dict[str, Any]:
        def side(of: Side) -> dict[str, Any]:
            return {
                "label": of.label,
                "digest": of.digest,
                "kernel_digest": of.kernel_digest,
                "stale_lock": of.stale_lock,
                "plan": of.plan.to_json(),
            }

        return {
            "old": side(self.old),
            "new": side(self.new),
            "changed": self.rebuild.artifact,
            "config": [asdict(change) for change in self.config],
            "memory": {name: {"old": old, "new": new} for name, (old, new) in self.memory.items()},
            "latency": {name: {"old": old, "new": new} for name, (old, new) in self.latency.items()},
            "variants": [
                {"batch": batch, "context": context, "old_ms": old, "new_ms": new}
                for (batch, context), (old, new) in self.variants.items()
            ],
            "verdict": {"old": self.old.plan.verdict, "new": self.new.plan.verdict},
            "rebuild": asdict(self.rebuild),
        }

    def _kernels(self) -> tuple[int, ...]:
        old, new = self.old, self.new
        before, after = (_kernel_kinds(side.inputs) for side in (old, new))
        for kinds, chains in ((before, old.plan.chains), (after, new.plan.chains)):
            kinds |= {chains.rows: (True, ())} if chains and chains.rows else {}
        sizes = tuple(sorted(after))
        if old.kernel_digest and old.kernel_digest == new.kernel_digest:
            return ()
        if old.kernel_digest and new.kernel_digest and before == after:
            return sizes
        beside = tuple(f"{key}." for key in _BESIDE_THE_KERNELS)
        if not all(f"{change.key}.".startswith(beside) for change in self.config):
            return sizes
        if old.plan.memory.packed_bytes != new.plan.memory.packed_bytes:  # The room decides what is packed.
            return sizes
        return tuple(size for size in sizes if before.get(size) != after[size])

    def _weights(self) -> bool:
        old, new = self.old.inputs, self.new.inputs
        if any(change.key.startswith("checkpoint.draft.") for change in self.config) and new.draft:
            return True
        if old.adapter != new.adapter:
            return True
        if old.weights or new.weights:
            return set(old.weights.values()) != set(new.weights.values())
        # Without hashes, weights are known only by where they come from.
        return any(
            change.key in ("model.source", "model.revision") or change.key.startswith("checkpoint.config.")
            for change in self.config
        )


def _kernel_kinds(inputs: Inputs) -> dict[int, tuple[bool, tuple[int, ...]]]:
    """By the rows of each kernel: whether it takes trees, and the hidden states that it keeps for a draft head."""
    deployment, head = inputs.deployment, head_of(inputs.draft.architecture) if inputs.draft else None
    sizes = (*deployment.batch.sizes, *deployment.tree_rows)
    return {size: (size in deployment.tree_rows, head.taps if head else ()) for size in sizes}
