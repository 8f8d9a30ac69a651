"""A mixture's ops in PyTorch, and a reference that follows given choices."""

from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.errors import CheckError
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import unpack
from adamk.graph.ops.expert_products import PackedStack, expert_linear, expert_sum, highest, route_to
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.eager.near_ties import followed
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.converting import quantise_packed
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.rows import Row
from tests.graphs import decoder, mixture

FORM = WeightFormat.parse("int4/g32/asym/fp16")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.data(), st.integers(1, 9), st.integers(1, 7), st.sampled_from([7, 40, 128]), st.sampled_from([0, 1, 2, 5]))
def test_grouped_products_are_each_tokens_own(data, experts, tokens, columns, at_once):
    top, generator = data.draw(st.integers(1, experts)), torch.Generator().manual_seed(tokens)
    shapes = (experts, 16, columns), (tokens, experts), (tokens, top, columns)
    matrices, scores, x = (torch.randn(shape, generator=generator) for shape in shapes)
    stack, sizes = matrices, []
    if at_once:
        packed = quantise_packed(matrices, FORM)
        matrices = unpack(packed, FORM, shapes[0], torch.float32)

        def unpacked(slabs, shape):
            sizes.append(shape[0])
            return unpack(slabs, FORM, shape, torch.float32)

        stack = PackedStack(packed, shapes[0], unpacked, at_once)
    chosen = highest(scores, top)
    route = route_to(chosen, scores, normalise=False)
    each = torch.einsum("tjoi,ti->tjo", matrices[chosen], x[:, 0]).flatten(1)
    total = torch.einsum("tjoi,tji,tj->to", matrices[chosen], x, scores.softmax(-1).gather(1, chosen))
    torch.testing.assert_close(expert_linear(x[:, 0], route, stack), each, atol=1e-4, rtol=0)
    torch.testing.assert_close(expert_sum(x.flatten(1), route, stack), total, atol=1e-4, rtol=0)
    assert max(sizes, default=0) <= at_once * 16


def test_a_sigmoid_routers_near_ties_go_by_the_slope_at_each_score():
    def follows(scores, bias):
        given = torch.tensor([[1]]), torch.ones(1, 1), torch.ones(2, 1), torch.tensor([scores]), 0, torch.tensor(bias)
        with suppress(CheckError):
            return followed(*given).tolist() == [[1]]
        return False

    assert follows([0.0, 0.0], [0.02, 0.0]) and follows([3.0, 0.0], [0.0, 0.5])
    assert not follows([0.0, 0.0], [0.1, 0.0]) and not follows([5.0, 5.0], [0.02, 0.0])


def test_the_lower_number_wins_a_tie():
    assert highest(torch.tensor([[1.0, 3.0, 1.0, 3.0, 1.0]]), 3).tolist() == [[1, 3, 0]]


@pytest.mark.parametrize(
    ("chosen", "fault"),
    [
        ([0, 1], None), ([1, 0], None), ([0, 2], None), ([0, 3], "no near-tie"), ([1, 2], "no near-tie"),
        ([0, 0], "not 2 different ones"), ([0, 5], "not 2 different ones"), ([-1, 0], "not 2 different ones"),
    ],
)  # fmt: skip
def test_only_a_near_tie_is_followed(chosen, fault):
    scores = torch.tensor([[2.0, 1.0, 0.9, 0.4, -1.0]])
    arguments = torch.tensor([chosen]), scores, torch.eye(5), scores, 7
    if fault:
        with pytest.raises(CheckError, match=f"layer 7, token 0 .*{fault}"):
            followed(*arguments)
    else:
        assert followed(*arguments).tolist() == [chosen]


def test_the_interpreter_follows_another_types_choices():
    graph, rows = mixture(decoder(), experts=32, top=4), [Row(list(range(60)), 0, range(4))]
    weights = random_weights(graph, "cpu")
    rounded, exact = (
        Interpreter(graph, {name: it.to(dtype) for name, it in weights.items()}, PagedCache(graph, 4, 16, "cpu", dtype))
        for dtype in (torch.bfloat16, torch.float32)
    )
    rounded.forward(rows)
    choices, own = rounded.expert_choices(), exact.forward(rows)
    assert (choices.shape, choices.dtype) == ((2, 60, 4), torch.int32)
    assert not torch.equal(exact.expert_choices().sort().values, choices.sort().values)
    assert not torch.equal(exact.forward(rows, choices), own)
    assert torch.equal(exact.expert_choices(), choices)
    with pytest.raises(CheckError, match="no near-tie"):
        exact.forward(rows, choices.roll(1, dims=1))
    with pytest.raises(ValueError, match=r"must be \[2, 60, 4\]"):
        exact.forward(rows, choices[:, :1])
