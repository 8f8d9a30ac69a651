"""The scheduler under an SLO, on the simulated clock. The device takes 10% longer than the scheduler is told."""

from collections import deque
from dataclasses import replace
from itertools import pairwise, product
from math import hypot, inf
from random import Random
from types import SimpleNamespace

import pytest

from adamk.config import gpu_presets
from adamk.graph import cost
from adamk.scheduling.pacing import Pacer, Prompt
from adamk.scheduling.prediction.capacity import capacity_of
from adamk.scheduling.prediction.corrections import Drift, Overruns
from adamk.scheduling.prediction.forecast import Late
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.simulation import Replica, Run
from adamk.scheduling.prediction.step_costs import KernelTime, PrefillCost, StepCost
from adamk.scheduling.prediction.traffic import (
    Outcome,
    arrivals_of,
    at_percentile,
    context_needed,
    counted,
    filling,
    request_of,
)
from adamk.scheduling.scheduler import Scheduler
from adamk.scheduling.sequences import CheckedRequest
from adamk.spec import Arrival, PrefillRates, RecordedTraffic, SloSpec
from tests.graphs import decoder

H100 = gpu_presets()["h100"]
QWEN3_8B = decoder(4096, 12288, 32, 8, 128, layers=36, vocabulary=151936)


class Work(PrefillWork):
    """A device that no calibration changes. Its attention is slow, so that late passes take far longer."""

    PAIR_MS = 36 * 4 * 4096 / 989e9
    TOKEN_MS, READING_MS = cost.prefill_flops(QWEN3_8B, 1) / 989e9 - PAIR_MS, cost.active_bytes(QWEN3_8B) / 3352e6

    def padded_ms(self, tokens, rates):
        return hypot(self.READING_MS / 0.9, tokens * self.TOKEN_MS / 0.523) + 36 * len(QWEN3_8B.body) * 3.43e-3

    def attention_ms(self, spans, tokens, rates):
        return sum(end * (end + 1) - start * (start + 1) for start, end in spans) / 2 * self.PAIR_MS / 0.126


PREFILL = PrefillCost(Work(QWEN3_8B, H100), PrefillRates())
CHAT = SloSpec(tpot_ms=15, ttft_ms=300, prompt_tokens=1500, output_tokens=50)


