"""The service's door: what it refuses, how requests end, and what a failure does."""

import gc
import json
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from adamk.cli.main import main
from adamk.errors import CheckError, DoesNotFitError, InputError
from adamk.runtime.eager.interpreter import InterpretedKernel
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Beam, NotServingError, ParameterError, QueueFullError, Request, Sampling
from adamk.runtime.serving.service import ThreadedService
from adamk.runtime.weights.given import random_weights
from tests.graphs import decoder
from tests.runtime.samples import write_artifact
from tests.serving.clients import PATIENCE_S, serving, tokens_of
from tests.serving.contract import assert_idle, prompt_of


@pytest.fixture
def gate(monkeypatch):
    """Decode steps wait while it is cleared."""
    gate, step = threading.Event(), InterpretedKernel.step
    gate.set()
    monkeypatch.setattr(
        InterpretedKernel, "step", lambda *given, **named: gate.wait(PATIENCE_S) and step(*given, **named)
    )
    yield gate
    gate.set()


def test_greedy_output_is_that_of_adamk_run(artifact, capsys):
    with serving(artifact, "random") as client:
        for prompt in (prompt_of(1), prompt_of(33), prompt_of(250)):
            words = ["--token-ids", ",".join(map(str, prompt)), "--weights", "random", "--device", "cpu"]
            assert main(["run", str(artifact.path), *words, "--max-tokens", "24", "--json"]) == 0
            printed = json.loads(capsys.readouterr().out)
            (events,) = client.run(client.request(prompt, 24, ignore_eos=False))
            assert (tokens_of(events), events[-1].finish_reason) == (printed["token_ids"], printed["finish_reason"])


@pytest.mark.parametrize("end", [0, 2])
def test_every_end_token_counts_unless_it_is_ignored(artifact, weights, open_client, end):
    with open_client() as client:
        (tokens,) = client.generate([prompt_of(8)], 1)
    head = weights["lm_head.weight"].clone()
    head[end] = 2 * head[tokens[0]]
    with serving(artifact, {**weights, "lm_head.weight": head}) as client:
        heeded, ignored = client.run(*(client.request(prompt_of(8), 3, ignore_eos=flag) for flag in (False, True)))
    assert [(event.token, event.finish_reason, event.is_end_token) for event in heeded] == [(end, "stop", True)]
    assert (ignored[0].token, ignored[0].is_end_token, len(ignored)) == (end, False, 3)


@pytest.mark.parametrize(
    ("fields", "parameter", "cause"),
    [
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1] * 256}, "prompt", "context of 256"),
        ({"prompt": [203]}, "prompt", "0 to 202"),
        ({"max_tokens": 0}, "max_tokens", "1 or more"),
        ({"sampling": Sampling(top_k=1.5)}, "top_k", "whole number"),
        ({"choices": [[5, 203]]}, "choices", "0 to 202"),
        ({"choices": [[5, 2]]}, "choices", "end token 2"),
        ({"id": "good"}, "id", "same id"),
    ],
)
def test_a_bad_request_is_named_and_takes_its_group_with_it(open_client, fields, parameter, cause):
    good = Request("good", [1], 2)
    with open_client() as client:
        with pytest.raises(ParameterError, match=cause) as caught:
            client.service.submit([good, Request(**{"id": "bad", "prompt": [1], "max_tokens": 2} | fields)])
        assert caught.value.parameter == parameter
        assert client.run(good)[0][-1].finish_reason == "length"
        assert list(client.events) == ["good"]


def test_a_full_queue_states_its_limit_and_a_cancel_makes_room(open_client, gate):
    with open_client(max_batch=1, max_queue=1) as client:
        gate.clear()
        running, waiting, late = (client.request(prompt_of(20), 200) for _ in range(3))
        client.service.submit([running, waiting])
        client.wait_for(lambda: client.events)
        with pytest.raises(QueueFullError, match="at most 1 requests run and 1 wait"):
            client.service.submit([late])
        assert client.service.statistics().pages_used == 2
        for request in (waiting.id, running.id, running.id, "unknown"):
            client.service.cancel(request)
        gate.set()
        first, second = client.finish(running, waiting)
        assert (first[-1].finish_reason, [event.finish_reason for event in second]) == ("cancelled", ["cancelled"])
        assert_idle(client)
        assert len(client.generate([late.prompt], 2)[0]) == 2


def test_draining_finishes_what_is_open_and_refuses_the_rest(open_client, gate):
    with open_client() as client:
        gate.clear()
        client.service.submit([request := client.request([1], 5)])
        assert not client.service.drain(0)
        with pytest.raises(NotServingError, match="shutting down"):
            client.service.submit([client.request([1], 5)])
        gate.set()
        assert client.service.drain(PATIENCE_S)
        assert len(tokens_of(client.events[request.id])) == 5


def test_closing_ends_every_request_and_every_thread(open_client):
    before = set(threading.enumerate())
    with open_client() as client:
        client.service.submit(requests := [client.request([1], 255) for _ in range(40)])
    assert all(map(client.ended, requests)) and client.events[requests[-1].id][-1].finish_reason == "cancelled"
    assert [thread.name for thread in set(threading.enumerate()) - before] == []


