"""The benchmark runs and judges rightly. Its figures are not tested."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from adamk.bench.transfer import contest
from adamk.bench.transfer.contest import ORAS_PULL, PULL, PUSH, Result, Run
from adamk.bench.transfer.loopback import write_checkpoint
from tests.checkpoint.samples import read
from tests.registry.samples import need, written


def result(push_bytes, *pulls_s):
    runs = [Run(PUSH, 1, 1, push_bytes)]
    for ours, theirs in pulls_s:
        runs += [Run(PULL, ours, 1, 10**7), Run(ORAS_PULL, theirs, 1, 10**9)]
    return Result(4 * 10**9, runs)


def test_it_measures_each_command_without_the_memory_of_its_caller(empty_cache, monkeypatch, bundle):
    need("docker-registry", "oras")
    monkeypatch.setattr(contest, "_build", lambda work, _: written(work / "out", bundle))
    ballast = b"x" * (300 << 20)
    measured = contest.measure(1, tls=True, say=lambda _: None, rounds=2)
    assert [found.command for found in measured.runs] == [PUSH, PULL, ORAS_PULL, ORAS_PULL, PULL]
    assert all(found.wall_s > 0 and found.cpu_s > 0 and 0 < found.peak_bytes < len(ballast) for found in measured.runs)
    assert measured.artifact_bytes == sum(map(len, bundle.contents().values()))
    assert not list(empty_cache.iterdir())


def test_its_checkpoint_is_a_whole_llama_of_the_size_asked_for(tmp_path):
    write_checkpoint(tmp_path / "model", 20_000_000)
    checkpoint = read(tmp_path / "model")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "model"))
    assert {name: tensor.shape for name, tensor in checkpoint.tensors.items()} == {
        name: tuple(parameter.shape) for name, parameter in model.named_parameters()
    }
    assert 20_000_000 <= checkpoint.weight_files()["model.safetensors"].size < 40_000_000


@pytest.mark.parametrize(
    ("measured", "exits", "words"),
    [
        (result(199_999_999, (10, 8), (100, 80), (10, 1)), 0, ""),
        (result(200_000_000, (10, 8)), 4, "took 200 MB"),
        (result(10**7, (10, 7.9), (100, 79), (1, 10)), 4, "0.79 times"),
    ],
)
def test_a_missed_target_exits_4(adamk, monkeypatch, measured, exits, words):
    monkeypatch.setattr("adamk.cli.measure.registry.measure", lambda *_: measured)
    said = adamk("bench", "--registry", exits=exits)
    assert words in said if exits else said["registry"]["speed_of_oras"] == 0.8


@pytest.mark.parametrize("words", [("--tls",), ("--registry", "--suite"), ("--registry", "--gigabytes", "0")])
def test_options_that_do_not_go_together(adamk, words):
    assert "--gigabytes" in adamk("bench", *words, exits=2)


def test_missing_programs_are_named(adamk, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs docker-registry and oras" in adamk("bench", "--registry", exits=5)
