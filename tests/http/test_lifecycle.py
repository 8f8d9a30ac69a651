"""Readiness, a full queue, disconnects, faults and draining."""

import json
import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import torch

from adamk.cli.host import serve
from adamk.cli.host.catalogues import CatalogueLoader
from adamk.errors import CheckError
from adamk.runtime.http import reply
from adamk.store.places import last_time
from tests.checkpoint.samples import TABLE, read, tensors, write_checkpoint, write_tokenizer
from tests.http.harness import arguments, eventually, listening, running
from tests.runtime.samples import write_artifact

LONG = {"prompt": "a", "max_tokens": 100, "ignore_eos": True}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def health(served):
    plain, generating = (served.http.get(path) for path in ("/health", "/health_generate"))
    assert (plain.status_code, plain.json()) == (generating.status_code, generating.json())
    return plain.status_code, plain.json()["status"]


def open_requests(served):
    return served.metric("num_requests_running") + served.metric("num_requests_waiting")


@contextmanager
def sent(served, body, declared_extra=0):
    """A request whose connection closes with the block."""
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content) + declared_extra}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as raw:
        raw.sendall((head + content).encode())
        yield


def test_it_listens_on_loopback_and_is_ready_only_after_a_decode(artifact, gate, pool):
    args = arguments(artifact)
    assert (args.host, args.api_key) == ("127.0.0.1", None)
    gate.shut()
    with listening(artifact) as served:
        loading = pool.submit(serve.load, served.server, artifact, args, CatalogueLoader(artifact, args))
        eventually(lambda: gate.reached)
        assert health(served) == (503, "starting") and served.metric("ready") == 0
        assert served.post(**LONG).status_code == served.http.get("/v1/models").status_code == 503
        assert not loading.done()
        gate.open()
        assert "The megakernel is not in use" in loading.result()[0]
        served.server.open()
        assert health(served) == (200, "ready") and served.metric("ready") == 1


def test_more_connections_than_the_soft_limit_on_files_leave_the_probes_answered(artifact):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 30, limits[1]))
        served = stack.enter_context(listening(artifact))
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", served.http.base_url.port)))
        assert health(served) == (503, "starting")


def test_health_generate_waits_for_a_real_token(served, gate, pool):
    gate.shut()
    probe = pool.submit(served.http.get, "/health_generate")
    eventually(lambda: gate.reached)
    assert served.http.head("/health").status_code == 200 and not probe.done()
    gate.open()
    assert probe.result().status_code == 200


def test_a_full_queue_gets_a_429_with_the_limit_and_stays_healthy(artifact, gate, pool):
    with running(artifact, "--max-queue", "1") as served:
        gate.shut()
        taken = [pool.submit(served.answer, **LONG) for _ in range(3)]
        eventually(lambda: open_requests(served) == 3)
        with pytest.raises(openai.RateLimitError, match="2 requests run and 1 wait") as refusal:
            served.openai().completions.create(model=artifact.name, prompt="a", stream=True)
        assert {"retry-after": "1", "connection": "close"}.items() <= dict(refusal.value.response.headers).items()
        probe = pool.submit(served.http.get, "/health_generate")
        gate.open()
        assert probe.result().status_code == 200
        assert [each.result()["usage"]["completion_tokens"] for each in taken] == [100] * 3
        assert served.metric("request_failure_total", status="429") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_pages_at_once(served, gate, stream):
    gone, steps = served.metric("request_failure_total", status="499"), gate.reached
    gate.shut()
    with sent(served, LONG | {"stream": stream, "n": 3}):
        eventually(lambda: gate.reached > steps)
        assert served.metric("kv_cache_pages_used") > 0 and served.metric("num_requests_waiting") > 0
    eventually(lambda: served.metric("request_failure_total", status="499") == gone + 1)
    gate.open()
    eventually(lambda: open_requests(served) == 0)
    assert served.metric("kv_cache_pages_used") == 0 and gate.reached <= steps + 2


def test_a_disconnect_amid_the_body_leaves_nothing_open(served):
    with sent(served, LONG, declared_extra=5):
        eventually(lambda: served.server.state.open_requests == 1)
    eventually(lambda: served.server.state.open_requests == 0)


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    weights = tensors()
    weights[TABLE][1] = torch.nan
    folder = write_tokenizer(write_checkpoint(tmp_path / "model", weights), "bytes")
    with running(write_artifact(tmp_path, read(folder), batch_sizes=(2,))) as served:
        response = served.post(prompt=[[5, 6], [5, 1]], temperature=0)
        assert response.status_code == 500 and "finite" in response.json()["error"]["message"]
        with pytest.raises(openai.APIError, match="finite"):
            list(served.openai().completions.create(model=served.server.state.artifact.name, prompt=[1], stream=True))
        assert served.answer(prompt=[5, 6], max_tokens=3, temperature=0)["usage"]["completion_tokens"] == 3
        assert served.metric("non_finite_logits_total") == served.metric("request_failure_total", status="500") == 2
        assert health(served) == (200, "ready")
        eventually(lambda: served.metric("kv_cache_pages_used") == 0)


