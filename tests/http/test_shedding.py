"""What a server that is too busy does before it reads a request. Only counts are asserted, never times."""

import asyncio
import json
import logging
import socket
from collections import Counter
from functools import partial
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from adamk.bench.served.lone import _Answer, complete
from adamk.errors import CheckError
from adamk.runtime.http.benchmark_tokenizer import stand_in_tokenizer
from adamk.runtime.http.parsing import RequestParser
from adamk.runtime.http.routes import _Call
from adamk.runtime.http.transit import Transit
from adamk.runtime.http.writes import Writes
from adamk.runtime.serving.api import QueueFullError
from tests.http.harness import Scripted, eventually, running


class Busy(Scripted):
    """It has no time for a prompt of over 50 tokens."""

    busy_s = 0

    def submit(self, requests):
        if len(requests[0].prompt) > 50:
            raise QueueFullError("The server is too busy.", busy_s=self.busy_s)
        super().submit(requests)


@pytest.fixture(scope="module")
def busy(artifact):
    service = Busy(artifact, [7, 8, 9])
    with running(artifact, service=service, tokenizer=stand_in_tokenizer(artifact.graph.vocabulary)) as served:
        yield service, served


def test_after_a_refusal_its_like_are_refused_unread_until_a_sequence_ends_early(busy, monkeypatch):
    (service, served), read, real = busy, [], RequestParser.read
    monkeypatch.setattr(RequestParser, "read", lambda *given: read.append(1) or real(*given))

    def status_and_reads(tokens, **more):
        read.clear()
        response = served.post(prompt=[5] * tokens, max_tokens=2, **more)
        assert response.status_code == 200 or response.json()["error"]["message"] == "The server is too busy."
        return response.status_code, len(read)

    assert [status_and_reads(100) for _ in range(2)] == [(429, 1)] * 2
    monkeypatch.setattr(service, "busy_s", 600)
    assert list(map(status_and_reads, (100, 97, 120, 60, 60))) == [(429, 1), (429, 0), (429, 0), (429, 1), (429, 0)]
    assert list(map(status_and_reads, (10, 100))) == [(200, 1), (429, 0)]
    for _ in range(2):
        assert status_and_reads(1, stop_token_ids=[7]) == (200, 1)
        assert status_and_reads(100) == (429, 1)
    assert status_and_reads(1, stop_token_ids=[7]) == (200, 1)


@pytest.fixture(scope="module")
def shedding(artifact):
    service, tokenizer = Busy(artifact, [7, 8, 9]), stand_in_tokenizer(artifact.graph.vocabulary)
    service.busy_s = 600
    with running(artifact, "--api-key=key", service=service, tokenizer=tokenizer) as served:
        assert exchange(served, message())[0] == 429
        yield served


BODY = json.dumps({"prompt": [5] * 100}).encode()


def message(path="/v1/completions", key="key", framing=None, body=BODY):
    lines = f"POST {path} HTTP/1.1", "Host: a", f"X-Api-Key: {key}", "x-request-id: r"
    return "\r\n".join([*lines, framing or f"content-length: {len(body)}", "", ""]).encode() + body


def exchange(served, *pieces):
    """Each piece is read before the next is sent. It waits for the request's line in the log, which comes last."""
    with socket.create_connection(("127.0.0.1", urlsplit(served.url).port), timeout=30) as connection:
        for piece in pieces[:-1]:
            connection.sendall(piece)
            eventually(lambda: served.server.state.open_requests)
        connection.sendall(pieces[-1])
        (response := HTTPResponse(connection)).begin()
        headers = {name: name == "date" or value for name, value in response.getheaders()}
        answer = response.status, {**headers, "connection": headers.get("connection")}, response.read()
    eventually(lambda: not served.server.state.open_requests)
    return answer


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_request_that_comes_whole_gets_the_apps_refusal_without_the_app(shedding, path, monkeypatch, caplog):
    calls, real, whole = [], _Call.run, message(path)
    monkeypatch.setattr(_Call, "run", lambda *given: calls.append(1) or real(*given))
    before = shedding.metric("request_failure_total", status="429")
    with caplog.at_level(logging.INFO, "adamk.server"):
        at_once = exchange(shedding, whole)
        assert at_once[0] == 429 and not calls
        assert exchange(shedding, whole[:-9], whole[-9:]) == at_once and calls == [1]
    assert sum("status=429 code=queue_full request_id=r" in it for it in caplog.messages) == 2
    assert shedding.metric("request_failure_total", status="429") == before + 2


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (message(key="wrong"), 401),
        (message("/v2/completions"), 404),
        (message("/detokenize"), 400),
        (message().replace(b"POST", b"PUT"), 405),
        (message().replace(b"Host: a", b"Host a"), 400),
        (message(body=b'{"prompt": [5]}'), 200),
        (message(framing="transfer-encoding: chunked", body=b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)), 429),
        (message(body=b'{"prompt": [5]}') + message(), 200),
    ],
    ids=["key", "route", "tokens", "method", "syntax", "short", "chunked", "pipelined"],
)
def test_any_other_request_gets_its_usual_answer_meanwhile(shedding, sent, status):
    assert exchange(shedding, sent)[0] == status


def test_the_loops_delay_counts_against_a_request(busy, monkeypatch):
    service, served = busy
    monkeypatch.setattr(Transit, "seconds", lambda *_: 1e9)
    served.answer(prompt=[5], max_tokens=2)
    assert service.requests[0].received_s < 0 < service.requests[0].reading_ms


def test_a_busy_loop_delays_requests_but_one_stall_does_not():
    transit = Transit()
    for step in range(100):
        transit.note(step / 1e3, 0.1)
    assert transit.seconds(0.1) == 0
    for step in range(100):
        transit.note(1 + step / 1e3, 1 + (step + 2) / 1e3)
    assert transit.seconds(1.2) == pytest.approx(6 * 0.002)
    assert transit.seconds(60) == 0


def test_many_quick_streams_share_writes_and_no_token_waits_for_a_step_that_does_not_come():
    async def wakes_of(streams, step_s):
        writes, counts = Writes(), Counter()
        wakes = [partial(counts.update, [stream]) for stream in range(streams)]
        for step in range(1, 99):
            writes.add(wakes, 1 + step * step_s)
        before = counts[0]
        await asyncio.sleep(0.02)
        assert len(set(counts.values())) == 1 and len(counts) == streams
        return before, counts[0]

    cases = (1, 0.0001), (3, 0.0001), (16, 0.005), (8, 0.0011)
    assert [asyncio.run(wakes_of(*case)) for case in cases] == [(98, 98)] * 3 + [(25, 26)]


def test_the_measuring_client_tells_an_answer_from_a_refusal_and_from_a_failure(busy):
    send = partial(complete, busy[1].url)
    first_s, last_s = asyncio.run(send([5] * 10, 3))
    assert first_s <= last_s and asyncio.run(send([5] * 60, 3)) is None
    with pytest.raises(CheckError, match="had 10 in and 3 out"):
        asyncio.run(send([5] * 10, 4))
    with pytest.raises(CheckError, match="outside the vocabulary"):
        asyncio.run(send([10**9], 3))


def test_an_answer_that_arrives_in_one_piece_ends_no_sooner_than_it_begins():
    async def received():
        (answer := _Answer()).data_received(b"HTTP/1.1 200 OK\r\n\r\ndata: {}\n\ndata: [DONE]\n\n")
        return answer

    answer = asyncio.run(received())
    assert answer.first_s == answer.last_s
