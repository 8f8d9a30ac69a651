"""`adamk bench --capacity` without vLLM. tests/vllm_engine has the real one."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace as Bag

import pytest

from adamk.bench.peers import rows, vllm_run
from adamk.bench.peers.vllm_run import Job, Result
from adamk.cli.host import engines
from adamk.cli.main import main
from adamk.errors import CheckError
from adamk.measure.clients import Clients
from adamk.measure.senders import service_sender
from adamk.runtime.serving.api import Event, QueueFullError
from adamk.scheduling.prediction.traffic import Outcome, arrivals_of
from adamk.spec import SloSpec
from tests.bench.samples import write_artifact

LENGTHS = {"prompt_tokens": 9, "output_tokens": 3}


def bench(capsys, *words):
    code = main(["bench", *map(str, words), "--device", "cpu", "--weights", "random", "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_the_peer_gets_the_same_slo_and_arrivals(tmp_path, capsys, monkeypatch):
    jobs, slo = [], {"request_ms": 1e6, "percentile": 90}
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    monkeypatch.setattr(rows, "time_vllm", lambda job, _: jobs.append(asdict(job)) or Result("0.35.0", [7.5]))
    artifact = write_artifact(tmp_path, max_context=16, **slo, **LENGTHS)
    code, result = bench(capsys, artifact, "--capacity", "--requests", 20, "--peer", "vllm")
    (line,), (job,) = result["capacity"], jobs
    assert (code, line["arrivals"], line["peers"]) == (0, 20, {"vllm": 7.5})
    assert line["requests_per_s"] > 0 and 0 < line["times"]["ttft_ms"] < line["times"]["request_ms"]
    assert job["traffic"] == {"slo": slo, "arrivals": arrivals_of(SloSpec(**slo, **LENGTHS), 16, 20)}


def test_an_slo_that_no_rate_holds_gives_zero(tmp_path, capsys):
    artifact = write_artifact(tmp_path, max_context=16, request_ms=1e-6, **LENGTHS)
    code, result = bench(capsys, artifact, "--capacity", "--requests", 20)
    assert (code, result["capacity"][0]["requests_per_s"], result["capacity"][0]["times"]) == (0, 0, {})


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--capacity"], "needs an SLO"), (["--requests=20"], "Add --capacity"), (["--capacity", "--serve"], "--serve")],
)
def test_bad_arguments_are_refused_before_a_build(capsys, words, cause):
    code, result = bench(capsys, "+model=smollm2", *words)
    assert code == 2 and cause in result["error"]["message"]


def test_vllm_is_not_held_to_adamks_batch(monkeypatch):
    """Here a request takes a second, so the clients bound the rate until the engine's own 20 a second do."""

    def capacity(clients, arrivals, slo):
        tried.append(clients.batch)
        return min(1.9 * clients.batch, 20), [Outcome(0, 3, 1, 1000)] * len(arrivals)

    tried, engine = [], Bag(vllm_config=Bag(scheduler_config=Bag(max_num_seqs=1024)))
    monkeypatch.setattr(Clients, "capacity", capacity)
    monkeypatch.setattr(vllm_run, "vllm_sender", contextmanager(lambda _: (yield None)))
    monkeypatch.setattr(vllm_run, "_vocabulary", lambda _: range(9))
    job = Job({}, False, 12, [4], timed="capacity", traffic={"slo": {"tpot_ms": 1}, "arrivals": [(0, 9, 3)] * 5})
    assert vllm_run.MEASURES["capacity"](Bag(llm_engine=engine), job, 4) == 20 and tried == [4, 8, 16, 32]


@pytest.mark.parametrize(
    ("ending", "cause"), [(Event("0", 5, "length"), "lacks 1 tokens"), (Event("0", None, "error", error="NaN"), "NaN")]
)
def test_a_request_that_ends_early_has_no_time_and_a_refused_one_misses(ending, cause):
    def submit(requests):
        if requests[0].id != "0":
            raise QueueFullError
        deliver[0]([Event("0", 4), ending])

    deliver = []
    with service_sender(Bag(start=deliver.append, submit=submit, close=lambda: None)) as send:
        with pytest.raises(CheckError, match=cause):
            asyncio.run(send([1], 3))
        assert asyncio.run(send([1], 3)) is None
