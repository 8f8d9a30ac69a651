import json
import random
from dataclasses import replace

import pytest
import torch

from adamk.artifact.graph import graph_from_json, graph_to_json
from adamk.errors import InputError
from adamk.graph import Op
from adamk.runtime.eager import batch
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.rows import Row
from tests.graphs import decoder

TOKENS = [(7 * i * i + 3) % 203 for i in range(50)]


def poisoned(graph, pages=12):
    """In float32, over pages that hold nothing but NaN."""
    cache = PagedCache(graph, pages, 16, "cpu", torch.float32)
    for pool in (*cache.keys, *cache.values):
        pool.fill_(torch.nan)
    weights = {name: tensor.float() for name, tensor in random_weights(graph, "cpu").items()}
    return Interpreter(graph, weights, cache), cache


def logits_of(graph, tokens):
    return poisoned(graph)[0].forward([Row(tokens, 0, range(4))])[0]


@pytest.mark.parametrize("windows", [(0, 0), (5, 0), (1, 17)])
def test_logits_do_not_depend_on_chunks_pages_or_neighbours(windows, monkeypatch):
    graph = decoder(bias=True, head_norm=True, windows=windows)
    prompts = [TOKENS, TOKENS[5:22], TOKENS[9:41]]
    expected = [logits_of(graph, prompt) for prompt in prompts]
    monkeypatch.setattr(batch, "_MASKED_QUERIES", 7)
    for seed in range(4):
        generator = random.Random(seed)
        interpreter, _ = poisoned(graph)
        pages, done = generator.sample(range(12), 12), [0, 0, 0]
        while live := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
            counts = generator.choices([1, 1, 2, 15, 16, 17], k=3)
            rows = [Row(prompts[i][done[i] : done[i] + counts[i]], done[i], pages[4 * i : 4 * i + 4]) for i in live]
            for i, row, logits in zip(live, rows, interpreter.forward(rows), strict=True):
                done[i] = row.end
                if row.end == len(prompts[i]):
                    torch.testing.assert_close(logits, expected[i], rtol=1e-4, atol=1e-4)


def test_a_window_of_four_covers_four_positions_with_the_current_one():
    graph = decoder(layers=1, windows=[4])
    for length, sees_first in ((4, True), (5, False)):
        changed = logits_of(graph, [0, *TOKENS[1:length]])
        assert torch.equal(changed, logits_of(graph, TOKENS[:length])) != sees_first


def test_a_pass_writes_its_own_slots_and_no_others():
    interpreter, cache = poisoned(decoder(), pages=3)
    interpreter.forward([Row(TOKENS[:18], 0, [2, 0])])
    written = torch.zeros(3, 2, 16, 32, dtype=torch.bool)
    written[2], written[0, :, :2] = True, True
    for pool in (*cache.keys, *cache.values):
        assert pool.is_contiguous()
        assert torch.equal(pool.isfinite(), written)


def test_scale_multiplies():
    graph = decoder()
    scaled = Op("scale", ("logits",), "scaled", 203, attrs={"factor": 0.25})
    assert torch.equal(logits_of(replace(graph, epilogue=(*graph.epilogue, scaled)), [1]), logits_of(graph, [1]) / 4)


def test_an_op_from_a_later_version_is_named():
    graph = decoder()
    later = replace(graph, epilogue=(*graph.epilogue, Op("invented", ("logits",), "capped", 203)))
    with pytest.raises(InputError, match="does not know: invented"):
        graph_from_json(json.loads(json.dumps(graph_to_json(later))))
