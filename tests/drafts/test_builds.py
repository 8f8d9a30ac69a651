"""Draft heads through the real passes, and their real kernels on the emulator."""

import json
from dataclasses import replace
from math import prod
from types import SimpleNamespace

import pytest
import torch

import adamk
from adamk.artifact.store import open_artifact
from adamk.checkpoint import open_checkpoint
from adamk.cli.main import main
from adamk.compiler import build_deployment, plan_deployment
from adamk.compiler.draft import open_draft
from adamk.compiler.target import resolve_target
from adamk.errors import InputError
from adamk.graph.heads import OFFSETS
from adamk.passes.capture import Capture
from adamk.passes.codegen.program import included_headers
from adamk.runtime.model import open_model, with_draft
from adamk.runtime.runner import Capacity
from adamk.runtime.serving.opening import open_executor
from adamk.runtime.weights.given import random_weights
from tests.checkpoint.samples import write_tokenizer
from tests.config.test_presets import PUBLISHED
from tests.drafts.samples import (
    DFLASH,
    EAGLE,
    GRAPH,
    HEADS,
    HIDDEN,
    MODEL,
    artifact_with,
    deployment_with,
    dflash_tensors,
    eagle_tensors,
    watching,
    write_head,
)
from tests.emulator import EmulatedKernel, compile_for_host
from tests.graphs import packed
from tests.kernels.rig import TOLERANCES, distance
from tests.models import save_tiny
from tests.ranks.samples import divided
from tests.serving.contract import CONTEXT, prompt_of

QUICK = ("gpu.sms=3", "search.pin.page_bytes=16384", "search.pin.loader_warps=4", "speculation.tokens=3")


@pytest.fixture(scope="module", params=HEADS)
def built(request, tmp_path_factory):
    folder, (config, tensors) = tmp_path_factory.mktemp("built"), HEADS[request.param]
    deployment = deployment_with(write_head(folder / "head", config, tensors()), *QUICK)
    write_tokenizer(save_tiny(folder / "model", MODEL))
    return build_deployment(deployment, folder / "out").artifact


def test_the_kernels_draft_what_pytorch_does(built, monkeypatch):
    def emulated(artifact, info, weights, cache, *_):
        source = artifact.read(f"source/batch{info.batch}.cu").decode()
        image = compile_for_host(SimpleNamespace(source=source, headers=included_headers(source)))
        return EmulatedKernel(info, image, artifact.graph, weights, cache.keys, cache.values, cache.taps)

    def drafts():
        with watching() as drafted:
            adamk.load(built, device="cpu").generate_batch([prompt_of(14), prompt_of(3)], 6, ignore_eos=True)
        return {(*draft.text, None, *draft.tokens[:-1]): draft.logits for draft in drafted}

    expected = drafts()
    monkeypatch.setattr("adamk.runtime.runner.bind_kernel", emulated)
    got = drafts()
    assert len(shared := got.keys() & expected.keys()) >= 4  # Near-ties may part the others.
    assert max(distance(got[key], expected[key].float()) for key in shared) < 2 * TOLERANCES["bf16"]  # Both round.


def test_the_plan_counts_what_the_head_takes(built):
    model = with_draft(open_model(built, None, "cpu"))
    pages = built.largest_batch * CONTEXT // built.page_tokens
    executor = open_executor(model, Capacity(pages, 1, 64), cuda_graphs=False)
    drafter, own = executor.draft, {id(tensor) for tensor in model.weights.values()}
    pools = [executor.runner.cache.taps, drafter.runner.cache.pool, drafter.runner.cache.taps]
    held = [*model.draft.weights.values(), *pools, drafter._kv_matrix, drafter._turns]
    taken = sum(it.nbytes for it in held if it is not None and id(it) not in own)
    assert built.plan.memory.draft_bytes == pytest.approx(taken, rel=0.01)
    paged = executor.runner.cache.pool.nbytes + sum(pool.nbytes for pool in pools if pool is not None)
    assert model.page_bytes * pages == pytest.approx(paged, rel=0.002)


def test_the_head_travels_in_the_artifact(built, tmp_path, empty_cache, capsys):
    assert main(["export", str(built.path), "--out", str(tmp_path / "app.tar")]) == 0
    assert main(["pull", str(tmp_path / "app.tar")]) == 0
    assert main(["inspect", built.digest]) == 0
    assert ("DFlash" if open_artifact(built.digest).draft.graph.bidirectional else "EAGLE-3") in capsys.readouterr().out
    with watching() as drafts:
        adamk.load(built.digest, built.path.parents[1] / "model", "cpu").generate([5, 6], 4, ignore_eos=True)
    assert drafts
    assert main(["plan", f"model.source={built.path / 'draft/weights'}", "gpu=l20"]) == 2
    assert "cannot run alone" in " ".join(capsys.readouterr().err.split())


def test_diff_knows_that_a_head_changes_every_kernel(built, capsys):
    file = built.path.parents[1] / "lookup.yaml"
    pins = {"pin": {"page_bytes": 16384, "loader_warps": 4}}
    lookup = {"defaults": [{"gpu": "l20"}], "model": {"source": "./model"}, "gpu": {"sms": 3}, "search": pins}
    lookup |= {"batch": {"max_context": CONTEXT, "page_tokens": 16}, "speculation": {"draft": "lookup", "tokens": 3}}
    file.write_text(json.dumps(lookup))
    assert main(["diff", str(built.path), str(file), "--json"]) in (0, 1)
    diff = json.loads(capsys.readouterr().out)
    assert all(change["key"].startswith(("speculation.", "checkpoint.draft.", "name")) for change in diff["config"])
    assert diff["rebuild"]["kernels"] == [1, 4]


