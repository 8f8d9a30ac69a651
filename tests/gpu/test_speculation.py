"""Tree steps and lookup on a real card."""

import os
from functools import partial
from itertools import count

import pytest
import torch

from adamk.cli.main import main
from adamk.runtime.serving.api import Sampling
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.scheduler import Scheduler
from tests.gpu.test_serving import build_tiny
from tests.graphs import decoder, packed
from tests.kernels import trees
from tests.kernels.rig import Rig
from tests.serving import contract, draft_contract, speculation_contract
from tests.serving.clients import serving

pytestmark = pytest.mark.gpu
QWEN3_8B = decoder(4096, 12288, 32, 8, 128, layers=2, vocabulary=32000, head_norm=True)
REAL = {
    "bulk": (QWEN3_8B, {}),
    "cp.async, in splits": (QWEN3_8B, {"code_path": "cp.async", "attention_splits": 2}),
    "4 bits": (packed(QWEN3_8B, "int4/g128/sym/fp16"), {}),
}


@pytest.mark.parametrize("case", [case for case, (_, options) in trees.CASES.items() if "ranks" not in options])
def test_rows_match_their_paths(case):
    graph, options = trees.CASES[case]
    rig = Rig(graph, "cuda", trees=True, **options)
    trees.assert_random_forests_match(rig, count=20)
    trees.assert_shared_pages_change_nothing(rig, count=20)
    for check in trees.CHECKS:
        check(rig)


@pytest.mark.parametrize("case", REAL)
def test_rows_of_real_layers_match_their_paths(case):
    graph, options = REAL[case]
    rig = Rig(graph, "cuda", batch=16, trees=True, max_context=128, **options)
    trees.assert_random_forests_match(rig, count=4)


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return build_tiny(folder, "cuda", "speculation.draft=lookup", "speculation.tokens=3"), build_tiny(folder, "cuda")


@pytest.mark.parametrize("check", speculation_contract.CHECKS)
def test_contract(check, artifacts):
    weights = random_weights(artifacts[0].graph, "cpu")

    def opener(artifact):
        return lambda poisoned=None, **options: serving(
            artifact, contract.with_poison(weights, poisoned), "cuda", **options
        )

    check(opener(artifacts[0]), contract.Reference(artifacts[0].graph, weights, margin=0.03), opener(artifacts[1]))


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return build_tiny(folder, "cuda", f"speculation.draft={folder}", f"speculation.tokens={draft_contract.TOKENS}")


@pytest.mark.parametrize("check", draft_contract.CHECKS)
def test_contract_of_a_draft_model(check, drafted):
    weights = random_weights(drafted.graph, "cpu")
    open_client = partial(draft_contract.drafting, drafted, weights, device="cuda:0")
    check(open_client, weights, contract.Reference(drafted.graph, weights, margin=0.03))


def test_verify_checks_the_chains(artifacts, capsys):
    assert main(["verify", str(artifacts[0].path), "--weights", "random"]) == 0
    assert "a chain of 16 rows" in "".join(capsys.readouterr())


def test_many_rounds_leak_nothing_and_repeat(artifacts, monkeypatch):
    """ADAMK_TEST_ROUNDS=100000 runs that many."""
    rounds, note_round = [], Scheduler._note_round
    monkeypatch.setattr(Scheduler, "_note_round", lambda *given: rounds.append(None) or note_round(*given))
    prompts = [contract.prompt_of(3 + n, n) * 3 for n in range(8)]
    sampling = Sampling(temperature=0.5, seed=1, frequency_penalty=-0.05)
    with serving(artifacts[0], "random", "cuda", cache_tokens=contract.CONTEXT, prefix_reuse=False) as client:
        first, allocated = client.generate(prompts, 150, sampling=sampling), torch.cuda.memory_allocated()
        for turn in count(1):
            client.service.submit(leaving := [client.request(prompt, 150, sampling=sampling) for prompt in prompts])
            client.wait_for(lambda some=leaving[0], length=turn % 40: len(client.events[some.id]) > length)
            for request in leaving:
                client.service.cancel(request.id)
            client.finish(*leaving)
            assert client.generate(prompts, 150, sampling=sampling) == first
            client.events.clear()
            if turn % 20 == 0:
                print(f"{len(rounds):,} rounds", flush=True)
            if turn >= 5 and len(rounds) >= int(os.environ.get("ADAMK_TEST_ROUNDS", 1)):
                break
            assert rounds
        assert client.service.statistics().preemptions and torch.cuda.memory_allocated() <= allocated + 2**16
        contract.assert_idle(client)
