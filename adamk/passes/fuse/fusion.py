"""Fuses the graph's ops into stages, by dataflow alone.

A hand-over costs about a microsecond, so only the ops that need every SM's results start a stage: linear ops,
attention, recurrent ops and reordering. A norm joins the linear ops that read it, elementwise ops join what they
follow, and ops on heads join attention. A projection applies its norm's scale last, to its sums. That cannot be done
for a LayerNorm, with its mean and bias, or for a norm that is added to the residual or spans several heads, so those
start a stage too. So does a route.
"""

from collections.abc import Sequence

from adamk.errors import InputError
from adamk.graph import CARRIED, Graph, Op
from adamk.graph.codecs import SLAB_ROWS
from adamk.graph.ops import Collective, Elementwise, ExpertProduct, Given, LatentAttention, Norm, Product, Recurrent
from adamk.ir.stages import (
    WEIGH,
    Attention,
    Embedding,
    Epilogue,
    HeadInput,
    Latent,
    Link,
    Normalise,
    Projection,
    Reading,
    Recurrence,
    Reorder,
    Route,
    Section,
    Segment,
    Stage,
    is_packed,
    layer_codecs,
    projection_name,
)
from adamk.passes.fuse.arrange import interleaved, merged, with_own_window
from adamk.passes.fuse.rewrites import (
    check_collectives,
    check_sizes,
    experts_of,
    scales_put_off,
    weighed,
    without_slices,
)

_SUFFIXES = {"row": "", "all": " of all experts", "step": " of the step's experts"}


def fused_stages(graph: Graph, reading: Reading = "row") -> tuple[Stage, ...]:
    check_sizes(graph)
    buffers: dict[str, int] = {}

    def fused(section: Section, ops: Sequence[Op]) -> list[Stage]:
        return interleaved(_Fusion(graph, section, ops, reading, buffers).run())

    body = merged([fused("body", block) for block in graph.blocks])
    body = [with_own_window(stage, graph.layer_blocks) for stage in body]
    stages = (*fused("prologue", graph.prologue), *body, *fused("epilogue", graph.epilogue))
    check_collectives(graph, stages)
    for stage in stages:
        table = stage.op.weights[0] if isinstance(stage, Embedding) and not stage.op.is_a(Given) else None
        if table and table.shape[0] != graph.vocabulary:
            raise InputError(f"{table.name} and the head disagree on the size of the vocabulary.")
    return stages


