"""A wide pass, the choice of beams and a prompt's scores, beside PyTorch: on a GPU, or with "cpu" on the emulator."""

from math import inf, isnan
from random import Random
from types import SimpleNamespace

import pytest
import torch

from adamk.artifact.kernel import NOT_FINITE
from adamk.catalogue.tree import PrefixTree
from adamk.runtime.device.beam_choice import FusedChoice
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.runner import Capacity
from adamk.runtime.scoring import FusedScores
from adamk.runtime.serving.api import Beam
from adamk.runtime.serving.beam.frontier import Frontier, candidates_of
from adamk.runtime.weights.given import random_weights
from adamk.runtime.wide import WidePass
from adamk.scheduling.beam_plan import SearchPlan
from adamk.scheduling.prefill_routes import Form
from adamk.scheduling.rows import Row, buckets_up_to
from adamk.scheduling.sequences import CheckedRequest
from tests.serving.helper_rig import PrefillRig, assert_as_close_as_pytorch, pools_of

WIDE_CASES = (
    "rearranged", "an FP8 cache with heads of 384", "an FP8 cache", "4-bit floats, sinks", "latent attention",
)  # fmt: skip
"""Of `helper_cases.PREFILLS`."""


def assert_a_wide_pass_matches(graph, device, helpers, rows, page_tokens=16, graphed=False, prompt_pages=2):
    """The beams of two prompts, around a sequence whose keys and values are NaN. Idle rows must write nothing.

    A beam has 1 to 18 tokens after its prompt's whole pages, and the second prompt fills none.
    """
    generator, weights = torch.Generator().manual_seed(0), random_weights(graph, device)
    shared, width = prompt_pages * page_tokens, prompt_pages + 2
    order = torch.randperm(rows * width, generator=generator).view(rows, width)
    poisoned, idle = rows - 7, {1, rows - 3}
    order[:poisoned, :prompt_pages] = order[0, :prompt_pages].clone()
    lengths = [0 if row in idle else shared * (row <= poisoned) + 1 + row * 5 % 18 for row in range(rows - 1)]
    tokens, tables = torch.randint(graph.vocabulary, (rows - 1,), generator=generator).tolist(), order[:-1].tolist()

    caches = [PagedCache(graph, rows * width, page_tokens, device, dtype) for dtype in (None, None, torch.float32)]
    written = torch.zeros((rows * width, 1, page_tokens, 1), dtype=torch.bool)
    for row, length in enumerate(lengths):
        positions = torch.arange(max(length - 1, 0) * (row != poisoned))
        written[order[row, positions // page_tokens], 0, positions % page_tokens] = True
    for pools in zip(*map(pools_of, caches), strict=True):
        values = torch.randn(pools[0].shape, generator=generator).masked_fill(~written, torch.nan).to(pools[0].dtype)
        for pool in pools:
            pool.copy_(values)

    wide = WidePass(graph, weights, caches[0], helpers, rows, 2, width * page_tokens)
    if graphed:
        wide.capture()
    else:  # The passes of a capture, which must leave the cache alone.
        for bucket in reversed(buckets_up_to(rows)):
            wide._run(bucket, Form())
    wide.step(*(torch.tensor(each, dtype=torch.int32, device=device) for each in (tokens, lengths, tables)))
    wide.check()
    live = [row for row, length in enumerate(lengths) if length and row != poisoned]
    steps = [Row([tokens[row]], lengths[row] - 1, tables[row]) for row in live]
    floats = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
    plain, exact = (Interpreter(graph, *own).forward(steps) for own in ((weights, caches[1]), (floats, caches[2])))
    for rows_of in torch.arange(len(live)).split(4):
        assert_as_close_as_pytorch(wide.logits[live][rows_of], plain[rows_of], exact[rows_of], f"rows {rows_of}")
    assert wide.logits[poisoned].isnan().all()
    others = torch.ones(rows * width, dtype=torch.bool).index_fill(0, order[poisoned], False)
    for pool, reference in zip(pools_of(caches[0]), pools_of(caches[2]), strict=True):
        assert torch.equal(pool.float().isnan()[others], reference.float().isnan()[others])


def assert_fused_choices_match(vocabulary, device, helpers, seed, width):
    """Whole searches over random logits, with PyTorch's choice of the beams and with the kernels'."""
    random, generator, device = Random(seed), torch.Generator().manual_seed(seed), torch.device(device)
    ends = frozenset([(), (7,), (0, 2, vocabulary - 1)][seed % 3])
    items = [
        random.choices(range(10, min(14 + width, vocabulary - 1)), k=random.randint(1, 3) if ends else 3)
        for _ in range(8 * width)
    ]
    tree = PrefixTree.of(items, ends) if seed % 2 else None
    beams = [min(len(level.subtrees), width) for level in tree.levels] if tree else [1, *[min(width, vocabulary)] * 2]
    plan = SearchPlan(Beam(width), beams, 16, 16)
    request = CheckedRequest("", [1] * 16, len(beams), end_tokens=ends, tree=tree, search=plan)
    nodes, cache = tree and torch.tensor(tree.nodes, device=device), SimpleNamespace(device=device, recurrent=None)
    shape = {"cache": cache, "row_pages": 2, "capacity": Capacity(plan.pages, 1, 16)}
    shape["artifact"] = SimpleNamespace(graph=SimpleNamespace(vocabulary=vocabulary))
    shape["copy_pages"] = lambda *_: None
    plain, fused = (
        Frontier(request, [range(plan.pages)], nodes, SimpleNamespace(beam_choice=choice, **shape))
        for choice in (None, FusedChoice(helpers))
    )
    alive = torch.ones(1, dtype=torch.bool)
    for depth in range(len(beams)):
        logits, chosen = torch.randn((len(alive), vocabulary), generator=generator) * 4, torch.zeros(len(alive)).int()
        logits[:, list(ends)] += 8
        logits[~alive], chosen[~alive] = torch.nan, NOT_FINITE
        if broken := depth == 1 and seed >= 6:
            logits[0, -2], chosen[0] = [(torch.nan, 0), (torch.inf, 0), (-torch.inf, 0), (0, NOT_FINITE)][seed % 4]
        step = logits.to(device), chosen.to(device)
        expected, found = (candidates_of(each.advance(*step)[0].cpu()) for each in (plain, fused))
        if broken:
            assert isnan(expected[0].score) and isnan(found[0].score) and not fused.inputs().lengths.any()
            return
        assert [it.score for it in found] == pytest.approx([it.score for it in expected], abs=1e-4)
        assert {it[:3] for it in found if it.score > -inf} == {it[:3] for it in expected if it.score > -inf}
        if depth + 1 < len(beams):
            ours, theirs = fused.inputs(), plain.inputs()
            alive = theirs.lengths.cpu() > 0
            assert torch.equal(ours.lengths, theirs.lengths)
            # Beams that nearly tie may swap. So their order is not compared, and both go on from PyTorch's.
            for name in ("_parents", "_tokens", "_nodes", "_scores"):
                own, other = (getattr(each, name).cpu()[alive].sort().values.tolist() for each in (fused, plain))
                assert own == pytest.approx(other, rel=0, abs=1e-4), name
                setattr(fused, name, getattr(plain, name).contiguous())
            assert 0 <= ours.tokens.min() <= ours.tokens.max() < vocabulary


def assert_a_prompts_scores_match(graph, device, helpers):
    """The second pass is the shorter, and lies in a smaller bucket."""
    rig = PrefillRig(graph, device, helpers, 48)
    scores, prompt = (
        FusedScores(graph, random_weights(graph, device), rig.caches[0], helpers, 32, 32, 48),
        rig.prompts[0],
    )
    for start, end in ((0, 21), (21, 26)):
        singles = [Row([prompt[at]], at, rig.tables[0]) for at in range(start, end)]
        logits = scores.forward([Row(prompt[start:end], start, rig.tables[0])])
        assert_as_close_as_pytorch(logits, *(eager.forward(singles) for eager in rig.references), f"from {start}")
