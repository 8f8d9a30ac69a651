import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.rewriter import InsertPoint, Rewriter

from adamk.artifact.graph import graph_from_json
from adamk.errors import InputError
from adamk.graph import CARRIED, Graph, Op, Weight
from adamk.graph.codecs import WeightFormat
from adamk.graph.quantised import HEAD, with_formats
from adamk.ir.dialect import LinearOp, ScaleOp, SiluOp
from adamk.ir.opgraph import OpGraph
from tests.graphs import decoder, mixture, only_mlp, patterned, without_rope
from tests.mlir import mlir_opt

FLOATS = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([-0.0, 1234567.0, 1e22, 5e-324])
NAMES = st.text(st.characters(codec="ascii"), max_size=6) | st.sampled_from(
    ["x", "x_1", "x_2", "0", "layers", "a-b", "a b"]
)


@st.composite
def graphs(draw):
    """Decoders of any shape, with a scale op, any finite numbers and any names."""
    layers, kv_heads = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    graph = decoder(
        hidden=draw(st.integers(1, 9000)), heads=kv_heads * draw(st.integers(1, 7)), kv_heads=kv_heads,
        head_dim=2 * draw(st.integers(1, 3)), layers=layers, dtype=draw(st.sampled_from(["fp16", "bf16"])),
        bias=draw(st.booleans()), head_norm=draw(st.booleans()), tied=draw(st.booleans()),
        windows=[draw(st.integers(0, 2**40)) for _ in range(layers)],
    )  # fmt: skip
    scaled = Op("scale", ("logits",), "scaled", graph.vocabulary, attrs={"factor": 2.0})
    runs = graph.prologue, graph.body, (*graph.epilogue, scaled)
    old = [op.output for run in runs for op in run]
    new = draw(st.lists(NAMES.filter(CARRIED.__ne__), min_size=len(old), max_size=len(old), unique=True))
    names = dict(zip(old, new, strict=True)) | {CARRIED: CARRIED}

    def redrawn(key, value):
        if key == "frequencies":
            return tuple(draw(FLOATS) for _ in value)
        return abs(draw(FLOATS)) if key == "eps" else draw(FLOATS) if isinstance(value, float) else value

    def changed(op):
        attrs = {key: redrawn(key, value) for key, value in op.attrs.items()}
        return replace(op, inputs=tuple(map(names.get, op.inputs)), output=names[op.output], attrs=attrs)

    return Graph(graph.dtype, layers, *(tuple(map(changed, run)) for run in runs))


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(graphs())
def test_a_graph_survives_mlir_bit_for_bit(graph):
    # repr tells -0.0 from 0.0, and 1 from 1.0.
    assert repr(OpGraph(OpGraph.from_graph(graph).mlir).graph) == repr(graph)


def test_blocks_survive_mlir_and_json():
    plain = decoder(layers=4)
    graph = patterned(plain, [1, 0, 2, 0], without_rope(plain.body), only_mlp(plain.body))
    ops = OpGraph(mlir_opt(OpGraph.from_graph(graph).mlir))
    assert ops.graph == graph == graph_from_json(json.loads(ops.files()["graph.json"]))
    assert list(graph.states) == [0, 1, 3] and "model.layers.2.self_attn.q_proj.weight" not in graph.tensors()


def test_files_hold_the_text_and_the_same_graph():
    ops = OpGraph.from_graph(decoder())
    files = ops.files()
    assert files["graph.mlir"].decode() == ops.mlir
    assert graph_from_json(json.loads(files["graph.json"])) == decoder()
    assert OpGraph.from_module(ops.module()) == ops


def test_an_edit_of_the_text_changes_the_graph():
    text = OpGraph.from_graph(decoder()).mlir.replace("array<i64: 0, 0>", "array<i64: 0, 7>")
    assert OpGraph(text).graph == decoder(windows=[0, 7])


def test_inserted_ops_are_named_and_read():
    ops = OpGraph.from_graph(decoder())
    module = ops.module()
    for op in [op for op in module.walk() if isinstance(op, SiluOp | LinearOp)][-2:]:
        scale = ScaleOp.of(op.x, factor=0.5)
        Rewriter.insert_op(scale, InsertPoint.before(op))
        op.operands[0] = scale.result
    graph = OpGraph.from_module(module).graph
    assert graph.body[-3] == Op("scale", ("gated",), "scale", 256, attrs={"factor": 0.5})
    assert graph.epilogue[1] == Op("scale", ("norm",), "scale.2", 128, attrs={"factor": 0.5})
    assert (graph.body[-2].inputs, graph.epilogue[2].inputs) == (("scale",), ("scale.2",))
    assert ops.graph == decoder()


def test_bypassed_ops_are_dropped_with_their_weights():
    module = OpGraph.from_graph(decoder()).module()
    (silu,) = (op for op in module.walk() if isinstance(op, SiluOp))
    (product,) = (use.operation for use in silu.result.uses)
    product.result.replace_all_uses_with(silu.result)
    ops = OpGraph.from_module(module)
    assert [op.output for op in ops.graph.body[-3:]] == ["gate", "mlp.down_proj", "out"]
    assert "up_proj" not in ops.mlir


def test_the_manuals_pass_halves_the_logits():
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    example = {}
    exec(manual.split("```python")[1].split("```")[0], example)
    last = example["ScaleLogits"](0.5).run(OpGraph.from_graph(decoder())).graph.epilogue[-1]
    assert last == Op("scale", ("logits",), "scale", 203, attrs={"factor": 0.5})


