"""The text models of further multimodal checkpoints in the real vLLM. transformers saves each, without its towers."""

import json
import runpy
from unittest.mock import patch

import pytest
import torch

from adamk.artifact.engines import FURTHER_WRAPPERS
from adamk.checkpoint import open_checkpoint
from adamk.spec import ModelSpec
from tests.vllm_engine.samples import NEEDS_VLLM, ROOT, assert_taken, build, in_own_type, log_probabilities, run_jobs

pytestmark = NEEDS_VLLM

PROMPT, TOKENS = [5, 6, 7, 8, 9, 10], 8
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_SIZES = ("hidden_size", "intermediate_size", "num_", "vocab_size")
CASES = {kind: (kind, {}) for kind in FURTHER_WRAPPERS} | {
    "glm4v": ("glm4v", {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}),  # vLLM assumes the published half.
    "qwen2_5_vl as published": ("qwen2_5_vl", {}),
    "llava as published": ("llava", {}),
    "qwen3_vl with YaRN": ("qwen3_vl", _YARN),
    "qwen2_5_vl with YaRN": ("qwen2_5_vl", _YARN | {"original_max_position_embeddings": 4096}),
}
"""Each has a type, and settings of its rope."""
TAKEN = [case for case in CASES if case != "qwen2_5_vl with YaRN"]


@pytest.fixture(scope="module")
def models():
    script, found = runpy.run_path(str(ROOT / "scripts" / "try_models.py")), {}
    for case, (kind, rope) in CASES.items():
        config = script["tiny_config"](kind)
        config.text_config.rope_parameters |= rope
        if kind == "glm4v":  # Checkpoints say so, and only vLLM reads it.
            config.text_config.attention_bias = True
        if kind == "gemma4_unified":
            config = type(config)(**config.to_dict() | {"vision_config": {}})
        with torch.random.fork_rng(devices=[]):
            found[case] = script["tiny_model"](kind, config)
        for weight in found[case].parameters():
            weight.data = weight.data.bfloat16().float()
    return found


def save(model, folder):
    """vLLM wants some parts for images even if it takes none."""
    every, wanted = model.state_dict(), "embed_" if model.config.model_type == "gemma4_unified" else "image_newline"
    tensors = {name: torch.zeros(it.shape) for name, it in every.items() if wanted in name}
    tensors |= {name: it for name, it in every.items() if not it.is_meta}
    model.save_pretrained(folder, state_dict=tensors)
    (file := folder / "config.json").write_text(file.read_text().replace('"float32"', '"bfloat16"'))
    return folder


def as_published(file):
    """With an older transformers' keys: Qwen's text model has no level of its own, and LLaVA's leaves defaults out."""
    config = json.loads(file.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    if config["model_type"] == "llava":
        config["text_config"] = {key: it for key, it in text.items() if key == "model_type" or key.startswith(_SIZES)}
    else:
        del text["layer_types"]
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config = text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "sliding_window": 32768}
    file.write_text(json.dumps(config))


@pytest.fixture(scope="module")
def results(environment, models, tmp_path_factory):
    jobs = {}
    for case, model in models.items():
        folder = save(model, tmp_path_factory.mktemp("multimodal") / "checkpoint")
        if case.endswith("as published"):
            as_published(folder / "config.json")
        jobs[case] = build(folder, dict(open_checkpoint(ModelSpec("tiny", str(folder))).config), sizes=(1,))
        jobs[case] |= {"options": {"dtype": "float32"}, "prompts": [PROMPT], "tokens": [TOKENS]}
        jobs[f"{case} in bf16"] = in_own_type(jobs[case]) | {
            "rope_to": model.config.text_config.max_position_embeddings
        }
    return run_jobs(tmp_path_factory.mktemp("jobs"), jobs)


@pytest.mark.parametrize("case", TAKEN)
def test_it_gives_the_tokens_of_transformers(results, models, case):
    result, model = results[case], models[case]
    assert (result["report"]["declined"], result["report"]["kernel_steps"]) == (None, TOKENS - 1)

    def text_model(tokens):
        """Cohere's wrapper in transformers leaves out a scale that its text model and vLLM apply."""
        with patch.object(type(model.base_model), "device", torch.device("cpu")):  # It would be the tower's.
            output = model(input_ids=tokens, use_cache=False)
        output.logits *= getattr(model.config.text_config, "logit_scale", 1)
        return output

    expected = log_probabilities(text_model, PROMPT, result["tokens"][0])
    torch.testing.assert_close(torch.tensor(result["logprobs"][0]), expected, atol=1e-3, rtol=0)
    assert_taken(results[f"{case} in bf16"])


def test_a_rope_that_is_another_in_vllm_is_declined(results):
    """For Qwen2.5-VL, vLLM blends YaRN's frequencies as if the model had been trained on four times its context."""
    assert "rope turns by other angles" in results["qwen2_5_vl with YaRN"]["report"]["declined"]
