"""Cuts a run of the graph's ops into what prefill launches: matrix products, and all that lies between them fused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from adamk.graph import Op
from adamk.graph.ops import Collective, Elementwise, Embedding, Norm, Product, Route, Selection


class UncoveredError(Exception):
    """No helper kernel computes an op where it stands."""


@dataclass(frozen=True)
class Rows:
    """Ops of one width, each on a token's whole value."""

    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    """Those of their results that something else reads."""


@dataclass(frozen=True)
class Chain:
    """The ops on single heads that lead to one of attention's inputs."""

    source: str
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class Attention:
    op: Op
    chains: tuple[Chain, ...]
    """For q, k and v."""


Group = Op | Rows | Attention
"""A bare op is left to PyTorch."""


def groups_of(ops: Sequence[Op]) -> list[Group]:
    """An op on rows is put off until a product or attention needs it, so that it fuses with those that follow."""
    attentions = {op.output: _attention(op, ops) for op in ops if op.kind == "attention"}
    chained = {op.output for found in attentions.values() for chain in found.chains for op in chain.ops}
    groups: list[Group] = []
    pending: list[Op] = []

    def flush(needed: Sequence[str]) -> None:
        for width in dict.fromkeys(op.width for op in pending if op.output in needed):
            fused = [op for op in pending if op.width == width]
            pending[:] = [op for op in pending if op.width != width]
            read = {ops[-1].output, *(name for op in ops if op not in fused for name in op.inputs)}
            groups.append(Rows(tuple(fused), tuple(op.output for op in fused if op.output in read)))

    for op in ops:
        if op.is_a(Product, Route, Collective):
            flush(op.inputs)
            groups.append(op)
        elif op.kind == "attention":
            flush([chain.source for chain in attentions[op.output].chains])
            groups.append(attentions[op.output])
        elif op.output in chained:
            continue
        elif op.is_a(Selection):
            flush(op.inputs)
            pending.append(op)
        elif op.is_a(Embedding, Elementwise) or (op.is_a(Norm) and op.definition.reach(op) == op.width):
            pending.append(op)
        else:
            raise UncoveredError(op.output)
    flush([ops[-1].output])
    return groups


def _attention(attention: Op, ops: Sequence[Op]) -> Attention:
    readers = Counter(name for op in ops for name in op.inputs)
    on_heads = {
        op.output: op for op in ops if readers[op.output] == 1 and op.runs_on_heads(attention.attrs["head_dim"])
    }
    chains = []
    for source in attention.inputs:
        chain: list[Op] = []
        while source in on_heads:
            chain.insert(0, on_heads[source])
            (source,) = chain[0].inputs
        chains.append(Chain(source, tuple(chain)))
    return Attention(attention, tuple(chains))
