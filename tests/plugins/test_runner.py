"""The host's work that the vLLM plugin leaves out of a step, under the stand-in."""

from math import inf, nan
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.runtime.plugins.vllm.runner import GreedyShortcut
from tests import vllm_stand_in
from tests.plugins.samples import engine


@pytest.mark.parametrize(
    ("rows", "copies_lengths", "built"),
    [(1, False, 0), (3, False, 0), (2, False, 2), (1, True, 2)],
    ids=["the kernel's graph", "a padded one", "the engine's graph", "metadata with buffers of its own"],
)
def test_metadata_is_built_only_for_a_graph_that_reads_it(sample, rows, copies_lengths, built):
    texts = {row: [5 + row] * 15 + [6, 7, 8] for row in range(rows)}
    with engine(sample, lambda config: setattr(config, "copies_lengths", copies_lengths)) as runner:
        runner.step({row: text[:-2] for row, text in texts.items()})
        before = runner.state.built
        runner.step({row: text[-2:-1] for row, text in texts.items()})
        logits = runner.step({row: text[-1:] for row, text in texts.items()})
    torch.testing.assert_close(logits, torch.stack(list(map(sample.logits, texts.values()))), atol=1e-4, rtol=0)
    assert runner.state.built - before == built


GREEDY = {"temperature": 0.0, "penalty": False, "logprobs": False}


class Sampler:
    def __init__(self):
        self.needs_logits_processing, self.logprobs = np.zeros(4, bool), np.zeros(4, bool)
        self.trace_replay_state, self.return_sampling_mask = None, False

    def add_request(self, seat, parameters):
        self.needs_logits_processing[seat], self.logprobs[seat] = parameters.penalty, parameters.logprobs

    def get_logprobs_dims(self, seats):
        return (0, 0) if self.logprobs[seats].any() else None

    def __call__(self, logits, batch):
        return "vLLM's"


def batch_of(seats, computed=9, scheduled=1, prompt=8):
    lengths = {"num_computed_tokens_np": computed, "num_scheduled_tokens": scheduled, "prefill_len_np": prompt}
    each = {name: np.full(len(seats), value) for name, value in lengths.items()}
    return Bag(idx_mapping_np=np.array(seats), num_reqs=len(seats), has_prefill=computed < prompt, **each)


def shortcut_of(sampler):
    with vllm_stand_in.stand_in():
        shortcut = GreedyShortcut(sampler, 4, torch.device("cpu"))
    shortcut.warming_up = False
    for seat in range(4):
        shortcut.add_request(seat, Bag(**GREEDY))
    return shortcut


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.lists(st.sampled_from([-inf, -1.0, 0.5, 2.0, inf, nan]), min_size=5, max_size=5), min_size=1, max_size=4
    )
)
def test_a_greedy_row_gets_its_first_largest_logit_and_a_nan_is_counted(rows):
    found = shortcut_of(Sampler())(torch.tensor(rows), batch_of(range(len(rows))))
    counts = found.num_nans.numpy().tolist()
    assert counts == [int(np.isnan(row).any()) for row in rows] and {type(it) for it in counts} == {int}
    for row, (token,), failed in zip(rows, found.sampled_token_ids.tolist(), counts, strict=True):
        assert 0 <= token < 5 if failed else token == row.index(max(row))
    assert (found.num_sampled.tolist(), found.num_rejected.tolist()) == ([1] * len(rows), [0] * len(rows))


@pytest.mark.parametrize("setting", GREEDY)
def test_one_request_that_needs_the_sampler_takes_its_batch_there(setting):
    shortcut, logits = shortcut_of(Sampler()), torch.eye(2)
    shortcut.add_request(2, Bag(**GREEDY | {setting: 1}))
    assert shortcut(logits, batch_of([0, 2])) == "vLLM's"
    assert shortcut(logits, batch_of([0, 3])).sampled_token_ids.tolist() == [[0], [1]]
    shortcut.add_request(2, Bag(**GREEDY))
    assert shortcut(logits, batch_of([0, 2])).sampled_token_ids.tolist() == [[0], [1]]


def test_a_prompt_gets_a_token_only_at_its_end():
    shortcut = shortcut_of(Sampler())
    assert shortcut(torch.eye(1), batch_of([0], computed=0, scheduled=7)) == "vLLM's"
    assert shortcut(torch.eye(1), batch_of([0], computed=7, scheduled=1)).num_sampled.tolist() == [1]


@pytest.mark.parametrize("setting", ["trace_replay_state", "return_sampling_mask"])
def test_an_engine_that_records_its_sampling_keeps_its_sampler(setting):
    setattr(sampler := Sampler(), setting, True)
    assert shortcut_of(sampler)(torch.eye(1), batch_of([0])) == "vLLM's"


def test_warm_ups_compile_the_samplers_kernels(sample):
    with engine(sample) as runner:
        shortcut, _ = runner.state.custom_sampler(sampler := Sampler())
        shortcut.add_request(0, Bag(**GREEDY))
        assert shortcut(torch.eye(1), batch_of([0])) == "vLLM's"
        runner.step({"a": [5, 6]})
        assert shortcut(torch.eye(1), batch_of([0])) != "vLLM's" and shortcut.logprobs is sampler.logprobs
        runner.replace_cache(20)
        assert shortcut(torch.eye(1), batch_of([0])) == "vLLM's"


@pytest.mark.parametrize("setting", ["speculative_config", "watermark_config"])
def test_drafts_and_watermarks_keep_their_samplers(sample, setting):
    with engine(sample) as runner:
        setattr(runner.config, setting, Bag(method="ngram"))
        assert runner.state.custom_sampler(Sampler()) is None
