"""Decoder graphs written out directly, for tests that need a shape but not a capture."""

from dataclasses import replace

from adamk.artifact.formats import WeightFormat
from adamk.artifact.graph import CARRIED, Graph, Op, Weight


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
        if op.kind != "linear" or texts is None:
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
