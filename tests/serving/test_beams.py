"""Beam search on the CPU: its contract by each route, and transformers' results."""

from collections import defaultdict
from random import Random

import pytest
import torch
from transformers import StoppingCriteria

import adamk
from adamk.capture import capture
from adamk.runtime.serving import service
from adamk.scheduling.loop import EngineLoop
from adamk.spec import SpeculationSpec
from tests.checkpoint.samples import read
from tests.models import FAMILIES, save_tiny, tiny_model
from tests.runtime.samples import preset, write_artifact
from tests.serving import beam_contract, contract
from tests.serving.beam_contract import GRID
from tests.serving.clients import serving

BUILDS = {
    "plain kernels": (1, {}),
    "trees and wide passes": (2, {"beam_width": 80, "speculation": SpeculationSpec("lookup")}),
}
"""How many steps are in flight, and what the artifact is built with."""
END = 5


@pytest.fixture(scope="module", params=BUILDS)
def built(request, artifact, tmp_path_factory):
    (depth, options), shape = BUILDS[request.param], (contract.BATCH_SIZES, contract.CONTEXT)
    folder, checkpoint = tmp_path_factory.mktemp("beams"), preset(eos_token_id=[0, 2])
    return depth, write_artifact(folder, checkpoint, artifact.graph, *shape, **options)


@pytest.mark.parametrize("check", beam_contract.CHECKS)
def test_contract(check, built, weights, reference, monkeypatch):
    def loop(scheduler, executor, deliver):
        executor.depth = built[0]
        return EngineLoop(scheduler, executor, deliver)

    monkeypatch.setattr(service, "EngineLoop", loop)
    check(
        lambda poisoned=None, **options: serving(built[1], contract.with_poison(weights, poisoned), **options),
        reference,
    )


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """An engine, and the same model in transformers."""
    config, folder = FAMILIES["qwen3"] | {"eos_token_id": END}, tmp_path_factory.mktemp("qwen3")
    checkpoint, model = read(save_tiny(folder / "model", config)), tiny_model(config)
    artifact = write_artifact(folder, checkpoint, capture(checkpoint.config, "bf16"), (1,), 64, beam_width=256)
    return adamk.load(artifact, model.state_dict(), "cpu"), model


def assert_as_transformers(pair, prompt, width, tokens, choices=None, penalty=0.0):
    engine, model = pair
    restricted = {}
    if choices:
        paths = [[*it, END] if any(other[: len(it)] == it != other for other in choices) else it for it in choices]

        following = defaultdict(set)
        for path in paths:
            for at, token in enumerate(path):
                following[*path[:at]].add(token)

        def allowed(_, text):
            return sorted(following[*text[len(prompt) :].tolist()]) or [END]

        class AtAnItemsEnd(StoppingCriteria):
            def __call__(self, texts, scores, **_):
                return torch.tensor([not following[*text[len(prompt) :]] for text in texts.tolist()])

        restricted = {"prefix_allowed_tokens_fn": allowed, "stopping_criteria": [AtAnItemsEnd()]}
    theirs = model.generate(
        torch.tensor([prompt]), do_sample=False, num_beams=width, num_return_sequences=width, max_new_tokens=tokens,
        length_penalty=penalty, early_stopping="never", pad_token_id=END, output_scores=True,
        return_dict_in_generate=True, **restricted,
    )  # fmt: skip
    ours = engine.beam_search(prompt, width, choices=choices, max_tokens=tokens, length_penalty=penalty)
    texts = [[token for token in text if token != END] for text in theirs.sequences[:, len(prompt) :].tolist()]
    assert [item.token_ids for item in ours] == texts
    assert [item.score for item in ours] == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-4)
    return ours


@pytest.mark.parametrize("width", [2, 20, 256])
def test_a_catalogue_is_ranked_as_by_transformers(pair, width):
    assert_as_transformers(pair, contract.prompt_of(15), width, 3, GRID)


@pytest.mark.parametrize("seed", range(6))
def test_items_of_any_lengths_are_ranked_as_by_transformers(pair, seed):
    random = Random(seed)
    choices = [random.choices(range(10, 14 + 3 * seed), k=random.randint(1, 5)) for _ in range(40)]
    assert_as_transformers(pair, contract.prompt_of(random.randint(1, 33)), random.randint(2, 9), 6, choices)


@pytest.mark.parametrize("penalty", [0.0, 0.6])
def test_free_text_is_ranked_as_by_transformers(pair, penalty):
    """The prompt is one after which the end token is likely."""
    prompts = torch.tensor([contract.prompt_of(12, seed) for seed in range(100)])
    prompt = prompts[pair[1](prompts).logits[:, -1].log_softmax(-1)[:, END].argmax()].tolist()
    ours = assert_as_transformers(pair, prompt, 6, 7, penalty=penalty)
    assert {item.finish_reason for item in ours} == {"stop", "length"}
