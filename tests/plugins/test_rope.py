"""The check of vLLM's table of sines and cosines against the artifact's frequencies."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.errors import InputError
from adamk.runtime.plugins.vllm.checks import check_rope
from tests.capture.harness import capture_config
from tests.models import FAMILIES

BASE, PAIRS = 1e6, 16
FREQUENCIES = 1 / BASE ** (torch.arange(PAIRS) / PAIRS)


@pytest.fixture(scope="module")
def graph():
    return capture_config(FAMILIES["qwen3"] | {"head_dim": 2 * PAIRS, "rope_theta": BASE}).graph


def table_of(frequencies, positions, scale=1.0):
    angles = torch.arange(positions)[:, None] * frequencies
    return (scale * torch.cat((angles.cos(), angles.sin()), -1)).bfloat16()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(longest=st.integers(1, 2**18), scale=st.floats(0.5, 2))
def test_rounding_passes_at_any_length_beside_any_other_table(graph, longest, scale):
    other = table_of(FREQUENCIES[1:], longest)
    check_rope([other, table_of(FREQUENCIES, longest, scale)], graph, longest)
    with pytest.raises(InputError, match="other angles"):
        check_rope([other, table_of(FREQUENCIES, longest - 1)], graph, longest)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(pair=st.integers(0, PAIRS - 1), factor=st.floats(0.25, 0.8) | st.floats(1.25, 4))
def test_one_wrong_frequency_is_found_in_a_context_where_it_matters(graph, pair, factor):
    frequencies = FREQUENCIES.clone()
    frequencies[pair] *= factor
    table = table_of(frequencies, 2**16)
    with pytest.raises(InputError, match="Within 65,536 tokens"):
        check_rope([table], graph, 2**16)
    check_rope([table], graph, 1 + int(0.005 / FREQUENCIES[pair]))
