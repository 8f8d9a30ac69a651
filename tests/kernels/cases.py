"""Kernels that both the emulator and a real GPU must get right. Each is (graph, rig options, lengths of each step)."""

from tests.gemma4 import gemma4
from tests.gpt_oss import like_gpt_oss, with_sinks
from tests.graphs import (
    decoder,
    dense_first,
    fused,
    hybrid,
    latent,
    longrope,
    mixture,
    nemotron,
    only_mlp,
    packed,
    parallel,
    patterned,
    sandwiched,
    sigmoid_routed,
    two_shapes,
    with_pairings,
    with_shared_expert,
    without_rope,
)
from tests.kernels.lossless import with_misfits

INT4 = "int4/g128/sym/fp16"
ALL_EXPERTS = 5
"""The arrangement of a `mixture` in which every row meets every expert."""
STEP_EXPERTS = 6
"""The one that reads the experts of any row, once each."""
EDGES = [[n] for n in (1, 2, 16, 17, 32, 33, 34, 160)]

_FP8 = "fp8/row/sym/fp32"
_MXFP4 = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mxfp4")
_LOSSLESS = {"lossless": True, "edit": with_misfits}
_FIVE = decoder(layers=5, windows=[0, 0, 9, 0, 20])
_FOUR = packed(decoder(layers=4), INT4)
_NARROW = packed(decoder(layers=4, inner=136, heads=2), INT4).body

