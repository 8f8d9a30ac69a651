"""Further types of model in the real vLLM, each with transformers' default settings and small sizes."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from adamk.artifact.engines import RELATIVES
from tests.models import save_tiny
from tests.plugins.samples import rounded_model
from tests.vllm_engine.samples import CONTEXT, NEEDS_VLLM, assert_taken, build, in_own_type, log_probabilities, run_jobs

pytestmark = NEEDS_VLLM

PROMPT, WINDOW = [5, 6, 7, 8, 9, 10], 8
_SIZES = {
    "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 4, "vocab_size": 203, "num_experts": 8,
    "n_routed_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2,
    "pad_token_id": 0,
}  # fmt: skip

_PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
}
"""Settings that checkpoints have and vLLM reads, but transformers' defaults lack."""


def config_of(kind):
    default = vars(CONFIG_MAPPING[kind]())
    window = {"sliding_window": CONTEXT if kind == "cohere2" else WINDOW} if default.get("sliding_window") else {}
    sizes = {key: _SIZES[key] for key in _SIZES if key in default}
    return {"model_type": kind, "dtype": "bfloat16"} | sizes | window | _PUBLISHED.get(kind, {})


@pytest.fixture(scope="module")
def results(environment, tmp_path_factory):
    jobs = {}
    configs = {kind: config_of(kind) for kind in RELATIVES}
    for kind, config in (configs | {"past a window": configs["cohere2"] | {"sliding_window": WINDOW}}).items():
        jobs[kind] = build(save_tiny(tmp_path_factory.mktemp(kind) / "checkpoint", config), config, sizes=(1,))
        jobs[kind] |= {"options": {"dtype": "float32"}, "prompts": [PROMPT], "tokens": [WINDOW]}
        jobs[kind]["rope_to"] = CONFIG_MAPPING[config["model_type"]]().max_position_embeddings
        jobs[f"{kind} in bf16"] = in_own_type(jobs[kind]) | ({"strict": True} if kind in RELATIVES else {})
    return run_jobs(tmp_path_factory.mktemp("jobs"), jobs)


@pytest.mark.parametrize("kind", RELATIVES)
def test_it_gives_the_tokens_of_transformers(results, kind):
    result, model = results[kind], rounded_model(config_of(kind), torch.bfloat16)
    assert (result["report"]["declined"], result["report"]["kernel_steps"]) == (None, WINDOW - 1)
    expected = log_probabilities(model, PROMPT, result["tokens"][0])
    torch.testing.assert_close(torch.tensor(result["logprobs"][0]), expected, atol=1e-3, rtol=0)
    assert_taken(results[f"{kind} in bf16"])


def test_a_window_that_is_longer_in_vllm_is_declined_by_its_length(results):
    report = results["past a window"]["report"]
    assert "Layer 0 sees up to 9 tokens in vLLM, and 8 in the artifact" in report["declined"]
