"""On one machine the CPU engine gives transformers' bits, not merely close values."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from adamk.capture import capture
from adamk.cli.main import main
from adamk.errors import UnavailableError
from adamk.runtime import load
from adamk.runtime.weights.sources import find_weights
from tests.checkpoint.samples import read
from tests.models import FAMILIES, save_tiny
from tests.runtime.samples import write_artifact

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def artifact_of(folder, checkpoint):
    return write_artifact(folder, checkpoint, capture(checkpoint.config, checkpoint.dtype), max_context=128)


@pytest.mark.parametrize("family", ["llama2", "llama-biased", "qwen3-yarn"])
def test_logits_are_transformers_own_bit_for_bit(tmp_path, family):
    folder = save_tiny(tmp_path / "model", FAMILIES[family], max_shard_size="60KB")
    prompt = list(range(3, 22))
    theirs = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=30, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    new = theirs.sequences[0, len(prompt) :].tolist()
    engine = load(artifact_of(tmp_path, read(folder)), device="cpu")
    assert engine.generate(prompt, 30, ignore_eos=True).token_ids == new
    assert torch.equal(engine.teacher_force(prompt, new[:-1]), torch.cat(theirs.logits[1:]))


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    try:
        artifact = artifact_of(tmp_path_factory.mktemp("smollm2"), read(SMOLLM2))
        folder = find_weights(artifact, None).folder.path
    except UnavailableError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")
    return artifact, AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("prompt", "chat", "count", "reason"),
    [
        ("Once upon a time, in a village by the sea,", False, 64, "length"),
        ("聪明的小猫 🙂 说", False, 16, "length"),
        ("What is the capital of France?", True, 64, "stop"),
    ],
)
def test_run_prints_what_transformers_prints_for_smollm2(smollm2, capsys, prompt, chat, count, reason):
    artifact, tokenizer, model = smollm2
    if chat:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    new = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs.input_ids.shape[1] :].tolist()
    text = tokenizer.decode(new, skip_special_tokens=True)
    assert (len(new) == count) == (reason == "length")

    words = ["run", str(artifact.path), "--device", "cpu", "--prompt", prompt, "--max-tokens", str(count)]
    assert main([*words, *["--chat", "--json"] * chat]) == 0
    out = capsys.readouterr().out
    printed = {"token_ids": new, "text": text, "finish_reason": reason, "steps": len(new) - 1}
    assert json.loads(out) == printed if chat else out == text + "\n"
