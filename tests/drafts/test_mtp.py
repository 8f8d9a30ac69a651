"""Qwen3.5's MTP head, against its layer in transformers. transformers has no code for the rest of it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import adamk
from adamk.compiler.driver import plan_deployment
from adamk.config import load_deployment
from adamk.errors import InputError
from adamk.runtime import model as runtime
from tests.capture.harness import capture_config
from tests.drafts.samples import TOKENS, artifact_of, mtp_logits, mtp_trunk, watching, write_with_mtp
from tests.kernels.rig import distance
from tests.models import HYBRIDS, tiny_model
from tests.serving.contract import BATCH_SIZES, CONTEXT, prompt_of

DENSE = HYBRIDS["qwen3.5"]


def deployment_of(folder):
    words = [f"batch.max_context={CONTEXT}", "batch.page_tokens=16", f"batch.sizes={list(BATCH_SIZES)}"]
    words += ["speculation.draft=mtp", f"speculation.tokens={TOKENS}"]
    return load_deployment([f"model.source={folder}", "gpu=l20", *words])


def artifact_for(folder, config):
    return artifact_of(deployment_of(folder), capture_config(config).graph.with_chain_rows(TOKENS + 1), folder.parent)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_it_drafts_what_its_definition_gives_and_the_output_stays(family, tmp_path, monkeypatch):
    own = write_with_mtp(folder := tmp_path / "model", config := HYBRIDS[family])
    model, trunk, prompts = tiny_model(config), mtp_trunk(config), [prompt_of(2), prompt_of(37)]
    monkeypatch.setattr(runtime, "torch_dtype", lambda _: torch.float32)
    with watching() as drafts:
        replies = adamk.load(artifact_for(folder, config), folder, "cpu").generate_batch(prompts, 6, ignore_eos=True)
    assert max(len(draft.tokens) for draft in drafts) == TOKENS
    for draft in drafts:
        assert distance(draft.logits, mtp_logits(model, trunk, own, draft.text, draft.tokens)) < 1e-4
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = model(torch.tensor([[*prompt, *reply.token_ids[:-1]]]), use_cache=False).logits[0, -6:]
        assert logits.argmax(-1).tolist() == list(reply.token_ids)


def test_weights_without_it_draft_by_lookup_and_cannot_be_built_for(tmp_path):
    write_with_mtp(folder := tmp_path / "model", DENSE)
    engine = adamk.load(artifact_for(folder, DENSE), tiny_model(DENSE).state_dict(), "cpu")
    assert len(engine.generate(prompt_of(5), 3, ignore_eos=True).token_ids) == 3
    assert "These weights came without an MTP head, so drafts are looked up instead." in engine.notes

    tensors = load_file(file := folder / "model.safetensors")
    for dropped, message in (("mtp.norm.", "lacks the tensor mtp.norm.weight"), ("mtp.", "holds no MTP head")):
        save_file({name: it for name, it in tensors.items() if not name.startswith(dropped)}, file)
        with pytest.raises(InputError, match=f"speculation.draft: .*{message}"):
            plan_deployment(deployment_of(folder))
