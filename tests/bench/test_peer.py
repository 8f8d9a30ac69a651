"""`--peer` without vLLM. tests/vllm_engine has the real one."""

import json
import os
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from adamk.artifact.store import open_artifact
from adamk.bench import kernel, modes
from adamk.bench.peers import rows as peer_rows
from adamk.bench.peers import vllm_process
from adamk.bench.peers.steps import Delivery, request_shape, require_distinct_tokens, step_ms, timed_steps
from adamk.bench.peers.vllm_model import model_config
from adamk.bench.peers.vllm_run import Job, Result
from adamk.bench.results import Row
from adamk.bench.suite import Case
from adamk.checkpoint.quantisation.methods import scheme_of
from adamk.checkpoint.requested import FORMATS
from adamk.cli.host import engines
from adamk.cli.main import main
from adamk.cli.measure.kernel import _print_table
from adamk.compiler import Progress
from adamk.errors import CheckError, DoesNotFitError, InputError
from adamk.graph.codecs import MXFP4, WHOLE_ROW, WeightFormat
from adamk.graph.quantised import HEAD, linears, with_formats
from tests.bench.samples import CONFIG, write_artifact
from tests.graphs import decoder

CPU = torch.device("cpu")
ROW = Row("llama7b", "fp16", 1, 512, "bulk", 200_000, 4.5, 4.23, error=0.01, repeatable=True, must=0.9)


def deliveries_of(starts, prompt_tokens, tokens, skipped=()):
    """Sequence n is prefilled in step starts[n], for a second. Decoding takes 1 ms, and 1 µs for each token in view."""
    made, now, found = [0] * len(starts), 0.0, []
    while min(made) < tokens:
        step = len(found)
        rows = [n for n, start in enumerate(starts) if start <= step and made[n] < tokens and (step, n) not in skipped]
        now += 1e-3 + sum(1e-6 * (prompt_tokens + made[n]) if made[n] else 1 for n in rows)
        found.append(Delivery(now, {str(n): [1000 * n + made[n]] for n in rows}))
        for n in rows:
            made[n] += 1
    return found


@pytest.mark.parametrize(
    ("starts", "context"),
    [([0], 512), ([0], 8), ([0, 0, 1, 1], 512), ([0, 20, 20, 20], 512), (range(0, 256, 8), 32768)],
)
def test_only_steps_of_the_whole_batch_are_timed_and_their_mean_context_is_the_rows(starts, context):
    batch = len(starts)
    prompt_tokens, tokens = request_shape(batch, context)
    deliveries = deliveries_of(starts, prompt_tokens, tokens)
    found = step_ms(deliveries, timed_steps(deliveries, batch, prompt_tokens, context))
    assert found == pytest.approx(1 + batch * context / 1000, abs=batch * 0.49 / 1000)


@pytest.mark.parametrize(
    ("starts", "context", "skipped"),
    [([0, 128], 512, ()), ([0, 0], 512, {(60, 1)}), ([0], 6, ()), ([0], 1, ())],
    ids=["one after the other", "preempted", "short", "no room"],
)
def test_a_batch_that_does_not_decode_together_has_no_time(starts, context, skipped):
    prompt_tokens, tokens = request_shape(len(starts), context)
    with pytest.raises(CheckError, match="did not decode the whole batch"):
        timed_steps(deliveries_of(starts, prompt_tokens, tokens, skipped), len(starts), prompt_tokens, context)


