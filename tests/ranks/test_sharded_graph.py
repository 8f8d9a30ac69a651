"""The shard pass and the cutting of weights: ranks over gloo against one card, and against transformers."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from adamk.artifact.graph import sharding_to_json
from adamk.errors import InputError
from adamk.graph import Weight
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import unpack
from adamk.graph.quantised import linears, with_formats
from adamk.ir.opgraph import OpGraph
from adamk.measure.reference import distance
from adamk.passes.shard import shard, sharding_of, shardings
from adamk.runtime.weights.dtypes import tensor_types
from adamk.runtime.weights.given import adopt_weights, random_weights
from tests.capture.harness import capture_config
from tests.graphs import decoder, fused, hybrid, mixture, nemotron, packed, parallel, sandwiched
from tests.models import FAMILIES, GEMMA_MOE, GLM_FLASH, GLM_MOE, GPT_OSS, HYBRIDS, MIXTURES, OTHER_FAMILIES, tiny_model
from tests.ranks.cutting import cut_weights
from tests.ranks.samples import CPU, decoded, decoded_by_ranks, on_threads

TOKENS, PROMPT = Random(0).choices(range(200), k=14), 11
EXACT = 1e-5
"""In float32, only the order of the sums differs."""

_ALL = FAMILIES | OTHER_FAMILIES | MIXTURES
_EVEN = {"vocab_size": 204}
CONFIGS = OTHER_FAMILIES | {
    "llama-biased": _ALL["llama-biased"] | _EVEN,
    "llama3": _ALL["llama3"] | _EVEN,
    "mistral": _ALL["mistral"],
    "qwen2": _ALL["qwen2"],
    "qwen3": _ALL["qwen3"],
    "granite": _ALL["granite"] | _EVEN,
    "falcon7b": _ALL["falcon7b"] | {"hidden_size": 64, "num_attention_heads": 4},
    "falcon40b": _ALL["falcon40b"] | {"hidden_size": 128, "num_attention_heads": 8, "bias": True},
    "gemma2": _ALL["gemma2"] | _EVEN,
    "gemma4-moe": GEMMA_MOE,
    "glm4-moe": GLM_MOE,
    "glm4-latent": GLM_FLASH,
    "gpt-oss": GPT_OSS | {"intermediate_size": 448},
    **HYBRIDS,
    **{name: HYBRIDS[name] | {"n_groups": 4} for name in ("nemotron-3", "mamba2")},
    "mixtral": _ALL["mixtral"] | {"intermediate_size": 256},
    "qwen3-moe": _ALL["qwen3-moe"] | {"moe_intermediate_size": 256},
}


def float32_weights(graph):
    return {name: it.float() if it.is_floating_point() else it for name, it in random_weights(graph, CPU).items()}


@pytest.mark.parametrize("family", CONFIGS)
def test_two_and_four_ranks_give_transformers_logits(family):
    graph, model = capture_config(CONFIGS[family]).graph, tiny_model(CONFIGS[family])
    weights = adopt_weights(model.state_dict(), graph, CPU)
    with torch.no_grad():
        wanted = model(torch.tensor([TOKENS]), use_cache=False).logits[0, PROMPT - 1 :]
    for ranks in (2, 4):
        assert distance(decoded_by_ranks(graph, weights, ranks, TOKENS, PROMPT), wanted) < EXACT


FORMATS = ["int4/g128/sym/fp16", "int4/g32/asym/bf16", "int8/row/sym/fp32", "fp8/g256/sym/fp32", "int8/g64/asym/fp16"]
SHAPES = {"plain": lambda it: it, "fused": fused, "parallel": parallel, "sandwiched": sandwiched, "mixture": mixture}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from(list(SHAPES)),
    ranks=st.sampled_from([2, 4, 8]),
    heads=st.sampled_from([(8, 8), (8, 2), (16, 1), (24, 4)]),
    inner=st.sampled_from([256, 768, 1024]),
    vocabulary=st.sampled_from([200, 203, 204]),
    flags=st.fixed_dictionaries(dict.fromkeys(("bias", "head_norm", "tied"), st.booleans())),
    form=st.sampled_from([None, *FORMATS]),
    ordered=st.booleans(),
)
def test_any_graph_that_can_be_cut_keeps_its_logits(shape, ranks, heads, inner, vocabulary, flags, form, ordered):
    graph = SHAPES[shape](decoder(64, inner, *heads, 16, vocabulary=vocabulary, **flags))
    if form:
        head = {} if flags["tied"] else {"logits": form}
        graph = packed(graph, form, ordered and shape != "mixture", router=None, **head)
    sharding = shardings(graph).get(ranks)
    assume(sharding)
    assert OpGraph.from_graph(sharding.graph).graph == sharding.graph
    held = cut_weights(sharding, random_weights(graph, CPU), ranks - 1)
    assert {name: (it.dtype, tuple(it.shape)) for name, it in held.items()} == tensor_types(sharding.graph)
    assert all(it.is_contiguous() and it.untyped_storage().nbytes() == it.nbytes for it in held.values())
    weights = float32_weights(graph)
    found = decoded_by_ranks(graph, weights, ranks, TOKENS, PROMPT + 2)
    assert distance(found, decoded(graph, weights, TOKENS, PROMPT + 2)) < EXACT


@pytest.mark.parametrize("graph", [hybrid(decoder(), [1, 0]), nemotron(decoder(layers=3), [1, 2, 0])])
def test_a_hybrid_in_activation_order_keeps_its_heads_together(graph):
    formats = {name: WeightFormat.parse(FORMATS[1]) for name, _, _ in linears(graph) if "out_proj" in name}
    graph = with_formats(graph, formats, ordered=formats)
    weights = float32_weights(graph)
    assert (
        distance(decoded_by_ranks(graph, weights, 2, TOKENS, PROMPT), decoded(graph, weights, TOKENS, PROMPT)) < EXACT
    )


def test_a_group_that_two_ranks_share_becomes_smaller_groups_of_the_same_values():
    graph, name = packed(decoder(inner=384), "int4/g128/asym/fp16"), "model.layers.0.mlp.down_proj.weight"
    sharding, weights = sharding_of(graph, 4), random_weights(graph, CPU)
    form = sharding.graph.formats()[name]
    assert str(form) == "int4/g32/asym/fp16"
    parts = [unpack(cut_weights(sharding, weights, rank)[name], form, (128, 96), torch.float32) for rank in range(4)]
    assert torch.equal(torch.cat(parts, 1), unpack(weights[name], graph.formats()[name], (128, 384), torch.float32))


def test_an_activation_order_moves_into_the_mlp_s_rows_and_unpacks_the_matrix_after_attention():
    graph = shard(packed(decoder(), "int4/g32/sym/fp16", ordered=True), 2)
    assert [op.inputs[0] for op in graph.body if op.kind == "reorder"] == ["hidden", "middle"]
    unpacked = [op.output for op in graph.body if op.kind == "linear" and not op.weights[0].formats]
    assert unpacked == ["self_attn.o_proj"]


@pytest.mark.parametrize(("shape", "sums"), [("plain", 2), ("parallel", 1), ("sandwiched", 2), ("mixture", 2)])
def test_a_layer_has_one_sum_for_each_dependent_block(shape, sums):
    graph = shard(SHAPES[shape](decoder(vocabulary=204)), 2)
    assert [op.kind for op in graph.body].count("all_reduce") == sums
    assert (graph.ranks, graph.vocabulary, graph.epilogue[-1].kind) == (2, 204, "all_gather")


def test_llama_70b_has_a_quarter_of_its_matrices_and_its_cache_on_each_of_four_cards():
    whole = decoder(8192, 28672, 64, 8, 128, layers=80, vocabulary=32000)
    graph, kept_whole = shard(whole, 4), (32000 + 161) * 8192
    assert graph.parameters == kept_whole + (68_976_648_192 - kept_whole) // 4
    assert graph.states[0].token_bytes * 4 == whole.states[0].token_bytes
    assert shard(whole, 1) is whole


def _with_a_norm_over_all_heads(graph):
    def widened(op):
        return replace(op, weights=(Weight(op.weights[0].name, (op.width,)),)) if "q_norm" in op.output else op

    return replace(graph, body=tuple(map(widened, graph.body)))


@pytest.mark.parametrize(
    ("graph", "ranks", "cause", "counts"),
    [
        (decoder(heads=71, kv_heads=1), 2, "71 attention heads do not divide among 2 cards", "1"),
        (decoder(heads=12, kv_heads=2), 8, "12 attention heads", "1 or 2 or 4"),
        (decoder(heads=12, kv_heads=6), 4, "6 KV heads can be neither divided", "1 or 2"),
        (decoder(inner=250), 4, "250 columns of `mlp.gate_proj` do not divide", "1"),
        (decoder(inner=240), 4, "into 4 multiples of 8", "1 or 2"),
        (mixture(decoder(heads=8, inner=768)), 8, "into 8 multiples of 64", "1 or 2 or 4"),
        (packed(mixture(decoder(inner=384)), FORMATS[0], router=None), 4, "into 4 multiples of 64", "1 or 2"),
        (packed(decoder(inner=160), "nvfp4"), 4, "into 4 multiples of 16", "1 or 2"),
        (packed(decoder(inner=320), FORMATS[0]), 4, "groups of 128, and a card's 80 columns", "1 or 2"),
        (hybrid(decoder(heads=8), [1, 0]), 8, "Gated DeltaNet's 4 heads do not divide", "1 or 2 or 4"),
        (hybrid(decoder(), [1, 0], 12, 6), 4, "6 key heads can be neither divided", "1 or 2"),
        (nemotron(decoder(layers=3), [1, 2, 0]), 4, "the 2 groups of `normed` do not divide", "1 or 2"),
        (_with_a_norm_over_all_heads(decoder(head_norm=True)), 2, "q_norm` reaches over the columns", "1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_cut_is_refused_with_the_counts_that_work(graph, ranks, cause, counts):
    with pytest.raises(InputError) as refusal:
        shard(graph, ranks)
    message = str(refusal.value)
    assert message.startswith(f"gpu.count is {ranks}, but") and cause in message
    assert message.endswith(f"takes gpu.count={counts}.")


def test_a_sum_is_taken_in_float32_and_in_the_order_of_the_ranks():
    # In the first column, 16 bits would lose each 1. In the second, any other order would keep or lose another term.
    terms = torch.tensor([[256, 2**30], [1, 1], [1, -(2**30)], [2, 3]], dtype=torch.bfloat16).repeat(1, 4)
    sums = on_threads(4, lambda rank, collectives: collectives.all_reduce(terms[rank, None]))
    assert [it.tolist() for it in sums] == [[[260, 3] * 4]] * 4


def test_the_cuts_are_written_as_json():
    data = json.loads(json.dumps(sharding_to_json(sharding_of(decoder(vocabulary=204, tied=True), 4))))
    head, keys = data["cuts"]["model.embed_tokens.weight.part"], "model.layers.{layer}.self_attn.k_proj.weight"
    assert (head["source"], head["kind"]) == ("model.embed_tokens.weight", "rows")
    assert data["cuts"][keys]["spans"][0]["parts"] == 2