def replica(slo=None, batch=16, context=4096, **changes):
    kernel = KernelTime(batch, context, cost.step_bytes(QWEN3_8B, batch, context) / H100.bandwidth_gb_s / 0.95e6)
    plain = Replica([batch], context, 32, batch * context // 32, PREFILL, StepCost(QWEN3_8B, H100, [kernel]).ms, 1.1)
    return replace(plain, budget_ms=slo and slo.tpot_ms, ttft_ms=slo and slo.ttft_ms, **changes)


def varied(arrivals, seed=0):
    random = Random(seed)
    return [
        Arrival(
            it.time, min(int(random.lognormvariate(6, 0.8)), 3000), min(int(random.lognormvariate(3.5, 0.8)) + 1, 300)
        )
        for it in arrivals
    ]


def at(times_ms, prompt, output):
    """For `at_rate(..., 1000)`."""
    return [Arrival(time, prompt, output) for time in times_ms]


def test_a_lone_request_takes_its_prefill_and_its_steps():
    it = replica()
    (outcome,) = it.at_rate(at([7], 2500, 400), 1000)
    assert outcome.times["ttft_ms"] == pytest.approx(1.1 * PREFILL.first_token_ms(2500))
    assert outcome.times["tpot_ms"] == pytest.approx(1.1 * it.step_ms(1, 2700), rel=1e-3)


def test_the_hosts_work_on_requests_slows_only_a_device_whose_steps_are_too_short_to_hide_it():
    def seconds(step_ms, has_host):
        it = replica(batch=4, step_ms=lambda *_: step_ms, prefill=quick, has_host=has_host)
        return max(each.last for each in it.with_clients(varied(at(range(60), 1, 1)), 4))

    quick = PrefillCost(PrefillWork(decoder(layers=2), H100), PrefillRates())
    assert seconds(0.3, True) > 1.3 * seconds(0.3, False)
    assert seconds(10, True) == pytest.approx(seconds(10, False), rel=0.03)


def test_in_a_full_batch_a_request_waits_for_each_neighbour_s_prefill():
    it = replica()
    times = at_percentile(counted(it.with_clients(filling(16, 1000, 150), 16), 16), 50)
    expected = 1.1 * (it.step_ms(16, 1075) + 15 * PREFILL.prompt_ms(0, 1000) / 149)
    assert times["tpot_ms"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("changes", [{}, {"max_tokens": 300}, {"pages": 128}, {"short_context": 512}], ids=str)
def test_leaving_out_uneventful_steps_changes_no_time(changes, monkeypatch):
    it, arrivals = replica(batch=4, **changes), varied(arrivals_of(CHAT, 4096, 60))
    quick = it.at_rate(arrivals, 6)
    monkeypatch.setattr(Run, "_coast", lambda _: None)
    for ours, exact in zip(quick, it.at_rate(arrivals, 6), strict=True):
        assert (ours.first, ours.last) == pytest.approx((exact.first, exact.last), abs=0.5)


@pytest.mark.parametrize("clients", [2, 3, 8])
def test_no_step_is_left_out_while_a_client_is_about_to_send(clients, monkeypatch):
    it, arrivals = replica(batch=clients), filling(clients, 100, 90)
    quick = it.with_clients(arrivals, clients)
    monkeypatch.setattr(Run, "_coast", lambda _: None)
    for ours, exact in zip(quick, it.with_clients(arrivals, clients), strict=True):
        assert (ours.first, ours.last) == pytest.approx((exact.first, exact.last), abs=0.5)


@pytest.mark.parametrize("seed", range(6))
def test_the_budget_for_a_token_covers_prefill_wherever_a_reply_ends(seed):
    random = Random(seed)
    slo, arrivals = SloSpec(tpot_ms=random.uniform(7, 12)), varied(arrivals_of(CHAT, 4096, 30), seed)
    held, free = (replica(it, max_tokens=300).at_rate(arrivals, 100) for it in (slo, None))
    assert at_percentile(held, 100)["tpot_ms"] <= slo.tpot_ms < at_percentile(free, 100)["tpot_ms"]


@pytest.mark.parametrize(("slo", "most_ms"), [(None, 55), (SloSpec(tpot_ms=7), 30)])
def test_a_long_prompt_comes_in_passes_that_are_sized_by_their_time(slo, most_ms, monkeypatch):
    run, tokens_ms = Run(replica(slo, batch=2, context=16384)), []
    deliver = run._loop._deliver
    monkeypatch.setattr(Run, "_coast", lambda _: None)
    run._loop._deliver = lambda events: (
        deliver(events),
        tokens_ms.extend(run.now_ms for it in events if it.request == "0"),
    )
    run.coming = deque([(0, Arrival(0, 10, 300)), (20, Arrival(0, 16000, 2))])
    while run.turn():
        pass
    assert PREFILL.pass_ms([(15000, 16000)]) > 100
    assert max(later - earlier for earlier, later in pairwise(tokens_ms)) < most_ms
    assert run.outcomes[0].times["tpot_ms"] <= (slo.tpot_ms if slo else inf) and run.outcomes[1].last < inf


@pytest.mark.parametrize("slo", [None, SloSpec(tpot_ms=10)])
@pytest.mark.parametrize("tokens", [1, 20])
def test_no_first_or_last_token_waits_while_the_host_queues_a_long_pass(slo, tokens, monkeypatch):
    prefill = PrefillCost(PREFILL.work, PREFILL.rates, 1024, 4096)
    run, launch, ends_ms = Run(replica(slo, batch=2, context=16384, prefill=prefill)), Run.launch, []

    def slow_launch(run, step):
        pending = launch(run, step)
        ends_ms.extend(pending.end_ms for it in step.sequences if it.request.id == "0")
        if step.rows:
            run.now_ms += prefill.host_ms([(row.start, row.end) for row in step.rows])
        return pending

    monkeypatch.setattr(Run, "launch", slow_launch)
    run.submit(0, Arrival(0, 64, tokens))
    run._scheduler.add(run._unread.pop())
    run._loop._pending.append(run.launch(run._scheduler.plan()))  # The long prompt comes while this one is in flight.
    run.submit(0, Arrival(0, 16000, 1))
    while run.turn():
        pass
    assert prefill.host_ms([(4096, 8192)]) > 15 and run.outcomes[1].last < inf
    assert run.outcomes[0].last == pytest.approx(ends_ms[-1] + 1.1 * prefill.engine_ms(64), abs=0.5)


def test_a_pass_takes_the_most_tokens_that_its_time_allows():
    random, pacer = Random(0), Pacer(PREFILL, replica().step_ms)
    for _ in range(100):
        prompts = [Prompt(start := random.choice((0, 9000)), start + random.randint(1, 900)) for _ in range(3)]
        slack_ms = random.uniform(2, 8) * PREFILL.pass_ms([(0, 1)])
        room, allowed_ms = pacer.room(prompts, slack_ms, 5), min(slack_ms, pacer._most_ms)
        assert PREFILL.pass_ms(Pacer.spans(prompts, room)) <= allowed_ms
        assert room == 1024 or PREFILL.pass_ms(Pacer.spans(prompts, room + 1)) > allowed_ms


def test_the_time_that_requests_take_to_reach_the_engine_counts_against_the_slo(monkeypatch):
    """Each comes up to 100 ms after the time from which it counts."""
    submit, random = Run.submit, Random(0)
    monkeypatch.setattr(Run, "submit", lambda run, at_ms, it: submit(run, at_ms - random.uniform(0, 100), it))
    outcomes = replica(CHAT).at_rate(arrivals_of(CHAT, 4096, 600), 50)
    admitted = [it for it in outcomes if it.last < inf][20:]
    assert len(admitted) > 50 and at_percentile(admitted, 100)["ttft_ms"] <= CHAT.ttft_ms


@pytest.mark.parametrize("stall_ms", [250, 600])
def test_one_stall_of_the_host_turns_away_no_request_once_its_queue_has_gone(stall_ms, monkeypatch):
    it, burst = replica(CHAT), at([20000] * 4, 1500, 50)
    arrivals = [*at([start + gap for start in range(0, 8000, 1000) for gap in (0, 1, 2)], 1500, 50), *burst]
    calm, wait, stalls = it.at_rate(arrivals, 1000), Run.wait, [7010]

    def stalled(run):
        wait(run)
        if stalls and run.now_ms > stalls[0]:
            stalls.clear()
            run.now_ms += stall_ms

    monkeypatch.setattr(Run, "wait", stalled)
    outcomes = it.at_rate(arrivals, 1000)
    assert outcomes[-5].first > calm[-5].first + 50 and calm[-1].times["ttft_ms"] > 0.7 * CHAT.ttft_ms
    assert not any(each.missed(CHAT.goals) for each in outcomes[-4:])


def test_a_few_late_steps_hardly_move_the_forecast_of_many_and_a_slower_device_does():
    drift = Drift()
    for real_ms in [1] * 1000 + [5] * 8:
        drift.note(1, real_ms)
    assert drift.ratio < 1.07
    for _ in range(1000):
        drift.note(1, 1.5)
    assert drift.ratio == pytest.approx(1.5, rel=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_for_as_long_as_a_refusal_says_the_same_request_would_be_refused(seed, monkeypatch):
    """A server refuses those unread. The forecast may have changed a little meanwhile."""
    accepted, holds, judged = Scheduler.accepted, [], []

    def noting(scheduler, request, unread):
        found = accepted(scheduler, request, unread)
        if any(run.now_ms < until_ms for until_ms in holds):
            judged.append(isinstance(found, Late))
        if isinstance(found, Late):
            holds.append(run.now_ms + found.by_ms)
        return found

    monkeypatch.setattr(Scheduler, "accepted", noting)
    random = Random(seed)
    slo = replace(CHAT, prompt_tokens=random.randint(200, 2000), output_tokens=random.randint(20, 60))
    run = Run(replica(slo, random.choice((4, 16))))
    run.coming.extend((it.time * 4, it) for it in arrivals_of(slo, 4096, 500))
    while run.turn():
        pass
    assert len(judged) > 200 and sum(judged) >= 0.98 * len(judged)


def test_a_prompt_that_takes_too_long_to_read_on_any_replica_is_judged_by_its_wait():
    run = Run(replica(CHAT))
    run.submit(0, Arrival(0, 100, 50))
    run.turn()
    waited = CheckedRequest("new", range(1500), 50, submitted=run.now_ms / 1e3 - 0.26)
    assert isinstance(run._scheduler.accepted(waited), Late)
    assert isinstance(run._scheduler.accepted(replace(waited, reading_ms=260)), CheckedRequest)


def test_only_a_long_prompt_that_has_the_card_to_itself_takes_long_passes(monkeypatch):
    def passes(*arrivals):
        run, sizes = Run(replica(context=16384, prefill=PrefillCost(PREFILL.work, PREFILL.rates, 1024, 4096))), []
        launch = run._pacer.launch
        run._pacer.launch = lambda step: (sizes.append(sum(len(it.tokens) for it in step.rows)), launch(step))
        run.coming = deque((0, arrival) for arrival in arrivals)
        while run.turn():
            pass
        return list(filter(None, sizes))

    assert passes(Arrival(0, 9000, 2)) == [4096, 4096, 808]
    assert max(passes(*[Arrival(0, 512, 1)] * 8)) == 1024
    assert max(passes(Arrival(0, 10, 3000), Arrival(0, 9000, 2))) == 1024


def test_an_idle_replica_admits_what_cannot_meet_the_slo_and_a_busy_one_judges_its_wait():
    outcomes = replica(CHAT, 2, 16384).at_rate(at([0, 1, 2500, 2501], 16000, 300), 1000)
    assert [it.last < inf for it in outcomes] == [True, False, True, False]
    assert outcomes[0].times["ttft_ms"] > CHAT.ttft_ms


def test_a_burst_is_admitted_as_far_as_first_tokens_can_be_in_time():
    burst = at([0, *[5000] * 12], 1500, 150)  # The first shows the scheduler how fast the device is.
    outcomes = replica(CHAT).at_rate(burst, 1000)
    admitted = [it for it in outcomes if it.last < inf]
    assert admitted == outcomes[: len(admitted)] and len(admitted) >= 4
    assert not any(it.missed(CHAT.goals) for it in admitted)
    unguarded = replica(replace(CHAT, ttft_ms=None)).at_rate(burst, 1000)
    assert unguarded[len(admitted) + 1].times["ttft_ms"] > CHAT.ttft_ms


@pytest.mark.parametrize(
    ("slo", "batch", "changes"),
    [
        (CHAT, 16, {}),
        (SloSpec(tpot_ms=10, ttft_ms=100, prompt_tokens=200, output_tokens=20), 8, {}),
        (SloSpec(tpot_ms=12, ttft_ms=400), 8, {"max_tokens": 300}),
        (CHAT, 16, {"slowdown": 1.5}),
    ],
    ids=["long prompts", "short prompts", "lengths that vary", "a much slower device"],
)
def test_at_ten_times_capacity_admitted_requests_meet_the_slo_and_goodput_holds(slo, batch, changes):
    it = replica(slo, batch, **changes)

    def arrivals(count):
        plain = arrivals_of(replace(slo, percentile=99.9), 4096, count)
        return varied(plain) if it.max_tokens else plain

    capacity, _ = capacity_of(it, arrivals(200), slo, 0.1)
    goodputs = []
    for times, count in ((1, 200), (2, 400), (10, 2000)):
        outcomes = it.at_rate(arrivals(count), times * capacity)
        admitted = [outcome for outcome in outcomes if outcome.last < inf]
        found = at_percentile(admitted, slo.percentile)
        assert all(found[key] <= ms for key, ms in slo.goals.items()), (times, found)
        goodputs.append(sum(not outcome.missed(slo.goals) for outcome in admitted) / max(it.last for it in admitted))
    assert len(admitted) < len(outcomes) / 3
    assert goodputs[-1] >= 0.9 * max(goodputs)


def test_a_guess_changes_no_capacity_and_a_good_one_saves_runs():
    rates, slo = [], SloSpec(ttft_ms=1)
    arrivals = at(range(20), 1, 1)
    device = SimpleNamespace(
        batch=1,
        with_clients=lambda requests, _: [Outcome(0, 1, 10 * index) for index in range(len(requests))],
        at_rate=lambda _, per_s, *__: rates.append(per_s) or (arrivals if per_s <= highest else None),
    )
    for highest, guess in product((30, 61.7, 94, 500), (None, 3, 28, 60, 64, 1000)):
        rates.clear()
        found, _ = capacity_of(device, arrivals, slo, 0.04, guess=guess)
        assert min(highest, 95) / 1.04 <= found <= min(highest, 95), (highest, guess)
        assert len(rates) <= (3 if guess and 0.95 < guess / highest < 1.05 else 14), (highest, guess, rates)


def test_the_capacity_of_one_seat_is_that_of_a_queue_with_one_server():
    """Half of an M/D/1 queue's requests wait at all when it is busy half of the time."""
    it, slo = replica(batch=1), SloSpec(prompt_tokens=100, output_tokens=20, percentile=50)
    (alone,) = it.at_rate(at([0], 100, 20), 1)
    slo = replace(slo, request_ms=alone.last * 1.0001)
    capacity, _ = capacity_of(it, arrivals_of(slo, 4096), slo)
    assert capacity * alone.last / 1e3 == pytest.approx(0.5, rel=0.1)
    assert capacity_of(it, arrivals_of(slo, 4096, 20), replace(slo, request_ms=alone.last * 0.99)) is None


@pytest.mark.parametrize(
    ("lengths", "context", "judged", "needed"),
    [
        ((512, 64), 2048, (512, 64), 2),
        ((512, 64), 256, (192, 64), 2),
        ((512, 64), 64, (32, 32), 2),
        ((2020, 64), 2048, (2020, 28), 2021),
        ((512, 1900), 2048, (148, 1900), 1901),
        ((4000, 100), 2048, (1948, 100), 4100),
    ],
)
def test_the_request_that_is_judged_fits_the_context(lengths, context, judged, needed):
    slo = SloSpec(prompt_tokens=lengths[0], output_tokens=lengths[1])
    assert (request_of(slo, context), context_needed(slo)) == (judged, needed)


def test_a_trace_is_replayed_without_the_requests_that_the_context_cannot_hold():
    trace = RecordedTraffic(tuple(Arrival(float(index), 100 + index, 10) for index in range(100)))
    slo = SloSpec(percentile=90, requests_per_s=1, trace=trace)
    assert context_needed(slo) == 199
    assert [it.prompt_tokens for it in arrivals_of(slo, 199)] == list(range(100, 190))
    assert RecordedTraffic.parse(str(trace)) == trace


def test_a_request_that_its_own_length_keeps_out_turns_no_other_away():
    """As a chat without `max_tokens` does, where the cache holds one whole context."""
    run = Run(replica(CHAT, pages=4096 // 32), clients=2)
    run.submit(0, Arrival(0, 20, 2000))
    for _ in range(3):
        run.turn()
    brief = CheckedRequest("brief", range(20), 16, submitted=run.now_ms / 1e3)
    assert isinstance(run._scheduler.accepted(brief), CheckedRequest)
    assert run._scheduler.accepted(replace(brief, max_tokens=4076)) == Late(0)
    assert 0 < run._scheduler.accepted(replace(brief, submitted=-100)).by_ms <= CHAT.ttft_ms / 4


def test_a_stalls_overruns_give_way_to_later_ones_and_all_are_forgotten():
    overruns, found = Overruns(200), []
    for now_ms, late_ms in ((1000, 900), (1100, 800), (1250, 700), (1500, 20), (1750, 30), (2000, 10)):
        overruns.note(now_ms, late_ms)
        found.append(overruns.ms(now_ms))
    assert (found, overruns.ms(100_000)) == ([900, 900, 700, 700, 30, 30], 0)
