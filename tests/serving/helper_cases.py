"""What the helper kernels must get right, on the emulator and on a GPU alike."""

from collections import Counter
from dataclasses import replace
from itertools import cycle

import torch

from adamk.catalogue.tree import PrefixTree
from adamk.graph import CARRIED, Op
from adamk.graph.codecs import WeightFormat
from adamk.graph.quantised import linears, with_formats
from adamk.runtime.serving.api import Sampling
from tests.gpt_oss import with_sinks
from tests.graphs import (
    decoder,
    fused,
    hybrid,
    latent,
    longrope,
    nemotron,
    parallel,
    sandwiched,
    two_shapes,
    with_pairings,
    with_shared_expert,
)
from tests.serving.helper_rig import SamplerRig


def rearranged():
    """Scaled embeddings, queries and logits, and an MLP beside attention."""
    plain = decoder(hidden=72, inner=40, heads=2, kv_heads=1, head_dim=16, layers=1)
    changes = {"mixed": {"inputs": ("sharper", "k_rope", "self_attn.v_proj")}}
    changes["post_attention_layernorm"] = {"inputs": (CARRIED,)}
    body = [replace(op, **changes.get(op.output, {})) for op in plain.body]
    body.insert([op.output for op in body].index("mixed"), Op("scale", ("q_rope",), "sharper", 32, (), {"factor": 1.5}))
    return replace(
        plain,
        prologue=(*plain.prologue, Op("scale", ("embedded",), "scaled", 72, attrs={"factor": 3.0})),
        body=tuple(body),
        epilogue=(*plain.epilogue, Op("scale", ("logits",), "cooled", 203, attrs={"factor": 0.25})),
    )


def packed_in_turn(graph, *spellings, ordered=False):
    """The matrices take the formats in turn, the head too. None is 16 bits."""
    turns = zip(linears(graph), cycle(spellings))
    formats = {name: WeightFormat.parse(text) for (name, _, _), text in turns if text}
    return with_formats(graph, formats, formats if ordered else ())


EVERY_FORMAT = (
    "int4/g128/sym/fp16", "int4/g32/asym/bf16", "int4/row/asym/fp32", "int8/g64/asym/fp16", None, "int8/g256/sym/bf16",
    "fp8/g128/sym/fp32", "fp8/row/sym/bf16",
)  # fmt: skip
PACKED = {
    "packed, fp16": packed_in_turn(decoder(hidden=72, inner=300, bias=True, tied=True, dtype="fp16"), *EVERY_FORMAT),
    "packed, reordered": packed_in_turn(decoder(inner=260, head_norm=True), *EVERY_FORMAT[::-1], ordered=True),
    "4-bit floats, sinks": packed_in_turn(with_sinks(decoder(hidden=144, inner=40, windows=[4, 0])), "mxfp4", "nvfp4"),
}

PREFILLS = {
    "head norms, biases, fp16": (
        decoder(dtype="fp16", bias=True, head_norm=True, tied=True, head_dim=128, heads=2, kv_heads=1), 32,
        [[1], [16, 15], [20, 0, 33]],
    ),
    "windows, nothing divides": (
        decoder(hidden=72, inner=2056, heads=3, kv_heads=1, head_dim=48, windows=[4, 21], dtype="fp16"), 16,
        [[40, 5], [17, 1, 2]],
    ),
    "widest heads": (decoder(heads=1, kv_heads=1, head_dim=256, layers=1, vocabulary=9001), 64, [[66], [3, 4]]),
    "layers that differ in their heads": (two_shapes(hidden=72, heads=2), 16, [[18], [5, 2]]),
    "an FP8 cache with heads of 384": (
        decoder(hidden=72, inner=40, heads=1, kv_heads=1, head_dim=384, layers=1).with_cache_scales((0.3,), (1.7,)), 16,
        [[19]],
    ),
    "latent attention": (latent(decoder(hidden=72, inner=40, head_dim=16, layers=1), value=48), 16, [[17, 3], [2, 5]]),
    "longrope": (longrope(decoder(hidden=72, inner=40, layers=1), 20), 16, [[18, 19, 30]]),
    "rope on parts of heads and interleaved, queries that grow": (
        with_pairings(decoder(hidden=72, inner=40, layers=3, heads=2, kv_heads=1, head_dim=96)), 16, [[17, 3], [2, 5]],
    ),
    "an FP8 cache": (
        decoder(hidden=72, inner=40, head_dim=80, windows=[0, 9]).with_cache_scales((0.3, 0.02), (0.004, 1.7)), 16,
        [[30, 9], [5, 17]],
    ),
    "Gated DeltaNet over several chunks, and rows shorter than its convolution; a gated MLP": (
        hybrid(with_shared_expert(decoder(hidden=72, inner=40, head_dim=16)), [1, 0], 2, 1, 128, 64), 16,
        [[37, 2, 1], [2, 1, 5]],
    ),
    "Mamba-2 and a norm in groups": (
        nemotron(decoder(hidden=72, inner=40, head_dim=16, layers=3), [1, 2, 0], key_dim=64), 16, [[37, 2], [2, 5]],
    ),
    "rearranged": (rearranged(), 16, [[17, 3]]),
    "fused matrices": (fused(decoder(hidden=72, inner=40, bias=True, layers=1)), 16, [[17, 3]]),
    "LayerNorms, parallel branches": (parallel(decoder(hidden=72, head_dim=16), norms=2), 16, [[17, 3]]),
    "soft caps, two ropes": (
        sandwiched(decoder(hidden=72, head_norm=True, windows=[4, 0]), tables=[1, 0]), 16, [[20, 3], [2, 17]],
    ),
    **{name: (graph, 16, [[17, 3]]) for name, graph in PACKED.items()},
}  # fmt: skip
"""Each is a graph, its page's tokens, and for each pass the tokens that it adds to each sequence."""

