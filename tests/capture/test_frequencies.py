import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from adamk.capture.frequencies import float32, ropes_of
from adamk.capture.rope import TOLERANCE

FACTORS = st.floats(1, 64)
CONTEXTS = st.integers(64, 65536)
SCALINGS = st.one_of(
    st.just({"rope_type": "default"}),
    st.fixed_dictionaries({"rope_type": st.just("linear"), "factor": FACTORS}),
    st.fixed_dictionaries(
        {"rope_type": st.just("proportional")}, optional={"factor": FACTORS, "partial_rotary_factor": st.floats(0.2, 1)}
    ),
    st.fixed_dictionaries({
        "rope_type": st.just("llama3"), "factor": FACTORS, "original_max_position_embeddings": CONTEXTS,
        "low_freq_factor": st.floats(0.5, 2), "high_freq_factor": st.floats(4, 8),
    }),
    st.fixed_dictionaries(
        {"rope_type": st.just("yarn"), "factor": FACTORS, "original_max_position_embeddings": CONTEXTS},
        optional={
            "attention_factor": st.floats(0.5, 2), "beta_fast": st.floats(8, 64), "beta_slow": st.floats(1, 4),
            "mscale": st.floats(0.5, 2), "mscale_all_dim": st.floats(0.5, 2), "truncate": st.booleans(),
        },
    ),
)  # fmt: skip


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(SCALINGS, st.floats(1e3, 1e8), st.integers(1, 16))
def test_frequencies_are_transformers_own(scaling, theta, sixteenths):
    head_dim = 16 * sixteenths
    parameters = scaling | {"rope_theta": theta}
    config = LlamaConfig(head_dim=head_dim, max_position_embeddings=131072, rope_parameters=parameters)
    module = LlamaRotaryEmbedding(config)
    (rope,) = ropes_of(config, 64)
    frequencies, scale = rope.turns(head_dim)
    # Unblended, they differ only by the last bit of pow and the rounding of two divisions.
    tolerance = TOLERANCE if scaling["rope_type"] in ("llama3", "yarn") else 3 * 2**-23
    torch.testing.assert_close(torch.tensor(frequencies), module.inv_freq, rtol=tolerance, atol=0)
    assert scale == pytest.approx(module.attention_scaling, rel=2**-23)
    assert all(value == float32(value) for value in (*frequencies, scale))
