"""Drafts and short prompts as rows of one step, under the stand-in for vLLM."""

from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace as Bag

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adamk.runtime.plugins import delegate
from adamk.runtime.plugins.pool import chains_of
from adamk.runtime.plugins.vllm import adapter
from adamk.spec import SpeculationSpec
from tests.config.test_properties import examples
from tests.plugins.packed_copies import reading_copies
from tests.plugins.samples import build, engine, plugin_of


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Its kernels for chains take 6 and 24 rows."""
    return build(tmp_path_factory.mktemp("chains"), speculation=SpeculationSpec("lookup", tokens=5))


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    """It has only a chain kernel."""
    return build(tmp_path_factory.mktemp("default"), chain_rows=16)


def with_drafts(config):
    config.speculative_config = Bag(method="ngram", num_speculative_tokens=2)


@examples(100)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 16), st.integers(0, 99)), min_size=1, max_size=4),
    idle=st.integers(0, 64),
)
def test_each_row_sees_the_earlier_rows_of_its_sequence(sequences, idle):
    counts = [count for count, _ in sequences]
    rows = max(min(sum(counts) + idle, 64), 1)
    lengths = torch.tensor([count and count + cached for count, cached in sequences], dtype=torch.int32)
    tables = torch.arange(len(counts), dtype=torch.int32)[:, None]
    step = chains_of(torch.zeros(rows), torch.tensor([*accumulate(counts)]), lengths, tables, tables + 9)
    expected = []
    for index, (count, cached) in enumerate(sequences):
        first = len(expected)
        for at in range(count):
            expected.append(
                (cached + at + 1, cached + at, sum(1 << first + row for row in range(at)), index, index + 9)
            )
    parts = step.lengths, step.tree.slots, step.tree.ancestors, step.key_tables[:, 0], step.value_tables[:, 0]
    found = list(zip(*(part.tolist() for part in parts), strict=True))
    assert found[: len(expected)] == expected and all(row[:3] == (0, 0, 0) for row in found[len(expected) :])


def test_one_chain_can_fill_the_mask():
    one = torch.tensor([64], dtype=torch.int32)
    assert chains_of(torch.zeros(64), one, one, one[None], one[None]).tree.ancestors[-1] == 2**63 - 1


def test_a_warm_up_may_have_lengths_below_its_drafts():
    lengths, starts = torch.tensor([1, 1], dtype=torch.int32), torch.tensor([0, 3, 6], dtype=torch.int32)
    metadata = Bag(seq_lens=lengths, block_table=lengths.new_zeros((2, 1)), query_start_loc=starts)
    assert adapter.step_of(torch.zeros(6), metadata, chains=True).lengths.tolist() == [1, 2, 3] * 2


def test_short_prompts_run_on_the_kernel_beside_decoding_rows(sample):
    texts = {}
    with engine(sample) as runner:
        plugin = plugin_of(runner)
        for batch, on_kernel in (
            ({"a": [5, 6, 7]}, True),
            ({"b": list(range(30)), "a": [8]}, False),
            ({"a": [9], "c": list(range(40, 59)), "b": [3]}, True),  # c crosses a page's edge
            ({"a": [1], "b": [2, 3, 4], "c": [3]}, True),  # so does b's next chunk
            ({"a": [1], "b": [2], "c": [3]}, True),
        ):
            before = plugin.share.kernel_steps
            for (request, tokens), logits in zip(batch.items(), runner.step(batch), strict=True):
                texts[request] = texts.get(request, []) + tokens
                torch.testing.assert_close(logits, sample.logits(texts[request]), atol=1e-4, rtol=0)
            assert plugin.share.kernel_steps - before == on_kernel
    assert plugin.report()["chain_sizes"] == [6, 24]


def test_replayed_graphs_verify_drafts_and_write_over_rejected_ones(sample):
    texts = {"a": [5] * 14, "b": list(range(30)), "c": [7, 8]}
    with engine(sample, with_drafts, ADAMK_STRICT="1") as runner:
        runner.step(texts)
        before = plugin_of(runner).share
        for turn, requests in enumerate(("abc", "ca", "b", "cba")):
            batch = {request: [10 + turn, 20 + row, 30 if row else -1] for row, request in enumerate(requests)}
            for row, (request, logits) in enumerate(zip(batch, runner.step(batch).split(3), strict=True)):
                kept = 1 + (row + turn) % (3 if row else 2)
                for token, found in zip(batch[request][:kept], logits, strict=False):
                    texts[request] = [*texts[request], token]
                    torch.testing.assert_close(found, sample.logits(texts[request]), atol=1e-4, rtol=0)
                runner.cached[request] = len(texts[request])
        after = plugin_of(runner).share
    assert (after.kernel_steps - before.kernel_steps, after.engine_steps) == (4, before.engine_steps)


def test_the_chain_kernel_takes_short_prompts_until_its_packed_copies_are_left(default):
    name, texts = "model.layers.1.mlp.down_proj.weight", {}

    def on_kernel(batch, sample=default):
        before = plugin.share.kernel_steps
        for (request, tokens), logits in zip(batch.items(), runner.step(batch), strict=True):
            texts[request] = texts.get(request, []) + tokens
            torch.testing.assert_close(logits, sample.logits(texts[request]), atol=1e-4, rtol=0)
        return plugin.share.kernel_steps > before

    with reading_copies(), engine(default, ADAMK_STRICT="1") as runner:
        plugin = plugin_of(runner)
        compared = len(plugin.comparisons)
        assert on_kernel({"a": [5, 6, 7]}) and on_kernel({"a": [8], "b": list(range(15))})
        assert not on_kernel({"a": [9], "c": list(range(16))})
        assert (plugin.report()["chain_sizes"], len(plugin.comparisons)) == ([16], compared)
        runner.model.get_parameter(name).data.neg_()
        written = replace(default, weights=default.weights | {name: -default.weights[name]})
        assert not on_kernel({"d": [5, 6, 7], "a": [1]}, written) and on_kernel({"d": [8]}, written)
        runner.replace_cache(20)
        assert not on_kernel({"e": [1, 2]}, written) and plugin.report()["chain_sizes"] == []


def test_no_graph_holds_the_chain_kernel(default, monkeypatch):
    with engine(default, with_drafts) as runner:
        assert "speculation.draft=lookup" in plugin_of(runner).declined
    with engine(default) as runner:
        plugin = plugin_of(runner)
        assert plugin.compiled(3, chains=True)
        monkeypatch.setattr(delegate, "capturing", lambda _: True)
        assert plugin.compiled(4) and not plugin.compiled(3, chains=True)


def test_chains_that_differ_from_the_engines_are_declined(sample, monkeypatch):
    right = adapter.pool_of
    monkeypatch.setattr(adapter, "pool_of", lambda caches: right(caches[::-1]))
    with engine(sample, with_drafts) as runner:
        assert "does not match the engine's own" in plugin_of(runner).declined
