"""One client that stalls, or sends much, holds up no other."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from select import select
from time import perf_counter

import pytest

from adamk.catalogue.encoder import ItemEncoder
from adamk.runtime.http import server
from adamk.runtime.http.choices import ChoiceLists
from adamk.runtime.http.parsing import RequestParser
from adamk.runtime.http.schema import MAX_CHOICE_CHARACTERS, MAX_CHOICES
from adamk.runtime.serving.checks import checked_request
from tests.checkpoint.samples import sample_tokenizer
from tests.http.harness import Scripted, eventually, running


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(served, content=b""):
            raw = stack.enter_context(socket.create_connection(("127.0.0.1", served.http.base_url.port), 30))
            raw.sendall(content)
            return raw

        yield connect


def upload(size, sent):
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % size + b" " * sent


def rest(raw):
    """All that comes until the server closes the connection."""
    content = b""
    with suppress(ConnectionResetError):
        while part := raw.recv(1 << 16):
            content += part
    return content


def is_open(raw):
    return not select([raw], [], [], 0)[0]


def test_an_upload_that_stalls_gets_a_408(artifact, connect):
    with running(artifact, "--upload-seconds", "0.2") as served:
        answer = rest(connect(served, upload(100, 1)))
        assert answer.startswith(b"HTTP/1.1 408") and b"upload_timeout" in answer
        assert served.metric("request_failure_total", status="408") == 1


@pytest.mark.parametrize(("size", "kept"), [(2, 64), (1000, 16)], ids=["by number", "by bytes"])
def test_at_the_limit_the_longest_silent_upload_gives_way(artifact, connect, size, kept):
    with running(artifact, "--max-queue", "0", "--max-body-bytes", "1000") as served:
        stalled = []
        for count in range(1, kept + 3):
            stalled.append(connect(served, upload(size, size - 1)))
            eventually(lambda count=count: served.server.state.open_requests == min(count, kept))
        assert [rest(raw)[:12] for raw in stalled[:2]] == [b"HTTP/1.1 429"] * 2
        assert all(map(is_open, stalled[2:]))
        assert served.post(prompt="a", max_tokens=1).status_code == 200


def test_an_upload_that_outlasts_the_drain_gets_a_503(artifact, connect, caplog):
    with running(artifact) as served:
        raw = connect(served, upload(100, 1))
        eventually(lambda: served.server.state.open_requests)
    assert rest(raw).startswith(b"HTTP/1.1 503") and "Traceback" not in caplog.text


@pytest.mark.parametrize(
    "content", [b"", b"POST /v1/compl", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET", upload(10**9, 1)]
)
def test_a_connection_that_never_finishes_a_request_is_closed(artifact, connect, monkeypatch, content):
    monkeypatch.setattr(server, "_KEEP_ALIVE_S", 0.3)
    with running(artifact) as served:
        raw = connect(served, content)
        with pytest.raises(OSError):
            for _ in range(3000):  # A byte now and then does not keep it open.
                raw.sendall(b"a" * bool(content))
                if select([raw], [], [], 0.01)[0] and not raw.recv(1 << 16):
                    raise OSError


def test_at_the_limit_the_longest_idle_connection_gives_way(artifact, connect, gate):
    with running(artifact, "--max-idle-connections", "3") as served, ThreadPoolExecutor() as pool:
        gate.shut()
        busy = pool.submit(served.answer, prompt="a", max_tokens=3, ignore_eos=True)
        eventually(lambda: served.server.state.open_requests)
        silent = [connect(served) for _ in range(5)]
        assert [rest(raw) for raw in silent[:2]] == [b""] * 2 and all(map(is_open, silent[2:]))
        gate.open()
        assert busy.result()["usage"]["completion_tokens"] == 3


def test_a_client_that_stops_reading_is_dropped(artifact, connect, monkeypatch, tmp_path):
    monkeypatch.setattr(server, "_KEEP_ALIVE_S", 0.3)
    service, tokenizer = Scripted(artifact, [70] * 10**5, step_s=0.02), sample_tokenizer(tmp_path, "bytes")
    body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 10**5, "n": 16}).encode()
    with running(artifact, "--served-model-name", "m" * 4000, service=service, tokenizer=tokenizer) as served:
        connect(served, upload(len(body), 0) + body)
        eventually(lambda: service.requests)
        eventually(lambda: not served.server.state.open_requests and not service.statistics().running)


@pytest.mark.parametrize(
    "strings", [["a"] * (MAX_CHOICES + 1), ["a" * MAX_CHOICE_CHARACTERS, "b"]], ids=["many", "long"]
)
def test_a_list_past_the_stated_size_is_refused_before_it_is_encoded(served, monkeypatch, strings):
    monkeypatch.delattr(ChoiceLists, "of")
    for way in ({"guided_choice": strings}, {"structured_outputs": {"choice": strings}}):
        error = served.post(prompt="a", **way).json()["error"]
        assert (
            error["code"] == "invalid_value"
            and "at most 10" in error["message"]
            and "--choice-list" in error["message"]
        )


def test_large_lists_hold_up_neither_smaller_requests_nor_the_probes(served, monkeypatch):
    tree, begun, released = ItemEncoder.tree, threading.Event(), threading.Event()

    def held(self, strings, continues):
        if len(strings) > 1000:
            begun.set()
            assert released.wait(60)
        return tree(self, strings, continues)

    monkeypatch.setattr(ItemEncoder, "tree", held)
    strings = [f"item {number:020}" for number in range(MAX_CHOICES)]
    with ThreadPoolExecutor() as pool:
        large = [pool.submit(served.answer, prompt="a", guided_choice=strings[first:]) for first in range(3)]
        try:
            eventually(lambda: begun.is_set() and served.server.state.open_requests == 3)
            assert served.answer(prompt="a", guided_choice=strings[:500])["choices"][0]["text"] in strings
            assert served.http.get("/health").status_code == 200
        finally:
            released.set()
        assert all(each.result()["choices"][0]["text"] in strings for each in large)


def test_the_slo_counts_a_requests_wait_for_the_tokenizer(artifact, tmp_path, monkeypatch):
    read, begun, service = RequestParser.read, [], Scripted(artifact, [5])
    monkeypatch.setattr(RequestParser, "read", lambda *given: begun.append(perf_counter()) or read(*given))
    with running(artifact, service=service, tokenizer=sample_tokenizer(tmp_path, "bytes")) as served:
        sent = perf_counter()
        served.answer(prompt="a", max_tokens=1)
    assert sent < checked_request(service.requests[0], artifact, frozenset()).submitted < begun[0]
