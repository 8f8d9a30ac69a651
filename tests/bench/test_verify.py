import json

import pytest
import torch

import adamk
from adamk.cli.main import main
from adamk.errors import CheckError
from adamk.measure.reference import distance, without_tf32
from adamk.runtime.eager.interpreter import InterpretedKernel
from adamk.runtime.weights.given import random_weights
from adamk.verify.latency import time_requests
from adamk.verify.logits import Goal, LogitsCheck, check_logits, rank, slo_verdict, steps_for
from adamk.verify.upstream import Upstream
from tests.bench.samples import CONFIG, with_attrs, write_artifact
from tests.graphs import decoder
from tests.models import FAMILIES, tiny_model


def verify(capsys, folder, *arguments, weights="random"):
    code = main(["verify", str(folder), "--weights", str(weights), "--device", "cpu", "--json", *arguments])
    captured = capsys.readouterr()
    return code, json.loads(captured.out, parse_constant=pytest.fail), captured.err


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_the_transformers_model(family):
    model = tiny_model(FAMILIES[family])
    weights = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
    addresses = {name: tensor.data_ptr() for name, tensor in weights.items()}
    tokens = list(range(3, 83))
    upstream = Upstream(FAMILIES[family], weights)

    for float32 in (True, False, True):
        for name, parameter in model.named_parameters():
            parameter.data = weights[name].float() if float32 else weights[name]
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0, -5:]
        result = upstream.forward(tokens, 5, float32)
        assert distance(result.logits, expected) < 1e-6
        assert {keys.shape[1] for keys in result.keys} == {len(tokens)}
    assert {name: tensor.data_ptr() for name, tensor in weights.items()} == addresses
    assert {parameter.data_ptr() for parameter in upstream._model.parameters()} == set(addresses.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_the_same_in_pieces(family, monkeypatch):
    monkeypatch.setattr("adamk.verify.pieces._MOST_TOKENS", 16)
    weights = {name: each.detach().bfloat16() for name, each in tiny_model(FAMILIES[family]).named_parameters()}
    upstream, tokens, positions = Upstream(FAMILIES[family], weights), list(range(3, 93)), [0, 15, 16, 70, 89]
    expected = upstream.forward(tokens, 90, True).logits[positions]
    assert distance(upstream.logits_at(tokens, positions, True), expected) < 1e-5


def test_only_one_module_is_in_float32_at_a_time():
    upstream = Upstream(CONFIG, random_weights(decoder(), "cpu"))
    widened = []
    for module in upstream._model.modules():
        module.register_forward_hook(
            lambda *_: widened.append(sum(p.dtype == torch.float32 for p in upstream._model.parameters()))
        )
    upstream.forward([1, 2, 3], 1, float32=True)
    assert max(widened) == 1


@pytest.mark.parametrize(
    ("graph", "config", "named"),
    [
        (decoder(tied=True), CONFIG, "only transformers uses lm_head.weight"),
        (decoder(), CONFIG | {"tie_word_embeddings": True}, "only the artifact uses lm_head.weight"),
        (decoder(), CONFIG | {"attention_bias": True}, "k_proj.bias"),
        (decoder(inner=64), CONFIG, "gate_proj.weight is"),
    ],
)
def test_a_graph_with_other_tensors_than_its_model_is_refused(graph, config, named):
    with pytest.raises(CheckError, match=named):
        Upstream(config, random_weights(graph, "cpu"))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_sound_artifact_passes(tmp_path, capsys, dtype):
    folder = write_artifact(tmp_path, decoder(dtype=dtype), sizes=(1, 3), tpot_ms=1e-6, percentile=90)
    code, result, notes = verify(capsys, folder)
    assert code == 0
    assert "megakernel is not in use" in notes
    logits, time = result["logits"], result["time"]
    assert (logits["prompt_tokens"], logits["steps"], logits["repeatable"], logits["passed"]) == (32, 64, True, True)
    assert 0 < logits["distance"] <= logits["allowed"] == 1.5 * logits["transformers_distance"] < 0.05
    assert (time["batch"], time["context"], time["percentile"]) == (3, 96, 90)
    assert (result["verdict"], result["megakernel"]) == ("not-judged", False)


def test_the_report_reads_without_json(tmp_path, capsys):
    folder = write_artifact(tmp_path, max_context=8)
    assert main(["verify", str(folder), "--weights", "random", "--device", "cpu"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "over 7 steps" in text
    assert "SLO none is set" in text


@pytest.mark.parametrize(
    "graph",
    [
        with_attrs(decoder(), "attention", scale=32**-0.5 * 1.1),
        with_attrs(decoder(), "attention", windows=(0, 64)),
        with_attrs(decoder(), "rope", frequencies=tuple(1.1e4 ** (-i / 16) for i in range(16))),
        with_attrs(decoder(), "rope", scale=1e30),
    ],
    ids=["scale", "window", "rope", "overflow"],
)
def test_a_wrong_graph_fails(tmp_path, capsys, graph):
    code, result, _ = verify(capsys, write_artifact(tmp_path, graph))
    assert (code, result["logits"]["passed"]) == (4, False)
    assert "from float32 transformers" in result["error"]["message"]


def test_an_engine_that_mixes_up_two_weights_fails(tmp_path):
    engine = adamk.load(write_artifact(tmp_path, max_context=16), "random", "cpu")
    first, second = (f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1))
    engine.weights = {**engine.weights, first: engine.weights[second], second: engine.weights[first]}
    assert check_logits(engine).faults


def test_an_engine_that_drifts_by_one_bit_fails(tmp_path, monkeypatch):
    engine = adamk.load(write_artifact(tmp_path, max_context=16), "random", "cpu")
    honest, drifts = engine.teacher_force, [1]

    def drifting(prompt, forced):
        logits = honest(prompt, forced)
        logits.view(torch.int32)[-1, -1] += drifts.pop()
        return logits

    monkeypatch.setattr(engine, "teacher_force", drifting)
    assert check_logits(engine).faults == ["The same tokens gave different logits on a repeat."]


def test_a_damaged_file_fails(tmp_path, capsys):
    folder = write_artifact(tmp_path)
    (folder / "kernels/batch1.cubin").write_bytes(b"machine cade")
    code, result, _ = verify(capsys, folder)
    assert code == 4
    assert "batch1.cubin" in result["error"]["message"]


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        (0.75, 0.5, True),
        (0.7501, 0.5, False),
        (torch.nan, 0.5, False),
        (0.1, torch.nan, False),
        (0.1, torch.inf, False),
    ],
)
def test_the_criterion(ours, theirs, passes):
    assert (not LogitsCheck(1, 64, ours, theirs, True).faults) == passes


