"""Seeded random shapes, cards and pins: whatever the passes accept, the kernel must get right.

ADAMK_RANDOM_KERNELS=100 tries that many kernels, on the emulator and on a GPU alike. A failure prints its rig.
"""

import os
from random import Random

import pytest
import torch

from adamk.errors import DoesNotFitError, InputError
from adamk.ir.choices import CHOICES
from tests.graphs import decoder, mixture, packed, parallel
from tests.kernels.cases import ALL_EXPERTS, STEP_EXPERTS
from tests.kernels.rig import Rig, card

DRAWS = 40
"""For one kernel. Many draws have pins that leave no layout."""
NARROWEST = 128
"""The rig's tolerances hold for two layers of this width. Narrower or deeper, rounding alone can exceed them."""
SMALL_VALUES = {"pages": 6, "in_flight": 4, "chunk_columns": 4, "page_bytes": 29, "arrangement": 7}
"""How many of a choice's allowed values are drawn. Larger ones seldom fit, or change nothing in a small model."""
DRAWN_APART = ("bulk_inputs", "warpgroups", "column_splits")
ALWAYS_PINNED = ("page_bytes", "consumer_warps", "counted")
"""The first two keep the search short. Left to itself, it would hardly ever choose counters for a small model."""


def seeds(usual):
    return range(int(os.environ.get("ADAMK_RANDOM_KERNELS", usual)))


