"""graph.json and sharding.json: a `Graph` of `Op`s and their `Weight`s, as an artifact stores it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from adamk.artifact.encoding import decode
from adamk.errors import InputError
from adamk.graph import OPS, Graph, Op, Weight
from adamk.graph.sharding import Cut, Sharding

SHARDING = "sharding.json"
_RUNS = ("prologue", "body", "epilogue")


def graph_to_json(graph: Graph) -> dict[str, Any]:
    runs = {name: tuple(map(_op_to_json, getattr(graph, name))) for name in _RUNS}
    pattern = {"pattern": graph.pattern} if graph.pattern else {}
    return {"dtype": graph.dtype, "layers": graph.layers, **runs, **pattern}


def graph_from_json(data: Any) -> Graph:
    """Raises a ValueError that names the key at fault."""
    graph = decode(Graph, data)
    if unknown := sorted({op.kind for name in _RUNS for op in getattr(graph, name)} - OPS.keys()):
        raise InputError(f"The graph has ops that this adamk does not know: {', '.join(unknown)}. Upgrade adamk.")
    if len(graph.layer_blocks) != graph.layers or not set(graph.pattern) <= set(range(len(graph.blocks))):
        raise ValueError("pattern does not give each layer a block")
    prologue, body, epilogue = (tuple(map(_with_tuples, getattr(graph, name))) for name in _RUNS)
    return replace(graph, prologue=prologue, body=body, epilogue=epilogue)


def sharding_to_json(sharding: Sharding) -> dict[str, Any]:
    """Without the ranks' own graph, which has a file of its own."""
    return {"whole": graph_to_json(sharding.whole), "cuts": {name: asdict(cut) for name, cut in sharding.cuts.items()}}


def sharding_from_json(graph: Graph, data: Any) -> Sharding:
    cuts = decode(_StoredSharding, data).cuts
    return Sharding(graph_from_json(data["whole"]), graph, cuts)


@dataclass(frozen=True)
class _StoredSharding:
    whole: Graph
    cuts: Mapping[str, Cut]


def _op_to_json(op: Op) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(op).items() if name != "block" or value}
    return fields | {"weights": tuple(map(_weight_to_json, op.weights))}


def _weight_to_json(weight: Weight) -> dict[str, Any]:
    formats = {"formats": tuple(form and str(form) for form in weight.formats)} if weight.formats else {}
    return {"name": weight.name, "shape": weight.shape, **formats}


def _with_tuples(op: Op) -> Op:
    return replace(op, attrs={name: tuple(it) if isinstance(it, list) else it for name, it in op.attrs.items()})
