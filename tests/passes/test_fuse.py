from dataclasses import replace

import pytest

from adamk.errors import InputError
from adamk.graph import CARRIED, Op, Weight
from adamk.passes.fuse import fuse
from adamk.passes.shard import shard
from tests.graphs import decoder, mixture, packed


def names(stages):
    return [stage.name for stage in stages]


def test_matrices_share_a_stage_only_in_one_format():
    stages = fuse(packed(decoder(), "int4/g128/sym/fp16", k_proj=None, up_proj=["fp8/row/sym/fp32", None])).stages
    assert names(stages)[1:-1] == [
        "self_attn.q_proj+v_proj", "self_attn.k_proj", "mixed", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj",
        "mlp.down_proj",
    ]  # fmt: skip
    assert [link.value for link in stages[6].segments[0].epilogue.inputs] == ["gate"]


def test_a_llama_layer_has_five_stages():
    stages = fuse(decoder(bias=True, head_norm=True)).stages
    assert names(stages) == [
        "embedded", "self_attn.q_proj+k_proj+v_proj", "mixed", "self_attn.o_proj", "mlp.gate_proj+up_proj",
        "mlp.down_proj", "logits",
    ]  # fmt: skip
    _, qkv, attention, _, gated, down, _ = stages
    assert (qkv.parts, qkv.outputs, qkv.norm.output) == (1, 256, "input_layernorm")
    assert [[op.kind for op in head.ops] for head in (attention.key, attention.value)] == [["rms_norm", "rope"], []]
    assert (gated.parts, [op.kind for op in gated.segments[0].epilogue.ops]) == (2, ["silu", "mul"])
    (carried,) = down.segments[0].epilogue.outputs
    assert (carried.buffer, carried.version(4), qkv.input.version(5)) == (CARRIED, 5, 5)


def test_other_arrangements_cut_a_projection_and_keep_it_before_its_reader():
    others = [names(stages)[1:4] for stages in fuse(decoder()).arrangements[1:]]
    q, kv, qk, v = (f"self_attn.{name}" for name in ("q_proj", "k_proj+v_proj", "q_proj+k_proj", "v_proj"))
    assert others == [[q, kv, "mixed"], [kv, q, "mixed"], [qk, v, "mixed"], [v, qk, "mixed"]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"head_dim": 100}, "head_dim is 100; the kernel needs a multiple of 16, up to 256"),
        ({"head_dim": 272}, "head_dim is 272"),
        ({"head_dim": 24, "inner": 250}, "2 obstacles.\n- head_dim is 24.*\n- .*down_proj.weight has 250 columns"),
        ({"inner": 250}, r"down_proj.weight has 250 columns; the kernel needs a multiple of 8"),
    ],
)
def test_sizes_that_the_kernel_cannot_move_are_refused(shape, message):
    with pytest.raises(InputError, match=message):
        fuse(decoder(**shape))


def test_a_norm_after_a_branch_is_a_stage_with_the_residual():
    graph = decoder()
    norm = Op("rms_norm", ("mlp.down_proj",), "late_norm", 128, (Weight("late.weight", (128,)),), {"eps": 1e-5})
    body = (*graph.body[:-1], norm, Op("add", ("middle", "late_norm"), "out", 128))
    *_, down, late = (stage for stage in fuse(replace(graph, body=body)).stages if stage.section == "body")
    assert (down.name, late.norms, late.epilogue.ops) == ("mlp.down_proj", (norm,), body[-1:])


def test_a_norm_across_all_heads_is_a_stage_before_attention():
    graph = decoder(head_norm=True)
    wide = (Weight("q_norm.weight", (128,)),)
    body = tuple(replace(op, weights=wide) if op.output == "self_attn.q_norm" else op for op in graph.body)
    _, norm, attention, *_ = (stage for stage in fuse(replace(graph, body=body)).stages if stage.section == "body")
    assert (norm.name, attention.query.input.value) == ("self_attn.q_norm",) * 2
    assert [op.kind for op in attention.key.ops] == ["rms_norm", "rope"]


def changed(graph, name, *ops):
    """With `ops` in place of the body's op of that name."""
    return replace(graph, body=tuple(new for op in graph.body for new in (ops if op.output == name else [op])))


DENSE, MIXTURE = decoder(), mixture(decoder())
SHARDED = shard(DENSE, 2)
LAST_SUM = [op for op in SHARDED.body if op.kind == "all_reduce"][-1]
NO_PLACE = {
    "more experts than a tag numbers": (mixture(decoder(inner=64), experts=257), "2 of 257 experts; .* 32 of 256"),
    "more choices than lanes": (mixture(decoder(inner=64), experts=40, top=33), "33 of 40 experts"),
    "an expert narrower than a unit": (mixture(decoder(inner=96)), "has 96 columns; .* multiple of 64"),
    "a long packed expert inside a record": (packed(mixture(decoder(inner=2880)), "fp8/g64/sym/fp16"), "of 128"),
    "a norm across experts": (
        changed(MIXTURE, "gate", Op("rms_norm", ("mlp.gate_proj",), "gate", 512, (Weight("gain", (512,)),))),
        "Only elementwise ops on the experts' own results",
    ),
    "two sums after one matrix": (
        changed(
            SHARDED, LAST_SUM.output, replace(LAST_SUM, output="once"), replace(LAST_SUM, inputs=("once",))
        ),
        "room for one all_reduce",
    ),
    "sums over different ranks": (
        changed(SHARDED, LAST_SUM.output, replace(LAST_SUM, attrs={"ranks": 4})), "over 2 ranks, and another op over 4"
    ),
    "a gather in a layer": (
        changed(SHARDED, LAST_SUM.output, replace(LAST_SUM, kind="all_gather")), "gathers only the logits"
    ),
    "ranks that meet only at the end": (
        replace(DENSE, epilogue=(*DENSE.epilogue, Op("all_gather", ("logits",), "all", 406, attrs={"ranks": 2}))),
        "an all_reduce in each layer",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", NO_PLACE)
def test_experts_and_collectives_that_the_kernel_cannot_run_are_refused(case):
    graph, message = NO_PLACE[case]
    with pytest.raises(InputError, match=message):
        fuse(graph)
