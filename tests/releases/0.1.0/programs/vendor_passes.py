"""Passes as extending.md describes them. The first is that page's own."""

from dataclasses import dataclass, replace

from xdsl.rewriter import InsertPoint, Rewriter

from adamk.artifact.bundle import Bundle
from adamk.artifact.graph import Graph, Op, Weight
from adamk.checkpoint import Checkpoint
from adamk.errors import InputError
from adamk.ir.dialect import ScaleOp
from adamk.ir.opgraph import OpGraph
from adamk.spec import Deployment, Target


@dataclass(frozen=True)
class ScaleLogits:
    factor: float

    name = "scale-logits"
    needs = (OpGraph,)
    gives = OpGraph

    def run(self, ops: OpGraph) -> OpGraph:
        module = ops.module()
        end = module.body.block.last_op
        scaled = ScaleOp.of(end.operands[0], factor=self.factor)
        Rewriter.insert_op(scaled, InsertPoint.before(end))
        end.operands[0] = scaled.result
        return OpGraph.from_module(module)


@dataclass(frozen=True)
class NegateLogits:
    """On the plain dataclasses. It builds each of them anew from its fields, and adds an op."""

    name = "negate-logits"
    needs = (OpGraph,)
    gives = OpGraph

    def run(self, ops: OpGraph) -> OpGraph:
        def copy(op: Op) -> Op:
            weights = tuple(Weight(name=each.name, shape=each.shape, formats=each.formats) for each in op.weights)
            return Op(kind=op.kind, inputs=op.inputs, output=op.output, width=op.width, weights=weights, attrs=op.attrs)

        old = ops.graph
        graph = Graph(dtype=old.dtype, layers=old.layers, prologue=old.prologue, body=old.body, epilogue=old.epilogue)
        last = graph.epilogue[-1]
        negated = Op("scale", (last.output,), "negated", last.width, attrs={"factor": -1.0})
        return OpGraph.from_graph(
            replace(graph, body=tuple(map(copy, graph.body)), epilogue=(*graph.epilogue, negated))
        )


@dataclass(frozen=True)
class Notice:
    text: str

    def summary(self) -> str:
        return self.text

    def files(self) -> dict[str, bytes]:
        return {"notice.txt": self.text.encode()}


@dataclass(frozen=True)
class WriteNotice:
    """Needs the values that a pipeline starts with, and gives one of its own type."""

    owner: str
    approved: bool

    name = "write-notice"
    needs = (Deployment, Target, Checkpoint)
    gives = Notice

    def run(self, deployment: Deployment, target: Target, checkpoint: Checkpoint) -> Notice:
        if self.approved is not True:
            raise InputError(f"{self.owner} has not approved this build.")
        assert isinstance(deployment, Deployment) and isinstance(target, Target) and isinstance(checkpoint, Checkpoint)
        return Notice(f"{deployment.name} belongs to {self.owner}")


@dataclass(frozen=True)
class AddNotice:
    name = "add-notice"
    needs = (Bundle, Notice)
    gives = Bundle

    def run(self, bundle: Bundle, notice: Notice) -> Bundle:
        return bundle.with_files({"NOTICE": notice.text.encode()})
