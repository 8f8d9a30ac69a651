"""What changes from one deployment to another, and what follows from it."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from adamk.artifact.plan import Plan
from adamk.gitops.inputs import Change, changes
from adamk.gitops.sides import Side

# No pass between capture and codegen reads these. A change to any other key is taken to change every kernel.
_BESIDE_THE_KERNELS = (
    "name", "version", "bundle_weights", "slo", "batch.sizes", "model.name", "model.source", "model.revision",
    "gpu.name", "gpu.product", "gpu.memory_bytes", "checkpoint.origin", "checkpoint.files", "checkpoint.end_tokens",
    "checkpoint.config.bos_token_id", "checkpoint.config.eos_token_id", "checkpoint.config.pad_token_id",
)  # fmt: skip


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
class Figure:
    """Of one thing, on either side. None where that side has no such thing."""

    name: str
    old: float | None
    new: float | None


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
    def memory(self) -> list[Figure]:
        old, new = asdict(self.old.plan.memory), asdict(self.new.plan.memory)
        return [Figure(name, old[name], new[name]) for name in new if old[name] or new[name]]

    @property
    def latency(self) -> list[Figure]:
        """Predicted, where the SLO is judged."""
        old, new = (
            {name: time.predicted_ms for name, time in plan.latency.times.items()} if plan.latency else {}
            for plan in (self.old.plan, self.new.plan)
        )
        return [Figure(name, old.get(name), new.get(name)) for name in new | old]

    @property
    def steps(self) -> list[tuple[int, int, float | None, float | None]]:
        """Batch, context, and a token's predicted time on either side."""
        old, new = _steps(self.old.plan), _steps(self.new.plan)
        return [(*key, old.get(key), new.get(key)) for key in sorted(old | new)]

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
            "memory": {figure.name: {"old": figure.old, "new": figure.new} for figure in self.memory},
            "latency": {figure.name: {"old": figure.old, "new": figure.new} for figure in self.latency},
            "variants": [dict(zip(("batch", "context", "old_ms", "new_ms"), row, strict=True)) for row in self.steps],
            "verdict": {"old": self.old.plan.verdict, "new": self.new.plan.verdict},
            "rebuild": asdict(self.rebuild),
        }

    def _kernels(self) -> tuple[int, ...]:
        old, new = self.old, self.new
        before, sizes = old.inputs.deployment.batch.sizes, new.inputs.deployment.batch.sizes
        if old.kernel_digest and old.kernel_digest == new.kernel_digest:
            return ()
        if old.kernel_digest and new.kernel_digest and before == sizes:
            return sizes
        if any(
            not f"{change.key}.".startswith(tuple(f"{key}." for key in _BESIDE_THE_KERNELS)) for change in self.config
        ):
            return sizes
        return tuple(size for size in sizes if size not in before)

    def _weights(self) -> bool:
        old, new = self.old.inputs, self.new.inputs
        if old.weights or new.weights:
            return set(old.weights.values()) != set(new.weights.values())
        # Without hashes, weights are known only by where they come from.
        return any(
            change.key in ("model.source", "model.revision") or change.key.startswith("checkpoint.config.")
            for change in self.config
        )


def _steps(plan: Plan) -> dict[tuple[int, int], float]:
    return {(variant.batch, variant.context): variant.predicted_ms for variant in plan.variants}
