"""The scheduler and the loop over a stand-in device, whose every token depends on all that a row's pages hold."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from random import Random
from types import SimpleNamespace

import pytest

from adamk.artifact.kernel import NOT_FINITE
from adamk.config import gpu_presets
from adamk.scheduling.limits import BatchLimit
from adamk.scheduling.loop import EngineLoop
from adamk.scheduling.memory.pages import PagePool
from adamk.scheduling.pacing import Pacer
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.scheduling.routes import Routes
from adamk.scheduling.scheduler import Scheduler
from adamk.scheduling.sequences import CheckedRequest
from adamk.scheduling.speculation import ON_DEVICE, Speculation
from adamk.spec import PrefillRates
from tests.graphs import decoder
from tests.serving.clients import tokens_of

PAGE, POISON = 4, 99


def next_token(context):
    """Mostly the context repeats itself, so that drafts are right for a while."""
    if POISON in context:
        return NOT_FINITE
    mixed = hash(tuple(context))
    return context[-3] % 100 if mixed % 7 < 5 and len(context) > 2 else mixed % 13


def as_cached(tokens, length, short_context):
    """A long sequence's pages hold other values."""
    return [token + 100 * (token != POISON and length > (short_context or length)) for token in tokens]


def continuation(request, short_context=None):
    tokens = []
    while len(tokens) < request.max_tokens and not request.end_tokens.intersection(tokens):
        text = [*request.prompt, *tokens]
        if (token := next_token(as_cached(text, len(text), short_context))) == NOT_FINITE:
            break
        tokens.append(token)
    return tokens


