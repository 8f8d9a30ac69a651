"""Draft heads against the packages that define and train them. `.ci/drafts` installs those."""

import os
from random import Random

import pytest
import torch

import adamk
from adamk.capture import capture
from tests.drafts.samples import (
    DFLASH,
    FEWER_TOKENS,
    HIDDEN,
    LAYER,
    LAYERS,
    MODEL,
    artifact_with,
    drawn,
    vocabulary_maps,
    watching,
)
from tests.kernels.rig import distance
from tests.models import tiny_model
from tests.serving.contract import VOCABULARY, prompt_of

pytestmark = pytest.mark.skipif("ADAMK_TEST_DRAFTS" not in os.environ, reason="run by .ci/drafts")
PROMPTS = [prompt_of(1), prompt_of(15), prompt_of(75)]
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "use_sliding_window": True}


@pytest.fixture(scope="module")
def model():
    """Its embedding is made to outweigh its layers, or its output would be too erratic for a head to learn quickly."""
    model = tiny_model(MODEL | {"tie_word_embeddings": False}).requires_grad_(False)
    model.model.embed_tokens.weight *= 32
    return model


@pytest.fixture(scope="module")
def load(model, tmp_path_factory):
    graph = capture(MODEL | {"tie_word_embeddings": False}, "bf16")

    def load(head, tokens):
        head.save_pretrained(folder := tmp_path_factory.mktemp("packages") / "head")
        return adamk.load(artifact_with(folder, graph, tokens), model.state_dict(), "cpu")

    return load


def hidden_states(model, text, layers):
    """transformers norms the last."""
    last = []
    hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    states = [*model(torch.tensor([text]), output_hidden_states=True).hidden_states[:-1], *last]
    hook.remove()
    return torch.cat([states[layer] for layer in layers], dim=-1)


def randomised(head, model):
    with torch.no_grad():
        own = {name: it.shape for name, it in head.named_parameters()}
        for name, value in drawn(own).items():
            head.get_parameter(name).copy_(value)
        if hasattr(head, "embed_tokens"):  # As the package's `load_verifier_weights` would.
            head.embed_tokens.weight.copy_(model.model.embed_tokens.weight)
            head.verifier_norm.weight.copy_(model.model.norm.weight)
            head.load_vocab_mappings(**vocabulary_maps())
            kept = model.lm_head.weight[head.t2d if head.use_draft_vocab else slice(None)]
            for matrix in (head.verifier_lm_head, head.lm_head):
                matrix.weight.copy_(kept)
    return head.eval()


def speculator(kind, model, layer, **settings):
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.models import DFlashDraftModel, Eagle3DraftModel
    from speculators.proposals import GreedyTokenProposalConfig
    from transformers import AutoConfig

    head_class = {"eagle3": Eagle3DraftModel, "dflash": DFlashDraftModel}[kind]
    layer = AutoConfig.for_model(**LAYER | layer, attn_implementation="eager")
    verifier = VerifierConfig(name_or_path=None, architectures=MODEL["architectures"])
    about = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=verifier,
    )
    config = head_class.config_class(transformer_layer_config=layer, speculators_config=about, **settings)
    return randomised(head_class(config), model)


def eagle(model, layer=(), **settings):
    usual = {"draft_vocab_size": FEWER_TOKENS, "eagle_aux_hidden_state_layer_ids": [1, 3, 5]}
    return speculator(
        "eagle3", model, {"num_hidden_layers": 1, "model_type": "llama"} | dict(layer), **usual | settings
    )


def eagle_logits(head, model, text, guesses):
    """Its training pass unrolls the steps from every position, and is fed the following tokens."""
    hidden = hidden_states(model, text[:-1], head.target_layer_ids)
    hidden = torch.nn.functional.pad(hidden, (0, 0, 0, len(guesses)))
    tokens, steps = torch.tensor([[*text[1:], *guesses]]), []
    hook = head.lm_head.register_forward_hook(lambda *arguments: steps.append(arguments[-1][0, len(text) - 2]))
    head(hidden, tokens, torch.zeros_like(tokens), ttt_steps=len(guesses) + 1)
    hook.remove()
    return torch.stack(steps).detach()


def z_lab(model, **settings):
    from dflash.model import DFlashDraftModel
    from transformers import Qwen3Config

    return randomised(DFlashDraftModel(Qwen3Config(**DFLASH | settings)), model)


def z_lab_logits(head, model, text, count):
    hidden = hidden_states(model, text[:-1], [layer + 1 for layer in head.target_layer_ids])
    block = model.model.embed_tokens(torch.tensor([[text[-1], *[head.mask_token_id] * count]]))
    block *= head.config.dflash_config.get("input_embedding_scale", 1)
    output = head(torch.arange(len(text) + count)[None], noise_embedding=block, target_hidden=hidden)
    return head.compute_logits(output[0, 1:], model.lm_head)


def drafts_of(engine, max_tokens=7):
    with watching() as drafts:
        engine.generate_batch(PROMPTS, max_tokens, ignore_eos=True)
    assert len(drafts) >= 2 * len(PROMPTS)
    return drafts


