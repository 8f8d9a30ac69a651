"""From matched nodes to a Graph: one order, one set of names, and one block for all layers that are alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from math import prod

from torch.fx import Node

from adamk.capture.model import Unsupported
from adamk.capture.trace import Match, Trace, shape_of
from adamk.capture.view import view_of
from adamk.graph import CARRIED, LAYER, Graph, Op
from adamk.graph.op import OPS
from adamk.graph.ops import Attention, Recurrent, Rope
from adamk.spec import DType


def roll(trace: Trace, matches: Mapping[Node, Match], stand_ins: Sequence[int], dtype: DType) -> Graph:
    """`stand_ins` gives, for each layer, the exported one that does the same."""
    # Runs are read from the logits back: each ends where the next begins.
    epilogue, result = _Run(trace, matches, None).read(view_of(trace.logits).root, "the ops after the layers")
    bodies = {}
    for layer in sorted(set(stand_ins), reverse=True):
        where = f"{trace.layers_path}.{layer}"
        if result is None or trace.layer(result) != layer:
            raise Unsupported(f"what follows {where} does not simply take its result")
        bodies[layer], result = _Run(trace, matches, layer).read(result, where)
        if (found := sum(op.is_a(Attention, Recurrent) for op in bodies[layer])) > 1:
            raise Unsupported(f"{where} has {found} attention or recurrent ops, and a layer may have one at most")
    if result is None:
        raise Unsupported("its first layer does not read the embedding")
    prologue, _ = _Run(trace, matches, None).read(result, "the ops before the layers")
    if not prologue or not epilogue:
        raise Unsupported("it needs an embedding before its layers and a head after them")

    if not any(op.is_a(Attention, Recurrent) for body in bodies.values() for op in body):
        raise Unsupported("none of its layers has attention or recurrent state, and some layer must")
    windows = tuple(sum(op.attrs.get("windows", (0,))[0] for op in bodies[layer]) for layer in stand_ins)
    for layer, body in bodies.items():
        bodies[layer] = tuple(
            replace(op, attrs={**op.attrs, "windows": windows}) if op.kind == "attention" else op for op in body
        )
    _share_rope_tables(bodies, stand_ins)
    if any(op.is_a(Recurrent) for body in bodies.values() for op in body):
        bodies = {layer: _with_named_residual(body) for layer, body in bodies.items()}
    blocks = [
        bodies[layer] for layer in sorted(bodies) if all(bodies[layer] != bodies[it] for it in bodies if it < layer)
    ]
    pattern = tuple(blocks.index(bodies[layer]) for layer in stand_ins) if blocks[1:] else ()
    taken = {op.output for op in prologue}
    blocks = [_avoiding(taken, block) for block in blocks]
    taken |= {op.output for block in blocks for op in block}
    epilogue = _avoiding(taken, (*epilogue[:-1], replace(epilogue[-1], output="logits")))
    return Graph(dtype, len(stand_ins), prologue, (), epilogue, pattern).with_blocks(blocks)


class _Run:
    """The ops of one layer, or of one end of the model, in an order that only the dataflow decides."""

    def __init__(self, trace: Trace, matches: Mapping[Node, Match], layer: int | None) -> None:
        self.trace, self.matches, self.layer = trace, matches, layer
        self.ops: list[Op] = []
        self.names: dict[Node, str] = {}
        self.outside: set[Node] = set()
        self.depths: dict[Node, int] = {}
        for node, match in matches.items():
            self.depths[node] = 1 + max((self.depths[it] for it in match.inputs), default=0)

    def read(self, result: Node, where: str) -> tuple[tuple[Op, ...], Node | None]:
        """The ops that give `result`, and the one value that they take from the run before."""
        self._name(result)
        if len(self.outside) > 1:
            raise Unsupported(f"more than one value passes into {where}")
        return _branches_first(without_repeats(tuple(self.ops))), next(iter(self.outside), None)

    def _name(self, node: Node) -> str:
        if self.trace.layer(node) != self.layer:
            self.outside.add(node)
            return CARRIED
        if node not in self.names:
            self.names[node] = self._add(node, self.matches[node])
        return self.names[node]

    def _add(self, node: Node, match: Match) -> str:
        if match.kind == "scale" and match.attrs["factor"] == 1:
            return self._name(match.inputs[0])
        sources = list(match.inputs)
        if match.kind in ("add", "mul"):
            # Whichever way the model writes them: residual + branch, and activation * projection.
            sources.sort(key=self.depths.__getitem__, reverse=match.kind == "mul")
        inputs = tuple(map(self._name, sources))

        own, general = (f"{self.trace.layers_path}.{index}." for index in (self.layer, LAYER))
        weights = tuple(replace(it, name=it.name.replace(own, general, 1)) for it in match.weights)
        if isinstance(OPS[match.kind], Attention | Recurrent):
            stem = match.kind
        elif weights:
            stem = weights[0].name.removeprefix(general).removesuffix(".weight")
        else:
            stem = f"{inputs[-1]}.{match.kind}"
        name = _unused(stem, {op.output for op in self.ops})
        self.ops.append(Op(match.kind, inputs, name, prod(shape_of(node)), weights, match.attrs))
        return name


def _branches_first(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """Respells (residual + a) + b as residual + (a + b), so that only the stage which overwrites it adds it."""
    if not ops or (last := ops[-1]).kind != "add":
        return ops
    for inner in (op for op in ops if op.output in last.inputs and op.kind == "add" and op.inputs[0] == CARRIED):
        others = [name for name in last.inputs if name != inner.output]
        if others and not any(inner.output in op.inputs for op in ops[:-1]):
            both = replace(inner, inputs=(inner.inputs[1], *others))
            return (*(op for op in ops[:-1] if op is not inner), both, replace(last, inputs=(CARRIED, both.output)))
    return ops


def _share_rope_tables(bodies: dict[int, tuple[Op, ...]], stand_ins: Sequence[int]) -> None:
    """Where a rope's frequencies differ between layers, gives it all the tables, and each layer's number among them."""
    for place, ops in enumerate(zip(*(bodies[layer] for layer in stand_ins), strict=False)):
        if any(op.kind != "rope" or "short_context" in op.attrs for op in ops) or len(set(map(Rope.pairing, ops))) > 1:
            continue
        tables = list(dict.fromkeys(op.attrs["frequencies"] for op in ops))
        if len(tables) > 1:
            numbers = tuple(tables.index(op.attrs["frequencies"]) for op in ops)
            shared = {"frequencies": tuple(chain(*tables)), "tables": numbers}
            for layer, body in bodies.items():
                op = replace(body[place], attrs={**body[place].attrs, **shared})
                bodies[layer] = (*body[:place], op, *body[place + 1 :])


def _with_named_residual(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """A sum is named after its branch. Under one name, what follows it is the same in blocks whose mixers differ."""
    sums = [op.output for op in ops[:-1] if op.kind == "add" and op.inputs[0] == CARRIED]
    names = dict.fromkeys(sums[:1], _unused("residual", {op.output for op in ops}))
    return tuple(
        replace(op, inputs=tuple(names.get(it, it) for it in op.inputs), output=names.get(op.output, op.output))
        for op in ops
    )


def _avoiding(taken: set[str], run: Sequence[Op]) -> tuple[Op, ...]:
    """Names are unique in the run already. Here they give way to those of earlier runs."""
    names = {CARRIED: CARRIED}
    for op in run:
        names[op.output] = _unused(op.output, taken | set(names.values()))
    return tuple(replace(op, inputs=tuple(names[it] for it in op.inputs), output=names[op.output]) for op in run)


def _unused(stem: str, taken: set[str]) -> str:
    candidates = (stem if number == 1 else f"{stem}.{number}" for number in count(1))
    return next(name for name in candidates if name not in taken and name != CARRIED)


def without_repeats(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    repeats: dict[str, int] = {}

    def narrowed(op: Op) -> Op:
        counts = [repeats.get(name, 1) for name in op.inputs]
        match op.kind, counts:
            case "slice", [1] if "repeats" in op.attrs:
                attrs = dict(op.attrs)
                repeats[op.output] = attrs.pop("repeats")
                return replace(op, width=op.width // repeats[op.output], attrs=attrs)
            case "rope", [count]:
                repeats[op.output] = count
                return replace(op, width=op.width // count)
            case "attention", [1, count, same] if count == same:
                return replace(op, attrs={**op.attrs, "kv_heads": op.attrs["kv_heads"] // count})
        if any(count > 1 for count in counts):
            raise Unsupported(f"the {op.kind} op that gives {op.output} reads repeated columns")
        return op

    return tuple(map(narrowed, ops))