class _Fusion:
    """Works through the ops of a block, the prologue or the epilogue in order."""

    def __init__(
        self, graph: Graph, section: Section, ops: Sequence[Op], reading: Reading, buffers: dict[str, int]
    ) -> None:
        """`buffers` has their widths. Blocks share a buffer where they give a value of the same name and width."""
        self.section, self.reading, self.buffers, self.layers = section, reading, buffers, graph.layers
        self.ops = weighed(scales_put_off(without_slices(ops)), reading)
        self.producers = {op.output: op for op in self.ops}
        self.fused: set[str] = set()
        self.links: dict[str, Link] = {}
        """How to read each value that a stage has published."""
        if section != "prologue":
            offset = graph.layers if section == "epilogue" else 0
            self.links[CARRIED] = Link(CARRIED, CARRIED, graph.prologue[-1].width, section == "body", offset)

    def run(self) -> list[Stage]:
        stages: list[Stage] = []
        for op in self.ops:
            if op.output in self.fused:
                continue
            if op.kind == "embedding" or op.is_a(Given):
                self.fused.add(op.output)
                stages.append(Embedding(op.output, self.section, op, self._epilogue([op], self._follow([op]))))
            elif op.is_a(Product):
                stages += self._projections(op)
            elif op.kind == "route":
                self.fused.add(op.output)
                stages.append(Route(op.output, self.section, op, self._read(op.inputs[0])))
            elif op.kind == "reorder":
                self.fused.add(op.output)
                stages.append(Reorder(op.output, self.section, op, self._read(op.inputs[0]), self._publish(op)))
            elif op.kind == "attention":
                stages.append(self._attention(op))
            elif op.is_a(LatentAttention):
                stages.append(self._latent_attention(op))
            elif op.is_a(Recurrent):
                self.fused.add(op.output)
                inputs = tuple(map(self._read, op.inputs))
                stages.append(Recurrence(op.output, self.section, op, inputs, self._publish(op)))
            elif self._stands_alone(op):
                stages.append(self._normalise(op))
        for op in self.ops:
            if op.output not in self.fused:
                raise _refusal(op)
        if self.section == "epilogue" and not isinstance(stages[-1], Projection):
            raise _refusal(self.ops[-1])
        return stages

    def _stands_alone(self, op: Op) -> bool:
        if not op.is_a(Norm) or op.definition.reach(op) != op.width:
            return False
        is_head = any(it.kind == "attention" and it.attrs["head_dim"] == op.width for it in self.ops)
        readers = (it for it in self.ops if op.output in it.inputs and not it.is_a(Product, LatentAttention))
        on_heads = (is_head and (it.definition.on_heads or it.kind == "attention") for it in readers)
        return op.kind != "rms_norm" or not all(on_heads)

    def _normalise(self, first: Op) -> Normalise:
        link = self._read(first.inputs[0])
        norms = [op for op in self.ops if op.inputs == first.inputs and self._stands_alone(op)]
        norms = [op for op in norms if op.attrs.get("groups") == first.attrs.get("groups")]
        name = "+".join(op.output for op in norms)
        return Normalise(name, self.section, link, tuple(norms), self._epilogue(norms, self._follow(norms)))

    def _projections(self, first: Op) -> list[Projection]:
        source, experts = first.inputs[0], None
        siblings = (op for op in self.ops if op.kind == first.kind and op.inputs == first.inputs)
        linears = [op for op in siblings if layer_codecs(op) == layer_codecs(first)]
        if first.is_a(ExpertProduct):
            experts = experts_of(first, self.producers[first.inputs[1]], self.reading)
            linears = [op for op in linears if op.width == first.width]
        norm = None if source in self.links else self.producers[source]
        if norm:
            if norm.kind != "rms_norm" or norm.weights[0].shape != (norm.width,):
                raise _refusal(norm)
            self.fused.add(norm.output)
        link = self._read(norm.inputs[0] if norm else source)
        for op in linears:
            # Rows of several matrices share a tile, which only whole slabs can.
            if len(linears) > 1 and is_packed(op) and op.width % SLAB_ROWS:
                raise InputError(
                    f"{op.weights[0].name} has {op.width} rows; packed, it needs a multiple of {SLAB_ROWS}."
                )
        self.fused.update(op.output for op in linears)
        followers = self._follow(linears, after_product=True)
        segments = [Segment(tuple(parts), self._epilogue(parts, ops)) for parts, ops in _connected(linears, followers)]
        by_parts: dict[int, list[Segment]] = {}
        for segment in segments:
            by_parts.setdefault(len(segment.parts), []).append(segment)
        suffix = _SUFFIXES[self.reading] if experts else ""
        return [
            Projection(projection_name(alike) + suffix, self.section, link, norm, tuple(alike), experts)
            for alike in by_parts.values()
        ]

    def _follow(self, sources: Sequence[Op], after_product: bool = False) -> list[Op]:
        """Claims the elementwise ops that need only these results and published values."""
        local, claimed = {op.output for op in sources}, []
        for op in self.ops:
            ready = all(name in local or name in self.links for name in op.inputs)
            ready &= op.kind != "row_scale" or (after_product and op.inputs[0] in self.links)
            fits = op.is_a(Elementwise) or (after_product and (op.is_a(Collective) or op.kind == WEIGH))
            if fits and op.output not in self.fused and ready and local & set(op.inputs):
                local.add(op.output)
                claimed.append(op)
        self.fused |= local
        return claimed

    def _epilogue(self, sources: Sequence[Op], ops: Sequence[Op]) -> Epilogue:
        local = {op.output: op for op in (*sources, *ops)}
        inputs = dict.fromkeys(self._read(name) for op in ops for name in op.inputs if name not in local)
        wanted = {name for op in self.ops if op.output not in local for name in op.inputs}
        result = self.ops[-1].output
        logits = result if self.section == "epilogue" and result in local else None
        outputs = (self._publish(op) for name, op in local.items() if name != logits and name in wanted | {result})
        return Epilogue(tuple(ops), tuple(inputs), tuple(outputs), logits)

    def _attention(self, op: Op) -> Attention:
        size = op.attrs["head_dim"]
        query, key, value = (self._head_input(name, size) for name in op.inputs)
        self.fused.add(op.output)
        shape = {name: op.attrs[name] for name in ("heads", "kv_heads", "head_dim", "scale", "windows")}
        optional = ("cap", "bidirectional", "key_scales", "value_scales")
        shape |= {name: op.attrs[name] for name in optional if name in op.attrs}
        result, gate = self._gated(op)
        return Attention(
            op.output, self.section, query, key, value, self._publish(result), **shape, sinks=op.weights, gate=gate
        )

    def _latent_attention(self, op: Op) -> Attention:
        definition = LatentAttention()
        sizes, state, name = definition.sizes(op), definition.state(op, 0), f"{op.output}.absorbed"
        query, key, value = map(self._head_input, op.inputs, definition.head_sizes(op))
        self.fused.add(op.output)
        absorbed = Link(name, name, sizes.heads * sizes.rank, per_layer=True)
        latent = Latent(sizes, op.weights[0], self._read(op.inputs[3]), absorbed)
        shape = sizes.heads, state.heads, state.head_dim, op.attrs["scale"], (0,) * self.layers
        return Attention(op.output, self.section, query, key, value, self._publish(op), *shape, latent=latent)

    def _gated(self, attention: Op) -> tuple[Op, Link | None]:
        """If all that reads attention is its product with a published value: that op, and the value."""
        match [op for op in self.ops if attention.output in op.inputs]:
            case [Op(kind="mul") as product] if gates := [it for it in product.inputs if it in self.links]:
                self.fused.add(product.output)
                return product, self.links[gates[0]]
        return attention, None

    def _head_input(self, name: str, size: int) -> HeadInput:
        ops: list[Op] = []
        while name not in self.links:
            op = self.producers[name]
            if not op.runs_on_heads(size):
                raise _refusal(op)
            self.fused.add(name)
            ops.insert(0, op)
            (name,) = op.inputs
        return HeadInput(self.links[name], tuple(ops))

    def _read(self, name: str) -> Link:
        if name not in self.links:
            raise _refusal(self.producers[name])
        return self.links[name]

    def _publish(self, op: Op) -> Link:
        in_loop = self.section == "body"
        carried = op is self.ops[-1]  # becomes the next layer's input
        buffer = op.output if self.buffers.setdefault(op.output, op.width) == op.width else f"{op.output}[{op.width}]"
        link = Link(op.output, CARRIED if carried else buffer, op.width, in_loop, int(carried and in_loop))
        self.links[op.output] = link
        return link


def _connected(linears: Sequence[Op], followers: Sequence[Op]) -> list[tuple[list[Op], list[Op]]]:
    """Groups the linear ops whose results meet, each group with the elementwise ops that follow it."""
    groups = [{op.output} for op in linears]
    for op in followers:
        first, *others = (group for group in groups if group & set(op.inputs))
        first.update({op.output}, *others)
        groups = [group for group in groups if group not in others]
    return [([op for op in linears if op.output in g], [op for op in followers if op.output in g]) for g in groups]


def _refusal(op: Op) -> InputError:
    return InputError(
        f"The kernel has no place for the {op.kind} op that gives `{op.output}`. An RMS norm must feed linear ops, "
        "elementwise ops or attention heads, rope must feed attention, a slice or a collective must follow a linear "
        "op, and an elementwise op must follow a linear op, a norm or the embedding."
    )
