"""The scheduler and the pipeline over a stand-in device, whose every token depends on all that a row's pages hold."""

from collections import defaultdict
from random import Random
from types import SimpleNamespace

import pytest

from adamk.runtime.decoders import NOT_FINITE
from adamk.runtime.serving.admission import BatchLimit
from adamk.runtime.serving.pages import PagePool
from adamk.runtime.serving.pipeline import Pipeline
from adamk.runtime.serving.requests import Order
from adamk.runtime.serving.scheduler import Scheduler
from tests.serving.clients import tokens_of

PAGE, POISON = 4, 99


def next_token(context):
    return NOT_FINITE if POISON in context else hash(tuple(context)) % 13


def as_cached(tokens, length, short_context):
    """A long sequence's pages hold other values."""
    return [token + 100 * (token != POISON and length > (short_context or length)) for token in tokens]


def continuation(order, short_context=None):
    tokens = []
    while len(tokens) < order.max_tokens and not order.end_tokens.intersection(tokens):
        text = [*order.prompt, *tokens]
        if (token := next_token(as_cached(text, len(text), short_context))) == NOT_FINITE:
            break
        tokens.append(token)
    return tokens


class Bench:
    def __init__(self, pages=64, longest=None, chunk=64, depth=2, reuse=True, short_context=None):
        self.short_context = short_context
        self.limit, self.chunk = BatchLimit(longest or dict.fromkeys(range(1, 5), 64)), chunk
        self.scheduler = Scheduler(PagePool(pages), PAGE, self.limit, chunk, reuse, short_context)
        self.pipeline = Pipeline(self.scheduler, self, depth, self.deliver)
        self.events, self.log = defaultdict(list), []
        self.memory, self.newest = {}, {}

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

    def launch(self, work):
        assert len({job.slot for job in work.jobs}) == len(work.jobs)
        if work.rows:
            assert sum(len(row.tokens) for row in work.rows) <= self.chunk
            self.log.append(f"prefill {[len(row.tokens) for row in work.rows]}")
            tokens = [self.feed(row.tokens, row.start, row.pages, row.following) for row in work.rows][: len(work.jobs)]
        else:
            starts = [len(job.order.prompt) + job.launched - 2 for job in work.jobs]
            assert self.limit.allows(len(work.jobs), max(starts) + 1)
            self.log.append(f"step {''.join(job.order.id for job in work.jobs)}")
            tokens = [self.feed([self.newest[j.slot]], at, j.pages) for j, at in zip(work.jobs, starts, strict=True)]
        self.newest |= {job.slot: max(token, 0) for job, token in zip(work.jobs, tokens, strict=True)}
        return SimpleNamespace(work=work, wait=lambda: (tokens, [None] * len(tokens)))

    def run(self, *orders):
        for order in orders:
            self.scheduler.add(order)
        while self.pipeline.turn():
            pass
        return [line for line in self.log if not line.startswith("event")]


def test_the_next_step_is_launched_before_the_last_token_is_handled():
    bench = Bench()
    bench.run(Order("a", [1, 2], 4))
    assert bench.log == ["prefill [2]", "step a", "step a", "event a", "step a", "event a", "event a", "event a"]


def test_the_chunks_of_a_long_prompt_take_turns_with_decode():
    launches = Bench(chunk=8).run(Order("a", [1] * 3, 5), Order("b", [2] * 20, 2))
    assert launches == ["prefill [3, 5]", "step a", "prefill [8]", "step a", "prefill [7]", "step ab", "step a"]


def test_a_request_that_would_outgrow_the_slo_waits_and_is_not_overtaken():
    orders = Order("a", [1] * 4, 3), Order("b", [2] * 15, 3), Order("c", [3] * 5, 2), Order("d", [4] * 15, 2)
    launches = Bench(longest={1: 64, 2: 16}).run(*orders)
    assert launches == [
        *("prefill [4]", "step a", "step a"),
        *("prefill [15]", "step b", "step b"),
        *("prefill [5, 15]", "step cd"),
    ]


