"""`adamk verify` sends the SLO's traffic to a real server. Only counts are asserted, never times."""

import json
from contextlib import contextmanager
from dataclasses import replace

from adamk.artifact.bundle import Bundle
from adamk.artifact.plan import Capacity
from adamk.artifact.store import open_artifact
from adamk.bench.served import holding, overload
from adamk.cli.main import main
from adamk.spec import Arrival
from tests.artifact.samples import write_sample
from tests.bench.samples import write_artifact


def test_a_rate_is_measured_and_searched_and_a_full_batch_is_kept(tmp_path, capsys, monkeypatch):
    slo = {"ttft_ms": 1e6, "request_ms": 1e6, "prompt_tokens": 9, "output_tokens": 3, "requests_per_s": 60}
    plain = open_artifact(write_artifact(tmp_path, max_context=16, **slo))
    layers = {name: plain.read(name) for name in plain.folder.blobs if name not in ("adamk.json", "modelpack.json")}
    plan = replace(plain.plan, capacity=Capacity(2, 30, 1, 1, 1))
    folder, real, full = write_sample(tmp_path, Bundle(plain.record, layers | plan.files())), holding.served, []

    @contextmanager
    def served(*arguments):
        with real(*arguments) as server:
            yield server
            unrated = open_artifact(write_artifact(tmp_path, max_context=16, **slo | {"requests_per_s": None}))
            full.append(holding.measure_traffic(server, unrated, 1))
            assert server.at_rate([Arrival(0, 9, 3)] * 5, 1, {"ttft_ms": 1e-6}, 4) is None

    monkeypatch.setattr(holding, "served", served)
    monkeypatch.setattr(overload, "overloaded", lambda *given, real=overload.overloaded: real(*given[:-1], 0.05))
    assert main(["verify", str(folder), "--weights", "random", "--device", "cpu", "--json", "--seconds", "1"]) == 0
    result = json.loads(capsys.readouterr().out)
    traffic, capacity = result["traffic"], result["capacity"]
    assert (traffic["requests_per_s"], traffic["requests"], traffic["refused"]) == (30, 30, 0)
    assert 0 < traffic["ttft_ms"] <= traffic["request_ms"] == result["goals"][-1]["measured_ms"]
    assert capacity["requests"] == 30 and capacity["measured"] > 0 and capacity["predicted"] > 0
    twice, tenfold = result["overload"]
    assert (twice["requests_per_s"], tenfold["requests_per_s"]) == (2 * capacity["measured"], 10 * capacity["measured"])
    assert 0 < tenfold["admitted"] <= tenfold["requests"] > twice["requests"] and tenfold["goodput"] > 0
    assert (full[0].requests_per_s, full[0].requests, full[0].refused) == (None, 2, 0)