def test_dflash_shares_a_packed_output_matrix(tmp_path):
    graph = packed(GRAPH, None, logits="int8/g64/sym/bf16")
    graph = replace(graph, epilogue=(graph.epilogue[0], _untied(graph.epilogue[1])))
    engine = adamk.load(artifact_with(write_head(tmp_path / "head", DFLASH, dflash_tensors()), graph), "random", "cpu")
    assert engine.executor.draft._weights["lm_head.weight"] is engine.weights["lm_head.weight"]
    with watching() as drafts:
        engine.generate([5, 6], 4, ignore_eos=True)
    assert engine.weights["lm_head.weight"].dtype == torch.uint8 and drafts[0].logits.std() > 0.1


def _untied(op):
    return replace(op, weights=(replace(op.weights[0], name="lm_head.weight"),))


def test_eagle_drafts_for_a_model_on_two_cards(tmp_path):
    whole = artifact_with(write_head(tmp_path / "head", EAGLE, eagle_tensors()))
    weights = {name: tensor.float() for name, tensor in random_weights(GRAPH, "cpu").items()}
    drafts = []
    for artifact in (whole, divided(whole, 2)):
        with adamk.load(artifact, weights, "cpu") as engine, watching() as drafted:
            engine.generate(prompt_of(20), 8, ignore_eos=True)
        drafts.append(torch.cat([draft.logits for draft in drafted]))
    assert distance(*drafts) < 1e-5


@pytest.mark.parametrize(
    ("name", "parameters", "taps"),
    [("eagle3", 399_523_840, (2, 18, 33)), ("dflash", 1_048_626_432, (2, 10, 18, 26, 34))],
)
def test_the_published_configs_give_the_published_sizes(name, parameters, taps, tmp_path):
    if not PUBLISHED.is_dir():
        pytest.skip("needs the published configs")
    config, model = (
        json.loads((PUBLISHED / it / "config.json").read_text()) for it in (f"qwen3-8b-{name}", "qwen3-8b")
    )
    deployment = deployment_with(write_head(tmp_path / "head", config), model=model)
    checkpoint = open_checkpoint(deployment.model)
    draft = open_draft(deployment, checkpoint, resolve_target(deployment, checkpoint))
    head, step = draft.checkpoint.head, Capture().run(draft.checkpoint, draft.target).graph
    assert sum(prod(shape) for name, shape in head.tensors(step).items() if name != OFFSETS) == parameters
    assert head.taps == taps


def _dflash(**settings):
    return DFLASH | {"dflash_config": DFLASH["dflash_config"] | settings}


@pytest.mark.parametrize(
    ("config", "changes", "reason"),
    [
        (EAGLE | {"hidden_size": 128}, None, "is for a model with 'hidden_size' 128, and this has 64"),
        (EAGLE | {"vocab_size": 204}, None, "is for a model with 'vocab_size' 204, and this has 203"),
        (DFLASH | {"num_target_layers": 36}, None, "'num_hidden_layers' 36, and this has 6"),
        (_dflash(target_layer_ids=[1, 9]), None, r"layers \[2, 10\], which must be different ones of the model's 6"),
        (_dflash(target_layer_ids=[1, 1]), None, "must be different ones"),
        (_dflash(target_layer_ids=[1, 5]), None, "after its norm"),
        (_dflash(target_layer_ids="1, 3"), None, "its taps cannot be '1, 3'"),
        (_dflash(mask_token_id=None), None, "its mask_token cannot be None"),
        (_dflash(mask_token_id=203), None, "'mask_token_id' a token of the model"),
        (DFLASH | {"dflash_config": [1]}, None, "'dflash_config' must be an object"),
        (DFLASH | {"layer_types": ["sliding_attention"]}, None, "'layer_types' must name each of its 2 layers"),
        (DFLASH | {"layer_types": ["sliding_attention"] * 2}, None, r"its windows\[0\] cannot be None"),
        (DFLASH | {"architectures": ["DFlash2DraftModel"]}, None, "adamk does not run that kind"),
        (EAGLE | {"num_hidden_layers": 2}, None, "adamk runs EAGLE-3 drafts of one"),
        (EAGLE | {"hidden_size": "64"}, None, "'hidden_size' must be a whole number"),
        (EAGLE, {"d2t": None}, "lacks the tensor d2t"),
        (EAGLE, {"fc.weight": torch.zeros(HIDDEN, 2 * HIDDEN)}, r"'fc.weight' as F32 \[64, 128\], but .* \[64, 192\]"),
        (EAGLE, {"norm.weight": torch.ones(HIDDEN, dtype=torch.int8)}, "unquantised weights"),
        (EAGLE, {"gate.weight": torch.ones(2)}, "gate.weight, which no EAGLE-3 draft has"),
    ],
)
def test_a_head_that_does_not_match_is_refused_with_the_reason(tmp_path, config, changes, reason):
    tensors = changes and {name: it for name, it in (eagle_tensors() | changes).items() if it is not None}
    with pytest.raises(InputError, match=f"^speculation.draft: .*{reason}"):
        plan_deployment(deployment_with(write_head(tmp_path / "head", config, tensors)))


def test_dflash_cannot_share_an_output_matrix_that_is_divided(tmp_path):
    sizes = {"vocab_size": 256}
    deployment = deployment_with(write_head(tmp_path / "head", DFLASH | sizes), "gpu.count=2", model=MODEL | sizes)
    with pytest.raises(InputError, match="cannot where that is divided among the cards"):
        plan_deployment(deployment)
