"""An FP8 KV cache in the megakernel and in prefill. The same checks run on the emulator and on a GPU."""

from unittest.mock import patch

import torch

from adamk.artifact.helpers import FRESH_CONTEXT, GatherArguments
from adamk.graph.codecs.fp8_cache import Fp8Cache
from tests.graphs import decoder, sandwiched, two_shapes
from tests.kernels import trees
from tests.kernels.rig import TOLERANCES, distance
from tests.serving.helper_rig import helpers_for

CASES = {
    "heads of 128 in splits, a scale for each layer, some numbers too large": (
        decoder(head_dim=128, heads=2, kv_heads=1, head_norm=True).with_cache_scales((0.3, 0.9), (0.004, 0.7)),
        {"batch": 2, "attention_splits": 2},
        [[1, 150], [34, 0]],
    ),
    "heads of 48, soft caps, a window, fp16, a strided pool, cp.async": (
        sandwiched(decoder(head_dim=48, windows=[20, 0], dtype="fp16"), [0, 0]).with_cache_scales((1, 1), (1, 1)),
        {"code_path": "cp.async", "interleaved": True},
        [[70], [17]],
    ),
    "layers that differ in their heads": (
        two_shapes(heads=2).with_cache_scales((0.3, 0.9, 1), (0.5, 0.7, 2)),
        {},
        [[40]],
    ),
    "trees, heads of 256": (
        decoder(head_dim=256, heads=2, kv_heads=1, layers=1).with_cache_scales((0.5,), (2.0,)),
        {"batch": 4, "trees": True, "attention_rows": 4, "max_context": 64, "page_tokens": 16},
        [[40, 1, 17]],
    ),
}


def _new_entries(rig, lengths):
    """As the layers store them: keys, then values, each `[live rows, kv_heads, head_dim]`."""
    places = [(row, *divmod(length - 1, rig.cache.page_tokens)) for row, length in enumerate(lengths) if length]
    pools = (pool for pair in zip(rig.cache.keys, rig.cache.values, strict=True) for pool in pair)
    return [torch.stack([pool[rig.tables[row, page], :, slot] for row, page, slot in places]) for pool in pools]


def assert_matches(rig, lengths):
    """Rounding to 8 bits settles a near-tie either way, so the reference takes the kernel's entries, if near."""
    tokens, tolerance = list(range(3, 3 + len(lengths))), TOLERANCES[rig.graph.dtype]
    rig.fill(lengths)
    logits = rig.step(tokens, lengths)[[length > 0 for length in lengths]]
    entries = iter(_new_entries(rig, lengths))

    def followed(codec, x):
        stored, wanted = next(entries), (x / codec.scale).clamp(-448, 448)
        half_step = torch.exp2(wanted.abs().clamp(min=2**-6).log2().floor() - 4)
        noise = 4 * tolerance * x.square().mean().sqrt() / codec.scale
        assert ((stored.float() - wanted).abs() <= half_step + noise).all()
        return stored

    with patch.object(Fp8Cache, "encode", followed):
        expected = rig.reference(tokens, lengths)
    assert max(map(distance, logits, expected)) < tolerance
    for pool, exact in zip(rig.pools(rig.cache), rig.pools(rig.exact), strict=True):
        assert torch.equal(pool.view(torch.uint8), exact.view(torch.uint8))


def assert_a_cached_nan_fails_its_row(rig):
    for pool in (rig.cache.keys[-1], rig.cache.values[-1]):
        rig.fill([9])
        rig.step([4], [9])
        assert rig.kernel.next_tokens[0] >= 0
        pool[rig.tables[0, 0], 0, 5, 7] = torch.nan
        rig.step([4], [9])
        assert rig.kernel.next_tokens[0] == -1


def assert_a_chain_gives_the_bits_of_plain_steps(rig):
    forest = trees.chain(rig.batch, 30)
    forest.fill(rig)
    plain = [rig.step([token], [length])[0] for token, length in zip(forest.tokens, forest.lengths, strict=True)]
    forest.fill(rig)
    assert torch.equal(forest.step(rig), torch.stack(plain))


def assert_every_number_is_rounded_as_in_pytorch(device):
    """Prefill's kernels store each bf16 number as a value, and then gather it."""
    size, codec = 256, Fp8Cache(0.25)
    graph = decoder(heads=1, kv_heads=1, head_dim=size, layers=1).with_cache_scales((1,), (codec.scale,))
    helpers = helpers_for(graph, device)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.bfloat16).view(size, size)
    zeros, queries, keys, gathered = (torch.zeros_like(values) for _ in range(4))
    pages = torch.arange(size, dtype=torch.int32, device=device)
    given = {
        "count": pages.new_tensor([size]),
        "places": pages * 16,
        "positions": pages * 0,
        **{
            name: torch.zeros((size, 16, size), dtype=torch.float8_e4m3fn, device=device) for name in ("keys", "values")
        },
    }
    context = {name: it.data_ptr() for name, it in given.items()} | {"layer": 0, "lengths": 0}
    context |= dict.fromkeys(FRESH_CONTEXT, 0) | dict.fromkeys(("pitch0", "pitch1", "pitch2"), size)
    launches = {launch.kind: launch for launch in helpers.info.prefill.body}
    heads, gather = launches["heads"], launches["gathered"]
    arguments = [*(it.data_ptr() for it in (zeros, zeros, values, queries)), *map(context.get, heads.context)]
    helpers.load(heads.entry, 0).launch(size, heads.threads, arguments)
    read = map(context.get, ("keys", "values", "places", "count"))
    arguments = GatherArguments(*read, keys.data_ptr(), gathered.data_ptr(), layer=0, blocks=3)
    helpers.load(gather.entry, 0).launch(arguments.blocks, gather.threads, arguments)
    expected = codec.encode(values)
    assert torch.equal(expected.isnan(), ~(values.float() / codec.scale).isfinite())
    for got, wanted in ((given["values"][:, 0], expected), (gathered, codec.decode(expected, torch.bfloat16))):
        torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