def test_a_bug_in_one_requests_text_spares_the_others(served, gate, pool, monkeypatch):
    real = reply.piece_of
    monkeypatch.setattr(reply, "piece_of", lambda at, event, text: real(at, None if event.logprobs else event, text))
    gate.shut()
    sound, broken = pool.submit(served.post, **LONG), pool.submit(served.post, **LONG, logprobs=0)
    eventually(lambda: served.server.state.open_requests == 2 or broken.done())
    gate.open()
    assert (sound.result().status_code, broken.result().json()["error"]["code"]) == (200, "internal_error")


@pytest.mark.parametrize("error", [CheckError("The kernel gave up."), RuntimeError("CUDA error: illegal address")])
def test_a_fault_fails_the_open_requests_and_the_health_check(artifact, gate, pool, monkeypatch, error):
    monkeypatch.setattr("adamk.runtime.http.server._FAILED_S", 0)
    with running(artifact) as served:
        gate.shut()
        streamed, *others = pool.submit(served.events, **LONG), *(pool.submit(served.post, **LONG) for _ in range(3))
        eventually(lambda: open_requests(served) == 4)
        gate.error = error
        gate.open()
        assert isinstance(served.server.wait(), CheckError)
        assert str(error) in streamed.result()[-1]["error"]["message"]
        assert [each.result().status_code for each in others] == [500] * 3
        assert health(served) == (503, "failed") and served.post(**LONG).status_code == 503


def test_draining_finishes_what_is_open_and_refuses_the_rest(artifact, gate, pool):
    with running(artifact) as served:
        gate.shut()
        streams = [pool.submit(served.events, **LONG | {"max_tokens": 10}) for _ in range(3)]
        eventually(lambda: open_requests(served) == 3)
        served.server.stop()
        waiting = pool.submit(served.server.wait)
        assert health(served) == (503, "draining") and served.post(**LONG).status_code == 503
        assert served.post(**LONG).headers["connection"] == "close" and not waiting.done()
        gate.open()
        assert waiting.result() is None
        served.server.close()
        assert [len(each.result()) for each in streams] == [10] * 3


@pytest.mark.parametrize(("seconds", "signals"), [("0.05", 1), ("1000", 2)])
def test_what_outlasts_the_drain_gets_an_error(artifact, gate, pool, seconds, signals):
    with running(artifact, "--drain-seconds", seconds) as served:
        gate.shut()
        streamed, whole = pool.submit(served.events, **LONG), pool.submit(served.post, **LONG)
        eventually(lambda: open_requests(served) == 2)
        for _ in range(signals):
            served.server.stop()
        assert served.server.wait() is None
        closing = pool.submit(served.server.close)
        assert "shut down before" in streamed.result()[-1]["error"]["message"] and whole.result().status_code == 503
        gate.open()
        closing.result()


STUCK = """
import os, sys, threading
from adamk.cli.main import main
from adamk.runtime.eager.interpreter import InterpretedKernel

step = InterpretedKernel.step
InterpretedKernel.step = lambda *a, **k: threading.Event().wait() if os.path.exists(sys.argv[1]) else step(*a, **k)
main(["serve", *sys.argv[2:]])
"""


def test_a_step_that_never_returns_ends_the_process(artifact, tmp_path):
    words = [tmp_path / "stuck", artifact.path, "--device", "cpu", "--port", "0", "--stall-seconds", "1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    with subprocess.Popen([sys.executable, "-c", STUCK, *words], env=environment, stderr=-1, text=True) as process:
        try:
            url = next(line for line in process.stderr if "Ready at" in line).split()[4].removesuffix(",")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                assert last_time("served", artifact.digest)
                (tmp_path / "stuck").touch()
                assert http.post("/v1/completions", json=LONG).status_code == 500
                assert http.get("/health").status_code == 503
            assert process.wait(60) == CheckError.exit_code
            assert "error: The engine has failed, so the server stops. A step has not" in process.stderr.read()
        finally:
            process.kill()
