from dataclasses import replace
from random import Random
from threading import Event
from types import SimpleNamespace

import pytest

from adamk.artifact.bundle import Bundle
from adamk.artifact.plan import Latency, Time
from adamk.artifact.store import open_artifact
from adamk.runtime.serving.admission import step_budget_ms
from adamk.runtime.serving.api import Beam, QueueFullError, Sampling
from adamk.scheduling.limits import batch_limit
from adamk.spec import SloSpec
from tests.artifact.samples import sample_plan, write_sample
from tests.bench.samples import write_artifact
from tests.serving.clients import PATIENCE_S, serving, tokens_of
from tests.serving.contract import prompt_of


@pytest.mark.parametrize(
    ("slo", "budget"),
    [
        (SloSpec(), None),
        (SloSpec(ttft_ms=5), None),
        (SloSpec(tpot_ms=7), 7),
        (SloSpec(request_ms=60), 5),
        (SloSpec(tpot_ms=4, request_ms=60), 4),
        (SloSpec(request_ms=9), 0),
    ],
)
def test_a_step_gets_the_tighter_of_the_slos_two_budgets(slo, budget):
    time = Time(1, 10, None)
    plan = replace(sample_plan(), latency=Latency(1, 64, 32, 11, 0.1, time, time, time))
    assert step_budget_ms(SimpleNamespace(slo=slo, plan=plan)) == budget


def test_without_an_slo_the_whole_batch_runs_at_any_length():
    assert batch_limit([4, 8], 6, 1000, None, None).longest == dict.fromkeys(range(1, 7), 1000)


@pytest.mark.parametrize("seed", range(50))
def test_exactly_the_batches_that_meet_the_budget_are_allowed(seed):
    random = Random(seed)
    sizes, context = sorted(random.sample(range(1, 17), 4)), random.randint(50, 5000)
    budget, slope = random.uniform(0.5, 6), random.uniform(0, 5e-4)

    def step_ms(batch, length):
        return 1 + batch * (0.1 + slope * length)

    limit = batch_limit(sizes, sizes[-1], context, budget, step_ms)
    assert limit.allows(1, context) and not limit.allows(sizes[-1] + 1, 1)
    for rows in range(2, sizes[-1] + 1):
        variant = next(size for size in sizes if size >= rows)
        for length in (context, *random.sample(range(1, context), 10)):
            if limit.allows(rows, length):
                assert step_ms(variant, length) <= budget
            else:  # Lengths are judged at the next power of two.
                assert step_ms(variant, min(max(2 * length, 128), context)) > budget


def test_a_service_keeps_to_its_artifacts_slo_and_says_so(artifact, weights, tmp_path):
    (variant,) = artifact.plan.variants
    times = {(batch, context): batch * context / 128 for batch in (1, 2, 4) for context in (128, 256)}
    variants = tuple(replace(variant, batch=b, context=c, predicted_ms=ms) for (b, c), ms in times.items())
    record = replace(artifact.record, deployment=replace(artifact.record.deployment, slo=SloSpec(tpot_ms=3)))
    layers = {
        name: artifact.read(name) for name in artifact.folder.blobs if name not in ("adamk.json", "modelpack.json")
    }
    bundle = Bundle(record, {**layers, **replace(artifact.plan, variants=variants).files()})
    with serving(open_artifact(write_sample(tmp_path, bundle)), weights) as client:
        assert "3 ms for a step" in client.service.notes[-1]
        assert "1 up to 256 tokens, 2 up to 128 tokens" in client.service.notes[-1]
        client.generate([prompt_of(9, seed) for seed in range(4)], 3)
        assert client.service.statistics().steps == {1: 0, 2: 4, 4: 0}
        client.generate([prompt_of(127, seed) for seed in range(2)], 3)
        assert client.service.statistics().steps == {1: 4, 2: 4, 4: 0}


def test_a_busy_service_refuses_at_once_what_would_be_late_and_an_idle_one_does_not(tmp_path):
    """The sample's plan has 1.5 ms for a step, and the only seat is taken for 60 of them."""
    with serving(open_artifact(write_artifact(tmp_path, ttft_ms=20)), "random") as client:
        executor, go = client.service.parts.executor, Event()
        launch = executor.launch
        executor.launch = lambda step: go.wait(PATIENCE_S) and launch(step)
        first = client.request([1, 2, 3], 60)
        client.service.submit([first])
        with pytest.raises(QueueFullError, match=r"within slo\.ttft_ms=20"):
            client.service.submit([client.request([4, 5], 2)])
        go.set()
        client.finish(first)
        assert len(client.generate([[4, 5]] * 20, 2)) == 20


def test_beams_drafts_and_scored_prompts_are_paced_like_the_rest(tmp_path):
    folder = write_artifact(tmp_path, sizes=(3,), drafted=2, tpot_ms=2, ttft_ms=1e6)
    with serving(open_artifact(folder), "random") as client:
        kinds = [{}, {"beam": Beam(3)}, {"sampling": Sampling(prompt_logprobs=1)}]
        results = client.run(*(client.request(list(range(5, 45)), 6, **kind) for kind in kinds * 2))
        assert [events[-1].finish_reason for events in results] == ["length"] * 6
        assert tokens_of(results[0]) == tokens_of(results[3])
