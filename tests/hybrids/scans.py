"""Prefill's three kernels for one recurrent op, beside its definition. On the emulator, and on a GPU."""

from dataclasses import replace
from random import Random

import torch

from adamk.artifact.helpers import RUN_STOPS
from adamk.graph.ops import GatedDelta, Recurrent
from adamk.runtime.weights.dtypes import torch_dtype
from tests.graphs import decoder, hybrid, nemotron
from tests.kernels.rig import distance
from tests.serving.helper_rig import assert_as_close_as_pytorch, helpers_for

_SMALL = decoder(hidden=64, inner=64, heads=2, kv_heads=1)
_THREE_LAYERS = decoder(hidden=64, inner=64, heads=2, kv_heads=1, layers=3)


def delta(dtype, *sizes):
    return replace(hybrid(_SMALL, [1, 0], *sizes), dtype=dtype)


def mamba(dtype, *sizes):
    return replace(nemotron(_THREE_LAYERS, [1, 2, 0], *sizes), dtype=dtype)


class ScanRig:
    """A run is the place that it starts from, or None, and its stops: counts of tokens, each with a place."""

    PLACES = 12

    def __init__(self, graph, device, helpers=None):
        self.op = next(op for op, _ in graph.layer_ops() if op.is_a(Recurrent))
        self.dtype, self.device = torch_dtype(graph.dtype), device
        self.generator, self.state = torch.Generator().manual_seed(0), Recurrent().recurrent_state(self.op)
        spreads = zip(self.op.weights, self.op.definition.spreads(self.op), strict=True)
        self.weights = {it.name: mean + deviation * self.normal(*it.shape) for it, (mean, deviation) in spreads}
        helpers = helpers or helpers_for(graph, device)
        launches = [it for it in helpers.info.prefill.body if "_delta" in it.entry]
        self.kernels = [(it, helpers.load(it.entry, it.smem_bytes)) for it in launches]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def inputs(self, tokens):
        heads, key_heads, key_dim, _ = Recurrent.sizes(self.op)
        widths = [key_heads * key_dim] * 2 + [self.op.width] * 2 + [heads] * 2
        return [self.normal(tokens, width).to(self.dtype) for width in widths[: len(self.op.inputs)]]

    def states(self):
        (heads, rows, columns), (ages, width) = self.state.matrices, self.state.tail
        return self.normal(self.PLACES, heads * rows * columns + ages * width)

    def launches(self, inputs, states, runs, rows=None):
        """A function for each kernel, and the tensor that the last one writes."""
        words, first = torch.zeros((rows or len(runs) + 1, 2 + 2 * RUN_STOPS), dtype=torch.int32), 0
        for own, (start, stops) in zip(words, runs, strict=False):
            run = [first, -1 if start is None else start, *(number for stop in stops for number in stop)]
            own[: len(run)], first = torch.tensor(run), first + stops[-1][0]
        values = {**dict(zip(self.op.inputs, inputs, strict=True)), **self.weights}
        values |= {"runs": words.to(self.device), "states": states}
        for launch, _ in self.kernels:
            values |= {name: torch.full_like(inputs[2], torch.nan) for name in launch.outputs}

        def bound(launch, kernel):
            names = (*launch.inputs, *launch.weights, *launch.outputs, *launch.context)
            blocks = launch.blocks * (len(words) if launch.kind == "runs" else len(inputs[0]))
            return lambda: kernel.launch(blocks, launch.threads, [values[name].data_ptr() for name in names])

        return [bound(*each) for each in self.kernels], values[self.op.output]

    def scanned(self, inputs, states, runs):
        launches, results = self.launches(inputs, states := states.clone(), runs)
        for launch in launches:
            launch()
        return results, states

    def defined(self, inputs, states, runs, dtype):
        results, states, first = [], states.clone(), 0
        for start, stops in runs:
            state, done = torch.zeros_like(states[0]) if start is None else states[start], 0
            for count, place in stops:
                own = (it[first + done : first + count].to(dtype) for it in inputs)
                result, state = self.op.definition.advance(self.op, state, *own, *self.weights.values())
                results.append(result)
                states[place], done = state, count
            first += done
        return torch.cat(results), states

    def assert_matches(self, runs, inputs=None, states=None):
        """Gives its distances from float32, and PyTorch's: those of the results, and those of the states."""
        inputs = inputs or self.inputs(sum(stops[-1][0] for _, stops in runs))
        states = self.states() if states is None else states
        written = sorted(place for _, stops in runs for _, place in stops)
        found = [self.scanned(inputs, states, runs)]
        found += [self.defined(inputs, states, runs, dtype) for dtype in (self.dtype, torch.float32)]
        others = [place for place in range(self.PLACES) if place not in written]
        assert torch.equal(found[0][1][others], states[others]), runs
        parts = [it[0].float() for it in found], [it[1][written] for it in found]
        for part in parts:
            assert_as_close_as_pytorch(*part, runs)
        return [(distance(fused, exact), distance(plain, exact)) for fused, plain, exact in parts]


