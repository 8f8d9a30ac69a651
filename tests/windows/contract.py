"""What must hold on any device where some layers keep only their window."""

from copy import copy
from itertools import cycle, islice
from random import Random

import torch

from adamk.runtime.device.megakernel import Tree, bind
from adamk.runtime.device.prefill import FusedPrefill
from adamk.runtime.kv_cache import HeldWindow, PagedCache
from adamk.runtime.serving.api import Beam
from adamk.runtime.weights.given import random_weights
from adamk.runtime.wide import WidePass
from adamk.scheduling.memory.window_size import GONE
from adamk.scheduling.rows import Row
from tests.graphs import decoder, two_shapes
from tests.kernels.rig import Rig
from tests.serving.beam_contract import GRID, assert_all_ranked
from tests.serving.clients import tokens_of
from tests.serving.contract import CONTEXT, prompt_of
from tests.serving.helper_rig import helpers_for

GRAPH = decoder(hidden=64, inner=64, heads=2, kv_heads=1, layers=4, windows=[20, 0, 7, 4096])
"""The last window is longer than any context here, so that layer keeps every token."""
KERNELS = {
    "rows, an FP8 cache": (GRAPH.with_cache_scales([0.02] * 4, [0.03] * 4), False),
    "trees, two shapes": (two_shapes(hidden=64), True),
}


def assert_random_traffic_is_right(client, reference, seed, turns=2):
    """Prompts that share their starts, chats and beam searches, all far past the window."""
    random = Random(seed)
    assert client.service.parts.executor.runner.cache.window
    stems = [prompt_of(130, seed), prompt_of(6, seed) * 20]
    for _ in range(turns):
        requests = []
        for _ in range(5):
            stem = random.choice(stems)
            prompt = stem[: random.choice((len(stem), random.randrange(len(stem))))] + prompt_of(random.randint(1, 9))
            requests.append(client.request(prompt, min(random.randint(1, 45), CONTEXT - len(prompt))))
        requests.insert(2, client.request(stems[0][: random.randint(60, 99)], 3, beam=Beam(3), choices=GRID))
        for request, events in zip(requests, assert_all_ranked(client, reference, *requests), strict=True):
            stems += [text] if len(text := [*request.prompt, *tokens_of(events)]) < 200 else []
    assert client.service.statistics().cached_prompt_tokens


def assert_two_tables_give_the_same_bits(device, case):
    """The second pool has only the pages in view, shuffled, and NaN in the rest."""
    (graph, trees), random = KERNELS[case], Random(0)
    rig = Rig(graph, device, batch=3, max_context=128, page_tokens=16, trees=trees)
    window = HeldWindow(graph.held_window(128), 10)
    cache, kernel = PagedCache(graph, rig.cache.pages, 16, device, window=window), copy(rig.kernel)
    kernel._window = window
    kernel._binding = bind(kernel.info, graph, rig.weights, cache.keys, cache.values, window=window)
    for _ in range(3):
        lengths = [random.randint(1, 128), random.randint(50, 127), 0]
        rig.fill(lengths)
        lengths[2] = lengths[1] + 1 if trees else 0
        tokens, given, tables = rig.inputs([3, 4, 5], lengths)
        second, unused = torch.full_like(tables, GONE), iter(random.sample(range(1, 10), 9))
        for row, length in enumerate((lengths[0], lengths[1] + trees)):
            for page in range(max(lengths[row] - window.tokens, 0) // 16, -(-length // 16)):
                second[row, page] = next(unused)
        held, rows = second != GONE, [0, 1, 1]
        for layer, own, whole in zip(cycle(graph.states), rig.pools(cache), rig.pools(rig.cache), strict=False):
            if layer in cache.windowed:
                own.fill_(torch.nan).view(torch.uint8)[second[held]] = whole.view(torch.uint8)[tables[held]]
            else:
                own.copy_(whole)
        tree = Tree(torch.tensor([0, 0, 2], device=device), (given - 1).clamp(min=0)) if trees else None
        logits = []
        for each, its in ((rig.kernel, tables), (kernel, torch.cat((tables, second), dim=1))):
            each.step(tokens, given, its[rows], tree=tree)
            each.check()
            logits.append(each.logits[given > 0].clone())
        assert logits[0].isfinite().all() and torch.equal(*logits), lengths
        for layer, own, whole in zip(cycle(graph.states), rig.pools(cache), rig.pools(rig.cache), strict=False):
            pages = second if layer in cache.windowed else tables
            assert torch.equal(own.view(torch.uint8)[pages[held]], whole.view(torch.uint8)[tables[held]])


def assert_fused_passes_give_the_same_bits(device):
    """Prefill in chunks and then a wide pass, where two sequences each go round four pages."""
    helpers, weights = helpers_for(GRAPH, device, beam_width=80), random_weights(GRAPH, device)
    tables, prompts = [range(7), range(7, 14)], [prompt_of(96), prompt_of(96, 1)]
    rings = [list(islice(cycle(ring), 7)) for ring in ((3, 8, 1, 6), (2, 7, 5, 4))]
    results = []
    for window in (None, HeldWindow(20, 9)):
        cache, logits = PagedCache(GRAPH, 14, 16, device, window=window), []
        for pool in cache.pools:
            pool.fill_(torch.nan)
        prefill, wide = (kind(GRAPH, weights, cache, helpers, 48, 2, 112) for kind in (FusedPrefill, WidePass))
        if device != "cpu":
            prefill.capture(), wide.capture()
        for step in range(4):
            rows = [
                Row(prompt[step * size :][:size], step * size, own, window_pages=ring)
                for prompt, size, own, ring in zip(prompts, (24, 19), tables, rings, strict=True)
            ]
            logits.append(prefill.forward(rows).clone())
        inputs = (
            [5, 6],
            [row.end + 1 for row in rows],
            [[page for it in cache.tables(row) for page in it] for row in rows],
        )
        wide.step(*(torch.tensor(each, dtype=torch.int32, device=device) for each in inputs))
        results.append(torch.cat([*logits, wide.logits[:2]]))
    assert results[0].isfinite().all() and torch.equal(*results)
