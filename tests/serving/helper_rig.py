"""The helper kernels beside their PyTorch versions: on a GPU, or with "cpu" on the emulator."""

import re
from dataclasses import replace
from itertools import cycle
from math import inf
from types import SimpleNamespace
from unittest.mock import patch

import torch

from adamk.graph.codecs.packing import Quantised, dequantise, pack, unpack
from adamk.graph.ops import ExpertProduct
from adamk.graph.ops.expert_products import sort_choices
from adamk.passes.codegen.nvrtc import compile_cubin
from adamk.passes.helpers.build import generate
from adamk.runtime.device import library
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.device.prefill import FusedPrefill
from adamk.runtime.device.products import Products
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving.sampler import Sampler
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.runtime.weights.given import random_weights
from adamk.scheduling import prefill_routes
from adamk.scheduling.memory.workspace import workspace_in
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import CheckedRequest, SequenceState
from tests.emulator import EmulatedLauncher, compile_for_host
from tests.graph.test_fp4 import any_matrix
from tests.kernels.rig import distance
from tests.serving import library_stand_in


def helpers_for(graph, device, page_tokens=16, beam_width=None):
    program = generate(graph, page_tokens, beam_width)
    if device == "cpu":
        library_stand_in.install()
        # The emulator calls every kernel's entry `launch`.
        renamed = re.sub(r"(?m)^namespace in_(\w+)", r"#undef launch\n#define launch launch_\1\n\g<0>", program.source)
        compiled = compile_for_host(replace(program, source=renamed))

        def load(entry, smem_bytes):
            return EmulatedLauncher(SimpleNamespace(launch=getattr(compiled, f"launch_{entry}")), smem_bytes)

        return Helpers(program.info, load)
    from adamk.runtime.device.cuda import Function

    cubin = compile_cubin(program.source, program.headers, "sm_{}{}".format(*torch.cuda.get_device_capability())).cubin
    return Helpers(program.info, lambda entry, smem_bytes: Function(cubin, entry, torch.device(device), smem_bytes))


def pools_of(cache):
    """Without the place where padding's hidden states go."""
    states = cache.recurrent.states.values() if cache.recurrent else ()
    return (*cache.keys, *cache.values, *([cache.taps[:-1]] if cache.tapped else []), *states)


def assert_as_close_as_pytorch(fused, plain, exact, where):
    """Both round to 16 bits at the same places, so they should lie about equally far from float32."""
    assert distance(fused, exact) < 1.5 * distance(plain, exact), where


def assert_long_rows_expand_their_latents(graph, device, helpers, monkeypatch):
    """Between rows that do not, and with more earlier tokens than one piece has."""
    monkeypatch.setattr(prefill_routes, "EXPANDING_TOKENS", 9)
    monkeypatch.setattr(prefill_routes.AttentionRoutes, "graphed", lambda routes, tokens: [])
    rig = PrefillRig(graph, device, helpers, 64, chunk=32)
    for counts, expanded in (([30], 1), ([3, 20, 2], 1), ([9, 1, 12], 2), ([2, 5], 0)):
        rig.assert_matches(counts)
        assert len(rig.fused._attention._views[0].expanded) == expanded


