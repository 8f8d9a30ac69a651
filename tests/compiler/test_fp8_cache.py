"""`model.cache_quantization`, from a checkpoint's scales to what is served and what `verify` says of it."""

import pytest
import torch
from safetensors.torch import load_file

import adamk
from adamk.artifact.engines import require_servable
from adamk.errors import InputError
from adamk.graph import cost
from adamk.runtime.model import open_model
from adamk.verify.logits import check_logits
from adamk.verify.upstream import Upstream
from tests.bench.samples import CONFIG
from tests.bench.test_verify import verify
from tests.checkpoint import samples
from tests.checkpoint.test_cache_scales import SCALES, calibrated
from tests.models import save_tiny
from tests.serving.contract import prompt_of

QUICK = ("+gpu=l20", "gpu.sms=3", "batch.max_context=48", "batch.sizes=2", "search.pin.page_bytes=16384")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = calibrated(save_tiny(tmp_path_factory.mktemp("model"), CONFIG, dtype=torch.bfloat16), SCALES)
    samples.write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def built(folder, tmp_path_factory):
    overrides = f"model.source={folder}", "model.cache_quantization=FP8", "speculation.draft=lookup"
    return adamk.build(*overrides, "speculation.tokens=1", *QUICK, out=tmp_path_factory.mktemp("out")).artifact


def test_the_cache_takes_half_the_bytes_as_planned(built):
    cache = adamk.load(built, device="cpu").runner.cache
    assert cache.pool.dtype == torch.float8_e4m3fn
    assert cache.pool.nbytes == cache.pages * open_model(built, None, "cpu").page_bytes
    assert built.plan.memory.cache_bytes == cost.cache_bytes(built.graph, 2, 48, built.page_tokens)
    assert cost.token_bytes(built.graph) == 2 * 2 * 2 * 32


def test_float32_gives_the_tokens_of_transformers_with_a_rounded_cache(built, folder):
    stored = load_file(folder / "model.safetensors")
    engine = adamk.load(built, {name: stored[name].float() for name in built.graph.tensors()}, device="cpu")
    prompt, model = prompt_of(9) * 2, Upstream.of(engine)
    tokens = engine.generate(prompt, 12, ignore_eos=True).token_ids
    places = range(len(prompt) - 1, len(prompt) + 11)
    rounded, exact = (it.logits_at([*prompt, *tokens], places, True) for it in (model, model.caching({})))
    assert rounded.argmax(-1).tolist() == list(tokens)
    assert not torch.allclose(rounded, exact, atol=1e-2)
    for beam in engine.beam_search(prompt, 2, max_tokens=3):
        logits = model.logits_at([*prompt, *beam.token_ids], places[: len(beam.token_ids)], True)
        score = logits.log_softmax(-1)[range(len(logits)), list(beam.token_ids)].sum()
        assert beam.score == pytest.approx(float(score), abs=1e-3)


def test_verify_reports_the_cost_and_holds_it_to_a_threshold(built, folder, capsys, tmp_path):
    code, found, _ = verify(capsys, built.path, weights=folder)
    ((context, divergence),) = ((it["context"], it["kl_divergence"]) for it in found["cache_quantization"])
    assert (code, context) == (0, 48) and 0 < divergence < 0.1
    (text := tmp_path / "text.txt").write_text("the cat sat on the mat")
    code, _, said = verify(capsys, built.path, "--text", str(text), "--max-kl", "0", weights=folder)
    assert code == 4 and "At 48 tokens: The KL divergence" in said


def test_verify_finds_a_wrong_scale(built, monkeypatch):
    engine = adamk.load(built, device="cpu")
    monkeypatch.setattr(engine.runner.prefill, "graph", built.graph.with_cache_scales((0.25, 0.5), (0.0625, 1)))
    assert check_logits(engine).faults


def test_the_plugins_decline_it(built):
    with pytest.raises(InputError, match="an FP8 KV cache"):
        require_servable(built)