MIXED = [
    Sampling(),
    Sampling(temperature=1, seed=1),
    Sampling(temperature=0.7, top_k=5, seed=2),
    Sampling(temperature=1.5, top_p=0.6, seed=3),
    Sampling(temperature=2, top_k=40, top_p=0.9, seed=-(2**70)),
    Sampling(presence_penalty=0.5, frequency_penalty=0.7, repetition_penalty=1.3),
    Sampling(temperature=0.5, top_k=3, seed=4, frequency_penalty=-0.4, repetition_penalty=0.8),
    Sampling(temperature=1e-5, top_p=1e-9, seed=5),
    Sampling(temperature=1e300, top_k=10**9, seed=6),
]


def logits_of(vocabulary, seed=0):
    return 3 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(seed))


def draws_match_pytorch(vocabulary, device, helpers):
    logits = logits_of(vocabulary)
    prompt = logits.topk(4).indices[::2].tolist()
    kernel, eager = SamplerRig(MIXED, vocabulary, device, helpers, prompt), SamplerRig(MIXED, vocabulary, prompt=prompt)
    for step in range(6):
        assert kernel.draw(logits - 4 * step) == eager.draw(logits - 4 * step), f"step {step}"


def draws_follow_the_prefix_tree(vocabulary, device, helpers):
    choices = [(first, second, vocabulary - 1) for first in range(0, 200, 3) for second in (0, first + 1)]
    tree = PrefixTree.of(choices)
    kernel, eager = SamplerRig(MIXED, vocabulary, device, helpers, tree=tree), SamplerRig(MIXED, vocabulary, tree=tree)
    steps = [kernel.draw(logits_of(vocabulary, step)) for step in range(3)]
    assert set(zip(*steps, strict=True)) <= set(choices)
    assert steps == [eager.draw(logits_of(vocabulary, step)) for step in range(3)]
    # A request that has ended may be in one more step, whose token is fed to the model.
    assert all(0 <= token < vocabulary for token in kernel.draw(logits_of(vocabulary)))


def a_logit_that_is_not_finite_fails_only_its_row(vocabulary, device, helpers):
    logits = logits_of(vocabulary).repeat(4, 1)
    logits[0, -1], logits[1, 0], logits[3, 7] = torch.nan, torch.inf, -torch.inf
    rig = SamplerRig([Sampling(), MIXED[4], Sampling(), MIXED[5]], vocabulary, device, helpers)
    assert rig.draw(logits) == [-1, -1, int(logits[2].argmax()), -1]
    assert rig.draw(logits[2], chosen=-1) == [-1] * 4


def ties_go_to_the_first_and_top_k_keeps_them_all(vocabulary, device, helpers):
    logits, tied = torch.full((vocabulary,), -9.0), [5, 133, vocabulary - 1]
    logits[tied] = -2.0
    samplings = [Sampling(), *(Sampling(temperature=9, top_k=2, seed=seed) for seed in range(20))]
    greedy, *drawn = SamplerRig(samplings, vocabulary, device, helpers).draw(logits)
    assert (greedy, sorted(set(drawn))) == (5, tied)


