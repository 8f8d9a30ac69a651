"""What a server that is too busy does before it reads a request. Only counts are asserted, never times."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from adamk.bench.served.lone import _Answer, complete
from adamk.errors import CheckError
from adamk.runtime.http.benchmark_tokenizer import stand_in_tokenizer
from adamk.runtime.http.parsing import RequestParser
from adamk.runtime.http.transit import Transit
from adamk.runtime.http.writes import Writes
from adamk.runtime.serving.api import QueueFullError
from tests.http.harness import Scripted, running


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


def test_after_a_refusal_its_like_are_refused_unread_until_a_sequence_ends(busy, monkeypatch):
    (service, served), read, real = busy, [], RequestParser.read
    monkeypatch.setattr(RequestParser, "read", lambda *given: read.append(1) or real(*given))

    def status_and_reads(tokens):
        read.clear()
        response = served.post(prompt=[5] * tokens, max_tokens=2)
        assert response.status_code == 200 or response.json()["error"]["message"] == "The server is too busy."
        return response.status_code, len(read)

    assert [status_and_reads(100) for _ in range(2)] == [(429, 1)] * 2
    monkeypatch.setattr(service, "busy_s", 600)
    assert list(map(status_and_reads, (100, 97, 120, 60, 60))) == [(429, 1), (429, 0), (429, 0), (429, 1), (429, 0)]
    assert list(map(status_and_reads, (10, 100, 10))) == [(200, 1), (429, 1), (200, 1)]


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
