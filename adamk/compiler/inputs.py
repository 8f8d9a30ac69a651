"""All that decides an artifact's digest, in one form for a deployment file, a lock file and an artifact."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import WEIGHTS, is_own_weight
from adamk.artifact.record import Tools, WeightFile, origin_of
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.bundling import bundled_hashes
from adamk.compiler.catalogues import open_catalogues, recorded
from adamk.compiler.draft import open_draft
from adamk.compiler.target import record_digest, resolve_target
from adamk.config.deployment import settings
from adamk.passes.pipeline import outside_versions
from adamk.spec import Deployment
from adamk.version import __version__


@dataclass(frozen=True)
class Inputs:
    deployment: Deployment
    """As an artifact records it: with every default, the hub's commit for a revision, and no folder."""
    origin: str
    architecture: Mapping[str, Any]
    end_tokens: Sequence[int]
    weights: Mapping[str, str]
    """Digests by file name. Empty for a build without weights."""
    bundled: Mapping[str, str]
    """The same for what `bundle_weights` takes from the checkpoint as it is: the weights, the tokenizer and more."""
    text_files: Mapping[str, str]
    """The same for the tokenizer, the chat template and the sampling defaults, which go with the weights."""
    weight_bytes: int
    """The size of the files in `weights`."""
    adapter: Mapping[str, str]
    """Digests of `model.adapter`'s files, by name."""
    draft: "Inputs | None" = None

    @classmethod
    def of_artifact(cls, artifact: Artifact) -> "Inputs":
        record, blobs = artifact.record, artifact.folder.blobs
        bundled = {path.removeprefix(f"{WEIGHTS}/"): blobs[path].digest for path in blobs if is_own_weight(path)}
        bundled.pop("config.json", None)
        files = _digests(artifact.weight_files), bundled, _digests(artifact.text_files or {})
        draft = cls.of_artifact(artifact.draft) if artifact.draft else None
        model = record.model_origin, artifact.model_config, record.end_tokens
        return cls(record.deployment, *model, *files, _size(artifact.weight_files), artifact.adapter_files, draft)

    @classmethod
    def of_deployment(cls, deployment: Deployment, checkpoint: Checkpoint) -> "Inputs":
        """Runs no pass and downloads no weights. Those in a folder are hashed."""
        target = resolve_target(deployment, checkpoint)
        batch = replace(deployment.batch, max_context=target.max_context)
        catalogues = recorded(open_catalogues(deployment, checkpoint))
        settled = replace(deployment, model=checkpoint.settled(), batch=batch, catalogues=catalogues)
        origin = origin_of(deployment.model, checkpoint.hub_id)
        bundled = _digests(bundled_hashes(checkpoint)) if deployment.bundle_weights else {}
        weights = checkpoint.weight_files()
        files = _digests(weights), bundled, _digests(checkpoint.text_files() or {})
        adapter = _digests(checkpoint.adapter.hashes()) if checkpoint.adapter else {}
        own = cls(settled, origin, checkpoint.config, checkpoint.end_tokens, *files, _size(weights), adapter)
        if draft := open_draft(deployment, checkpoint, target):
            settled = replace(settled, speculation=draft.settled)
            return replace(own, deployment=settled, draft=cls.of_deployment(draft.deployment, draft.checkpoint))
        return own

    def config(self) -> dict[str, Any]:
        """Under the keys of a deployment file. A tuning record is known by its digest."""
        values = settings(self.deployment)
        del values["model"]["architecture"]
        if record := self.deployment.search.record:
            values["search"]["record"] = record_digest(record)
        return values

    def checkpoint(self) -> dict[str, Any]:
        return {
            "origin": self.origin,
            "config": {key: value for key, value in self.architecture.items() if key != "dtype"},
            "end_tokens": list(self.end_tokens),
            "files": dict(sorted({**self.weights, **self.text_files, **self.bundled}.items())),
            **({"adapter": dict(sorted(self.adapter.items()))} if self.adapter else {}),
            **({"draft": self.draft.checkpoint()} if self.draft else {}),
        }


def _digests(files: Mapping[str, WeightFile]) -> dict[str, str]:
    return {name: f"sha256:{file.sha256}" for name, file in files.items()}


def _size(files: Mapping[str, WeightFile]) -> int:
    return sum(file.size for file in files.values())


def installed_tools(deployment: Deployment) -> dict[str, Any]:
    from adamk.passes.codegen.nvrtc import nvrtc_version  # Here, so that an unchanged deploy imports no pass.

    return asdict(Tools(__version__, nvrtc_version(), outside_versions(deployment.pipeline)))


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    """None where there is no such key."""

    def texts(self) -> tuple[str, str]:
        """Of two pipelines, only the passes that differ."""
        old, new = self.old, self.new
        if self.key == "pipeline.passes" and isinstance(old, list) and isinstance(new, list):
            only = [[each for each in ours if each not in theirs] for ours, theirs in ((old, new), (new, old))]
            old, new = (", ".join(map(_text, passes)) or None for passes in (only if any(only) else (old, new)))
        return _text(old), _text(new)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """By dotted key."""
    before, after = dict(_flat(old)), dict(_flat(new))
    found = (Change(key, before.get(key), after.get(key)) for key in after | before)
    return [change for change in found if change.old != change.new]


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _listed(value)


def _listed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(_text(item) if key == "_target_" else f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
