"""`adamk verify --engine`, against the TensorRT-LLM stand-in, and `adamk bench --plugins`."""

import json
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.bench import plugins
from adamk.bench.suite import Case
from adamk.cli.main import main
from adamk.errors import CheckError, DoesNotFitError
from adamk.runtime.plugins.trtllm import adapter
from adamk.verify import engine_check, engine_process, engine_run
from tests.bench.samples import write_artifact
from tests.capture.harness import capture_config
from tests.http.harness import eventually
from tests.models import OTHER_FAMILIES
from tests.trtllm import samples
from tests.trtllm_stand_in import stand_in


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return samples.build(tmp_path_factory.mktemp("built"), "qwen3", (1, 2), max_context=32)


@pytest.fixture
def in_this_process(monkeypatch):
    """The engine's runs, without the seconds that new processes take."""

    def start(command, env, **options):
        def run(descriptor):
            with mock.patch.dict(os.environ, env, clear=True), stand_in():
                engine_run.main(descriptor)

        thread = threading.Thread(target=run, args=[os.dup(int(command[-1]))])
        thread.start()
        return mock.Mock(wait=thread.join, poll=lambda: None if thread.is_alive() else 0)

    monkeypatch.setattr(engine_process, "subprocess", mock.Mock(Popen=start, TimeoutExpired=subprocess.TimeoutExpired))
    monkeypatch.setattr(engine_process, "end_with_workers", lambda _: None)
    monkeypatch.setattr("adamk.cli.host.engines.find_spec", lambda name: True)


def command(capsys, *words):
    code = main([*map(str, words), "--device", "cpu", "--json"])
    output = capsys.readouterr()
    return code, json.loads(output.out), " ".join(output.err.split())


def test_verify_compares_every_size_and_times_both_paths(built, in_this_process, capsys):
    code, result, log = command(capsys, "verify", built.artifact.path, "--engine", "trtllm", "--planned-cache")
    assert code == 0, log
    assert result["first_token"]["prompt_tokens"] == 31 and "stream" not in result
    assert [path["batch"] for path in result["paths"]] == [time["batch"] for time in result["times"]] == [1, 2]
    assert all(path["steps"] > 8 and path["longest"] >= 30 and 0 < path["logits"] < 0.04 for path in result["paths"])
    assert result["share"]["kernel_steps"] > result["share"]["engine_steps"] > 0


def test_verify_fails_on_a_mismatch(built, in_this_process, monkeypatch, capsys):
    def swapped(metadata, tokens, right=adapter.step_of):
        step = right(metadata, tokens)
        return replace(step, key_tables=step.value_tables, value_tables=step.key_tables)

    monkeypatch.setattr(adapter, "step_of", swapped)
    code, result, log = command(capsys, "verify", built.artifact.path, "--engine", "trtllm")
    assert code == 4 and "does not match the engine's own" in log and "times" not in result


def test_verify_shows_the_cause_of_an_engine_that_stops(built, monkeypatch, capsys):
    monkeypatch.setattr("adamk.cli.host.engines.find_spec", lambda name: True)
    monkeypatch.setattr(engine_process, "COMMAND", ("sh", "-c", "echo MemoryError: no room >&2; seq 40"))
    code, _, log = command(capsys, "verify", built.artifact.path, "--engine", "vllm")
    assert code == 4 and "From its log: MemoryError: no room 29 30" in log


def test_a_failure_ends_the_engines_that_are_still_starting_and_their_workers(built, monkeypatch, tmp_path):
    worker = f"sleep 600 & echo $! >> {tmp_path / 'workers'}"
    script = f'{worker}; [ "$ADAMK_COMPARE" = 1 ] || wait; sleep 0.5'
    monkeypatch.setattr(engine_process, "COMMAND", ("sh", "-c", script))
    monkeypatch.setattr(engine_check.EngineCheck, "_all_fit", lambda _: True)
    check = engine_check.EngineCheck("vllm", built.artifact, built.checkpoint, torch.device("cpu"), planned_cache=True)
    with pytest.raises(CheckError, match="stopped with the plugin"), check:
        check.compare()
    workers = [Path("/proc", number, "cmdline") for number in (tmp_path / "workers").read_text().split()]
    assert len(workers) == 3
    eventually(lambda: not any(it.exists() and it.read_text() for it in workers))


@pytest.mark.parametrize(("words", "code", "cause"), [((), 5, "not installed"), (("--weights", "random"), 2, "DIR")])
def test_verify_needs_the_engine_and_a_checkpoint(built, monkeypatch, capsys, words, code, cause):
    monkeypatch.setattr("adamk.cli.host.engines.find_spec", lambda name: None)
    found, _, log = command(capsys, "verify", built.artifact.path, "--engine", "vllm", *words)
    assert found == code and cause in log


def test_bench_has_a_row_for_each_layout_and_size(built, capsys):
    code, result, log = command(capsys, "bench", built.artifact.path, "--plugins", "--context", 17)
    assert code == 0, log
    rows = result["plugins"]
    assert [(row["batch"], row["layout"]) for row in rows] == [(b, name) for b in (1, 2) for name in plugins.LAYOUTS]
    assert all(row["error"] < 0.04 and row["overhead"] == row["step_ms"] / row["builtin_ms"] - 1 for row in rows)


def test_layers_whose_heads_differ_are_timed_in_their_one_layout(tmp_path):
    config = OTHER_FAMILIES["gemma4"]
    artifact = open_artifact(write_artifact(tmp_path, capture_config(config).graph, config))
    (row,) = plugins.plugin_rows(artifact, "random", 9, torch.device("cpu"))
    assert row.layout == "vllm-LBHNC" and row.right


def test_the_suite_goes_on_past_a_model_that_does_not_build(built, monkeypatch, capsys):
    cases = [Case(name, ("+model=smollm2",), 17, 0.5) for name in ("first", "second")]
    monkeypatch.setattr("adamk.cli.measure.tables.select_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr("adamk.cli.measure.plugins.select", lambda *_, **__: cases)
    monkeypatch.setattr("adamk.cli.measure.plugins.prepare", lambda *_: [DoesNotFitError("too large"), built.artifact])
    assert main(["bench", "--plugins", "--suite", "--json"]) == 3
    output = capsys.readouterr()
    assert "first failed: too large" in output.err
    assert len(json.loads(output.out)["plugins"]) == 2 * len(plugins.LAYOUTS)


def test_bench_fails_on_a_pool_that_was_laid_out_wrongly(built, monkeypatch, capsys):
    def swapped(workload):
        laid = plugins.vllm_pool(workload, tokens_outside=True)
        return replace(laid, pool=replace(laid.pool, keys=laid.pool.values, values=laid.pool.keys))

    monkeypatch.setattr("adamk.bench.plugins.LAYOUTS", {"swapped": swapped})
    code, result, _ = command(capsys, "bench", built.artifact.path, "--plugins", "--context", 17)
    assert code == 4 and not any(row["met"] for row in result["plugins"])
