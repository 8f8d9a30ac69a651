"""Benchmarks and `verify` for the models that are not built like a Llama."""

from dataclasses import replace

import pytest
import torch

import adamk
from adamk.artifact.store import open_artifact
from adamk.bench import kernel, modes
from adamk.bench.suite import Case, select
from adamk.checkpoint.config import canonical_config
from adamk.compiler import Progress
from adamk.config import load_deployment
from adamk.errors import CheckError
from adamk.graph.cost import step_bytes
from adamk.graph.ops import expert_products
from adamk.measure.baseline import TorchStep
from adamk.measure.reference import distance, float32_logits
from adamk.runtime.weights.given import random_weights
from adamk.spec import Target
from adamk.tune.gpu import LocalCard
from adamk.tune.lab import Trial
from adamk.verify import variants
from adamk.verify.logits import check_logits
from adamk.verify.quality import open_original, original_model
from adamk.verify.variants import check_variants
from tests.bench.samples import interpreted_step, on_kernel, workload_of, write_artifact
from tests.capture.harness import capture_config
from tests.emulator import EmulatedKernel
from tests.graphs import decoder, mixture, packed
from tests.kernels import rig as kernels
from tests.kernels.rig import SMALL_CARD
from tests.mixtures import fused_tensors, published_tensors, write_checkpoint
from tests.models import GEMMA_MOE, GLM_FLASH, GLM_MOE, MIXTURES, OTHER_FAMILIES, tiny_model
from tests.passes.shapes import best
from tests.tune.test_gpu_card import compile_emulated

CPU = torch.device("cpu")
CONFIGS = OTHER_FAMILIES | MIXTURES | {"gemma4-moe": GEMMA_MOE, "glm4-moe": GLM_MOE, "glm4-latent": GLM_FLASH}


def artifact_of(family, folder, form=None, **options):
    graph = capture_config(CONFIGS[family]).graph
    graph = packed(graph, form, gate=None) if form else graph
    return open_artifact(write_artifact(folder, graph, canonical_config(CONFIGS[family], family), **options))


@pytest.fixture
def known_rate(monkeypatch):
    monkeypatch.setattr(kernel, "read_bytes_per_ms", lambda device: 1e6)


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_gives_rows_that_count(family, tmp_path, known_rate):
    artifact = artifact_of(family, tmp_path, sizes=(1, 8))
    one, eight = kernel.Bench(CPU, True, Progress()).rows(artifact, "random", 40)
    for row in (one, eight):
        assert row.baselines and not row.baseline_failures and not row.faults
    assert one.limit_ms == step_bytes(artifact.graph, 1, 40) / 1e6
    # A benchmark knows which experts its rows chose.
    assert (eight.limit_ms > step_bytes(artifact.graph, 8, 40) / 1e6) == bool(artifact.graph.route)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("form", [None, "int4/g32/asym/fp16", "int8/g128/sym/fp16", "fp8/row/sym/fp32"])
def test_the_baseline_of_a_mixture_is_right_and_compiles_whole(form, batch):
    graph = mixture(decoder(hidden=72, inner=128), normalise=int(batch == 1))
    graph = packed(graph, None, gate_proj=form, up_proj=form, down_proj=form)
    weights = {name: it.float() if it.is_floating_point() else it for name, it in random_weights(graph, "cpu").items()}
    workload = workload_of(graph, batch, dtype=torch.float32)
    expected = float32_logits(weights, workload)
    step, rounds = interpreted_step(weights, workload), "int4" in str(form)
    assert distance(step.logits(), expected) < 1e-5
    if rounds:  # With 4 bits a baseline is bf16, and may settle a near-tie otherwise.
        workload = replace(workload, choices=step.expert_choices())
    compiler = {"backend": "eager"} if batch == 1 and "int8" not in str(form) else {}
    logits, _ = TorchStep(weights, workload).bind(**compiler)()
    assert distance(logits, expected) < (0.02 if rounds else 1e-5)


def test_the_reference_rejects_choices_that_are_no_near_tie():
    graph = mixture(decoder())
    weights, workload = random_weights(graph, "cpu"), workload_of(graph)
    step = interpreted_step(weights, workload)
    step.logits()
    with pytest.raises(CheckError, match="no near-tie"):
        float32_logits(weights, replace(workload, choices=(step.expert_choices() + 1) % 8))