def test_a_request_waits_for_all_of_its_pages():
    launches = Bench(pages=4).run(Order("a", [1] * 8, 2), Order("b", [2] * 4, 2))
    assert launches == ["prefill [8]", "step a", "prefill [4]", "step b"]


@pytest.mark.parametrize(("reuse", "computed"), [(True, 1), (False, 9)])
def test_a_shared_prefix_is_computed_once(reuse, computed):
    assert Bench(reuse=reuse).run(Order("a", [1] * 9, 1), Order("b", [1] * 9, 1)) == [f"prefill [9, {computed}]"]


def test_a_guess_gains_nothing_from_an_exchange_of_its_own_that_has_left_the_cache():
    bench, secret = Bench(pages=6), [1] * 8

    def cached(name, prompt):
        bench.run(Order(name, prompt, 1, cache_scope=name, conversation_scope=""))
        return bench.events[name][0].admission.cached_tokens

    cached("guess", secret)
    continued = [*secret, *tokens_of(bench.events["guess"]), 5]
    assert cached("continued", continued) == 8
    cached("flood", [2] * 24)
    cached("victim", [*secret, 13])
    assert cached("probe", continued) == 0


def test_a_request_that_inherits_spoiled_pages_starts_again_without_them():
    bench, innocent = Bench(), Order("b", [1] * 9, 3)
    bench.run(Order("a", [*[1] * 8, POISON], 3), innocent)
    assert [event.finish_reason for event in bench.events["a"]] == ["error"]
    assert tokens_of(bench.events["b"]) == continuation(innocent)
    assert bench.scheduler.statistics().non_finite == 1


def test_spoiled_pages_are_not_found_again():
    bench = Bench()
    bench.run(Order("a", [*[1] * 8, POISON], 1))
    assert bench.run(Order("b", [1] * 9, 1)) == ["prefill [9]", "prefill [9]"]


@pytest.mark.parametrize("seed", range(100))
def test_whatever_the_mix_each_request_gets_what_it_would_alone(seed):
    random = Random(seed)
    longest = dict(enumerate([48, *sorted(random.choices((16, 32, 48), k=random.randrange(5)), reverse=True)], 1))
    short_context = random.randint(1, 30) if seed % 2 else None
    bench = Bench(
        random.randint(12, 40), longest, random.randint(1, 40), random.randint(1, 2), seed % 5 > 0, short_context
    )
    stems, orders, cancelled = [random.choices(range(13), k=24) for _ in range(2)], [], set()
    for _ in range(300):
        if (dice := random.random()) < 0.15:
            tail = random.choices((1, 2, 3, POISON), (10, 10, 10, 1), k=random.randint(1, 8))
            prompt = random.choice(stems)[: random.randrange(25)] + tail
            name = str(len(orders))
            scopes = random.choice([{}, {"cache_scope": "other"}, {"cache_scope": name, "conversation_scope": ""}])
            orders.append(Order(name, prompt, random.randint(1, 16), end_tokens=frozenset({0}), **scopes))
            bench.scheduler.add(orders[-1])
        elif dice < 0.2 and orders:
            cancelled.add(request := random.choice(orders[-6:]).id)
            bench.pipeline.cancel(request)
        elif dice < 0.22 and orders:  # the next turn of a chat
            stems.append([*orders[-1].prompt, *continuation(orders[-1], short_context)])
        else:
            bench.pipeline.turn()
    bench.run()

    for order in orders:
        *earlier, last = events = bench.events[order.id]
        tokens, expected = tokens_of(events), continuation(order, short_context)
        assert not any(event.finish_reason for event in earlier)
        if last.finish_reason == "cancelled":
            assert order.id in cancelled and tokens == expected[: len(tokens)]
        else:
            reason = "error" if not expected else "stop" if expected[-1] == 0 else "length"
            assert (tokens, last.finish_reason) == (expected, reason)
    figures = bench.scheduler.statistics()
    assert (figures.running, figures.waiting, figures.pages_used) == (0, 0, 0)
    assert figures.generated_tokens == sum(len(tokens_of(events)) for events in bench.events.values())
