"""The scheduler over a stand-in device that checks every window that a step reads."""

from random import Random

import pytest

from adamk.scheduling.memory.pages import page_keys
from adamk.scheduling.memory.window_size import GONE, WindowSize
from adamk.scheduling.memory.windows import Windows
from adamk.scheduling.scheduler import Scheduler
from adamk.scheduling.sequences import CheckedRequest
from tests.serving import test_scheduler
from tests.serving.test_scheduler import PAGE, Bench, continuation


class WindowBench(Bench):
    """A place in the second pool holds the whole text up to its token. A step writes all before it reads any."""

    def launch(self, step):
        owners = (*step.sequences, *step.rows, *step.chains)
        self.tables, self.fed = {id(it.pages): it.window_pages for it in owners}, []
        pending = super().launch(step)
        for read in (False, True):
            for table, text, start in self.fed:
                for position in range(max(start + 1 - self.windows.size.window, 0) if read else start, len(text)):
                    page, slot = table[position // PAGE], position % PAGE
                    assert page != GONE
                    if not read:
                        self.held[page, slot] = text[: position + 1]
                    elif test_scheduler.POISON not in (*text, *self.held[page, slot]):
                        assert self.held[page, slot] == text[: position + 1]
        return pending

    def feed(self, tokens, start, pages, following=0):
        token = super().feed(tokens, start, pages, following)
        text = [self.memory[pages[position // PAGE], position % PAGE] for position in range(start + len(tokens))]
        self.fed.append((self.tables[id(pages)], text, start))
        return token


def use_windows(monkeypatch, size, pages):
    windows = Windows(size, pages)
    monkeypatch.setattr(test_scheduler, "Scheduler", lambda *given: Scheduler(*given, windows=windows))
    monkeypatch.setattr(test_scheduler, "Bench", WindowBench)
    for name, value in (("windows", windows), ("held", {})):
        monkeypatch.setattr(WindowBench, name, value, raising=False)
    return windows


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_every_window_is_whole_in_random_traffic(first, monkeypatch):
    """With chunks, chains, drafts, pauses, cancelling and shared prefixes, in pools down to one sequence's claim."""
    for seed in range(first, first + 60, 2):
        random = Random(seed)
        size = WindowSize(random.choice((1, 4, 5, 6, 13)), PAGE, 48, lead=random.choice((0, 3, 14)))
        windows = use_windows(monkeypatch, size, 1 + random.randint(1, 4) * size.row_pages + random.choice((0, 0, 9)))
        test_scheduler.assert_a_mix_is_right(seed, turns=300, paced=seed % 8 == 0)
        assert (windows.pool.used, windows._unclaimed) == (1, windows.pool.free)


def cached_tokens(bench, prompt, count=1):
    bench.run(request := CheckedRequest(str(len(bench.events)), prompt, count))
    return bench.events[request.id][0].admission.cached_tokens, continuation(request)


def test_a_sequence_holds_no_more_than_its_window_and_a_chunk(monkeypatch):
    windows = use_windows(monkeypatch, WindowSize(5, PAGE, 64), 40)
    bench, most = WindowBench(chunk=8), []
    launch = bench.launch
    bench.launch = lambda step: most.append(windows.pool.used - 1) or launch(step)
    cached_tokens(bench, list(range(30)), 30)
    assert max(most) == windows.size.row_pages == 3


def test_a_long_prompt_does_not_push_out_where_later_prompts_go_on(monkeypatch):
    use_windows(monkeypatch, WindowSize(5, PAGE, 64), 14)
    bench, system = WindowBench(chunk=4), list(range(20, 40))
    _, reply = cached_tokens(bench, chat := [*system, *range(40, 57)], 9)
    assert cached_tokens(bench, [*system, 1, 2])[0] == 20
    cached_tokens(bench, list(range(60, 0, -1)))
    assert cached_tokens(bench, [*system, 3])[0] == 20
    assert cached_tokens(bench, [*chat, *reply, 7])[0] == 44
    assert cached_tokens(bench, [*chat[:-2], 1, 2, 3])[0] == 32


def test_a_prefix_whose_window_has_gone_is_computed_once_more_and_then_kept(monkeypatch):
    use_windows(monkeypatch, WindowSize(5, PAGE, 64), 7)
    bench, system = WindowBench(chunk=4), list(range(40))
    tails = list(range(40, 60)), [1, 2], [3]
    first, second, third = (cached_tokens(bench, [*system, *tail])[0] for tail in tails)
    assert first == 0 and second < 40 and third == 40


def test_a_prompt_that_is_not_finite_leaves_no_window_behind(monkeypatch):
    windows, bench = use_windows(monkeypatch, WindowSize(5, PAGE, 64), 40), WindowBench(chunk=8)
    keys = page_keys(range(20), PAGE, ("", False))
    bench.run(CheckedRequest("bad", [*range(20), test_scheduler.POISON], 1))
    assert bench.events["bad"][0].error and not windows.reach(keys)
    cached_tokens(bench, list(range(21)))
    assert windows.reach(keys) == 5