def draw_shape(random, context, scale):
    """At most one of the two widths is large, as that is enough for several chunks and blocks."""
    small, large = random.randint(1, 24), random.randint(1, random.choice((40, 160)) * scale)
    hidden, inner = (8 * width for width in random.sample((small, large), 2))
    hidden = max(hidden, NARROWEST + hidden % 64)
    head_dim, layers = 16 * random.choice((1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16)), random.choice((1, 2, 2))
    kv_heads = random.randint(1, 3)
    group = random.randint(1, min(max(512 * scale // (kv_heads * head_dim), 1), 18))
    return {
        "hidden": hidden, "inner": inner, "heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": head_dim,
        "layers": layers, "vocabulary": random.randint(40, 400 * scale**2), "dtype": random.choice(("bf16", "fp16")),
        **{name: random.random() < 0.4 for name in ("bias", "head_norm", "tied")},
        "windows": [random.choice((0, 0, 1, 16, 17, random.randint(2, context))) for _ in range(layers)],
    }  # fmt: skip


def draw_format(random):
    codes = random.choice(("int4", "int4", "int8", "fp8"))
    zeros = "sym" if codes == "fp8" else random.choice(("sym", "asym"))
    group, scales = random.choice(("g32", "g64", "g128", "g256", "row")), random.choice(("fp16", "bf16", "fp32"))
    return f"{codes}/{group}/{zeros}/{scales}"


def draw_packing(random, layers):
    """One usual format, and others for a few modules, some of them layer by layer."""
    usual = draw_format(random)

    def other():
        return random.choice((None, usual, draw_format(random)))

    modules = random.sample(("q_proj", "v_proj", "o_proj", "up_proj", "down_proj"), random.randint(0, 2))
    others = {name: [other() for _ in range(layers)] if random.random() < 0.5 else other() for name in modules}
    return {"usual": usual, "ordered": random.random() < 0.4, "logits": other(), **others}


def draw_pins(random, batch):
    """Many rows in many splits of attention would outlast the emulator's patience.

    Bulk inputs go with few other pins, and splits of the columns with few widths, so they
    have draws of their own.
    """
    counts = SMALL_VALUES | ({"attention_splits": 3} if batch > 16 else {})
    return {
        name: random.choice(choice.allowed[: counts.get(name)])
        for name, choice in CHOICES.items()
        if name not in DRAWN_APART and (name in ALWAYS_PINNED or random.random() < 0.5)
    }


def draw_options(random, context, sm_counts):
    batch = random.choice((1, 1, 2, 3, 4, 5, random.randint(6, 16), random.randint(17, 64)))
    return {
        "batch": batch, "max_context": context,
        "sms": random.choice(sm_counts), "page_tokens": random.choice((16, 32, 64, 256)),
        "interleaved": random.choice((False, False, True, "heads first", "apart")), **draw_pins(random, batch),
        "shorter": [(random.randint(1, context - 1), draw_pins(random, batch))] if random.random() < 0.2 else [],
    }  # fmt: skip


def draw_steps(random, rig):
    """A full batch that reaches the longest context, then some rows, idle ones among them, at the end of each range."""
    ends = [schedule.context for schedule in rig.schedules]
    for rows, longest in [(rig.batch, ends[-1]), *((random.randint(1, rig.batch), end) for end in ends)]:
        edges = [length for length in (0, 1, 16, 17, 33) if length <= longest]
        lengths = [random.choice((random.choice(edges), random.randint(1, longest))) for _ in range(rows)]
        lengths[random.randrange(rows)] = longest if rows == rig.batch else random.randint(1, longest)
        yield lengths


def draw_rig(random, device, code_path, sm_counts, scale, packs):
    for _ in range(DRAWS):
        context = random.randint(20, 300 * scale)
        shape, options = draw_shape(random, context, scale), draw_options(random, context, sm_counts)
        if options.get("direct"):  # It takes whole units of columns.
            shape |= {name: -(-shape[name] // 64) * 64 for name in ("hidden", "inner")}
        packing = {"usual": None}
        if packs:
            packing, shape["tied"] = draw_packing(random, shape["layers"]), False
        try:
            rig = Rig(packed(decoder(**shape), **packing), device, code_path=code_path, **options)
        except (InputError, DoesNotFitError):
            continue
        print(f"Rig(packed(decoder(**{shape}), **{packing}), {device!r}, code_path={code_path!r}, **{options})")
        return rig
    pytest.fail(f"the passes refused {DRAWS} draws in a row")


def draw_experts_or_ranks(random, device, code_path, sm_counts, scale, packs):
    ranks = random.choice((1, 1, 2, 4))
    routed = ranks == 1 or random.random() < 0.5
    for _ in range(DRAWS):
        context = random.randint(20, 100 * scale)
        shape, options = draw_shape(random, context, scale), draw_options(random, context, sm_counts)
        shape |= {"inner": ranks * (128 if packs else 64) * random.randint(1, 5 * scale // ranks + 1), "tied": False}
        shape |= {"heads": ranks * random.randint(1, 2), "kv_heads": random.choice((1, ranks))}
        shape["hidden"] = NARROWEST + shape["hidden"] % (512 * scale)
        shape["vocabulary"] -= shape["vocabulary"] % random.choice((1, 4))
        arrangement = random.choice((0, 2, ALL_EXPERTS * routed, STEP_EXPERTS * routed))
        options |= {"arrangement": arrangement, "ranks": ranks}
        if arrangement == STEP_EXPERTS:
            options.pop("prefetch_pages", None)
        if ranks > 1:
            options |= {"sms": options["sms"] and -(-options["sms"] // ranks), "interleaved": False}
        experts = random.choice((2, 5, 33) if options["arrangement"] == ALL_EXPERTS else (3, 8, 64, 130))
        mixing = {"experts": experts, "top": random.randint(1, min(experts, 4)), "normalise": random.randint(0, 1)}
        packing = {**draw_packing(random, shape["layers"]), "ordered": False} if packs else {"usual": None}
        graph = mixture(decoder(**shape), **mixing) if routed else decoder(**shape)
        if not routed and not packs and random.random() < 0.5:
            graph, options["arrangement"] = parallel(graph), 0
        try:
            rig = Rig(packed(graph, **packing, router=None), device, code_path=code_path, **options)
        except (InputError, DoesNotFitError):
            continue
        print(shape, routed and mixing, packing, code_path, options)
        return rig
    pytest.fail(f"the passes refused {DRAWS} draws in a row")


def draw_bulk_inputs(random, device, _, sm_counts, scale, packs):
    for _ in range(DRAWS):
        shape = draw_shape(random, 40, scale) | {"heads": 2, "kv_heads": 1, "head_dim": 64, "tied": False}
        shape |= {name: 64 * random.randint(2, 20 * scale) for name in ("hidden", "inner")}
        pins = {
            "batch_splits": (1, 2, 4), "chunk_buffers": (2, 3, 5), "chunk_columns": (256, 512, 1024),
            "page_bytes": (8192, 17408, 32768), "consumer_warps": (8, 8, 4), "block_rows": (16, 48, 256),
        }  # fmt: skip
        options = {name: random.choice(values) for name, values in pins.items()} | {"bulk_inputs": 1}
        options |= {"batch": random.randint(2, 64), "max_context": 40, "sms": random.choice(sm_counts)}
        packing = draw_packing(random, shape["layers"]) if packs else {"usual": None}
        try:
            rig = Rig(packed(decoder(**shape), **packing), device, **options)
        except (InputError, DoesNotFitError):
            continue
        if any(getattr(getattr(phase, "tiling", None), "bulk_inputs", False) for phase in rig.schedules[0].phases):
            print(shape, packing, options)
            return rig
    pytest.fail(f"the passes refused {DRAWS} draws in a row")


def draw_warpgroups(random, device, _, sm_counts, scale, packs):
    shape = draw_shape(random, 40, scale) | {"heads": 2, "kv_heads": 1, "head_dim": 64, "tied": False}
    shape |= {name: 64 * random.randint(2, 12 * scale) for name in ("hidden", "inner")}
    pins = {"tile_rows": (16, 32), "block_rows": (32, 48, 256), "loader_warps": (1, 2, 3), "lends": (False, True)}
    options = {name: random.choice(values) for name, values in pins.items()}
    options |= {"batch": random.randint(33, 64), "max_context": 40, "sms": random.choice(sm_counts)}
    print(shape, options)
    rig = Rig(decoder(**shape), device, consumer_warps=8, **options)
    assert rig.schedules[0].in_warpgroups == card(device).has_warpgroups
    return rig


def draw_column_splits(random, device, code_path, sm_counts, scale, packs):
    for _ in range(DRAWS):
        splits, options = random.randint(2, 4), draw_options(random, 40, sm_counts)
        shape = draw_shape(random, 40, scale) | {"heads": 2, "kv_heads": 1, "head_dim": 64, "tied": False}
        shape |= {"hidden": 64 * random.randint(2, 4 * scale), "inner": 256 * splits * random.randint(1, scale)}
        packing = draw_packing(random, shape["layers"]) if packs else {"usual": None}
        try:
            rig = Rig(packed(decoder(**shape), **packing), device, code_path=code_path, column_splits=splits, **options)
        except (InputError, DoesNotFitError):
            continue
        print(shape, packing, code_path, splits, options)
        assert rig.schedules[-1].choices["mlp.down_proj.column_splits"] == splits
        return rig
    pytest.fail(f"the passes refused {DRAWS} draws in a row")


def assert_random_kernel_matches(seed, device, sm_counts, scale, draw=draw_rig):
    random = Random(seed)
    rig = draw(random, device, ("bulk", "cp.async")[seed % 2], sm_counts, scale, packs=seed // 2 % 2)
    for step, lengths in enumerate(draw_steps(random, rig)):
        logits = rig.assert_matches(lengths, step)
    # A stale or early read hides inside any tolerance, but changes with the interleaving.
    assert torch.equal(rig.assert_matches(lengths, step), logits)


@pytest.mark.parametrize("seed", seeds(4))
def test_a_random_kernel_matches_float32_on_the_emulator(seed):
    assert_random_kernel_matches(seed, "cpu", sm_counts=(1, 2, 3, 4, 5, 7, 11), scale=1)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(16))
def test_a_random_kernel_matches_float32_on_a_gpu(seed):
    assert_random_kernel_matches(seed, "cuda", sm_counts=(None, None, None, 2, 7, 19), scale=4)


@pytest.mark.parametrize("seed", seeds(3))
def test_random_experts_and_ranks_match_float32_on_the_emulator(seed):
    assert_random_kernel_matches(seed, "cpu", (1, 2, 3, 5, 7), scale=1, draw=draw_experts_or_ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(12))
def test_random_experts_and_ranks_match_float32_on_a_gpu(seed):
    assert_random_kernel_matches(seed, "cuda", (None, None, None, 7, 19), scale=2, draw=draw_experts_or_ranks)


@pytest.mark.parametrize("seed", seeds(1))
def test_random_bulk_inputs_match_float32_on_the_emulator(seed):
    assert_random_kernel_matches(seed, "cpu", (2, 3, 5), scale=1, draw=draw_bulk_inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(4))
def test_random_bulk_inputs_match_float32_on_a_gpu(seed):
    assert_random_kernel_matches(seed, "cuda", (None, 7), scale=3, draw=draw_bulk_inputs)


@pytest.mark.parametrize("seed", seeds(1))
def test_random_warpgroups_match_float32_on_the_emulator(seed):
    assert_random_kernel_matches(seed, "cpu", (2, 3, 5), scale=1, draw=draw_warpgroups)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(6))
def test_random_warpgroups_match_float32_on_a_gpu(seed):
    assert_random_kernel_matches(seed, "cuda", (None, 7), scale=4, draw=draw_warpgroups)


@pytest.mark.parametrize("seed", seeds(1))
def test_random_column_splits_match_float32_on_the_emulator(seed):
    assert_random_kernel_matches(seed, "cpu", (4, 5, 9), scale=1, draw=draw_column_splits)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(4))
def test_random_column_splits_match_float32_on_a_gpu(seed):
    assert_random_kernel_matches(seed, "cuda", (None, None, 7, 19), scale=3, draw=draw_column_splits)