@pytest.mark.parametrize(("family", "form"), [("mixtral", None), ("qwen3-moe", None), ("mixtral", "int4/g32/sym/fp16")])
def test_verify_passes_a_sound_mixture(family, form, tmp_path):
    artifact = artifact_of(family, tmp_path, form, sizes=(4,), max_context=80, drafted=2)
    engine = adamk.load(artifact, published_tensors(CONFIGS[family]), "cpu")
    (_, variant), (_, chain) = check_variants(engine)
    for check in (check_logits(engine), variant, chain):
        assert not check.faults
        assert 0 < check.transformers_distance < 0.03  # One that routed by itself would be further, and allow more.


def test_a_mixtures_kernel_is_as_near_to_float32_as_transformers(tmp_path, monkeypatch):
    family = "qwen3-moe"
    engine = adamk.load(
        artifact_of(family, tmp_path, sizes=(4,), max_context=32), fused_tensors(CONFIGS[family]), "cpu"
    )
    monkeypatch.setattr(kernels, "random_weights", lambda *_: engine.weights)
    monkeypatch.setattr(variants, "_TOKENS", 16)
    rig = kernels.Rig(engine.graph, batch=4, max_context=32, page_tokens=engine.runner.cache.page_tokens)
    ((_, check),) = check_variants(on_kernel(engine, rig))
    assert not check.faults
    assert 0 < check.transformers_distance < 0.03


def test_verify_finds_wrong_choices_and_wrong_weights(tmp_path, monkeypatch):
    engine = adamk.load(artifact_of("qwen3-moe", tmp_path, max_context=20), "random", "cpu")
    with monkeypatch.context() as patch, pytest.raises(CheckError, match="no near-tie"):
        patch.setattr(expert_products, "highest", lambda scores, top: scores.topk(top + 1).indices[:, 1:])
        check_logits(engine)
    route_to = expert_products.route_to
    monkeypatch.setattr(
        expert_products, "route_to", lambda *given: route_to(*given) * torch.tensor([1, 1, 1, 1.1, 1.1, 1.1])
    )
    assert check_logits(engine).faults


def test_the_original_of_a_packed_mixture_is_read_from_its_folder(tmp_path):
    config, artifact = CONFIGS["mixtral"], artifact_of("mixtral", tmp_path, "int4/g32/sym/fp16")
    folder = write_checkpoint(tmp_path / "original", config, published_tensors(config))
    original = original_model(artifact, *open_original(artifact, folder), CPU)
    model = tiny_model(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert distance(original.all_logits([[5, 6, 7]]), model(torch.tensor([[5, 6, 7]])).logits.detach()) < 1e-5


def test_the_plugins_suite_leaves_out_what_is_not_like_a_llama():
    left_out = [case.name for case in select([]) if case not in select([], for_plugins=True)]
    assert left_out[:4] == ["falcon7b", "falcon40b", "gemma2-2b", "qwen3-30b-a3b"] and "qwen3-8b-tree16" in left_out


def test_a_mixtures_kernel_is_checked_and_timed_on_the_emulator():
    graph = mixture(decoder(layers=1, inner=64))
    wanted = Target(SMALL_CARD, graph.dtype, (2,), 40)
    trial = Trial(graph, wanted, best(graph, wanted))
    assert LocalCard(CPU, compile_emulated, EmulatedKernel).measure(trial, compile_emulated(trial), 40) > 0


@pytest.mark.parametrize(("card", "built"), [("h100", []), ("h200", ["falcon40b"])])
def test_a_suite_skips_falcon40b_with_a_note_where_only_its_weights_would_fit(card, built, monkeypatch, known_rate):
    progress, notes, asked = Progress(), [], []
    monkeypatch.setattr(modes, "local_deployment", lambda words, *_: load_deployment([*words, f"+gpu={card}"]))
    monkeypatch.setattr(modes.Run, "_side_by_side", lambda _, jobs, *__: asked.extend(case.name for case, _ in jobs))
    monkeypatch.setattr(type(progress), "note", lambda _, text: notes.append(text))
    modes.Run(CPU, False, progress, notes.append).suite(select(["falcon40b"]))
    assert asked == built
    assert notes == ["falcon40b is skipped, as it needs a card of 100 GB or more."] * (not built)


def test_a_suite_whose_rows_are_all_skipped_ends_quietly(known_rate):
    rows, case = [], Case("huge", ("+model=smollm2",), 40, 0.5, least_memory_gb=999)
    modes.Run(CPU, False, Progress(), rows.append).suite([case])
    assert not rows
