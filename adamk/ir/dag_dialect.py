"""The `adamk_dag` MLIR dialect: one op for each node of a DAG, with its edges as operands."""

from collections.abc import Sequence

from xdsl.dialects.builtin import I64, ArrayAttr, IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import IRDLOperation, irdl_attr_definition, irdl_op_definition, prop_def, result_def, var_operand_def

from adamk.ir.dag import Event
from adamk.ir.opconvert import show


@irdl_attr_definition
class DoneType(ParametrizedAttribute, TypeAttribute):
    """Stands for a node's completion."""

    name = "adamk_dag.done"


@irdl_op_definition
class NodeOp(IRDLOperation):
    """The properties are those of an `Event`."""

    name = "adamk_dag.node"
    after = var_operand_def(DoneType)
    done = result_def(DoneType)
    kind = prop_def(StringAttr)
    phase = prop_def(StringAttr)
    layer = prop_def(IntegerAttr[I64])
    reads = prop_def(ArrayAttr[StringAttr])
    writes = prop_def(ArrayAttr[StringAttr])
    frames = prop_def(IntegerAttr[I64])
    size_bytes = prop_def(IntegerAttr[I64])
    start_ns = prop_def(IntegerAttr[I64])
    end_ns = prop_def(IntegerAttr[I64])


ADAMK_DAG = Dialect("adamk_dag", [NodeOp], [DoneType])


def dag_mlir(events: Sequence[Event]) -> str:
    ops: list[NodeOp] = []
    for event in events:
        numbers = ("layer", "frames", "size_bytes", "start_ns", "end_ns")
        properties = {
            "kind": StringAttr(event.kind),
            "phase": StringAttr(event.phase),
            "reads": ArrayAttr(map(StringAttr, event.reads)),
            "writes": ArrayAttr(map(StringAttr, event.writes)),
            **{name: IntegerAttr(getattr(event, name), i64) for name in numbers},
        }
        after = [ops[index] for index in event.after]
        ops.append(NodeOp.create(operands=[op.done for op in after], result_types=[DoneType()], properties=properties))
        ops[-1].done.name_hint = event.kind
    return show(ModuleOp(list(ops)))