def altered(name, **changes):
    graph = decoder()
    return replace(graph, body=tuple(replace(op, **changes) if op.output == name else op for op in graph.body))


def with_attrs(name, **attrs):
    (op,) = (op for op in decoder().body if op.output == name)
    return altered(name, attrs={**op.attrs, **attrs})


TABLE = decoder().prologue[0].weights
INT4 = WeightFormat.parse("int4/g64/asym/fp32")
UP = "model.layers.1.mlp.up_proj.weight"
BROKEN = {
    "one format, or one for each layer": altered("mlp.up_proj", weights=(Weight("w", (256, 128), (INT4,) * 3),)),
    "only a product's matrix": altered("input_layernorm", weights=(Weight("g", (128,), (INT4,)),)),
    "has two formats": altered("mlp.up_proj", weights=(Weight("w", (256, 128), (INT4, None)),)),
    r"order must be \[256\]": altered("gate", kind="reorder", weights=(Weight("o", (128,)),)),
    "unknown kind relu": altered("gate", kind="relu"),
    "reads nowhere": altered("gate", inputs=("nowhere",)),
    "reads embedded": altered("middle", inputs=("embedded", "self_attn.o_proj")),
    ".gate.: it must have 1 inputs": altered("gate", inputs=("middle", "middle")),
    "two values are called middle": altered("out", output="middle"),
    '"gated": inputs of width': altered("gated", inputs=("gate", "middle")),
    r"weight must be \[256, 128\]": altered("mlp.up_proj", weights=(Weight("w", (128, 256)),)),
    "bias must be": altered("mlp.up_proj", weights=(Weight("w", (256, 128)), Weight("b", (128,)))),
    "has two shapes": altered("mlp.up_proj", weights=(Weight("lm_head.weight", (256, 128)),)),
    "does not divide width 128": altered("input_layernorm", weights=(Weight("g", (48,)),)),
    "eps must be finite": with_attrs("input_layernorm", eps=float("nan")),
    "takes .'eps', 'offset'.": with_attrs("input_layernorm", power=1.0),
    "cap must be positive": with_attrs("mixed", cap=0.0),
    "tables must have an entry for each layer": with_attrs("q_rope", tables=(0,)),
    "slice reaches outside": altered("gate", kind="slice", attrs={"start": 1, "run": 1, "stride": 1}),
    "one frequency for each": with_attrs("q_rope", frequencies=(1.0,)),
    "cannot share 3 KV heads": with_attrs("mixed", kv_heads=3),
    "must have widths": with_attrs("mixed", head_dim=16),
    "an entry for each layer": with_attrs("mixed", windows=(0,)),
    "must not be negative": with_attrs("mixed", windows=(0, -1)),
    "some layer must keep keys and values": altered("mixed", kind="silu", inputs=("q_rope",), attrs={}),
    "as wide as its input": altered("out", kind="silu", inputs=("gated",), width=256),
    "embedding must be in the prologue": altered(
        "input_layernorm", kind="embedding", inputs=(), weights=TABLE, attrs={}
    ),
    "must be ASCII": altered("out", output="é"),
    "each block a layer": patterned(decoder(), [0, 0], without_rope(decoder().body)),
    "give each layer a block": replace(decoder(), pattern=(0, 1)),
    "keep them in one type": patterned(decoder(), [0, 1], decoder().with_cache_scales((1, 1), (1, 1)).body),
    "the same top": patterned(mixture(decoder(), top=3), [0, 1], mixture(decoder()).body),
    "dtype is fp32": replace(decoder(), dtype="fp32"),
    "each need an op": replace(decoder(), epilogue=()),
}


def test_formats_and_orders_are_in_the_text():
    graph = with_formats(decoder(tied=True), {UP: INT4, HEAD: INT4}, ordered=[UP])
    text = OpGraph.from_graph(graph).mlir
    assert 'formats = ["none", "int4/g64/asym/fp32"]' in text and "tensor<128xi32>" in text
    assert OpGraph(text).graph == graph == graph_from_json(json.loads(OpGraph(text).files()["graph.json"]))
    for old, new, message in (("int4/", "int3/", "not a weight format"), ("xi32>", "xbf16>", "must be i32")):
        with pytest.raises(InputError, match=message):
            OpGraph(text.replace(old, new)).files()


@pytest.mark.parametrize("message", BROKEN)
def test_an_invalid_graph_is_refused(message):
    with pytest.raises(InputError, match=message):
        OpGraph.from_graph(BROKEN[message])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"adamk.silu"', '"adamk.relu"', "adamk.relu"),
        ('"adamk.yield"(%out)', '"adamk.yield"(%middle)', "body's last op must give its result"),
        ('"adamk.add"(%hidden,', '"adamk.add"(%embedded,', "not valid at adamk.loop"),
        ("model.norm.weight", "model.{layer}.weight", "outside the loop"),
        ("tensor<203x128xbf16>", "tensor<203x128xf16>", "must be f16, or all bf16"),
        (", eps = 1.0e-05 : f64", "", "eps"),
        ("layers = 2", "layers = 3", "an entry for each layer"),
        ("}) : () -> ()", "", "not valid"),
    ],
)
def test_invalid_text_is_refused(old, new, message):
    text = OpGraph.from_graph(decoder()).mlir
    assert old in text
    with pytest.raises(InputError, match=message):
        OpGraph(text.replace(old, new)).summary()


def test_upstream_mlir_reads_the_text_and_its_output_reads_back():
    graph = decoder(bias=True, head_norm=True, windows=[0, 9])
    assert OpGraph(mlir_opt(OpGraph.from_graph(graph).mlir)).graph == graph
