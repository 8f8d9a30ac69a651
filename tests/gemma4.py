"""Gemma 4's layer, written out for the tests of kernels."""

from dataclasses import replace

from adamk.graph import Op, Weight


def _weight(name, *shape):
    return (Weight(f"model.layers.{{layer}}.{name}", shape),)


def gemma4(graph, experts=40, top=3, inner=64):
    """From a `decoder`: values that are the keys with a plain norm, experts beside the MLP, and a learned scale."""
    hidden = graph.body[-1].width

    def norm(name, source):
        return Op("rms_norm", (source,), name, hidden, _weight(f"{name}.weight", hidden), {"eps": 1e-5})

    def into_experts(name):
        stack = _weight(f"{name}.weight", experts, inner, hidden)
        return Op("expert_linear", ("experts_norm", "route"), name, top * inner, stack)

    choice = {"top": top, "normalise": 1, "gains": 1}
    down = _weight("experts.down_proj.weight", experts, hidden, inner)
    ending = [
        norm("dense", "mlp.down_proj"),
        norm("router_norm", "middle"),
        Op("scale", ("router_norm",), "shrunk", hidden, attrs={"factor": 0.7}),
        Op("linear", ("shrunk",), "router", experts, _weight("router.weight", experts, hidden)),
        Op("route", ("router",), "route", 2 * top, _weight("router.gains", experts), choice),
        norm("experts_norm", "middle"),
        into_experts("experts.gate_proj"),
        Op("gelu_tanh", ("experts.gate_proj",), "opened", top * inner),
        into_experts("experts.up_proj"),
        Op("mul", ("opened", "experts.up_proj"), "inner", top * inner),
        Op("expert_sum", ("inner", "route"), "experts.down_proj", hidden, down),
        norm("sparse", "experts.down_proj"),
        Op("add", ("dense", "sparse"), "both", hidden),
        norm("branch", "both"),
        Op("add", ("middle", "branch"), "out", hidden),
        Op("learned_scale", ("out",), "scaled", hidden, _weight("layer_scalar", 1)),
    ]

    def changed(op):
        if op.kind == "attention":
            size = op.attrs["head_dim"]
            attrs, width = {"size": size, "eps": 1e-5}, op.attrs["kv_heads"] * size
            values = Op("plain_rms_norm", ("self_attn.k_proj",), "values", width, attrs=attrs)
            return [values, replace(op, inputs=(*op.inputs[:2], "values"))]
        return {"self_attn.v_proj": [], "out": ending}.get(op.output, [op])

    return graph.with_blocks([[each for op in block for each in changed(op)] for block in graph.blocks])