def assert_same(draft, logits, offsets=None):
    assert distance(draft.logits, logits.detach()) < 1e-5, f"after {len(draft.text)} tokens"
    likeliest = logits.argmax(-1)
    assert draft.tokens == (likeliest if offsets is None else likeliest + offsets[likeliest]).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_before_residual": True, "norm_before_fc": True, "layer": {"attention_bias": True}},
        {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [LAYERS, 0]},
        {"draft_vocab_size": VOCABULARY, "layer": {"model_type": "qwen3"}},
    ],
    ids=["plain", "norms before, biases", "norms after, the first and last states", "Qwen3's layer, all tokens"],
)
def test_eagle_gives_the_logits_of_speculators(model, load, settings):
    head = eagle(model, **settings)
    for draft in drafts_of(load(head, 4)):
        assert_same(draft, eagle_logits(head, model, draft.text, draft.tokens[:-1]), head.d2t)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SLIDING,
        SLIDING | {"is_causal": False, "attention_bias": True},
        {"is_causal": True, "dflash_config": {"mask_token_id": 7, "input_embedding_scale": 0.5}},
    ],
    ids=["plain", "a causal window", "a window both ways, biases", "causal, default layers, a scaled embedding"],
)
def test_dflash_gives_the_logits_of_its_authors_package(model, load, settings):
    head = z_lab(model, **settings)
    for draft in drafts_of(load(head, 7), max_tokens=10):
        assert_same(draft, z_lab_logits(head, model, draft.text, len(draft.tokens)))


@pytest.mark.parametrize("tokens", [FEWER_TOKENS, VOCABULARY])
def test_dflash_gives_the_logits_of_speculators(model, load, tokens):
    settings = {"block_size": 4, "mask_token_id": 200, "aux_hidden_state_layer_ids": [2, 5], "draft_vocab_size": tokens}
    head = speculator("dflash", model, {"num_hidden_layers": 2}, **settings)
    whole = [draft for draft in drafts_of(load(head, 9)) if len(draft.tokens) >= 3]
    assert {len(draft.tokens) for draft in whole} == {3}  # No more than its block holds.
    for draft in whole:
        text = torch.tensor([[*draft.text, *[0] * 4]])
        hidden, anchor = hidden_states(model, text[0].tolist(), [2, 5]), torch.zeros_like(text)
        anchor[0, len(draft.text) - 1] = 1
        logits = head._backbone_forward(hidden, text, anchor, hidden[..., :HIDDEN], 0 * text, max_anchors=1)[1]
        assert_same(draft, logits[0, 1:], head.d2t)


def continued(model, count, seed, prompt_tokens=4, new_tokens=20):
    prompts = torch.tensor([Random(f"{seed} {n}").choices(range(3, VOCABULARY), k=prompt_tokens) for n in range(count)])
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).tolist()


def train(head, loss_of, texts, steps=150, batch=8):
    optimiser, random = torch.optim.AdamW([it for it in head.parameters() if it.requires_grad], 1e-2), Random(0)
    for _ in range(steps):
        optimiser.zero_grad()
        loss_of(random.sample(texts, batch)).backward()
        optimiser.step()
    return head


def packed(model, texts, layers):
    """As the speculators package batches: end to end, with each token's text by number."""
    tokens = torch.tensor(texts)
    states = model(tokens, output_hidden_states=True).hidden_states
    numbers = torch.arange(len(texts))[:, None].expand_as(tokens)
    return tokens, torch.cat([states[layer] for layer in layers], dim=-1), states[-1] / model.model.norm.weight, numbers


def steps_of(engine, texts):
    completions = [engine.generate(text[:4], 20, ignore_eos=True) for text in texts]
    assert [list(completion.token_ids) for completion in completions] == [text[4:] for text in texts]
    return [completion.steps for completion in completions]


def test_a_trained_eagle_keeps_as_many_tokens_as_in_speculators(model, load):
    from speculators.losses.utils import resolve_loss_config

    head, loss = eagle(model, draft_vocab_size=VOCABULARY), resolve_loss_config("ce", "eager")

    def loss_of(texts):
        tokens, hidden, last, numbers = packed(model, texts, head.target_layer_ids)
        hidden, tokens, numbers, last = (
            it.flatten(0, 1)[None] for it in (hidden[:, :-1], tokens[:, 1:], numbers[:, 1:], last[:, 1:])
        )
        return head(hidden, tokens, numbers, torch.ones_like(tokens).bool(), None, last, loss_config=loss)[1]

    train(head, loss_of, continued(model, 200, "training"))

    def steps(text):
        known, count = 5, 0
        while known < len(text):
            truth = text[known : min(known + 3, len(text) - 1)]
            guesses = eagle_logits(head, model, text[:known], truth[:-1]).argmax(-1).tolist()
            known += 1 + next((at for at, token in enumerate(truth) if token != guesses[at]), len(truth))
            count += 1
        return count

    texts = continued(model, 8, "test")
    expected = list(map(steps, texts))
    assert steps_of(load(head, 3), texts) == expected
    assert 19 / 3.5 < sum(expected) / len(texts) < 19 / 1.5  # It is neither always right nor always wrong.


def test_a_trained_dflash_keeps_as_many_tokens_as_in_its_authors_package(model, load, monkeypatch):
    from dflash.model import dflash_generate

    head, random = z_lab(model, block_size=4), Random(1)

    def loss_of(texts):
        tokens, hidden, *_ = packed(model, texts, [2, 4])
        start = random.randrange(4, 20)
        block = torch.full((len(tokens), 4), head.mask_token_id)
        block[:, 0] = tokens[:, start]
        output = head(torch.arange(start + 4)[None], None, model.model.embed_tokens(block), hidden[:, :start])
        logits = model.lm_head(output[:, 1:])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, start + 1 : start + 4].flatten())

    train(head, loss_of, continued(model, 200, "training"), steps=300, batch=32)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    texts = continued(model, 8, "test")
    runs = [dflash_generate(head, model, torch.tensor([text[:4]]), 20, None, return_stats=True) for text in texts]
    expected = [len(run.acceptance_lengths) for run in runs]
    assert steps_of(load(head, 3), texts) == expected
    assert 19 / 3.5 < sum(expected) / len(texts) < 19 / 1.2
