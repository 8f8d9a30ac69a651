"""The models that the plugins for other engines do not serve.

The plugins read an engine's weights and cache in place, and have been written for the layouts of Llama-like models.
"""

from adamk.artifact.artifact import Artifact
from adamk.errors import InputError

_UNSERVED = {
    "slice": "fused matrices in its checkpoint",
    "layer_norm": "LayerNorm",
    "offset": "norms with a gain of 1 + weight",
    "cap": "a soft cap on attention",
    "tables": "a rope for each kind of layer",
    "longrope": "longrope",
    "route": "a mixture of experts",
    "all_reduce": "its weights divided among several GPUs (gpu.count)",
}
"""By an op's kind, one of its attrs, or the rope's type."""


def unserved_features(artifact: Artifact) -> list[str]:
    marks = {mark for op in artifact.graph.body for mark in (op.kind, *op.attrs)}
    rope_type = artifact.model_config.get("rope_parameters", {}).get("rope_type")
    return [name for mark, name in _UNSERVED.items() if mark in marks or mark == rope_type]


def require_servable(artifact: Artifact) -> None:
    if features := unserved_features(artifact):
        raise InputError(
            f"The model has {' and '.join(features)}, which the engine plugins do not serve. "
            "Use `adamk serve` without --engine."
        )
