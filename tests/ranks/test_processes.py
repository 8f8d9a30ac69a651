"""Sharded artifacts on the CPU, with a real process for each rank. Each process takes seconds to start."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import adamk
from adamk.cli.main import main
from adamk.errors import CheckError, InputError
from adamk.measure.reference import distance
from adamk.runtime import Engine
from adamk.runtime.ranks import collectives
from adamk.runtime.ranks.rank import Rank
from adamk.runtime.serving.api import NotServingError, Sampling
from adamk.scheduling.sequences import CheckedRequest
from adamk.spec import SpeculationSpec
from adamk.verify.variants import check_variants
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read, tensors, write_checkpoint, write_tokenizer
from tests.http.harness import eventually, running
from tests.models import HYBRIDS, save_tiny, tiny_model
from tests.ranks.samples import divided, is_running
from tests.runtime.samples import write_artifact
from tests.serving.clients import serving

PROMPTS = [[5, 6, 7, 8, 9], [200], list(range(20, 45))]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    checkpoint = read(write_tokenizer(write_checkpoint(folder / "checkpoint")))
    return write_artifact(folder, checkpoint, batch_sizes=(1, 2), max_context=250)


@pytest.fixture(scope="module")
def halved(whole):
    return divided(whole, 2)


@pytest.fixture(scope="module")
def exact():
    """In float32, the ranks choose the very tokens that one card does."""
    return {name: tensor.float() for name, tensor in tensors().items()}


def followers_of(owner):
    group = owner.runner.group if isinstance(owner, Engine) else owner.rank_group
    return [process.pid for process in group.followers.processes]


def test_ranks_verify_drafts(whole, exact, tmp_path):
    speculating = write_artifact(
        tmp_path, batch_sizes=(1, 2), max_context=250, speculation=SpeculationSpec("lookup", 3)
    )
    with adamk.load(divided(speculating, 2), exact, "cpu") as engine:
        drafted = engine.generate_batch(PROMPTS, 60, ignore_eos=True)
    plain = adamk.load(whole, exact, "cpu").generate_batch(PROMPTS, 60, ignore_eos=True)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert min(each.steps for each in drafted) < 59


def test_ranks_keep_recurrent_state_through_drafts_beams_and_verify(tmp_path, monkeypatch):
    monkeypatch.setattr("adamk.scheduling.lookup.Lookup.guesses", lambda _: iter([(5, 1.0)] * 2))
    config, speculation = HYBRIDS["qwen3.5"], SpeculationSpec("lookup", 2)
    graph, checkpoint = capture_config(config).graph.with_chain_rows(3), read(save_tiny(tmp_path / "model", config))
    artifact = write_artifact(tmp_path, checkpoint, graph, (2,), 48, speculation=speculation, beam_width=3)
    weights, prompts = tiny_model(config).state_dict(), [[5, 6, 7] * 3, list(range(3, 30))]
    alone = adamk.load(artifact, weights, "cpu")
    with adamk.load(divided(artifact, 2), weights, "cpu") as engine:
        ours, theirs = (each.generate_batch(prompts, 20, ignore_eos=True) for each in (engine, alone))
        assert ours == theirs and any(map(engine.executor.steps.get, engine.runner.tree_rows))
        ours, theirs = (each.beam_search(prompts[0], 3, max_tokens=4) for each in (engine, alone))
        assert [item.token_ids for item in ours] == [item.token_ids for item in theirs]
        assert [item.score for item in ours] == pytest.approx([item.score for item in theirs], abs=1e-4)
        assert max(check.distance for _, check in check_variants(engine)) < 1e-4


def test_ranks_search_in_trees_and_in_wide_passes_and_score_a_prompt(exact, tmp_path):
    searching = write_artifact(tmp_path, batch_sizes=(1, 2), max_context=250, beam_width=80)
    choices, alone = [[5, 6, 7, 8], [5, 6, 9], [10, 11, 12]], adamk.load(searching, exact, "cpu")
    with adamk.load(divided(searching, 2), exact, "cpu") as engine:
        for asked in ({"max_tokens": 4}, {"choices": choices}):
            ours, theirs = (each.beam_search(PROMPTS[2][:14], 80, **asked) for each in (engine, alone))
            assert [item.token_ids for item in ours] == [item.token_ids for item in theirs]
            assert [item.score for item in ours] == pytest.approx([item.score for item in theirs], abs=1e-4)
        assert {size: count for size, count in engine.executor.steps.items() if count} == {64: 1, 81: 3}
        request = CheckedRequest("", PROMPTS[2], 1, Sampling(prompt_logprobs=0))
        ours, theirs = ([it.chosen for it in next(each._events([request])).prompt_logprobs] for each in (engine, alone))
        assert len(ours) == 24 and ours == pytest.approx(theirs, abs=1e-4)


def test_four_ranks_generate_what_one_card_does_until_one_is_killed(whole, exact):
    alone, engine = (adamk.load(artifact, exact, "cpu") for artifact in (whole, divided(whole, 4)))
    assert engine.generate_batch(PROMPTS, 6) == alone.generate_batch(PROMPTS, 6)
    assert distance(*(it.teacher_force(PROMPTS[2], PROMPTS[0]) for it in (engine, alone))) < 1e-5
    with pytest.raises(InputError, match="vocabulary"):
        engine.generate([9999])
    engine.runner.kernels[1].reset()

    stream, pids = engine.stream(PROMPTS[0], 200, ignore_eos=True), followers_of(engine)
    assert next(stream).token_id == alone.generate(PROMPTS[0], 1).token_ids[0]
    os.kill(pids[1], signal.SIGKILL)
    for call in (lambda: list(stream), lambda: engine.generate([1])):
        with pytest.raises(CheckError, match=r"process of rank 2 \(cpu\) was ended by signal 9"):
            call()
    assert len(pids) == 3 and not any(map(is_running, pids))


def test_the_service_samples_as_one_card_does_and_fails_its_requests_with_a_rank(whole, halved, exact):
    samplings = [Sampling(), Sampling(temperature=1.5, seed=7, top_k=50, repetition_penalty=1.3)]

    def answers(client):
        return [client.generate(PROMPTS, 8, sampling=sampling) for sampling in samplings]

    with serving(whole, exact, chunk_tokens=16) as client:
        wanted = answers(client)
    with serving(halved, exact, chunk_tokens=16) as client:
        assert answers(client) == wanted and wanted[0] != wanted[1]
        (pid,), request = followers_of(client.service), client.request([1], 200)
        os.kill(pid, signal.SIGSTOP)
        client.service.submit([request])
        os.kill(pid, signal.SIGKILL)
        assert "rank 1 (cpu) was ended by signal 9" in client.finish(request)[0][-1].error
        client.wait_for(lambda: client.failures)
        with pytest.raises(NotServingError):
            client.service.submit([client.request([1], 1)])
    assert [type(failure) for failure in client.failures] == [CheckError] and not is_running(pid)


def test_the_server_answers_as_run_does_and_outlives_a_signal_to_its_ranks(halved, capsys):
    assert main(["run", str(halved.path), "--prompt", "hello", "--max-tokens", "5", "--device", "cpu", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    with running(halved) as served:
        service = served.server._service
        (pid,) = followers_of(service)
        os.kill(pid, signal.SIGTERM)
        answer = served.answer(prompt="hello", max_tokens=5, temperature=0)
        assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == (printed["text"], 5)
    assert service.failure is None and not is_running(pid)


def test_a_follower_s_error_reaches_the_caller_and_a_backend_s_greeting_does_not(halved, monkeypatch, capfd):
    gloo = collectives._gloo
    monkeypatch.setattr(collectives, "_gloo", lambda *given: os.write(1, b"connected") and gloo(*given))
    engine = adamk.load(halved, "random", "cpu")
    os.write(1, b"mine")
    assert capfd.readouterr().out == "mine"
    engine.runner.group.followers.send((Rank.reset.__name__, (99,), False))
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 \(cpu\) has failed.*KeyError: 99"):
        engine.generate([1])
    assert not any(map(is_running, followers_of(engine)))


SCRIPT = """
import os, sys, adamk
engine = adamk.load(sys.argv[1], device="cpu")
tokens = engine.generate([1, 2], 3, ignore_eos=True).token_ids
print(len(tokens), engine.runner.group.followers.processes[0].pid, flush=True)
engine.runner.group.followers.send(("step", (1, (1, 1), False), False))  # It now waits inside a collective.
os.kill(os.getpid(), 9)
"""


def test_a_script_needs_no_main_guard_and_leaves_no_rank_behind_even_if_killed(halved, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, tmp_path / "script.py", halved.path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGKILL, done.stderr
    count, pid = map(int, done.stdout.split())
    assert count == 3
    eventually(lambda: not is_running(pid))


def test_bad_weights_are_refused_before_any_process_starts(halved, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(CheckError, match="other weights"):
        adamk.load(halved, write_checkpoint(tmp_path, tensors(seed=1)), "cpu")
    with pytest.raises(InputError, match="lack the tensor"):
        adamk.load(halved, {"model.norm.weight": torch.ones(128)}, "cpu")