def test_an_slo_is_met_only_if_each_of_its_times_is():
    met, missed, card = Goal("tpot_ms", 5.0, 5.0), Goal("ttft_ms", 20, 20.1), torch.device("cuda")
    assert [slo_verdict(goals, card) for goals in ([], [met], [met, missed])] == ["no-slo", "meets", "misses"]


def test_a_missed_request_is_exit_3_and_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("adamk.verify.logits.slo_verdict", lambda goals, _: slo_verdict(goals, torch.device("cuda")))
    slo = {"tpot_ms": 1e6, "ttft_ms": 1e6, "request_ms": 1e-3, "prompt_tokens": 20, "output_tokens": 5}
    code, result, _ = verify(capsys, write_artifact(tmp_path, sizes=(1, 3), max_context=24, **slo))
    time, message = result["requests"], result["error"]["message"]
    assert (code, result["verdict"]) == (3, "misses")
    assert 0 < time["first_token"]["median_ms"] <= time["first_token"]["percentile_ms"] < time["whole"]["percentile_ms"]
    assert [goal["measured_ms"] for goal in result["goals"]] == [
        each["percentile_ms"] for each in (result["time"], time["first_token"], time["whole"])
    ]
    assert "misses slo.request_ms=0.001" in message
    assert "ttft_ms" not in message


def test_a_request_decodes_in_a_full_batch_that_ends_at_the_longest_context(tmp_path, monkeypatch):
    slo = {"request_ms": 1, "prompt_tokens": 10, "output_tokens": 5}
    engine, runs = adamk.load(write_artifact(tmp_path, sizes=(1, 3), max_context=40, **slo), "random", "cpu"), []
    step = InterpretedKernel.step

    def noting(kernel, tokens, lengths, *others, **named):
        runs.append(lengths.tolist())
        step(kernel, tokens, lengths, *others, **named)

    monkeypatch.setattr(InterpretedKernel, "step", noting)
    time_requests(engine)
    assert runs == [[11, 37, 37], [12, 38, 38], [13, 39, 39], [14, 40, 40]] * 2


def test_a_request_longer_than_the_context_is_not_passed_over(tmp_path, capsys):
    code, result, _ = verify(capsys, write_artifact(tmp_path, max_context=16, ttft_ms=100, prompt_tokens=17))
    assert code == 2
    assert "takes 17 tokens of context" in result["error"]["message"]


def test_percentiles():
    times = [float(number) for number in range(300, 0, -1)]
    assert [rank(times, percentile) for percentile in (0.01, 50, 99, 100)] == [1, 150, 297, 300]
    assert [steps_for(percentile) for percentile in (50, 99, 99.5, 99.9999, 100)] == [200, 300, 600, 10_000, 10_000]


def test_tf32_is_off_inside_and_as_it_was_after():
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    try:
        with without_tf32():
            assert not matmul.allow_tf32
        assert matmul.allow_tf32
    finally:
        matmul.allow_tf32 = False
