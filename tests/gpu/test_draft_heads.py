"""EAGLE-3, DFlash and MTP drafts on a real card."""

from functools import partial

import pytest
import torch

import adamk
from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.weights.given import random_weights
from tests.drafts import contract
from tests.drafts.samples import HEADS, MODEL, TOKENS, mtp_logits, mtp_trunk, watching, write_head, write_with_mtp
from tests.graphs import decoder
from tests.kernels import heads
from tests.kernels.rig import TOLERANCES, Rig, distance
from tests.models import HYBRIDS, tiny_model
from tests.serving.clients import serving
from tests.serving.contract import CONTEXT, Reference, prompt_of

pytestmark = pytest.mark.gpu
TRUNK = decoder(4096, 12288, 32, 8, 128, layers=1, vocabulary=32000, head_norm=True)
TAPS = heads.TAPS | {"Qwen3-8B's EAGLE-3": (heads.eagle(TRUNK), {"batch": 4, "taps": (0, 1)})}
BLOCKS = heads.BLOCKS | {"Qwen3-8B's DFlash": (heads.dflash(TRUNK, (0,), (1,)), {"batch": 16})}


@pytest.mark.parametrize("case", TAPS)
def test_hidden_states_are_kept(case):
    graph, options = TAPS[case]
    heads.assert_hidden_states_are_kept(Rig(graph, "cuda", trees=True, max_context=64, **options), count=10)


@pytest.mark.parametrize("case", BLOCKS)
def test_a_blocks_rows_see_each_other(case):
    graph, options = BLOCKS[case]
    rig = Rig(graph, "cuda", trees=True, max_context=112, **options)
    heads.assert_blocks_match(rig, count=10)
    heads.assert_rows_beyond_the_step_are_refused(rig)


@pytest.fixture(scope="module", params=HEADS)
def artifact(request, tmp_path_factory):
    folder, (config, tensors) = tmp_path_factory.mktemp("heads"), HEADS[request.param]
    model = write_head(folder / "model", MODEL | {"tie_word_embeddings": False, "torch_dtype": "float16"})
    overrides = [f"model.source={model}", f"speculation.draft={write_head(folder / 'head', config, tensors())}"]
    overrides += [f"speculation.tokens={TOKENS}", "batch.sizes=[1,2,4]", "batch.page_tokens=16"]
    overrides += ["search.pin.page_bytes=16384", "search.pin.loader_warps=4"]
    return build_in_cache(local_deployment(overrides, CONTEXT, torch.device("cuda")))


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check, artifact):
    weights = random_weights(artifact.graph, "cpu")
    check(partial(serving, artifact, weights, "cuda"), Reference(artifact.graph, weights, 0.03), 4 * TOLERANCES["fp16"])


def test_the_drafts_are_those_of_float32(artifact):
    def drafts(weights, device):
        with watching() as drafted:
            adamk.load(artifact, weights, device).generate_batch([prompt_of(40), prompt_of(3)], 12, ignore_eos=True)
        return {(*draft.text, None, *draft.tokens[:-1]): draft.logits for draft in drafted}

    weights = random_weights(artifact.graph, "cpu")
    got, expected = drafts(weights, "cuda"), drafts({name: it.float() for name, it in weights.items()}, "cpu")
    assert len(shared := got.keys() & expected.keys()) >= len(expected) / 2  # Near-ties may part the others.
    assert max(distance(got[key], expected[key]) for key in shared) < 4 * TOLERANCES["fp16"]


def test_an_mtp_head_drafts_what_its_definition_gives(tmp_path):
    own = write_with_mtp(folder := tmp_path / "model", config := HYBRIDS["qwen3.5"])
    overrides = [f"model.source={folder}", "model.dtype=fp16", "speculation.draft=mtp", f"speculation.tokens={TOKENS}"]
    artifact = build_in_cache(local_deployment([*overrides, "batch.sizes=[2]"], CONTEXT, torch.device("cuda")))
    with watching() as drafts:
        adamk.load(artifact, folder, "cuda").generate_batch([prompt_of(40), prompt_of(3)], 12, ignore_eos=True)
    assert drafts
    model, trunk = tiny_model(config), mtp_trunk(config)
    for draft in drafts:
        assert distance(draft.logits, mtp_logits(model, trunk, own, draft.text, draft.tokens)) < 0.05
