"""Steps whose rows continue each other. Every row must give what plain decoding of its path gives."""

from dataclasses import dataclass
from random import Random

import pytest
import torch

from adamk.errors import CheckError, InputError
from adamk.runtime.device.megakernel import Tree
from tests.gpt_oss import with_sinks
from tests.graphs import decoder, latent, mixture, packed, two_shapes
from tests.kernels.cases import STEP_EXPERTS
from tests.kernels.rig import TOLERANCES, distance

CASES = {
    "the most rows": (
        decoder(layers=1, heads=2, kv_heads=1),
        {"batch": 64, "attention_splits": 2, "attention_rows": 32, "max_context": 96},
    ),
    "latent attention, fp16": (
        latent(decoder(dtype="fp16", inner=64, layers=1, heads=3, kv_heads=1, head_dim=16)),
        {"batch": 9, "attention_splits": 2, "attention_heads": 2, "page_tokens": 16, "max_context": 64},
    ),
    "splits, head norms, fp16, cp.async": (
        decoder(dtype="fp16", bias=True, head_norm=True),
        {
            "batch": 6,
            "attention_splits": 3,
            "attention_rows": 4,
            "code_path": "cp.async",
            "page_tokens": 16,
            "max_context": 64,
        },
    ),
    "windows shorter than a path, heads in two sets, sinks, a strided pool": (
        with_sinks(decoder(heads=22, kv_heads=2, head_dim=16, windows=[3, 20])),
        {
            "batch": 7,
            "attention_splits": 2,
            "attention_rows": 4,
            "attention_heads": 3,
            "interleaved": True,
            "page_tokens": 16,
            "max_context": 64,
        },
    ),
    "4 bits, direct gathers": (
        packed(decoder(layers=1), "int4/g128/sym/fp16"),
        {"batch": 8, "direct": 1, "attention_rows": 1, "max_context": 64},
    ),
    "the step's experts": (mixture(decoder(layers=1)), {"batch": 4, "max_context": 64, "arrangement": STEP_EXPERTS}),
    "layers that differ in their heads": (two_shapes(heads=2), {"batch": 4, "attention_rows": 2, "max_context": 48}),
    "two ranks": (decoder(layers=1), {"batch": 4, "ranks": 2, "sms": 2, "max_context": 64}),
}


@dataclass(frozen=True)
class Forest:
    """Each field has a value for each row. A sequence uses the table of its first row."""

    tokens: list[int]
    paths: list[list[int]]
    """The rows from the root to this one, or none if it is idle."""
    cached: list[int]

    @property
    def lengths(self):
        return [cached + len(path) if path else 0 for cached, path in zip(self.cached, self.paths, strict=True)]

    @property
    def roots(self):
        return [path[0] if path else row for row, path in enumerate(self.paths)]

    @property
    def slots(self):
        roots = self.roots
        return [cached + roots[:row].count(roots[row]) for row, cached in enumerate(self.cached)]

    @property
    def live(self):
        return [row for row, path in enumerate(self.paths) if path]

    def later(self, row):
        """The later rows that it sees."""
        return []

    def tree(self, device):
        ancestors = [sum(1 << it for it in (*path[:-1], *self.later(row))) for row, path in enumerate(self.paths)]
        return Tree(
            torch.tensor(ancestors, dtype=torch.uint64).view(torch.int64).to(device),
            torch.tensor(self.slots, dtype=torch.int32, device=device),
        )

    def fill(self, rig, seed=0):
        """Every row's table gets a copy of its sequence's cached tokens."""
        rig.fill([cached + 1 for cached in self.cached], seed)
        for pool in (*rig.pools(rig.cache), *rig.pools(rig.exact)):
            for row, root in enumerate(self.roots):
                pool[rig.tables[row]] = pool[rig.tables[root]]

    def step(self, rig):
        rig.kernel.logits.fill_(torch.nan)
        tokens, lengths, tables = rig.inputs(self.tokens, self.lengths)
        rig.kernel.step(tokens, lengths, tables[self.roots], tree=self.tree(rig.device))
        rig.kernel.check()
        return rig.kernel.logits[: len(tokens)].clone()


def chain(rows, cached):
    return Forest(list(range(5, 5 + rows)), [list(range(row + 1)) for row in range(rows)], [cached] * rows)


def draw_forest(random, rig):
    """Sequences' rows are mingled, and their cached tokens end around the edges of tiles and pages."""
    rows, room = random.randint(2, rig.batch), rig.max_context - rig.batch
    paths, cached = [], []
    for row in range(rows):
        parents = [path for path in paths if path]
        kind = random.choices(("root", "idle", "deeper", "branch"), (2, 1, 6, 3))[0] if parents else "root"
        parent = {"deeper": parents[-1:], "branch": parents}.get(kind)
        parent = random.choice(parent) if parent else []
        paths.append([] if kind == "idle" else [*parent, row])
        own = min(random.choice((0, 1, 14, 15, 16, 30, 32, random.randint(0, room))), room)
        cached.append(cached[parent[0]] if parent else own)
    return Forest([random.randrange(rig.graph.vocabulary) for _ in paths], paths, cached)


def entries(rig, table, position):
    page, slot = divmod(position, rig.cache.page_tokens)
    return torch.cat([pool[rig.tables[table, page], :, slot].flatten() for pool in rig.pools(rig.cache)])