class Bench:
    def __init__(
        self, pages=64, longest=None, chunk=64, depth=2, reuse=True, short_context=None, speculation=None, routes=None,
        pacer=None,
    ):  # fmt: skip
        self.short_context = short_context
        self.limit, self.chunk = BatchLimit(longest or dict.fromkeys(range(1, 5), 64)), chunk
        pool = PagePool(pages)
        self.scheduler = Scheduler(pool, PAGE, self.limit, chunk, reuse, short_context, speculation, routes, pacer)
        self.depth, self.loop = depth, EngineLoop(self.scheduler, self, self.deliver)
        self.events, self.log = defaultdict(list), []
        self.memory, self.newest, self.kept, self.rounds, self.ahead, self.chained = {}, {}, {}, 0, 0, 0

    def deliver(self, events):
        for event in events:
            self.events[event.request].append(event)
            self.log.append(f"event {event.request}")

    def feed(self, tokens, start, pages, following=0):
        """As in a tile of attention, a poisoned token also spoils those that are written with it."""
        tokens = as_cached(tokens, start + len(tokens) + following, self.short_context)
        places = [(pages[position // PAGE], position % PAGE) for position in range(start + len(tokens))]
        self.memory.update(zip(places[start:], [POISON] * len(tokens) if POISON in tokens else tokens, strict=True))
        return next_token([self.memory[place] for place in places])

    def chain(self, row):
        self.chained += 1
        return [self.feed([token], at, row.pages) for at, token in enumerate(row.tokens, row.start)][-1]

    def position(self, step, sequence):
        self.ahead += sequence in step.ahead
        at = sequence.length - 2 + (self.kept[sequence.seat] if sequence in step.ahead else 0)
        assert at < sequence.request.longest >= (len(sequence.pages) - 1) * PAGE
        return at

    def verify(self, step, sequence, draft):
        """The draft model is right unless the position and the token add up to a multiple of 4."""
        at, seat, kept = self.position(step, sequence), sequence.seat, 0
        drawn = [self.feed([self.newest[seat]], at, sequence.pages)]
        for depth, token in enumerate(draft):
            token = max(drawn[-1], 0) + ((at + depth + drawn[-1]) % 4 == 0) if token == ON_DEVICE else token
            kept += kept == depth and token == drawn[-1]
            drawn.append(self.feed([token], at + depth + 1, sequence.pages))
        step.kept.append(kept)
        self.newest[seat], self.kept[seat] = max(drawn[kept], 0), kept
        return drawn

    def launch(self, step):
        assert len({sequence.seat for sequence in step.sequences}) == len(step.sequences)
        if step.rows:
            assert sum(len(row.tokens) for row in step.rows) <= self.chunk
            self.log.append(f"prefill {[len(row.tokens) for row in step.rows]}")
            tokens = [self.feed(row.tokens, row.start, row.pages, row.following) for row in step.rows][
                : len(step.sequences)
            ]
        elif step.drafts:
            self.rounds += 1
            self.log.append(f"round {[len(draft) for draft in step.drafts]}")
            tokens = [
                token for own in zip(step.sequences, step.drafts, strict=True) for token in self.verify(step, *own)
            ]
            return SimpleNamespace(step=step, wait=lambda: (tokens, [None] * len(tokens)))
        else:
            decoding = step.sequences[: len(step.sequences) - sum(not row.following for row in step.chains)]
            starts = [self.position(step, sequence) for sequence in decoding]
            assert not decoding or self.limit.allows(len(decoding), max(starts) + 1)
            chains = "".join(f" +{len(row.tokens)}" for row in step.chains)
            self.log.append(f"step {''.join(sequence.request.id for sequence in decoding)}{chains}")
            tokens = [self.feed([self.newest[j.seat]], at, j.pages) for j, at in zip(decoding, starts, strict=True)]
            # In a kernel, no row can count on another sequence's having been stored.
            tokens += reversed([self.chain(row) for row in reversed(step.chains)])
            tokens = tokens[: len(step.sequences)]
        self.newest |= {sequence.seat: max(token, 0) for sequence, token in zip(step.sequences, tokens, strict=True)}
        return SimpleNamespace(step=step, wait=lambda: (tokens, [None] * len(tokens)))

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.loop.turn():
            pass
        return [line for line in self.log if not line.startswith("event")]


def test_the_next_step_is_launched_before_the_last_token_is_handled():
    bench = Bench()
    bench.run(CheckedRequest("a", [1, 2], 4))
    assert bench.log == ["prefill [2]", "step a", "step a", "event a", "step a", "event a", "event a", "event a"]


@pytest.mark.parametrize(("draft_ms", "unheard"), [(None, 0), (lambda *_: 1, 1)], ids=["lookup", "model"])
def test_only_a_draft_models_round_is_launched_before_the_last_has_landed(draft_ms, unheard):
    bench = Bench(speculation=Speculation([4], lambda *_: 1, 3, draft_ms=draft_ms))
    bench.scheduler.add(request := CheckedRequest("a", [1, 2, 3] * 2, 40))
    while len(bench.events["a"]) < 25:
        bench.loop.turn()
        bench.loop.flush()
        assert sum(not event.same_step for event in bench.events["a"]) + unheard == sum(
            "event" not in line for line in bench.log
        )
    bench.run()
    assert tokens_of(bench.events["a"]) == continuation(request) and bench.rounds > 5


def test_the_chunks_of_a_long_prompt_take_turns_with_decode():
    launches = Bench(chunk=8).run(CheckedRequest("a", [1] * 3, 5), CheckedRequest("b", [2] * 20, 2))
    assert launches == ["prefill [3, 5]", "step a", "prefill [8]", "step a", "prefill [7]", "step ab", "step a"]


def test_short_prompts_join_a_decode_step_and_a_burst_of_them_shares_prefill():
    requests = [CheckedRequest(name, [ord(name) % 9] * count, 3) for name, count in zip("abc", (3, 9, 2), strict=True)]
    routes = Routes([8], [8], lambda *_: 1, prefill_ms=1.5)
    assert Bench(routes=routes).run(*requests)[0] == "prefill [3, 9, 2]"
    bench = Bench(routes=routes)
    bench.scheduler.add(requests[0])
    bench.loop.turn()
    assert bench.run(requests[1]) == ["step  +3", "step a", "step a +7", "step  +2", "step b", "step b"]


def test_a_request_that_would_outgrow_the_slo_waits_and_is_not_overtaken():
    requests = (
        CheckedRequest("a", [1] * 4, 3),
        CheckedRequest("b", [2] * 15, 3),
        CheckedRequest("c", [3] * 5, 2),
        CheckedRequest("d", [4] * 15, 2),
    )
    launches = Bench(longest={1: 64, 2: 16}).run(*requests)
    assert launches == [
        *("prefill [4]", "step a", "step a"),
        *("prefill [15]", "step b", "step b"),
        *("prefill [5, 15]", "step cd"),
    ]


def test_a_request_waits_until_it_and_the_others_have_room_to_grow():
    launches = Bench(pages=4).run(CheckedRequest("a", [1] * 8, 2), CheckedRequest("b", [2] * 4, 2))
    assert launches == ["prefill [8]", "step a", "prefill [4]", "step b"]


@pytest.mark.parametrize(("reuse", "again"), [(False, 9), (True, 5)])
def test_the_youngest_is_paused_when_pages_run_out_and_nobody_overtakes_it(reuse, again):
    requests = CheckedRequest("a", [1] * 4, 9), CheckedRequest("b", [2] * 4, 7), CheckedRequest("c", [3] * 4, 1)
    bench = Bench(pages=4, longest={1: 16, 2: 16}, reuse=reuse)
    assert bench.run(*requests) == [
        "prefill [4, 4]",
        *["step ab"] * 4,
        *["step a"] * 4,
        f"prefill [{again}, 4]",
        "step b",
    ]
    assert [tokens_of(bench.events[request.id]) for request in requests] == list(map(continuation, requests))
    assert bench.scheduler.statistics().preemptions == 1


def test_a_prompt_that_is_paused_part_way_does_not_count_its_own_pages_as_reused():
    bench = Bench(pages=8, chunk=1)
    bench.run(CheckedRequest("a", [1] * 3, 28), CheckedRequest("b", [2] * 20, 1))
    assert bench.scheduler.statistics().preemptions and bench.events["b"][0].admission.cached_tokens == 0


def test_a_long_prompt_does_not_hold_up_a_sequence_that_drafts():
    bench = Bench(chunk=8, speculation=Speculation([4], lambda *_: 1, tokens=1))
    launches = bench.run(CheckedRequest("a", [1] * 8, 20), CheckedRequest("b", [2] * 40, 1))
    assert [line.startswith("prefill") for line in launches[:10]] == [True, False] * 5 and bench.rounds


@pytest.mark.parametrize(("reuse", "computed"), [(True, 1), (False, 9)])
def test_a_shared_prefix_is_computed_once(reuse, computed):
    assert Bench(reuse=reuse).run(CheckedRequest("a", [1] * 9, 1), CheckedRequest("b", [1] * 9, 1)) == [
        f"prefill [9, {computed}]"
    ]


def test_a_guess_gains_nothing_from_an_exchange_of_its_own_that_has_left_the_cache():
    bench, secret = Bench(pages=6), [1] * 8

    def cached(name, prompt):
        bench.run(CheckedRequest(name, prompt, 1, cache_scope=name, conversation_scope=""))
        return bench.events[name][0].admission.cached_tokens

    cached("guess", secret)
    continued = [*secret, *tokens_of(bench.events["guess"]), 5]
    assert cached("continued", continued) == 8
    cached("flood", [2] * 24)
    cached("victim", [*secret, 13])
    assert cached("probe", continued) == 0


def test_a_request_that_inherits_spoiled_pages_starts_again_without_them():
    bench, innocent = Bench(), CheckedRequest("b", [1] * 9, 3)
    bench.run(CheckedRequest("a", [*[1] * 8, POISON], 3), innocent)
    assert [event.finish_reason for event in bench.events["a"]] == ["error"]
    assert tokens_of(bench.events["b"]) == continuation(innocent)
    assert bench.scheduler.statistics().non_finite == 1


def test_spoiled_pages_are_not_found_again():
    bench = Bench()
    bench.run(CheckedRequest("a", [*[1] * 8, POISON], 1))
    assert bench.run(CheckedRequest("b", [1] * 9, 1)) == ["prefill [9]", "prefill [9]"]


@pytest.mark.parametrize("seed", range(150))
def test_whatever_the_mix_each_request_gets_what_it_would_alone(seed):
    assert_a_mix_is_right(seed, turns=300)


@pytest.mark.parametrize("seed", range(60))
def test_pacing_and_refusals_change_no_token(seed):
    assert_a_mix_is_right(seed, turns=300, paced=True)


def pacer_for(random, chunk):
    """On a card so slow that a pass's time grows with every token. Any clock runs at random."""
    work = PrefillWork(decoder(), replace(gpu_presets()["l4"], tensor_tflops=random.choice((0.002, 0.02))))
    now_s = accumulate(random.uniform(0, 0.002) for _ in count())
    clock = random.choice((None, partial(next, now_s)))
    prefill = PrefillCost(work, PrefillRates(attention_share=0.01), chunk)
    return Pacer(
        prefill, lambda rows, _: 1 + rows / 20, random.choice((None, 0, 1.3, 3)), random.uniform(5, 200), clock
    )


def test_after_many_rounds_with_joins_and_pauses_nothing_has_drifted_or_leaked():
    """ADAMK_TEST_ROUNDS=100000 runs that many."""
    rounds = pauses = chained = ahead = seed = 0
    while rounds < int(os.environ.get("ADAMK_TEST_ROUNDS", 3000)):
        bench = assert_a_mix_is_right(seed := seed + 3, turns=500)
        rounds, pauses = rounds + bench.rounds, pauses + bench.scheduler.statistics().preemptions
        chained, ahead = chained + bench.chained, ahead + bench.ahead
    assert pauses > rounds / 200 and chained > rounds / 50 and ahead > rounds / 20


def assert_a_mix_is_right(seed, turns, paced=False):
    random = Random(seed)
    longest = dict(
        enumerate([48, *sorted(random.choices((16, 32, 48, 48, 48), k=random.randrange(5)), reverse=True)], 1)
    )
    short_context = random.randint(1, 30) if seed % 2 else None
    draft_ms = random.choice((None, lambda *_: 1.5))
    fixed, adaptive = (
        Speculation([8], lambda *_: 1, random.randint(1, 7), draft_ms=draft_ms),
        Speculation([4, 16], lambda rows, _: 5 + rows / 9, draft_ms=draft_ms),
    )
    pages, speculation = random.choice((12, 13, 16, 40)), (fixed, adaptive, None)[seed % 3]
    routes = Routes([4, 16], [4, 16], lambda *_: 1, prefill_ms=1.5) if seed % 4 < 2 else None
    chunk, depth = random.randint(1, 40), random.randint(1, 2)
    pacer = pacer_for(random, chunk) if paced else None
    bench = Bench(pages, longest, chunk, depth, seed % 5 > 0, short_context, speculation, routes, pacer)
    stems, requests, cancelled = [random.choices(range(13), k=24) for _ in range(2)], [], set()
    for _ in range(turns):
        if (dice := random.random()) < 0.15:
            tail = random.choices((1, 2, 3, POISON), (10, 10, 10, 1), k=random.randint(1, 8))
            prompt = random.choice(stems[-8:])[: random.choice((3, random.randrange(25)))] + tail
            name = str(len(requests))
            scopes = random.choice([{}, {"cache_scope": "other"}, {"cache_scope": name, "conversation_scope": ""}])
            most = random.randint(1, 49 - len(prompt))
            request = CheckedRequest(name, prompt, most, end_tokens=frozenset({0}), submitted=0, **scopes)
            if isinstance(accepted := bench.scheduler.accepted(request), CheckedRequest):
                requests.append(accepted)
                bench.scheduler.add(accepted)
        elif dice < 0.2 and requests:
            cancelled.add(request := random.choice(requests[-6:]).id)
            bench.loop.cancel(request)
        elif dice < 0.22 and requests:  # the next turn of a chat
            stems.append([*requests[-1].prompt, *continuation(requests[-1], short_context)])
        else:
            bench.loop.turn()
    bench.run()

    for request in requests:
        *earlier, last = events = bench.events[request.id]
        tokens, expected = tokens_of(events), continuation(request, short_context)
        assert not any(event.finish_reason for event in earlier)
        if last.finish_reason == "cancelled":
            assert request.id in cancelled and tokens == expected[: len(tokens)]
        else:
            reason = "error" if not expected else "stop" if expected[-1] == 0 else "length"
            assert (tokens, last.finish_reason) == (expected, reason)
    figures = bench.scheduler.statistics()
    assert (figures.running, figures.waiting, figures.pages_used) == (0, 0, 0)
    assert figures.generated_tokens == sum(len(tokens_of(events)) for events in bench.events.values())
    assert sum(figures.accepted_tokens) == sum(it.same_step for events in bench.events.values() for it in events)
    return bench