def test_sequences_that_converge_are_found():
    apart = deliveries_of([0] * 4, 10, 20)
    require_distinct_tokens(apart, range(2, 18))
    paired = [Delivery(it.time_s, {name: [int(name) // 2] for name in it.tokens}) for it in apart]
    with pytest.raises(CheckError, match="fewer experts"):
        require_distinct_tokens(paired, range(2, 18))


def packed(tmp_path, layers, head=None):
    graph = decoder(tied=True)
    formats = {name: form for name, _, layer in linears(graph) if (form := head if layer is None else layers)}
    config = CONFIG | {"tie_word_embeddings": True, "quantization_config": {"quant_method": "gptq", "bits": 4}}
    return open_artifact(write_artifact(tmp_path, with_formats(graph, formats), config))


def test_a_16_bit_model_gets_its_dtype_and_its_head(tmp_path):
    expected = CONFIG | {"dtype": "bfloat16", "architectures": ["LlamaForCausalLM"]}
    assert model_config(open_artifact(write_artifact(tmp_path))) == expected


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        (FORMATS["w4a16"], None),
        (FORMATS["fp8"], None),
        (WeightFormat("int4", 32, False, "fp16"), WeightFormat("int8", WHOLE_ROW, True, "fp16")),
        (None, FORMATS["w8a16"]),
    ],
)
def test_the_formats_read_back_from_the_config(tmp_path, layers, head):
    config = model_config(packed(tmp_path, layers, head))
    scheme = scheme_of(config["quantization_config"], "bf16", "config.json")
    wanted = {"model.layers.1.mlp.gate_proj": layers, "lm_head": head, "model.layers.1.mlp.gate": None}
    for module, form in wanted.items():
        storage = scheme.storage_of(module)
        assert (storage and storage.form) == (form and replace(form, scale_type="bf16"))
    assert (scheme.unapplied, config["tie_word_embeddings"]) == ((), head is None)


def test_4_bit_floats_keep_the_checkpoints_own_settings(tmp_path):
    graph = with_formats(decoder(), {name: MXFP4 for name, *_ in linears(decoder()) if "mlp" in name})
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    artifact = open_artifact(write_artifact(tmp_path, graph, CONFIG | settings))
    assert model_config(artifact)["quantization_config"] == settings["quantization_config"]
    with pytest.raises(InputError, match="only as a checkpoint has them"):
        model_config(open_artifact(write_artifact(tmp_path, graph)))


def test_layers_in_several_formats_are_not_passed_off_as_one(tmp_path):
    graph = decoder()
    graph = with_formats(
        graph, {name: FORMATS["w4a16"] for name, *_ in linears(graph) if "mlp" in name or name == HEAD}
    )
    with pytest.raises(InputError, match="differ in format"):
        model_config(open_artifact(write_artifact(tmp_path, graph)))


@pytest.fixture
def jobs(monkeypatch):
    """Those that vLLM was asked for. A batch of n takes it 1000 n ms, but it fails at 3."""
    asked, tables = [], []

    def open_model(*arguments, real=kernel.open_model):
        model = real(*arguments)
        tables.append(weakref.ref(next(iter(model.weights.values()))))
        return model

    def time_vllm(job, device):
        assert tables and all(table() is None for table in tables), "adamk's weights are still on the card"
        asked.append(job)
        return Result("0.35.0", ["It ran out of memory." if n == 3 else 1000.0 * n for n in job.sizes])

    monkeypatch.setattr(kernel, "read_bytes_per_ms", lambda device: 1e8)
    monkeypatch.setattr(kernel, "open_model", open_model)
    monkeypatch.setattr(peer_rows, "time_vllm", time_vllm)
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    return asked


def bench(capsys, *arguments):
    code = main(["bench", *map(str, arguments), "--device", "cpu", "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_a_failed_batch_costs_no_other_figure_and_fails_the_command(tmp_path, capsys, jobs):
    artifact = write_artifact(tmp_path, sizes=(1, 3, 4))
    code, result = bench(capsys, artifact, "--weights", "random", "--no-baseline", "--peer", "vllm")
    assert [row["peers"] for row in result["rows"]] == [{"vllm": 1000}, {}, {"vllm": 4000}]
    assert ["peer_failures" in row for row in result["rows"]] == [False, True, False]
    assert (code, result["error"]["message"]) == (5, "tiny: vLLM has no time for batch 3. It ran out of memory.")
    assert [(job.context, job.sizes, job.mixture) for job in jobs] == [(96, [1, 3, 4], False)]


def test_no_peer_runs_unasked(tmp_path, capsys, jobs):
    code, result = bench(capsys, write_artifact(tmp_path), "--weights", "random", "--no-baseline")
    assert (code, result["rows"][0]["peers"], jobs) == (0, {}, [])


def test_a_suites_rows_of_one_model_share_an_engine_and_a_tree_meets_a_batch(tmp_path, monkeypatch, jobs):
    folders = [
        write_artifact(tmp_path),
        write_artifact(tmp_path, decoder(inner=64), CONFIG | {"intermediate_size": 64}),
        write_artifact(tmp_path, drafted=3),
    ]
    built, rows = [*map(open_artifact, folders), DoesNotFitError("too large")], []
    monkeypatch.setattr(modes, "prepare", lambda *_: [*built, built[0]])
    cases = [Case(name, ("+model=smollm2",), 50 if name == "e" else 40, 0, only_trees=name == "c") for name in "abcde"]
    with pytest.raises(DoesNotFitError, match="too large"):
        modes.Run(CPU, False, Progress(), rows.append, "vllm").suite(cases)
    assert [(row.name, row.peers["vllm"]) for row in rows] == [("a", 1000), ("b", 1000), ("c", 4000), ("e", 1000)]
    shapes = [(job.config["intermediate_size"], job.context, job.sizes) for job in jobs]
    assert shapes == [(256, 40, [1, 4]), (64, 40, [1]), (256, 50, [1])]


@pytest.mark.parametrize(
    ("error", "raised", "peers"),
    [(torch.OutOfMemoryError, DoesNotFitError, {"vllm": 1000}), (KeyboardInterrupt, KeyboardInterrupt, {})],
)
def test_a_row_outlives_the_end_of_the_next(tmp_path, monkeypatch, jobs, error, raised, peers):
    def reference(weights, workload, real=kernel.float32_logits):
        if workload.batch == 2:
            raise error
        return real(weights, workload)

    monkeypatch.setattr(kernel, "float32_logits", reference)
    artifact, rows = open_artifact(write_artifact(tmp_path, sizes=(1, 2))), []
    with pytest.raises(raised):
        modes.Run(CPU, False, Progress(), rows.append, "vllm").artifact(artifact, "random", 40)
    assert [(row.batch, row.peers, bool(row.peer_failures)) for row in rows] == [(1, peers, not peers)]


@pytest.mark.parametrize(
    ("changes", "met", "cells"),
    [
        ({"peers": {"vllm": 5.4}}, True, "5.400 1.20"),
        ({"peers": {"vllm": 4.5}}, False, "4.500 1.00"),
        ({"peer_failures": ("It broke.",)}, False, "failed"),
    ],
)
def test_a_row_is_met_only_ahead_of_its_peer(capsys, changes, met, cells):
    row = replace(ROW, **changes)
    assert (ROW.met, row.met) == (True, met)
    _print_table("H100", [row])
    assert f"94.0% {cells} 0.0100" in " ".join(capsys.readouterr().out.split())


def test_a_missing_vllm_is_an_error_before_any_build(capsys, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda name: None)
    monkeypatch.setattr(modes, "build_in_cache", pytest.fail)
    code, result = bench(capsys, "+model=smollm2", "--peer", "vllm")
    assert code == 5 and "vLLM is not installed beside adamk. Install it: pip" in result["error"]["message"]


@pytest.mark.parametrize("mode", ["--ablation", "--plugins", "--serve", "--registry"])
def test_other_modes_refuse_a_peer(capsys, mode):
    code, result = bench(capsys, mode, "--peer", "vllm")
    assert code == 2 and ("only --gigabytes" if mode == "--registry" else "--peer") in result["error"]["message"]


def with_program(monkeypatch, text, device=CPU, batches=(1, 2, 3)):
    """`text` stands in for the process. It has the job's sizes as `batches`, and `write` for its outcomes."""
    start = (
        "import json, os, subprocess, sys, time\n"
        "batches = json.load(open(sys.argv[1]))['sizes']\n"
        "def write(outcomes, version='1'):\n"
        "    with open(sys.argv[2], 'w') as file: json.dump({'version': version, 'outcomes': outcomes}, file)\n"
    )
    monkeypatch.setattr(vllm_process, "COMMAND", (sys.executable, "-c", start + text))
    return vllm_process.time_vllm(Job({}, False, 40, list(batches)), device)


def test_an_engine_that_dies_is_started_again_for_the_next_batch(monkeypatch):
    text = "write([n / 2 for n in batches[: batches.index(2) if 2 in batches else None]])\nassert 2 not in batches, 'x'"
    first, second, third = with_program(monkeypatch, text).outcomes
    assert (first, third) == (0.5, 1.5)
    assert second.startswith("Its process exited with 1.") and second.endswith("AssertionError: x")


def test_a_failed_start_gives_its_cause_from_far_up_the_log(monkeypatch):
    text = "print('(EngineCore) ValueError: no room', *range(99), 'See the root cause above.', sep='\\n')\nsys.exit(1)"
    outcomes = with_program(monkeypatch, text).outcomes
    assert len(outcomes) == 3 and all("It did not start." in it and "ValueError: no room" in it for it in outcomes)


def test_a_hung_engine_is_stopped_with_its_children(monkeypatch):
    monkeypatch.setattr(vllm_process, "TIMEOUT_S", 2)
    text = "write([], str(subprocess.Popen(['sleep', '60']).pid))\ntime.sleep(60)"
    result = with_program(monkeypatch, text, batches=[1])
    assert "stopped after 2 s" in result.outcomes[0]
    until = time.monotonic() + 10
    while is_running(result.version):
        assert time.monotonic() < until
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path("/proc", pid, "stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("visible", "device", "card"), [("", "cuda:1", "1"), ("5,3", "cuda:1", "3"), ("5", "cpu", "-1")]
)
def test_the_engine_gets_the_rows_card_and_no_plugin(monkeypatch, visible, device, card):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible, "ADAMK_ARTIFACT": "a", "VLLM_OWN": "b"})
    text = "write([os.environ.get(name) for name in ('CUDA_VISIBLE_DEVICES', 'ADAMK_ARTIFACT', 'VLLM_OWN')])"
    assert with_program(monkeypatch, text, torch.device(device)).outcomes == [card, None, "b"]