def assert_rows_match_their_paths(rig, forest):
    """In float32 within the tolerance. With one schedule for all lengths, also the kernel's own plain steps' bits."""
    forest.fill(rig)
    plain, exact, written = {}, {}, {}
    for depth in range(max(map(len, forest.paths))):
        tokens = [forest.tokens[path[depth]] if depth < len(path) else 0 for path in forest.paths]
        lengths = [
            n + depth + 1 if depth < len(path) else 0 for n, path in zip(forest.cached, forest.paths, strict=True)
        ]
        logits, live = rig.step(tokens, lengths), [row for row, length in enumerate(lengths) if length]
        for row, wanted in zip(live, rig.reference(tokens, lengths), strict=True):
            plain[row], exact[row], written[row] = logits[row], wanted, entries(rig, row, lengths[row] - 1)

    forest.fill(rig)
    unwritten = sum(int(pool.isnan().sum()) for pool in rig.pools(rig.cache))
    logits, tolerance = forest.step(rig), TOLERANCES[rig.graph.dtype]
    for row in forest.live:
        stored = entries(rig, forest.roots[row], forest.slots[row])
        assert distance(logits[row], exact[row]) < tolerance, f"row {row} of {forest}"
        assert distance(stored, written[row].float()) < tolerance, f"row {row} of {forest}"
        assert rig.kernel.next_tokens[row] == logits[row].argmax()
        if len(rig.schedules) == 1:
            assert torch.equal(logits[row], plain[row]) and torch.equal(stored, written[row]), f"row {row} of {forest}"
        unwritten -= stored.numel()
    assert sum(int(pool.isnan().sum()) for pool in rig.pools(rig.cache)) == unwritten


def assert_random_forests_match(rig, count, seed=0):
    random = Random(seed)
    for forest in (chain(rig.batch, 13), *(draw_forest(random, rig) for _ in range(count))):
        assert_rows_match_their_paths(rig, forest)


def assert_shared_pages_change_nothing(rig, count, seed=0):
    """As in a beam, or behind a cached prompt: rows of any lengths have their first pages from an earlier row."""
    random, page_tokens = Random(seed), rig.cache.page_tokens
    for _ in range(count):
        lengths = [random.choice((0, *[random.randint(1, rig.max_context)] * 7)) for _ in range(rig.batch)]
        rig.fill(lengths, seed)
        tokens, given, own = rig.inputs(list(range(3, 3 + rig.batch)), lengths)
        tables = own.clone()
        for row in range(1, rig.batch):
            other = random.choice((row - 1, row - 1, random.randrange(row)))
            whole = max(min(lengths[row], lengths[other]) - 1, 0) // page_tokens
            pages = random.choice((whole, random.randint(0, whole)))
            tables[row, :pages] = tables[other, :pages]
            for pool in rig.pools(rig.cache):
                pool[own[row, :pages]] = pool[tables[row, :pages]]
        logits = []
        for each in (own, tables):
            rig.kernel.step(tokens, given, each)
            rig.kernel.check()
            logits.append(rig.kernel.logits[given > 0].clone())
        assert torch.equal(*logits), f"{lengths} {tables}"


def a_row_that_is_not_finite_fails_only_its_descendants(rig):
    forest = Forest([5, 4, 6, 7], [[0], [0, 1], [0, 2], [0, 1, 3]], [9] * 4)
    forest.fill(rig)
    clean, table = forest.step(rig), rig.weights["model.embed_tokens.weight"]
    saved = table[4].clone()
    table[4] = torch.nan
    logits = forest.step(rig)
    table[4] = saved
    assert torch.equal(logits[[0, 2]], clean[[0, 2]])
    assert rig.kernel.next_tokens[:4].tolist() == [int(clean[0].argmax()), -1, int(clean[2].argmax()), -1]


def trees_that_cannot_be_are_refused(rig):
    forest = chain(3, 9)
    forest.fill(rig)
    good = forest.step(rig)
    tokens, lengths, tables = rig.inputs(forest.tokens, forest.lengths)
    flaws = [("ancestors", 1, 0b10), ("ancestors", 1, 0b100), ("ancestors", 2, 1 << 40), ("ancestors", 2, -1)]
    flaws += [("slots", 2, 8), ("slots", 0, -1), ("slots", 1, rig.max_context), ("lengths", 2, 2)]
    for name, row, value in flaws:
        given = {"lengths": lengths.clone(), **forest.tree(rig.device)._asdict()}
        given[name][row] = value
        rig.kernel.step(tokens, given.pop("lengths"), tables[forest.roots], tree=Tree(**given))
        with pytest.raises(CheckError, match="refused its input: a length"):
            rig.kernel.check()
        rig.kernel.reset()
    tree = forest.tree(rig.device)
    with pytest.raises(InputError, match="cannot advance"):
        rig.kernel.step(tokens, lengths, tables, advance=True, tree=tree)
    with pytest.raises(InputError, match="ancestors must be"):
        rig.kernel.step(tokens, lengths, tables, tree=Tree(tree.ancestors.int(), tree.slots))
    assert torch.equal(forest.step(rig), good)


CHECKS = (a_row_that_is_not_finite_fails_only_its_descendants, trees_that_cannot_be_are_refused)