def test_a_closed_service_is_freed_by_its_caller(artifact, monkeypatch):
    """A daemon that frees tensors while the interpreter ends aborts the process."""
    watch, freed_by = ThreadedService._watch, []
    monkeypatch.setattr(ThreadedService, "_watch", lambda service: (watch(service), time.sleep(0.2)))
    service = open_service(artifact, "random", "cpu")
    service.start(lambda events: None)
    service.close()
    weakref.finalize(service, lambda: freed_by.append(threading.current_thread()))
    del service
    gc.collect()
    assert freed_by == [threading.current_thread()]


def test_a_process_that_never_closes_a_busy_service_exits_cleanly(artifact):
    script = """
import sys, threading
from adamk.runtime.serving import api, open_service
service, busy = open_service(sys.argv[1], "random", "cpu"), threading.Event()
service.start(lambda events: (busy.set(), print(events[-1].finish_reason)))
service.submit([api.Request(str(n), [1], 255, ignore_eos=True) for n in range(200)])
busy.wait()
"""
    done = subprocess.run([sys.executable, "-c", script, artifact.path], capture_output=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout.split()[-1]) == (0, b"cancelled"), done.stderr


def assert_failed(client, requests, kind, cause):
    for events in client.finish(*requests):
        assert events[-1].finish_reason == "error" and cause in events[-1].error
    client.wait_for(lambda: client.failures)
    assert client.failures == [client.service.failure] and type(client.service.failure) is kind
    with pytest.raises(NotServingError, match=cause):
        client.service.submit([client.request([1], 1)])


@pytest.mark.parametrize(
    ("error", "kind", "cause"),
    [
        (CheckError("The kernel gave up"), CheckError, "gave up"),
        (RuntimeError("CUDA error: an illegal memory access\nadvice"), CheckError, "The GPU has failed. CUDA error"),
        (KeyError("a bug"), KeyError, "a bug"),
    ],
)
def test_a_step_that_raises_fails_running_and_waiting_requests(open_client, monkeypatch, error, kind, cause):
    def step(*_, **__):
        raise error

    with open_client(max_batch=1) as client:
        monkeypatch.setattr(InterpretedKernel, "step", step)
        client.service.submit(requests := [client.request([1], 5) for _ in range(3)])
        assert_failed(client, requests, kind, cause)
    with pytest.raises(kind, match=cause), open_client():
        pytest.fail("It started without a decode.")


def test_a_step_that_never_returns_fails_the_service_and_late_tokens_are_dropped(open_client, gate):
    with open_client(stall_s=0.3) as client:
        gate.clear()
        client.service.submit([request := client.request([1], 5)])
        assert_failed(client, [request], CheckError, "has not ended after 0.3 s")
        gate.set()
    assert client.events[request.id][-1].finish_reason == "error"


def test_a_model_whose_logits_are_never_finite_does_not_start(artifact, weights):
    broken = {**weights, "model.norm.weight": torch.full_like(weights["model.norm.weight"], torch.inf)}
    with pytest.raises(CheckError, match="not finite"), serving(artifact, broken):
        pytest.fail("It started.")


def test_an_overflow_of_fp16_fails_its_request(tmp_path):
    graph = decoder(dtype="fp16", layers=1)
    weights = random_weights(graph, "cpu")
    weights["model.embed_tokens.weight"][7] = 65_504
    weights["model.layers.0.mlp.down_proj.weight"] *= 100
    with serving(write_artifact(tmp_path, graph=graph), weights) as client:
        overflowed, healthy = client.run(client.request([7], 1), client.request([8], 1))
        assert "model.dtype=bf16" in overflowed[-1].error and healthy[-1].finish_reason == "length"
        assert client.service.statistics().non_finite == 1


def test_nothing_is_taken_before_the_start(artifact, weights):
    with pytest.raises(NotServingError, match="not started"):
        open_service(artifact, weights, "cpu").submit([Request("a", [1], 1)])


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"cache_tokens": 255}, InputError, "cannot hold one request"),
        ({"cache_tokens": 10**13}, DoesNotFitError, "Ask for a smaller one"),
        ({"chunk_tokens": 0}, InputError, "chunk_tokens must be 1 or more"),
    ],
)
def test_options_that_cannot_work_are_refused(open_client, options, kind, cause):
    with pytest.raises(kind, match=cause), open_client(**options):
        pytest.fail("It started.")


def test_work_that_the_plan_did_not_count_is_refused_on_a_full_card(open_client, monkeypatch):
    monkeypatch.setattr("adamk.runtime.serving.opening.spare_bytes", lambda _: 2**16)
    with open_client() as client:
        for asked in ({"beam": Beam(2)}, {"sampling": Sampling(prompt_logprobs=0)}):
            with pytest.raises(ParameterError, match="MiB to spare"):
                client.service.submit([client.request([5, 6], 2, **asked)])
        assert len(client.generate([[5, 6]], 2)[0]) == 2