def assert_cudnn_takes_expanded_latents(graph, device, helpers, monkeypatch, unit):
    """It is prepared for multiples of `unit` queries. FlashAttention takes a short row, and the rest of a piece."""
    monkeypatch.setattr(prefill_routes.AttentionRoutes, "graphed", lambda routes, tokens: [])
    calls, real = [], library.by_cudnn

    def noted(q, k, v, scale, masked=False):
        assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
        calls.append((len(q), len(k), masked))
        return real(q, k, v, scale, masked)

    monkeypatch.setattr(library, "by_cudnn", noted)
    rig = PrefillRig(graph, device, helpers, 5 * unit, chunk=2 * unit)
    prepared, small, large = set(calls), (unit, unit, True), (2 * unit, 2 * unit, True)
    passes = ([unit + 3], {large}), ([unit, 2, unit // 2], {small}), ([2 * unit], {large, (2 * unit, 2 * unit, False)})
    for counts, shapes in passes:
        calls.clear()
        rig.assert_matches(counts)
        assert set(calls) == shapes <= prepared


def assert_unpacks_exactly(graph, device, helpers):
    """Any code, any zero point, and scales of both signs over many powers of two."""
    generator, products = torch.Generator().manual_seed(0), Products(graph, helpers, torch.device(device))
    for name, form in graph.formats().items():
        rows, columns = shape = graph.tensors()[name]
        groups = rows, form.groups(columns)
        codes = torch.randint(1 << form.bits, shape, generator=generator).byte()
        if form.codes == "fp8":
            codes[codes & 127 == 127] = 0  # NaN
        scales = torch.randn(groups, generator=generator) * 2.0 ** torch.randint(-18, 2, groups, generator=generator)
        zeros = None if form.symmetric else torch.randint((1 << form.bits) + 1, groups, generator=generator)
        packed = pack(any_matrix(form, shape, generator) if form.is_fp4 else Quantised(codes, scales, zeros), form)
        expected = dequantise(packed, form, shape, torch_dtype(graph.dtype))
        assert torch.equal(products.unpack(packed.to(device), form, shape).cpu(), expected), f"{name} in {form}"


@patch.object(prefill_routes, "_TILED_ROWS", 0)
def assert_few_tokens_need_no_unpacking(graph, device, helpers):
    """Each result is that of the unpacked matrix, but for the order of a float32 sum and one rounding."""
    weights, dtype = random_weights(graph, device), torch_dtype(graph.dtype)
    generator, products = torch.Generator().manual_seed(0), Products(graph, helpers, torch.device(device))
    products.unpack = None
    aligned = {name: form for name, form in graph.formats().items() if graph.tensors()[name][1] % 8 == 0}
    for (name, form), tokens in zip(aligned.items(), cycle((1, 128, 16, 17, 64, 71, 41))):
        rows, columns = graph.tensors()[name]
        tokens = min(tokens, 64) if rows % 8 else tokens
        x, bias = (torch.randn(shape, generator=generator).to(device, dtype) for shape in ((tokens, columns), (rows,)))
        exact = x.double() @ dequantise(weights[name], form, (rows, columns), dtype).double().T + bias * (tokens % 2)
        got = products.linear(name, x, weights[name], bias if tokens % 2 else None)
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-5, msg=name)


def assert_experts_need_no_unpacking(graph, device, helpers, counts=(1, 44, 180)):
    """As `assert_few_tokens_need_no_unpacking`. The first expert gets most of the tokens, and the second none."""
    weights, dtype = random_weights(graph, device), torch_dtype(graph.dtype)
    generator, products = torch.Generator().manual_seed(0), Products(graph, helpers, torch.device(device))
    products.unpack, products._groups = None, False
    stacks = [op.weights for op in graph.layer(0) if op.is_a(ExpertProduct)]
    for (stack, *biases), choices, uses in zip(stacks, counts, (1, 2, 3), strict=True):
        name, (experts, _, columns) = stack.in_layer(0), stack.shape
        chosen = torch.randint(-experts, experts, (choices,), generator=generator).to(device)
        chosen[chosen < 2] = 0
        x = torch.randn((choices // uses, columns), generator=generator).to(device, dtype)
        form, bias = graph.formats().get(name), weights[biases[0].in_layer(0)] if biases else None
        matrices = unpack(weights[name], form, stack.shape, dtype) if form else weights[name]
        exact = torch.einsum("erc,tc->etr", matrices.double(), x.double().repeat_interleave(uses, dim=0))
        exact = exact[chosen, range(choices)] + (bias[chosen] if biases else 0)
        got = products.experts(name, x, uses, sort_choices(chosen, experts), weights[name], bias)
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-5, msg=name)


def assert_a_nan_stays_in_its_sequence(graph, device, helpers, graphed=False):
    """In its values alone, which the other rows of a scored pass multiply by 0."""
    rig = PrefillRig(graph, device, helpers, 80, graphed=graphed)
    rig.assert_matches([5, 5, 5])
    rows = [Row(rig.prompts[index][5:8], 5, rig.tables[index]) for index in range(3)]
    sound = rig.fused.forward(rows).clone()
    rig.caches[0].values[-1][rig.tables[1][0], 0, 4, 9] = torch.nan
    spoilt = rig.fused.forward(rows)
    assert spoilt[1].isnan().all() and torch.equal(spoilt[::2], sound[::2])


class PrefillRig:
    """Up to three sequences over shuffled pages, with NaN in every seat that none has written."""

    ROWS = 3

    def __init__(
        self, graph, device, helpers, context, page_tokens=16, graphed=False, unpacked=False, chunk=None, room=inf
    ):
        generator = torch.Generator().manual_seed(0)
        width = -(-context // page_tokens)
        pages = self.ROWS * width + 2
        self.tables = torch.randperm(pages, generator=generator)[2:].view(self.ROWS, width).tolist()
        self.prompts = torch.randint(graph.vocabulary, (self.ROWS, context), generator=generator).tolist()
        weights = random_weights(graph, device)
        types, tapped = (None, None, torch.float32), (graph.layers, 0)
        self.caches = [PagedCache(graph, pages, page_tokens, device, dtype, tapped, self.ROWS, 2) for dtype in types]
        for cache in self.caches:
            for pool in pools_of(cache):
                pool.fill_(torch.nan)
        fused, plain, exact = self.caches
        sizes = chunk or context, self.ROWS, context
        self.fused = FusedPrefill(graph, weights, fused, helpers, *sizes, workspace=workspace_in(graph, *sizes, room))
        if unpacked:
            self.fused.products.keep_unpacked(weights, graph.formats())
        if graphed:
            self.fused.capture()
        floats = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
        self.references = Interpreter(graph, weights, plain), Interpreter(graph, floats, exact)
        self.filled, self.forms = [0] * self.ROWS, []
        """The second has the form of each pass that was queued."""
        queue = self.fused._queue
        self.fused._queue = lambda tokens, form: self.forms.append(form) or queue(tokens, form)

    def share(self, tokens):
        """The second sequence reuses so many of the first one's tokens, in whole pages."""
        pages = tokens // self.caches[0].page_tokens
        self.tables[1][:pages], self.filled[1] = self.tables[0][:pages], tokens

    def assert_matches(self, counts, following=2):
        """One pass, which takes each sequence on by its count: the logits, and exactly which seats were written."""
        rows = []
        for index, count in enumerate(counts):
            start, self.filled[index] = self.filled[index], self.filled[index] + count
            if count:
                rows.append(Row(self.prompts[index][start : start + count], start, self.tables[index], following))
                rows[-1] = replace(rows[-1], seat=self.ROWS - 1 - index)
        if not rows[0].start and rows[0].end > 20:  # Recurrent state also goes to two snapshots on the way.
            rows[0] = replace(rows[0], snapshots=[(2, 1), (19, 0)])
        elif rows[0].start > 20 and self.caches[0].recurrent:
            for state in (state for cache in self.caches for state in cache.recurrent.states.values()):
                own = self.caches[0].recurrent.place(rows[0].seat, rows[0].start)
                state[-1], state[own] = state[own], torch.nan
            rows[0] = replace(rows[0], resumes=1)
        logits = self.fused.forward(rows).clone()
        for row, results in enumerate(zip(logits, *(eager.forward(rows) for eager in self.references), strict=True)):
            assert_as_close_as_pytorch(*results, f"row {row} of {counts}")
        for index, (pool, plain, exact) in enumerate(zip(*map(pools_of, self.caches), strict=True)):
            pool, plain, exact = (each.float() for each in (pool, plain, exact))
            written = ~exact.isnan()
            assert torch.equal(~pool.isnan(), written), f"pool {index} after {counts}"
            assert_as_close_as_pytorch(pool[written], plain[written], exact[written], f"pool {index} after {counts}")
        return logits


class SamplerRig:
    """A request for each of `samplings`, in seats that are not its row. Without `helpers`, PyTorch draws."""

    def __init__(self, samplings, vocabulary, device="cpu", helpers=None, prompt=(1,), tree=None):
        rows = len(samplings)
        self._sampler = Sampler(rows + 1, vocabulary, torch.device(device), helpers)
        self._sequences = [
            SequenceState(CheckedRequest(str(row), prompt, 1, sampling, tree=tree), False, prompt, seat=rows - row)
            for row, sampling in enumerate(samplings)
        ]
        self._slots = self._sampler.begin(self._sequences)

    def draw(self, logits, chosen=0):
        """`logits` are one row for all, or a row for each."""
        logits = logits.to(self._slots.device).expand(len(self._sequences), -1).contiguous()
        before = logits.clone()
        chosen, tokens = torch.full_like(self._slots, chosen), torch.full_like(self._slots, -7)
        self._sampler.sample(self._sequences, self._slots, logits, chosen, tokens)
        assert torch.equal(tokens, chosen.clamp(min=0))
        assert torch.equal(logits.view(torch.int32), before.view(torch.int32))
        return chosen.tolist()
