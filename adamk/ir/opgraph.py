"""What capture gives: a decode step in MLIR."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from adamk.artifact.graph import SHARDING, graph_to_json, sharding_to_json
from adamk.graph import Graph
from adamk.graph.sharding import Sharding

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

# xDSL is imported on first use: a build with nothing to do loads the passes' types, and must stay quick.


@dataclass(frozen=True)
class OpGraph:
    """The text is the graph's only state, so what later passes read is always what the MLIR says.

    To rewrite it, change `module()` and return `from_module`, or change `graph` and return `from_graph`.
    An invalid graph raises InputError.
    """

    mlir: str
    sharding: Sharding | None = None
    """Where the text is one rank's graph: the whole model's, and how its weights are cut."""

    @cached_property
    def graph(self) -> Graph:
        from adamk.ir.opconvert import to_graph

        return to_graph(self.module())

    @property
    def whole(self) -> Graph:
        return self.sharding.whole if self.sharding else self.graph

    def module(self) -> "ModuleOp":
        """A fresh copy, in the dialect of `adamk.ir.dialect`."""
        from adamk.ir.opconvert import parse

        return parse(self.mlir)

    @classmethod
    def from_graph(cls, graph: Graph) -> "OpGraph":
        from adamk.ir.opconvert import show, to_module

        return cls(show(to_module(graph)))

    @classmethod
    def from_module(cls, module: "ModuleOp") -> "OpGraph":
        """Drops the ops that the logits do not need, and names new ones. The module is left as it is."""
        from xdsl.transforms.dead_code_elimination import dce

        from adamk.ir.opconvert import to_graph

        module = module.clone()
        dce(module)
        return cls.from_graph(to_graph(module))

    def summary(self) -> str:
        graph = self.graph
        each = f" on each of {graph.ranks} cards" * (graph.ranks > 1)
        ops = " or ".join(str(len(block)) for block in graph.blocks)
        return f"{graph.layers} layers of {ops} ops, {graph.parameters:,} parameters in {graph.dtype}{each}"

    def files(self) -> Mapping[str, bytes]:
        values = {"graph.json": graph_to_json(self.graph)} | (
            {SHARDING: sharding_to_json(self.sharding)} if self.sharding else {}
        )
        texts = {name: json.dumps(value, indent=1) + "\n" for name, value in values.items()}
        return {name: text.encode() for name, text in {"graph.mlir": self.mlir, **texts}.items()}