def any_runs_match_the_definition(rig, longest=40, passes=2):
    """The first pass has stops inside the convolution's reach and at both ends of a chunk, and outlasts the slots."""
    rig.assert_matches([(0, [(1, 1), (2, 2), (18, 0)]), (None, [(32, 3), (49, 4), (113, 5)]), (6, [(1, 7)])])
    for random in map(Random, range(passes)):
        runs = []
        for first in range(0, rig.PLACES, 4)[: random.randint(1, 3)]:
            counts = sorted(random.sample(range(1, longest), random.randint(1, RUN_STOPS)))
            places = [*range(first + 1, first + len(counts)), first + random.choice([0, 3])]
            runs.append((random.choice([None, first]), list(zip(counts, places, strict=True))))
        rig.assert_matches(runs)


def a_run_is_the_same_whatever_lies_beside_it(rig):
    inputs, states, run = rig.inputs(27), rig.states(), (0, [(19, 1)])
    alone = rig.scanned([it[3:22].clone() for it in inputs], states, [run])
    for tensor in inputs:
        tensor[:3], tensor[22:] = torch.nan, torch.inf
    results, states = rig.scanned(inputs, states, [(2, [(3, 3)]), run, (None, [(5, 4)])])
    assert torch.equal(results[3:22], alone[0]) and torch.equal(states[1], alone[1][1])
    assert results[:3].isnan().all() and results[22:].isnan().all()


def a_state_may_lie_outside_the_range_of_16_bits(rig):
    """One column is too large for fp16, and no key or query reads it."""
    inputs, states, weights = rig.inputs(20), rig.states(), dict(rig.weights)
    definition, (_, key_heads, key_dim, _) = rig.op.definition, Recurrent.sizes(rig.op)
    first = 0 if definition.convolved == "qkv" else rig.op.width
    for role, weight in zip(definition.weights, rig.op.weights, strict=True):
        if role in ("convolution", "bias"):
            rig.weights[weight.name] = weights[weight.name].clone()
            rig.weights[weight.name][first : first + 2 * key_heads * key_dim : key_dim] = 0
    rig.state.parts(states)[0][..., 0] = 1e6
    try:
        results = rig.scanned(inputs, states, runs := [(0, [(20, 1)])])[0]
        others = (rig.defined(inputs, states, runs, dtype)[0].float() for dtype in (rig.dtype, torch.float32))
        assert_as_close_as_pytorch(results.float(), *others, runs)
    finally:
        rig.weights = weights


def a_repeated_key_that_is_never_forgotten(rig, tokens=48):
    """Equal keys at full strength make the triangular system as far from the identity as it can be."""
    inputs = [it.expand(tokens, -1).clone() for it in rig.inputs(1)]
    inputs[2] = rig.inputs(tokens)[2]
    inputs[4][:], inputs[5][:] = -9, 8
    rig.assert_matches([(0, [(tokens, 1)])], inputs)


def check(rig, **sizes):
    any_runs_match_the_definition(rig, **sizes)
    a_run_is_the_same_whatever_lies_beside_it(rig)
    a_state_may_lie_outside_the_range_of_16_bits(rig)
    if rig.op.is_a(GatedDelta):
        a_repeated_key_that_is_never_forgotten(rig)
