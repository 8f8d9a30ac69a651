"""From `adamk.build` for two cards to `verify` and the service. The same checks run on CPUs and on GPUs."""

import json

import adamk
from adamk.cli.main import main
from adamk.runtime.serving.api import Sampling
from tests.models import FAMILIES, MIXTURES, save_tiny
from tests.serving.clients import serving

CONFIGS = {"qwen3": FAMILIES["qwen3"] | {"vocab_size": 204}, "mixtral": MIXTURES["mixtral"]}


def build(folder, family, *overrides):
    source = save_tiny(folder / "checkpoint", CONFIGS[family])
    words = ("gpu.count=2", "batch.max_context=80", "slo={ttft_ms: 1e5, prompt_tokens: 8, output_tokens: 2}")
    return adamk.build(f"model.source={source}", *words, *overrides, out=folder).artifact


def check_verify(artifact, device, capsys):
    code = main(["verify", str(artifact.path), "--device", device, "--json"])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    result = json.loads(printed.out)
    assert result["logits"]["passed"] and result["logits"]["steps"] == 64
    assert result["requests"]["prompt_tokens"] == 8


def check_service(artifact, device):
    prompts, sampling = [[5, 6, 7], list(range(40))], Sampling(temperature=1, seed=3)
    with serving(artifact, None, device, prefix_reuse=False) as client:
        first, again = (client.generate(prompts, 12, sampling=sampling) for _ in range(2))
    assert first == again and all(len(set(tokens)) > 2 for tokens in first)
    assert not client.failures