def top_k_and_top_p_cut_between_neighbouring_floats(vocabulary, device, helpers):
    logits, best = torch.full((vocabulary,), -99.0), [77, vocabulary - 1, 0, 130, 31]
    logits[best] = 1 - torch.arange(5) * 2.0**-24
    for settings, kept in (({"top_k": 3}, 3), ({"top_p": 0.55}, 3), ({"top_k": 4, "top_p": 0.45}, 2)):
        samplings = [Sampling(temperature=1, seed=seed, **settings) for seed in range(30)]
        assert set(SamplerRig(samplings, vocabulary, device, helpers).draw(logits)) == set(best[:kept]), settings


def min_p_keeps_what_transformers_does_after_a_bias_a_penalty_and_choices(vocabulary, device, helpers):
    from transformers import MinPLogitsWarper

    logits, allowed = torch.linspace(0, 0.5, vocabulary), [3, 4, 5, 6, 7]
    settings = {"temperature": 2, "min_p": 0.4, "repetition_penalty": 4, "logit_bias": {3: 4, 4: 1.5, 6: -1, 9: 50}}
    samplings, tree = [Sampling(seed=seed, **settings) for seed in range(60)], PrefixTree.of([[it] for it in allowed])
    scores = logits[allowed] + torch.tensor([4, 1.5, 0, -1, 0])
    scores[0] /= 4
    kept = MinPLogitsWarper(0.4)(None, scores[None] / 2)[0].isfinite().tolist()
    rig = SamplerRig(samplings, vocabulary, device, helpers, prompt=[3], tree=tree)
    assert set(rig.draw(logits)) == {token for token, keeps in zip(allowed, kept, strict=True) if keeps} == {3, 4, 5, 7}
    logits[0] = torch.inf
    assert set(SamplerRig(samplings[:1], vocabulary, device, helpers).draw(logits)) == {-1}


SAMPLER_CHECKS = [
    min_p_keeps_what_transformers_does_after_a_bias_a_penalty_and_choices,
    top_k_and_top_p_cut_between_neighbouring_floats,
    draws_match_pytorch,
    draws_follow_the_prefix_tree,
    a_logit_that_is_not_finite_fails_only_its_row,
    ties_go_to_the_first_and_top_k_keeps_them_all,
]

DISTRIBUTIONS = [
    Sampling(temperature=1),
    Sampling(temperature=2.5),
    Sampling(temperature=2, top_k=7),
    Sampling(temperature=1.5, top_p=0.8),
    Sampling(temperature=3, top_k=30, top_p=0.5),
]


def probabilities(logits, sampling):
    """By the textbook, in float64."""
    values, order = (logits.double() / sampling.temperature).sort(descending=True)
    kept = values[: sampling.top_k or None].softmax(-1)
    if sampling.top_p < 1:
        kept = kept[kept.cumsum(0) - kept < sampling.top_p]
    return torch.zeros_like(values).index_put_((order[: len(kept)],), kept / kept.sum())


def assert_distributed(tokens, chances):
    """Pearson's test at a level of 1 in 10,000, with rare tokens pooled until ten draws are expected of a class."""
    assert all(chances[token] > 0 for token in set(tokens))
    counts = torch.bincount(torch.tensor(tokens), minlength=len(chances)).double()
    seen, expected = Counter(), Counter()
    order = chances.argsort(descending=True)[: int((chances > 0).sum())]
    number, left = 0, float(len(tokens))
    for count, chance in zip(counts[order].tolist(), chances[order].tolist(), strict=True):
        number += expected[number] >= 10 and left >= 10
        seen[number] += count
        expected[number] += chance * len(tokens)
        left -= chance * len(tokens)
    statistic = sum((seen[n] - expected[n]) ** 2 / expected[n] for n in expected)
    assert number > 0
    assert torch.special.gammaincc(torch.tensor(number / 2), torch.tensor(statistic / 2)) > 1e-4, (statistic, number)


def assert_draws_are_distributed(sampling, vocabulary, device, helpers, seeds, steps):
    logits = logits_of(vocabulary)
    rig = SamplerRig([replace(sampling, seed=seed) for seed in range(seeds)], vocabulary, device, helpers)
    assert_distributed([token for _ in range(steps) for token in rig.draw(logits)], probabilities(logits, sampling))
