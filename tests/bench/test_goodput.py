from dataclasses import replace

import pytest

from adamk.bench.served.overload import overloaded
from adamk.scheduling.prediction.traffic import arrivals_of
from tests.scheduling.test_simulation import CHAT, replica


def test_only_a_replica_that_refuses_requests_keeps_its_goodput():
    arrivals, refusing = arrivals_of(CHAT, 4096, 30), replica(CHAT)
    light, heavy = (overloaded(refusing, arrivals, CHAT, per_s, 10) for per_s in (3, 100))
    assert light.admitted == light.requests and light.goodput == pytest.approx(3, rel=0.15)
    assert heavy.requests == pytest.approx(1000, rel=0.05) and heavy.admitted < 200
    assert heavy.ttft_ms <= CHAT.ttft_ms and heavy.goodput > 2 * light.goodput
    queueing = overloaded(replace(refusing, ttft_ms=None), arrivals, CHAT, 100, 1)
    assert queueing.ttft_ms > 10 * CHAT.ttft_ms and queueing.goodput < heavy.goodput / 5
