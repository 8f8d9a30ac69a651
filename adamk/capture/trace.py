"""An exported decode step, and what a pattern may ask about its nodes. Casts and copies are looked through."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_aggregate

from adamk.capture.frequencies import Rope
from adamk.graph import Weight

_UNCHANGED = {"alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy"}
_CASTS = {"to", "_to_copy", "type_as"}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def name_of(node: Node) -> str:
    """The operator without its namespace and overload, such as `mul`."""
    return str(getattr(node.target, "__name__", node.op)).partition(".")[0]


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def arguments_of(node: Node) -> list[Any]:
    """Every argument in the schema's order, defaults included, so that a pattern cannot overlook one."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return list(node.args)
    rest = schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def mutates(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and name_of(node) not in _UNCHANGED


def bare(value: Any) -> Any:
    """The node that a chain of copies, casts between floats and idle dropouts starts from."""
    while isinstance(value, Node) and _changes_nothing(value):
        value = value.args[0]
    return value


def _changes_nothing(node: Node) -> bool:
    name = name_of(node)
    if name in _CASTS:
        return {node.meta["val"].dtype, node.all_input_nodes[0].meta["val"].dtype} <= _FLOATS
    if name == "dropout":
        _, share, training = arguments_of(node)
        return share == 0 or not training
    return name in _UNCHANGED


def call(value: Any) -> tuple[Any, ...]:
    """A node as `(operator, *arguments)`, for `match`. Anything but a call gives ()."""
    node = bare(value)
    if not isinstance(node, Node) or node.op != "call_function":
        return ()
    return (name_of(node), *map(bare, arguments_of(node)))


def either_way(value: Any, operator: str) -> Iterator[tuple[Any, Any]]:
    """The two operands of an `add` or a `mul`, in both orders. Nothing for any other node."""
    match call(value):
        case ("add" as found, a, b, 1) | ("mul" as found, a, b) if found == operator:
            yield from ((a, b), (b, a))


def beside(value: Any, operator: str, constant: float) -> Node | None:
    """The other operand of an `add` or a `mul` with this number."""
    return next((x for x, other in either_way(value, operator) if other == constant), None)


@dataclass(frozen=True)
class Match:
    """The op that a node and those before it amount to. Its result is the node's, flattened."""

    kind: str
    inputs: tuple[Node, ...]
    weights: tuple[Weight, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class NearMiss:
    """A variant of an op that is better refused by its name than by those of its nodes."""

    name: str
    inputs: tuple[Node, ...]


@dataclass(frozen=True)
class Trace:
    graph: fx.Graph
    token: Node
    position: Node
    first: Node
    """The position in the first of the cache's slots."""
    weights: Mapping[Node, str]
    """The checkpoint's name for each parameter."""
    constants: Mapping[Node, Tensor]
    ropes: tuple[Rope, ...] | None
    """None if they are of a kind that is refused."""
    layers_path: str

    @property
    def logits(self) -> Node:
        (logits,) = self.graph.output_node().all_input_nodes
        return logits

    @cached_property
    def _sources(self) -> dict[Node, frozenset[Node]]:
        """The graph's inputs that each node depends on."""
        sources: dict[Node, frozenset[Node]] = {}
        for node in self.graph.nodes:
            parents = node.all_input_nodes[: 1 if name_of(node) == "type_as" else None]
            own = [] if node.op == "call_function" else [node]
            sources[node] = frozenset(own).union(*(sources[parent] for parent in parents))
        return sources

    def is_activation(self, value: Any) -> bool:
        return isinstance(value, Node) and self.token in self._sources[value]

    def is_table(self, value: Any) -> bool:
        """Whether the value follows from the position alone, so that `evaluate` can give it."""
        return isinstance(value, Node) and self._sources[value] <= {self.position, self.first, *self.constants}

    def weight(self, value: Any) -> Weight | None:
        node = bare(value)
        return Weight(self.weights[node], shape_of(node)) if isinstance(node, Node) and node in self.weights else None

    def number(self, value: Any) -> float | None:
        """The value as a constant, whether the model holds it in a Python number or in a buffer."""
        if isinstance(value, int | float):
            return float(value)
        if self.is_table(value) and self._sources[value] <= self.constants.keys() and shape_of(value) in ((), (1,)):
            return float(self.evaluate(value, position=0))
        return None

    def evaluate(self, table: Node, position: int, first: int = 0) -> Tensor:
        """Runs the exported nodes of a table on the CPU."""
        known = {**self.constants, self.position: torch.tensor(position), self.first: torch.tensor(first)}

        def value(item: Any) -> Any:
            if isinstance(item, torch.device):
                return torch.device("cpu")
            if isinstance(item, Node) and item not in known:
                assert callable(item.target)
                if name_of(item) == "type_as":
                    known[item] = value(item.args[0]).to(item.meta["val"].dtype)
                else:
                    known[item] = item.target(*map_aggregate(item.args, value), **map_aggregate(item.kwargs, value))
            return known[item] if isinstance(item, Node) else item

        result: Tensor = value(table)
        return result

    def owner(self, node: Node) -> tuple[str, str]:
        """The path and the class of the module whose code made the node."""
        path, cls = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
        return path.removeprefix("model").removeprefix("."), cls.rpartition(".")[2]

    def layer(self, node: Node) -> int | None:
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            parent, _, index = path.rpartition(".")
            if parent == f"model.{self.layers_path}":
                return int(index)
        return None
