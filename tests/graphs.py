"""Decoder graphs written out directly, for tests that need a shape but not a capture."""

from dataclasses import replace

from adamk.graph import CARRIED, Graph, Op, Weight
from adamk.graph.codecs import WeightFormat
from adamk.graph.ops import Product


def decoder(
    hidden=128, inner=256, heads=4, kv_heads=2, head_dim=32, layers=2, vocabulary=203,
    dtype="bf16", bias=False, head_norm=False, tied=False, windows=None,
):  # fmt: skip
    def linear(name, source, width, columns, biased=False):
        stem = f"model.layers.{{layer}}.{name}"
        weights = (Weight(f"{stem}.weight", (width, columns)),) + (Weight(f"{stem}.bias", (width,)),) * biased
        return Op("linear", (source,), name, width, weights)

    def norm(name, source, width, size, stem="model.layers.{layer}."):
        return Op("rms_norm", (source,), name, width, (Weight(f"{stem}{name}.weight", (size,)),), {"eps": 1e-5})

    def head_input(letter, count):
        width = count * head_dim
        ops = [linear(f"self_attn.{letter}_proj", "input_layernorm", width, hidden, bias)]
        if letter != "v":
            if head_norm:
                ops.append(norm(f"self_attn.{letter}_norm", ops[-1].output, width, head_dim))
            frequencies = tuple(1e4 ** (-2 * i / head_dim) for i in range(head_dim // 2))
            attrs = {"head_dim": head_dim, "frequencies": frequencies, "scale": 1.0}
            ops.append(Op("rope", (ops[-1].output,), f"{letter}_rope", width, attrs=attrs))
        return ops

    q, k, v = head_input("q", heads), head_input("k", kv_heads), head_input("v", kv_heads)
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    attrs = shape | {"scale": head_dim**-0.5, "windows": tuple(windows or [0] * layers)}
    body = (
        norm("input_layernorm", CARRIED, hidden, hidden),
        *q, *k, *v,
        Op("attention", (q[-1].output, k[-1].output, v[-1].output), "mixed", heads * head_dim, attrs=attrs),
        linear("self_attn.o_proj", "mixed", hidden, heads * head_dim),
        Op("add", (CARRIED, "self_attn.o_proj"), "middle", hidden),
        norm("post_attention_layernorm", "middle", hidden, hidden),
        linear("mlp.gate_proj", "post_attention_layernorm", inner, hidden),
        Op("silu", ("mlp.gate_proj",), "gate", inner),
        linear("mlp.up_proj", "post_attention_layernorm", inner, hidden),
        Op("mul", ("gate", "mlp.up_proj"), "gated", inner),
        linear("mlp.down_proj", "gated", hidden, inner),
        Op("add", ("middle", "mlp.down_proj"), "out", hidden),
    )  # fmt: skip
    table = Weight("model.embed_tokens.weight", (vocabulary, hidden))
    head = table if tied else Weight("lm_head.weight", (vocabulary, hidden))
    epilogue = (norm("norm", CARRIED, hidden, hidden, "model."), Op("linear", ("norm",), "logits", vocabulary, (head,)))
    return Graph(dtype, layers, (Op("embedding", (), "embedded", hidden, (table,)),), body, epilogue)


def packed(graph, usual, ordered=False, **others):
    """Packs the body's matrices. `others` go by the end of an op's name; a list has an entry for each layer."""

    def pack(op, usual):
        texts = others.get(op.output.rpartition(".")[2], usual)
        if not op.is_a(Product) or texts is None:
            return op
        formats = tuple(text and WeightFormat.parse(text) for text in ([texts] if isinstance(texts, str) else texts))
        return replace(op, weights=(replace(op.weights[0], formats=formats), *op.weights[1:]))

    def reordered(op):
        if not ordered or op.output.rpartition(".")[2] not in _FIRST_READERS:
            return [op]
        width, name = op.weights[0].shape[-1], f"{op.output}.ordered"
        order = Weight(f"model.layers.{{layer}}.{op.output}.order", (width,))
        return [Op("reorder", op.inputs, name, width, (order,)), replace(op, inputs=(name,))]

    body = tuple(each for op in graph.body for each in reordered(pack(op, usual)))
    return replace(graph, body=body, epilogue=tuple(pack(op, None) for op in graph.epilogue))


_FIRST_READERS = ("input_layernorm", "o_proj", "post_attention_layernorm", "down_proj")


def fused(graph):
    """As Phi-3: one matrix for q, k and v, and one for gate and up."""
    graph = _joined(graph, "self_attn.qkv_proj", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"])
    return _joined(graph, "mlp.gate_up_proj", ["mlp.gate_proj", "mlp.up_proj"])


def parallel(graph, norms=1):
    """As Falcon: LayerNorms, an ungated MLP beside attention, and q, k and v interleaved by KV head."""
    kv_heads, hidden = attention_of(graph).attrs["kv_heads"], graph.body[-1].width
    graph = _joined(graph, "self_attn.qkv", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], kv_heads)
    ops = {op.output: op for op in graph.body}

    def layer_norm(op):
        bias = Weight(op.weights[0].name.replace(".weight", ".bias"), (hidden,))
        return replace(op, kind="layer_norm", inputs=(CARRIED,), weights=(*op.weights, bias))

    first, second = layer_norm(ops["input_layernorm"]), layer_norm(ops["post_attention_layernorm"])
    body = (
        first,
        *[second] * (norms == 2),
        replace(ops["mlp.up_proj"], inputs=((second if norms == 2 else first).output,)),
        Op("gelu", ("mlp.up_proj",), "gated", ops["gated"].width),
        ops["mlp.down_proj"],
        *graph.body[1 : list(ops).index("middle")],
        Op("add", ("mlp.down_proj", "self_attn.o_proj"), "both", hidden),
        Op("add", (CARRIED, "both"), "out", hidden),
    )
    return replace(graph, body=body, epilogue=(layer_norm(graph.epilogue[0]), *graph.epilogue[1:]))


def sandwiched(graph, tables=None):
    """As Gemma: gains of 1 + weight, norms before the residuals, soft caps, and two ropes if `tables` picks them."""

    def changed(op):
        if op.kind == "rms_norm":
            return [replace(op, attrs={**op.attrs, "offset": 1.0})]
        if op.kind == "add":
            gain = Weight(f"model.layers.{{layer}}.{op.output}_norm.weight", (op.width,))
            norm = Op("rms_norm", op.inputs[1:], f"{op.output}_norm", op.width, (gain,), {"eps": 1e-5, "offset": 1.0})
            return [norm, replace(op, inputs=(op.inputs[0], norm.output))]
        if op.kind == "rope" and tables:
            both = (*op.attrs["frequencies"], *(it / 8 for it in op.attrs["frequencies"]))
            return [replace(op, attrs={**op.attrs, "frequencies": both, "tables": tuple(tables)})]
        if op.kind == "attention":
            return [replace(op, attrs={**op.attrs, "cap": 2.0})]
        return [replace(op, kind="gelu_tanh") if op.kind == "silu" else op]

    capped = (
        Op("scale", ("logits",), "shrunk", graph.vocabulary, attrs={"factor": 1 / 3}),
        Op("tanh", ("shrunk",), "bent", graph.vocabulary),
        Op("scale", ("bent",), "capped", graph.vocabulary, attrs={"factor": 3.0}),
    )
    body, epilogue = (tuple(each for op in ops for each in changed(op)) for ops in (graph.body, graph.epilogue))
    return replace(graph, body=body, epilogue=(*epilogue, *capped))


def longrope(graph, short_context):
    """As Phi-3 with a long context."""

    def changed(op):
        long = tuple(it / (2 + pair) for pair, it in enumerate(op.attrs["frequencies"]))
        return replace(op, attrs={**op.attrs, "long_frequencies": long, "short_context": short_context})

    return replace(graph, body=tuple(changed(op) if op.kind == "rope" else op for op in graph.body))


def paired(block, turned, interleaved=False, period=None):
    """Rope on a head's first columns, as in Phi-4 and GLM-4. With `period`, the queries grow as Ministral 3's do."""

    def changed(op):
        if op.kind == "rope":
            attrs = {"frequencies": op.attrs["frequencies"][: turned // 2], "turned": turned, "scale": 1.25}
            return [replace(op, attrs={**op.attrs, **attrs, **({"interleaved": 1} if interleaved else {})})]
        if op.kind == "attention" and period:
            grown = Op("position_scale", op.inputs[:1], "grown", op.width, attrs={"growth": 0.4, "period": period})
            return [grown, replace(op, inputs=(grown.output, *op.inputs[1:]))]
        return [op]

    return tuple(each for op in block for each in changed(op))


def with_pairings(graph):
    """Three layers, for heads of 96. The second's pairs lie an odd number of columns apart."""
    blocks = paired(graph.body, 72, period=6), paired(graph.body, 54), paired(graph.body, 80, interleaved=True)
    return replace(graph, pattern=(0, 1, 2)).with_blocks(blocks)


def dense_first(graph):
    """Experts in all layers but the first."""

    def renamed(op):
        weights = tuple(replace(it, name=it.name.replace(".mlp.", ".mlp.experts.")) for it in op.weights)
        return replace(op, weights=weights) if op.kind.startswith("expert") else op

    return patterned(graph, [0, *[1] * (graph.layers - 1)], list(map(renamed, mixture(graph).body)))


def mixture(graph, experts=8, top=2, normalise=1):
    """As Mixtral: each of the MLP's matrices becomes a stack of experts."""
    hidden, norm = graph.body[-1].width, "post_attention_layernorm"
    router = Weight("model.layers.{layer}.mlp.router.weight", (experts, hidden))

    def changed(op):
        if op.output == norm:
            route = Op("route", ("mlp.router",), "route", 2 * top, attrs={"top": top, "normalise": normalise})
            return [op, Op("linear", (norm,), "mlp.router", experts, (router,)), route]
        if op.output.startswith("mlp."):
            stack = replace(op.weights[0], shape=(experts, *op.weights[0].shape))
            kind, width = ("expert_sum", hidden) if op.output == "mlp.down_proj" else ("expert_linear", top * op.width)
            return [Op(kind, (*op.inputs, "route"), op.output, width, (stack,))]
        return [replace(op, width=top * op.width) if op.output in ("gate", "gated") else op]

    return replace(graph, body=tuple(each for op in graph.body for each in changed(op)))


def sigmoid_routed(graph):
    bias = "model.layers.{layer}.mlp.router.bias"
    widths = {op.output: op.width for op in graph.body}

    def changed(op):
        return replace(op, weights=(Weight(bias, (widths[op.inputs[0]],)),), attrs={**op.attrs, "scale": 1.8})

    return replace(graph, body=tuple(changed(op) if op.kind == "route" else op for op in graph.body))


def attention_of(graph):
    return next(op for op in graph.body if op.kind == "attention")


def without_rope(block):
    """As a quarter of SmolLM3's layers."""
    before = {op.output: op.inputs[0] for op in block if op.kind == "rope"}
    return [replace(op, inputs=tuple(before.get(it, it) for it in op.inputs)) for op in block if op.kind != "rope"]


def only_mlp(block):
    mlp = block[[op.output for op in block].index("post_attention_layernorm") :]
    return [replace(op, inputs=tuple(CARRIED if it == "middle" else it for it in op.inputs)) for op in mlp]


def patterned(graph, pattern, *others):
    """`others` are the blocks after the graph's own."""
    return replace(graph, pattern=tuple(pattern)).with_blocks([graph.body, *others])


def latent(graph, rank=48, plain=32, value=32):
    """As GLM-4.7-Flash: keys and values come from a normed latent, and all keys end in the same turned columns."""
    ops, attention = {op.output: op for op in graph.body}, attention_of(graph)
    hidden, heads, turned = graph.body[-1].width, attention.attrs["heads"], attention.attrs["head_dim"]
    rope, output, size = ops[attention.inputs[0]], ops["self_attn.o_proj"], plain + turned

    def weight(name, *shape):
        return (Weight(f"model.layers.{{layer}}.{name}.weight", shape),)

    def part(name, source, width, start, run, stride):
        return Op("slice", (source,), name, width, attrs={"start": start, "run": run, "stride": stride})

    attrs = {"heads": heads, "turned": turned, "scale": size**-0.5}
    inputs, expansion = ("q", "k", "latent", "plain_q"), weight("kv_b", heads * (plain + value), rank)
    own = [
        Op("linear", ("input_layernorm",), "q_b", heads * size, weight("q_b", heads * size, hidden)),
        part("plain_q", "q_b", heads * plain, 0, plain, size),
        part("still_q", "q_b", heads * turned, plain, turned, size),
        replace(rope, inputs=("still_q",), output="q"),
        Op("linear", ("input_layernorm",), "kv_a", rank + turned, weight("kv_a", rank + turned, hidden)),
        part("compressed", "kv_a", rank, 0, rank, rank),
        part("still_k", "kv_a", turned, rank, turned, turned),
        replace(rope, inputs=("still_k",), output="k", width=turned),
        Op("rms_norm", ("compressed",), "latent", rank, weight("latent", rank), {"eps": 1e-6}),
        Op("latent_attention", inputs, attention.output, heads * value, expansion, attrs),
        replace(output, weights=(replace(output.weights[0], shape=(hidden, heads * value)),)),
    ]
    return replace(graph, body=(graph.body[0], *own, *graph.body[graph.body.index(output) + 1 :]))


def two_shapes(**sizes):
    """As Gemma 4: windowed layers around a full one, whose KV heads are fewer and of the largest size."""
    sizes = {"layers": 3, "inner": 64, "windows": [20, 0, 20], "head_norm": True, **sizes}
    return patterned(decoder(**sizes), [0, 1, 0], decoder(**sizes, kv_heads=1, head_dim=512).body)


def _joined(graph, name, parts, groups=1):
    """One linear op in place of several, whose rows take turns in `groups` runs each."""
    ops = [op for op in graph.body if op.output in parts]
    width = sum(op.width for op in ops)
    weights = (Weight(it.name.replace(ops[0].output, name), (width, *it.shape[1:])) for it in ops[0].weights)
    made, start = {}, 0
    for op in ops:
        attrs = {"start": start, "run": op.width // groups, "stride": width // groups}
        made[op.output], start = [Op("slice", (name,), op.output, op.width, attrs=attrs)], start + attrs["run"]
    made[ops[0].output].insert(0, Op("linear", ops[0].inputs, name, width, tuple(weights)))
    return replace(graph, body=tuple(each for op in graph.body for each in made.get(op.output, [op])))


def gated(graph):
    """Attention's output is multiplied by a gate, as in Qwen3.5."""

    def changed(op):
        if op.output != "self_attn.o_proj":
            return [op]
        width, hidden = op.weights[0].shape[::-1]
        matrix = Weight("model.layers.{layer}.self_attn.gate_proj.weight", (width, hidden))
        return [
            Op("linear", ("input_layernorm",), "self_attn.gate_proj", width, (matrix,)),
            Op("sigmoid", ("self_attn.gate_proj",), "opening", width),
            Op("mul", ("mixed", "opening"), "let_through", width),
            replace(op, inputs=("let_through",)),
        ]

    return replace(graph, body=tuple(each for op in graph.body for each in changed(op)))


def with_shared_expert(graph, inner=64):
    """A small MLP beside a mixture's experts, behind a gate of one number."""
    *body, last = graph.body

    def linear(name, width, columns, source="post_attention_layernorm"):
        return Op(
            "linear", (source,), name, width, (Weight(f"model.layers.{{layer}}.{name}.weight", (width, columns)),)
        )

    shared = (
        linear("shared_gate", 1, last.width),
        Op("sigmoid", ("shared_gate",), "share", 1),
        linear("shared_up", inner, last.width),
        Op("silu", ("shared_up",), "shared_active", inner),
        linear("shared_down", last.width, inner, "shared_active"),
        Op("row_scale", ("share", "shared_down"), "shared", last.width),
        Op("add", ("shared", last.inputs[1]), "all_experts", last.width),
    )
    return replace(graph, body=(*body, *shared, replace(last, inputs=(last.inputs[0], "all_experts"))))


def _projection(stem, name, source, width, columns):
    return Op("linear", (source,), f"{name}_proj", width, (Weight(f"{stem}.{name}_proj.weight", (width, columns)),))


def hybrid(graph, pattern, heads=4, key_heads=2, key_dim=32, value_dim=64, taps=4, chain_rows=1):
    """Gated DeltaNet in the layers where `pattern` has 1, and gated attention in the others."""
    norm, hidden, stem = graph.body[0], graph.body[0].width, "model.layers.{layer}.linear_attn"
    keys, values = key_heads * key_dim, heads * value_dim
    widths = {"q": keys, "k": keys, "v": values, "z": values, "a": heads, "b": heads}
    shapes = {
        "conv1d.weight": (2 * keys + values, 1, taps),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "gain": (value_dim,),
    }
    weights = tuple(Weight(f"{stem}.{name}", shape) for name, shape in shapes.items())
    attrs = {"heads": heads, "key_heads": key_heads, "eps": 1e-6, "chain_rows": chain_rows}

    projections = [_projection(stem, name, norm.output, width, hidden) for name, width in widths.items()]
    block = (
        norm,
        *projections,
        Op("gated_delta", tuple(op.output for op in projections), "recurred", values, weights, attrs),
        _projection(stem, "out", "recurred", hidden, values),
        Op("add", (CARRIED, "out_proj"), "middle", hidden),
        *graph.body[[op.output for op in graph.body].index("middle") + 1 :],
    )
    return patterned(gated(graph), pattern, block)


def nemotron(graph, pattern, heads=4, groups=2, key_dim=32, value_dim=32):
    """A layer has only attention, Mamba-2 or the MLP, where `pattern` has 0, 1 or 2. The MLP has no gate."""
    norm, hidden, stem = graph.body[0], graph.body[0].width, "model.layers.{layer}.mixer"
    keys, values = groups * key_dim, heads * value_dim
    columns, widths = 2 * keys + values, {"q": keys, "k": keys, "v": values, "z": values, "a": heads}
    shapes = {"conv1d.weight": (columns, 1, 4), "A_log": (heads,), "dt_bias": (heads,), "D": (heads,)}
    weights = tuple(Weight(f"{stem}.{name}", it) for name, it in (shapes | {"conv1d.bias": (columns,)}).items())
    attrs, gain = {"heads": heads, "key_heads": groups, "chain_rows": 1}, Weight(f"{stem}.norm.weight", (values,))

    projections = [_projection(stem, name, norm.output, width, hidden) for name, width in widths.items()]
    mamba = (
        norm,
        *projections,
        Op("mamba2", tuple(op.output for op in projections), "recurred", values, weights, attrs),
        Op("group_rms_norm", ("recurred",), "normed", values, (gain,), {"eps": 1e-5, "groups": groups}),
        _projection(stem, "out", "normed", hidden, values),
        Op("add", (CARRIED, "out_proj"), "middle", hidden),
    )
    cut = [op.output for op in graph.body].index("middle") + 1
    mlp = [
        Op("relu2", ("mlp.up_proj",), "gated", op.width)
        if op.output == "gated"
        else replace(op, inputs=tuple(CARRIED if it == "middle" else it for it in op.inputs))
        for op in graph.body[cut:]
        if op.output not in ("mlp.gate_proj", "gate")
    ]
    return patterned(replace(graph, body=graph.body[:cut]), pattern, mamba, mlp)
