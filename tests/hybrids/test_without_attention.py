"""Plain Mamba-2, which has recurrent state in every layer and so no KV cache."""

import pytest
import torch

from adamk.runtime import load
from adamk.runtime.serving.api import Beam, Sampling
from adamk.spec import SpeculationSpec
from adamk.verify.logits import check_logits
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read
from tests.hybrids import contract
from tests.kernels.rig import Rig
from tests.models import HYBRIDS, save_tiny, tiny_model
from tests.runtime.samples import write_artifact
from tests.serving.clients import serving, tokens_of
from tests.serving.contract import prompt_of

CONFIG, CONTEXT = HYBRIDS["mamba2"], 96


@pytest.fixture(scope="module")
def graph():
    return capture_config(CONFIG).graph.with_chain_rows(contract.CHAIN_ROWS)


@pytest.fixture(scope="module")
def artifact(graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mamba")
    checkpoint, speculation = read(save_tiny(folder / "model", CONFIG)), SpeculationSpec("lookup", tokens=2)
    assert checkpoint.max_positions > 100_000
    return write_artifact(folder, checkpoint, graph, (1, 3), CONTEXT, speculation=speculation, beam_width=3)


def test_its_groups_are_normed_apart_with_any_transformers(graph):
    assert [op.attrs["groups"] for op in graph.body if op.kind == "group_rms_norm"] == [CONFIG["n_groups"]]


def test_its_checkpoint_loads_and_verifies(artifact):
    assert check_logits(load(artifact, device="cpu")).faults == []


def test_prefixes_pauses_drafts_and_beams_give_transformers_probabilities(artifact):
    model, looping = tiny_model(CONFIG), Sampling(logprobs=0, frequency_penalty=-0.5)

    @torch.no_grad()
    def logprobs(prompt, reply):
        logits = model(torch.tensor([[*prompt, *reply]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), list(reply)]

    with serving(artifact, model.state_dict(), cache_tokens=CONTEXT) as client:
        # The first two cannot both finish, however late the clock lets the second start.
        for tokens, *prompts in ((66, prompt_of(18), prompt_of(19)), (3, prompt_of(18)), (12, prompt_of(18))):
            results = client.run(*(client.request(prompt, tokens, sampling=looping) for prompt in prompts))
            for prompt, events in zip(prompts, results, strict=True):
                reported = [event.logprobs.chosen for event in events]
                assert reported == pytest.approx(logprobs(prompt, tokens_of(events)).tolist(), abs=1e-4)
        figures = client.service.statistics()
        assert figures.preemptions and figures.cached_prompt_tokens and sum(figures.accepted_tokens)
        ((event,),) = client.run(client.request(prompt_of(5), 4, beam=Beam(3)))
    wanted = [float(logprobs(prompt_of(5), it.token_ids).sum()) for it in event.ranked]
    assert [it.score for it in event.ranked] == pytest.approx(wanted, abs=1e-4) and len(wanted) == 3


def test_its_kernel_is_right_on_the_emulator(graph):
    rig = Rig(graph, batch=5, max_context=32, trees=True)
    rig.assert_matches([9, 1, 0, 30])
    contract.rejected_rows_leave_no_trace(rig)