CASES = {
    "a block without rope and one without attention, in splits": (
        patterned(_FIVE, [0, 2, 1, 0, 2], without_rope(_FIVE.body), only_mlp(_FIVE.body)),
        {"batch": 2, "attention_splits": 2},
        [[1, 40], [35, 3]],
    ),
    "blocks of other widths, packed, with direct gathers, first without attention": (
        patterned(_FOUR, [2, 1, 0, 1], _NARROW, only_mlp(_FOUR.body)),
        {"batch": 5, "direct": 1, "attention_splits": 1},
        [[1, 40, 0, 7, 9], [35, 3]],
    ),
    "a mixture whose blocks differ": (
        patterned(mixture(decoder(layers=3)), [0, 1, 0], without_rope(mixture(decoder(layers=3)).body)), {}, [[20], [2]]
    ),
    "64 rows in full tiles, gathered directly, in two ranges": (
        decoder(hidden=256, heads=2, kv_heads=1, layers=1, vocabulary=90),
        {"batch": 64, "direct": 1, "bulk_inputs": 0, "max_context": 48, "shorter": [(16, {"batch_splits": 2})]},
        [[*range(17), *[9] * 46, 40], [*[16] * 64]],
    ),
    "64 rows in bulk copies: several blocks, an odd number of laps, and a ragged last chunk": (
        decoder(hidden=1344, inner=704, heads=2, kv_heads=1, layers=1, vocabulary=90),
        {"batch": 64, "warpgroups": 0, "chunk_buffers": 2, "chunk_columns": 512, "max_context": 48},
        [[*range(17), *[9] * 46, 40]],
    ),
    "64 rows in warpgroups: several blocks, and a ragged last tile": (
        decoder(hidden=576, inner=320, heads=2, kv_heads=1, layers=1, vocabulary=90),
        {"batch": 64, "tile_rows": 32, "chunk_columns": 256, "page_bytes": 16384, "max_context": 48},
        [[*range(17), *[9] * 46, 40]],
    ),
    "37 rows in warpgroups, lent registers, fp16, and a packed matrix that reads the same input": (
        packed(decoder(hidden=640, inner=128, heads=2, kv_heads=1, layers=1, dtype="fp16"), None, v_proj=INT4),
        {"batch": 37, "tile_rows": 16, "page_bytes": 16384, "max_context": 48, "lends": True, "loader_warps": 2},
        [[(23 * row) % 47 for row in range(37)]],
    ),
    "25 rows in bulk copies, in four splits, fp16, some weights packed": (
        packed(decoder(hidden=576, inner=192, heads=2, kv_heads=1, dtype="fp16"), INT4, down_proj=None),
        {"batch": 25, "bulk_inputs": 1, "batch_splits": 4, "chunk_columns": 256, "page_bytes": 4096},
        [[(23 * row) % 61 for row in range(25)]],
    ),
    "41 rows in four splits of which one is empty, ragged chunks, fp16, cp.async, some weights packed": (
        packed(decoder(hidden=328, inner=136, heads=2, kv_heads=1, layers=1, dtype="fp16"), None, o_proj=INT4),
        {"batch": 41, "batch_splits": 4, "code_path": "cp.async", "chunk_columns": 256, "page_bytes": 8192},
        [[(23 * row) % 61 for row in range(41)]],
    ),
    "column splits: 64 rows in warpgroups, several blocks, and an SM left over": (
        decoder(hidden=192, inner=1024, heads=2, kv_heads=1, vocabulary=90),
        {"batch": 64, "column_splits": 2, "tile_rows": 32, "chunk_columns": 256, "sms": 5, "max_context": 48},
        [[*range(17), *[9] * 46, 40]],
    ),
    "column splits: three, of 4 bits, ragged, in halves and then counted, with biases": (
        packed(decoder(hidden=128, inner=3840, heads=6, head_dim=128, layers=1, bias=True), INT4),
        {"batch": 13, "column_splits": 3, "direct": 1, "counted": 0, "sms": 6, "page_bytes": 8192}
        | {"consumer_warps": 8, "shorter": [(16, {"column_splits": 3, "counted": 1})]},
        [[(23 * row) % 61 for row in range(13)], [9, 0, 16]],
    ),
    "column splits: four, of lossless copies, in tagged words, on two ranks": (
        decoder(inner=2048, vocabulary=200),
        {**_LOSSLESS, "batch": 2, "column_splits": 4, "ranks": 2, "sms": 4, "counted": 0},
        [[9, 20], [3]],
    ),
    "subnormal codes: 13 rows, ragged tiles, groups of two sizes": (
        packed(decoder(hidden=704, inner=320, heads=2, kv_heads=1), INT4, down_proj="int4/g64/sym/fp32"),
        {"batch": 13, "direct": 1, "consumer_warps": 8, "page_bytes": 8192, "sms": 3},
        [[(23 * row) % 61 for row in range(13)], [9, 0, 16]],
    ),
    "32 rows in direct gathers": (
        decoder(hidden=256, layers=1),
        {"batch": 32, "direct": 1, "bulk_inputs": 0, "max_context": 48},
        [[*range(32)], [40] * 17],
    ),
    "27 rows of 4 bits in fp16, cp.async": (
        packed(decoder(layers=1, dtype="fp16"), INT4), {"batch": 27, "code_path": "cp.async"}, [[*range(27)]]
    ),
    "layers that differ in their heads, up to 512 wide, in splits": (
        two_shapes(), {"batch": 2, "attention_splits": 2}, [[70, 1]]
    ),
    "layers that differ in their heads, each value after its key": (
        two_shapes(heads=2), {"batch": 2, "interleaved": "heads first"}, [[41, 9]]
    ),
    "layers that differ in their heads on two ranks, fp16, cp.async": (
        two_shapes(heads=2, dtype="fp16"), {"ranks": 2, "sms": 2, "code_path": "cp.async"}, [[35]]
    ),
    "Gated DeltaNet with heads of 128 in ragged frames, and gated attention in splits": (
        hybrid(decoder(layers=3, inner=64), [1, 0, 1], heads=2, key_heads=1, key_dim=128, value_dim=128),
        {"attention_splits": 2, "page_bytes": 12288, "loader_warps": 3, "prefetch_pages": 4},
        [[1], [2], [41]],
    ),
    "Gated DeltaNet of three taps, five rows, a gated shared expert, fp16, cp.async, partly packed": (
        packed(
            hybrid(with_shared_expert(mixture(decoder(dtype="fp16"), 4)), [1, 0], 6, 2, 96, 32, taps=3),
            None, v_proj=INT4, shared_up=INT4,
        ),
        {"batch": 5, "code_path": "cp.async", "consumer_warps": 4, "attention_splits": 1, "page_bytes": 5120},
        [[9, 1, 0, 33, 2], [3, 0, 20]],
    ),
    "Mamba-2, a norm in six groups, ungated experts beside a shared one, and one of these in each layer": (
        nemotron(with_shared_expert(mixture(decoder(layers=4, inner=64), 4)), [1, 2, 0, 2], 12, 6, key_dim=64),
        {"batch": 3, "consumer_warps": 4},
        [[9, 1, 33], [2, 0, 5]],
    ),
    "Gemma 4: values from the keys, a gain for each expert, an MLP beside them, a learned scale": (
        gemma4(decoder(inner=72, head_norm=True, windows=[9, 0])), {"batch": 2, "arrangement": 0}, [[20, 3]]
    ),
    "Gemma 4 on two ranks, packed, cp.async": (
        packed(gemma4(decoder(inner=128, layers=1), experts=6, inner=448), INT4, router=None),
        {"ranks": 2, "sms": 2, "code_path": "cp.async"},
        [[20]],
    ),
    "latent attention, three rows, packed": (
        packed(latent(decoder(inner=64, head_dim=16)), None, q_b=INT4), {"batch": 3}, [[20, 0, 3]]
    ),
    "latent attention of full size, in splits and uneven sets of heads": (
        latent(decoder(inner=64, layers=1, heads=5, kv_heads=1, head_dim=64), rank=512, plain=192, value=256),
        {"sms": 11, "attention_heads": 3, "attention_splits": 3, "consumer_warps": 8},
        [[1], [17], [64]],
    ),
    "latent attention with each token in one piece": (
        latent(decoder(inner=64, layers=1, head_dim=32)),
        {"batch": 2, "interleaved": True},
        [[41, 9]],
    ),
    "latent attention, ten rows, four warps, cp.async": (
        latent(decoder(inner=64, layers=1, head_dim=32), rank=160),
        {"batch": 10, "attention_splits": 2, "consumer_warps": 4, "code_path": "cp.async"},
        [[60, 0, 3, 16, 17, 1, 33, 48, 49, 5]],
    ),
    "latent attention on two ranks": (
        latent(decoder(inner=128, layers=1, head_dim=16)), {"ranks": 2, "sms": 2}, [[20]]
    ),
    "page edges": (decoder(), {"attention_splits": 1}, EDGES),
    "split attention, fp16, biases, head norms": (
        decoder(dtype="fp16", bias=True, head_norm=True, tied=True, head_dim=128, heads=2, kv_heads=1),
        {"attention_splits": 3, "page_bytes": 16384, "page_tokens": 16},
        [[1], [18], [150]],
    ),
    "cp.async, K split, nothing divides": (
        decoder(hidden=584, inner=1096, heads=9, kv_heads=3, head_dim=48, layers=1, vocabulary=101),
        {"code_path": "cp.async", "page_bytes": 8192, "tile_rows": 8, "pages": 3, "prefetch_pages": 8},
        [[70]],
    ),
    "windows, strided pool, heads in two sets": (
        decoder(heads=22, kv_heads=2, head_dim=16, windows=[4, 37]),
        {"interleaved": "apart", "attention_splits": 2, "loader_warps": 1, "in_flight": 2, "pages": 2},
        [[4], [5], [37], [38], [121]],
    ),
    "three rows, one idle; widest heads; strided cp.async": (
        decoder(heads=2, kv_heads=2, head_dim=256, layers=1),
        {"batch": 3, "code_path": "cp.async", "interleaved": True, "consumer_warps": 4},
        [[40, 0, 3], [1, 66]],
    ),
    "counted hand-overs, seven rows, ragged chunks": (
        decoder(hidden=1096, inner=584, heads=2, kv_heads=1, layers=2, vocabulary=90),
        {"batch": 7, "counted": 1, "chunk_columns": 512, "page_bytes": 8192, "tile_rows": 8, "whole_tiles": 1},
        [[5, 1, 0, 33, 9, 2, 17], [3]],
    ),
    "counted hand-overs, one row, fp16": (
        decoder(hidden=200, dtype="fp16"), {"counted": 1, "attention_splits": 2, "lean": True}, [[9], [40]]
    ),
    "three ranges with different warps and hand-overs": (
        decoder(layers=1),
        {
            "batch": 2, "loader_warps": 2, "prefetch_pages": 4, "pages": 2, "attention_splits": 4, "arrangement": 1,
            "shorter": [(16, {"consumer_warps": 4, "counted": 1}), (64, {"run_ahead": 0, "page_reuse": 0})],
        },
        [[16, 3], [2, 17], [65, 0], [64, 64], [1, 1], [5, 160], [30]],
    ),
    "sixteen rows in chunks, fp16": (
        decoder(hidden=640, inner=136, heads=2, kv_heads=1, layers=1, dtype="fp16", vocabulary=700),
        {"batch": 16, "chunk_columns": 512, "page_bytes": 8192, "tile_rows": 8, "counted": 0},
        [[(23 * row) % 61 for row in range(16)]],
    ),
    "int4 in several tiles, an 8-bit head with a last slab of 3 rows": (
        packed(decoder(hidden=1216, inner=264, layers=1, bias=True), INT4, logits="int8/g128/sym/bf16"),
        {"page_bytes": 9216, "tile_rows": 32, "counted": 0, "digits": 1, "interleaved": "heads first"},
        [[1], [9], [10], [40], [49]],
    ),
    "int4 with zero points in activation order, fp16, cp.async, three rows": (
        packed(decoder(hidden=200, inner=616, dtype="fp16"), "int4/g32/asym/fp16", ordered=True),
        {"batch": 3, "code_path": "cp.async", "page_bytes": 5120, "consumer_warps": 4, "counted": 0, "digits": 1},
        [[40, 0, 3], [1, 66]],
    ),
    "int8 with zero points in digits, two rows in chunks, strided pool": (
        packed(decoder(hidden=328, inner=584, layers=1), "int8/g64/asym/fp32", down_proj="int4/row/asym/bf16"),
        {
            "batch": 2, "counted": 0, "digits": 1, "chunk_columns": 256, "page_bytes": 5120, "consumer_warps": 4,
            "interleaved": True,
        },
        [[27, 3]],
    ),
    "a format for each module, thirteen rows behind counters": (
        packed(
            decoder(hidden=584, inner=264, heads=2, kv_heads=1, layers=1, vocabulary=90), "int4/g64/asym/bf16",
            v_proj="int8/row/asym/fp32", up_proj="fp8/g128/sym/fp32", o_proj=None,
        ),
        {"batch": 13, "counted": 1, "chunk_columns": 256, "page_bytes": 9216, "consumer_warps": 4},
        [[(23 * row) % 61 for row in range(13)]],
    ),
    "a format for each layer, fp16, five rows in chunks": (
        packed(
            decoder(inner=1160, layers=3, dtype="fp16"), [INT4, "fp8/row/sym/fp16", INT4], down_proj=[None, INT4, INT4]
        ),
        {"batch": 5, "counted": 0, "chunk_columns": 1024, "page_bytes": 9216, "consumer_warps": 4},
        [[9, 1, 0, 33, 20]],
    ),
    "halves into registers, sixteen rows in ragged chunks": (
        decoder(hidden=576, inner=832, heads=2, kv_heads=1, layers=2, vocabulary=300),
        {"batch": 16, "direct": 1, "counted": 0, "chunk_columns": 512, "page_bytes": 4096, "consumer_warps": 4},
        [[(23 * row) % 61 for row in range(16)], [7], [2, 0, 9]],
    ),
    "halves into registers for packed and plain weights in turn, an odd number of layers, eleven rows": (
        packed(decoder(hidden=320, inner=1216, layers=3), "int4/g64/asym/bf16", down_proj=[None, INT4, INT4]),
        {"batch": 11, "direct": 1, "counted": 0, "page_bytes": 9216, "consumer_warps": 4, "code_path": "cp.async"},
        [[(23 * row) % 61 for row in range(11)], [7], [2, 0, 9]],
    ),
    "halves into registers, one row, gains less a constant": (
        sandwiched(decoder(hidden=192, inner=64), tables=[1, 0]), {"direct": 1, "counted": 0}, [[50], [1], [17]]
    ),
    "counted values into registers, fp16, five rows, some weights packed": (
        packed(decoder(hidden=576, inner=320, dtype="fp16"), None, gate_proj=INT4, up_proj=INT4),
        {"batch": 5, "direct": 1, "counted": 1, "chunk_columns": 256, "page_bytes": 4096, "consumer_warps": 4},
        [[9, 1, 0, 33, 20], [2]],
    ),
    "longrope, with rows on both sides of its threshold": (
        longrope(decoder(layers=1), 40), {"batch": 3}, [[40, 41, 7], [90, 39]]
    ),
    "rope on parts of heads and interleaved, queries that grow, two rows": (
        with_pairings(decoder(layers=3, heads=2, kv_heads=1, head_dim=96, inner=64)), {"batch": 2}, [[6, 7], [90, 13]]
    ),
    "the sigmoid router over 70 experts, weights not normalised, three rows": (
        sigmoid_routed(mixture(decoder(inner=64), experts=70, top=5, normalise=0)), {"batch": 3}, [[9, 0, 20]]
    ),
    "two ranks, and a dense layer before the experts of a sigmoid router": (
        sigmoid_routed(dense_first(decoder(layers=3, inner=128))), {"ranks": 2, "sms": 2}, [[9], [20]]
    ),
    "fused matrices with biases, one of them packed": (
        packed(fused(decoder(bias=True, head_dim=96, heads=2, inner=136)), None, gate_up_proj=INT4), {}, [[1], [40]]
    ),
    "LayerNorm, parallel branches, 71 heads on one, rows in several trips": (
        parallel(decoder(hidden=4168, inner=24, heads=71, kv_heads=1, head_dim=16, layers=1, vocabulary=40)),
        {"consumer_warps": 4},
        [[37]],
    ),
    "two LayerNorms, interleaved q, k and v, five rows behind counters, fp16": (
        parallel(decoder(hidden=200, heads=6, head_dim=16, bias=True, dtype="fp16"), norms=2),
        {"batch": 5, "counted": 1, "attention_splits": 2},
        [[9, 1, 0, 33, 20], [2]],
    ),
    "norms before residuals, soft caps, two ropes, two rows": (
        sandwiched(decoder(hidden=136, head_norm=True, windows=[4, 0]), tables=[1, 0]),
        {"batch": 2, "counted": 0, "shorter": [(16, {"counted": 1})]},
        [[50, 3], [16, 1]],
    ),
    "three of 37 experts, in tiles that warps share": (
        mixture(decoder(inner=192, layers=3), experts=37, top=3), {"counted": 0, "page_bytes": 4096}, [[1], [40]]
    ),
    "experts for three rows, one idle; counted chunks, cp.async, weights not normalised": (
        mixture(decoder(inner=384, dtype="fp16"), experts=5, top=4, normalise=0),
        {
            "batch": 3, "code_path": "cp.async", "arrangement": 0, "counted": 1, "chunk_columns": 256,
            "consumer_warps": 4, "page_bytes": 8192, "tile_rows": 8, "prefetch_pages": 4,
        },
        [[40, 0, 3], [1, 66]],
    ),
    "all experts for nine rows, packed": (
        packed(mixture(decoder(layers=1), experts=4), INT4, router=None),
        {"batch": 9, "arrangement": ALL_EXPERTS},
        [[(23 * row) % 61 for row in range(9)]],
    ),
    "one of 256 experts in digits, on SMs of which some have no work in them": (
        packed(mixture(decoder(inner=128, layers=1), experts=256, top=1), INT4, router=None),
        {"batch": 2, "arrangement": 0, "counted": 0, "digits": 1, "sms": 11, "tile_rows": 32, "whole_tiles": 1},
        [[5, 9]],
    ),
    "the step's experts of 70, for six rows, some idle, in ragged chunks and several blocks": (
        mixture(decoder(inner=320, layers=2), experts=70, top=3),
        {
            "batch": 6, "arrangement": STEP_EXPERTS, "chunk_columns": 256, "consumer_warps": 4, "page_bytes": 4096,
            "tile_rows": 8, "block_rows": 32, "direct": 1, "counted": 0,
        },
        [[9, 1, 4, 33, 20, 2], [0, 7, 0, 3]],
    ),
    "the step's packed experts for 35 rows in fp16, cp.async, on SMs of which some have no share of them": (
        packed(mixture(decoder(inner=128, layers=1, dtype="fp16"), experts=9, top=1), INT4, router=None),
        {
            "batch": 35, "arrangement": STEP_EXPERTS, "code_path": "cp.async", "sms": 9, "tile_rows": 32,
            "whole_tiles": 1,
        },
        [[(5 * row) % 7 for row in range(35)]],
    ),
    "the step's experts, packed without loss": (
        mixture(decoder(inner=256, layers=1), experts=5, top=2),
        {**_LOSSLESS, "batch": 3, "arrangement": STEP_EXPERTS},
        [[40, 0, 3]],
    ),
    "halves into registers for the experts of three rows": (
        mixture(decoder(inner=256), experts=5, top=2),
        {"batch": 3, "arrangement": 0, "direct": 1, "counted": 0, "consumer_warps": 4},
        [[40, 0, 3], [1, 66]],
    ),
    "lossless: one row, several tiles, a head with a last slab of 3 rows, two ranges": (
        decoder(hidden=1096, inner=328, layers=1, bias=True),
        {**_LOSSLESS, "page_bytes": 13312, "shorter": [(16, {"tile_rows": 32})]},
        [[1], [40]],
    ),
    "lossless: eleven rows in registers, cp.async, beside 4 bits": (
        packed(decoder(hidden=576, inner=832, heads=2, kv_heads=1, layers=1), None, o_proj=INT4),
        {**_LOSSLESS, "batch": 11, "direct": 1, "consumer_warps": 4, "code_path": "cp.async"},
        [[(23 * row) % 61 for row in range(11)]],
    ),
    "lossless: 64 rows in four splits": (
        decoder(hidden=520, inner=136, heads=2, kv_heads=1, layers=1, vocabulary=90),
        {**_LOSSLESS, "batch": 64, "batch_splits": 4, "max_context": 48},
        [[*range(17), *[9] * 46, 40]],
    ),
    "lossless: two ranks of experts, two rows": (
        mixture(decoder(inner=512, vocabulary=200, head_dim=64, layers=1), experts=5),
        {**_LOSSLESS, "ranks": 2, "sms": 2, "batch": 2, "arrangement": 0},
        [[9, 20]],
    ),
    "gpt-oss: sinks in splits, and biased MXFP4 experts that end inside a record": (
        packed(like_gpt_oss(mixture(decoder(inner=320, windows=[9, 0]), experts=5, top=3)), None, **_MXFP4),
        {"batch": 2, "arrangement": 0, "attention_splits": 3},
        [[1, 0], [70, 18]],
    ),
    "gpt-oss: the step's experts for nine rows, sinks of heads in two sets, fp16, cp.async": (
        packed(
            like_gpt_oss(mixture(decoder(inner=192, heads=22, head_dim=16, layers=1, dtype="fp16"))), "nvfp4",
            router=None, **_MXFP4,
        ),
        {"batch": 9, "arrangement": STEP_EXPERTS, "code_path": "cp.async", "attention_splits": 1},
        [[(23 * row) % 61 for row in range(9)]],
    ),
    "gpt-oss: all experts on two ranks, which do not divide their columns": (
        packed(like_gpt_oss(mixture(decoder(inner=320, layers=1, vocabulary=200), experts=3)), None, **_MXFP4),
        {"ranks": 2, "sms": 2, "batch": 3, "arrangement": ALL_EXPERTS},
        [[9, 0, 20]],
    ),
    "NVFP4 beside FP8 in several tiles, with sinks": (
        packed(with_sinks(decoder(hidden=1168, inner=272, layers=1)), "nvfp4", v_proj=_FP8, logits="nvfp4"),
        {"page_bytes": 10240},
        [[1], [40]],
    ),
    "two ranks, biases, a head that stays whole": (decoder(bias=True, layers=3), {"ranks": 2}, [[1], [40], [17]]),
    "four ranks on two KV heads, a tied head in parts, five rows, two ranges, cp.async": (
        decoder(vocabulary=204, tied=True, dtype="fp16"),
        {"ranks": 4, "sms": 2, "batch": 5, "code_path": "cp.async", "shorter": [(16, {"counted": 1})]},
        [[9, 1, 0, 33, 20], [2], [16, 3], [40]],
    ),
    "two ranks with one all-reduce a layer": (
        parallel(decoder(layers=3, vocabulary=200), norms=2), {"ranks": 2, "sms": 2}, [[9], [10]]
    ),
    "two ranks of packed experts with norms before residuals, two rows": (
        packed(sandwiched(mixture(decoder(vocabulary=200, head_dim=64))), INT4, router=None),
        {"ranks": 2, "sms": 2, "batch": 2, "arrangement": 0},
        [[9, 20], [0, 3]],
    ),
}  # fmt: skip
