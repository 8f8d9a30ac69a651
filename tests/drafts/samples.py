"""A tiny model, draft heads for it in the layouts that are published, and artifacts of the two for the CPU engine."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import save_file

from adamk.artifact.kernel import TREE_ARGUMENTS
from adamk.artifact.store import open_artifact
from adamk.checkpoint import open_checkpoint
from adamk.compiler.draft import open_draft, with_lm_head, with_room_for
from adamk.compiler.target import resolve_target
from adamk.config import load_deployment
from adamk.passes.capture import Capture
from adamk.runtime.serving.draft_heads import DFlash, Eagle
from adamk.scheduling.sequences import SequenceState
from adamk.store.places import remember_folder
from tests.artifact.samples import write_sample
from tests.checkpoint.samples import write_json
from tests.graphs import decoder
from tests.models import FAMILIES, tiny_model
from tests.runtime.samples import bundle_of
from tests.serving.contract import BATCH_SIZES, CONTEXT, VOCABULARY

HIDDEN, LAYERS, HEAD_DIM, INNER, FEWER_TOKENS, TOKENS = 64, 6, 32, 96, 120, 3
MODEL = FAMILIES["qwen3"] | {"num_hidden_layers": LAYERS}
GRAPH = decoder(HIDDEN, INNER, 4, 2, HEAD_DIM, LAYERS, VOCABULARY, head_norm=True, tied=True)
LAYER = {key: value for key, value in MODEL.items() if key != "architectures"} | {"tie_word_embeddings": False}

EAGLE = LAYER | {
    "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1,
    "draft_vocab_size": FEWER_TOKENS, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 4, 2]},
}  # fmt: skip
DFLASH = LAYER | {
    "architectures": ["DFlashDraftModel"], "num_hidden_layers": 2, "block_size": 8, "num_target_layers": LAYERS,
    "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "dflash_config": {"mask_token_id": 200, "target_layer_ids": [1, 3]},
}  # fmt: skip


def _layer(stem, inputs, normed):
    shapes = {
        "self_attn.q_proj": (4 * HEAD_DIM, inputs), "self_attn.k_proj": (2 * HEAD_DIM, inputs),
        "self_attn.v_proj": (2 * HEAD_DIM, inputs), "self_attn.o_proj": (HIDDEN, 4 * HEAD_DIM),
        "mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER),
        "input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,),
    }  # fmt: skip
    shapes |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] * normed, (HEAD_DIM,))
    return {f"{stem}.{name}.weight": shape for name, shape in shapes.items()}


def drawn(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in sorted(shapes.items())}
    return {name: it * it.shape[-1] ** -0.5 if it.ndim > 1 else 1 + 0.3 * it for name, it in noise.items()}


def vocabulary_maps():
    kept = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))[:FEWER_TOKENS].sort().values
    return {"d2t": kept - torch.arange(FEWER_TOKENS), "t2d": torch.isin(torch.arange(VOCABULARY), kept)}


def eagle_tensors():
    shapes = {"fc.weight": (HIDDEN, 3 * HIDDEN), "norm.weight": (HIDDEN,), "lm_head.weight": (FEWER_TOKENS, HIDDEN)}
    shapes |= {"midlayer.hidden_norm.weight": (HIDDEN,), **_layer("midlayer", 2 * HIDDEN, False)}
    return drawn(shapes) | vocabulary_maps()


def dflash_tensors():
    shapes = {"fc.weight": (HIDDEN, 2 * HIDDEN), "norm.weight": (HIDDEN,), "hidden_norm.weight": (HIDDEN,)}
    return drawn(shapes | _layer("layers.0", HIDDEN, True) | _layer("layers.1", HIDDEN, True))


HEADS = {"eagle3": (EAGLE, eagle_tensors), "dflash": (DFLASH, dflash_tensors)}


def write_head(folder, config, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return folder


def deployment_with(head, *overrides, model=MODEL):
    """The model's config.json goes into a folder beside the head's."""
    source = write_head(head.parent / "model", model)
    words = [f"model.source={source}", "gpu=l20", f"batch.max_context={CONTEXT}", "batch.page_tokens=16"]
    return load_deployment([*words, f"speculation.draft={head}", *overrides])


def mtp_trunk(config):
    return tiny_model(config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, seed=1)


def write_with_mtp(folder, config):
    """A hybrid and its MTP head under their published names. Gives the head's tensors that are not its trunk's."""
    own = drawn({"fc.weight": (HIDDEN, 2 * HIDDEN), "embedding": (HIDDEN,), "hidden": (HIDDEN,)})
    own = {name if "." in name else f"pre_fc_norm_{name}.weight": it for name, it in own.items()}
    head = own | {name: it for name, it in mtp_trunk(config).model.state_dict().items() if "embed_" not in name}
    model = tiny_model(config).state_dict()
    tensors = {name.replace("model.", "model.language_model.", 1): it for name, it in model.items()}
    write_head(folder, config, tensors | {f"mtp.{name}": it for name, it in head.items()})
    return own


@torch.no_grad()
def mtp_logits(model, trunk, own, text, guesses):
    """By its definition: for each guess, the logits that it was drawn from."""

    def normed(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + own[f"pre_fc_norm_{name}.weight"], 1e-6)

    hidden, tokens = model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state[0], text[1:]
    for guess in guesses:
        embedded = model.model.embed_tokens(torch.tensor(tokens))
        inputs = torch.cat((normed(embedded, "embedding"), normed(hidden, "hidden")), dim=1) @ own["fc.weight"].T
        output = trunk.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1:]
        hidden, tokens = torch.cat((hidden, output)), [*tokens, guess]
    return model.lm_head(hidden[-len(guesses) :])


def artifact_with(head, graph=GRAPH, tokens=TOKENS):
    """What a build gives for the head in that folder, but for the kernels' code."""
    deployment = deployment_with(head, f"batch.sizes={list(BATCH_SIZES)}", f"speculation.tokens={tokens}")
    artifact = artifact_of(deployment, graph, head.parent)
    remember_folder(artifact.draft.digest, head)
    return artifact


def artifact_of(deployment, graph, parent):
    checkpoint = open_checkpoint(deployment.model)
    draft = open_draft(deployment, checkpoint, target := resolve_target(deployment, checkpoint))
    draft = draft if draft.checkpoint.head.own_lm_head else with_lm_head(draft, graph)
    step = Capture().run(draft.checkpoint, draft.target).graph
    inner = _for(draft.target, bundle_of(draft.checkpoint, step, draft.target.step_rows, CONTEXT))
    outer = bundle_of(checkpoint, graph, BATCH_SIZES, CONTEXT, speculation=draft.settled)
    return open_artifact(write_sample(parent, _for(with_room_for(target, draft, step), outer).with_draft(inner)))


def _for(target, bundle):
    def kernel(info):
        arguments = dict.fromkeys(info.arguments + TREE_ARGUMENTS * (info.batch in target.tree_rows))
        return replace(info, taps=target.taps, arguments=tuple(arguments))

    return replace(bundle, record=replace(bundle.record, kernels=tuple(map(kernel, bundle.record.kernels))))


@dataclass
class Drafted:
    sequence: SequenceState
    length: int
    """On the device. The host may learn of the last tokens only later."""
    tokens: list[int]
    logits: torch.Tensor
    """`[token, the head's vocabulary]`."""

    @property
    def text(self):
        return [*self.sequence.request.prompt, *self.sequence.tokens][: self.length]


@contextmanager
def watching():
    """Gives a list that gains every draft of a head."""
    drafts, steps = [], []

    def watched(kind):
        original = kind.draft

        def draft(self, round_):
            steps.clear()
            with pytest.MonkeyPatch.context() as patch:
                for kernel in self.runner.kernels.values():
                    patch.setattr(kernel, "step", _noting(kernel, steps))
                tokens = original(self, round_)
            counts = round_.counts
            rows = sorted(counts, key=counts.get, reverse=True)
            for (sequence, count), own in zip(counts.items(), tokens.split(list(counts.values())), strict=True):
                first, in_turn = round_.step.owners.index(sequence), [it[rows.index(sequence)] for it in steps[:count]]
                logits = steps[0][first + 1 : first + 1 + count] if self.head.block else torch.stack(in_turn)
                drafts.append(Drafted(sequence, int(round_.inputs.lengths[first]), own.tolist(), logits))
            return tokens

        return draft

    with pytest.MonkeyPatch.context() as patch:
        for kind in (DFlash, Eagle):
            patch.setattr(kind, "draft", watched(kind))
        yield drafts


def _noting(kernel, steps):
    step = kernel.step

    def noting(*arguments, **options):
        step(*arguments, **options)
        steps.append(kernel.logits.to("cpu", copy=True))

    return noting
