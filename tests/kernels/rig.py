"""A graph, its kernel and a float32 reference over one poisoned, shuffled KV pool: on a GPU or on the emulator."""

from dataclasses import replace

import torch

from adamk.passes.check import Check
from adamk.passes.codegen.build import describe
from adamk.passes.codegen.nvrtc import compile_cubin, compile_ptx
from adamk.passes.codegen.program import can_lend, generate
from adamk.passes.fuse import fuse
from adamk.passes.plan.packing import with_packable
from adamk.passes.search import Search
from adamk.passes.shard import sharding_of
from adamk.passes.smem import solve
from adamk.runtime.device.megakernel import Megakernel
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.rows import Row
from adamk.spec import GpuSpec, Target
from tests.emulator import EmulatedKernel, compile_for_host
from tests.kernels.ranks import Ranks

SMALL_CARD = GpuSpec("small", "Three SMs", "9.0", 3, 101376, 65536, 2**34, 75.0, 20.0, "bulk")
TOLERANCES = {"bf16": 0.015, "fp16": 0.002}
"""Relative L2 distance from float32: a few roundings of the type, over two layers."""


def card(device, code_path="bulk", sms=None):
    """On a GPU, cp.async stands for the L20: its code, as PTX, within its shared memory."""
    if device == "cpu":
        return replace(SMALL_CARD, code_path=code_path, sms=sms or SMALL_CARD.sms)
    from adamk.measure.local import spec_of
    from adamk.runtime.device.host import describe as describe_card

    gpu = spec_of(describe_card(torch.device(device)))
    if code_path == "cp.async" or gpu.code_path == "cp.async":
        capability = min(gpu.compute_capability, "8.9", key=float)
        gpu = replace(gpu, code_path="cp.async", smem_bytes=101376, compute_capability=capability)
    return replace(gpu, sms=sms or gpu.sms)


def schedules_of(graph, target):
    proven = Check().run(Search(beam_width=1).run(solve(fuse(graph), target), target), target)
    return [winner.schedule for winner in proven.schedules.winners]


def distance(got, expected):
    return float((got.float() - expected).norm() / expected.norm())


class Rig:
    def __init__(
        self, graph, device="cpu", batch=1, max_context=160, code_path="bulk", sms=None, page_tokens=32,
        interleaved=False, alter=lambda schedule: schedule, shorter=(), trace=False, lean=False, ranks=1,
        lends=False, trees=False, taps=(), lossless=False, edit=lambda weights: None, **pin,
    ):  # fmt: skip
        """`shorter` adds ranges of contexts, each as its upper end and its pins. `ranks` share the card's SMs."""
        self.graph, self.device, self.batch, self.max_context = graph, device, batch, max_context
        self.weights = random_weights(graph, device)
        edit(self.weights)
        gpu = card(device, code_path, sms)
        if ranks > 1:
            sharding = sharding_of(graph, ranks)
            graph, gpu = sharding.graph, gpu if device == "cpu" or sms else replace(gpu, sms=gpu.sms // ranks)
        target = Target(
            gpu, graph.dtype, (batch,), max_context, page_tokens, pin, tree_rows=(batch,) * trees, taps=taps
        )
        if lossless:
            target = with_packable(fuse(graph), replace(target, packing="lossless"))
        self.schedules = [alter(schedule) for schedule in schedules_of(graph, target)]
        for context, pins in reversed(shorter):
            self.schedules.insert(0, schedules_of(graph, replace(target, max_context=context, pin=pins))[-1])
        self.program = program = generate(
            graph, self.schedules, target, trace, lean, lends and can_lend(self.schedules, target)
        )
        width = -(-max_context // page_tokens)
        pages = batch * width + 3
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
        self.tables = order[: batch * width].view(batch, width).int().to(device)
        self.cache = PagedCache(self.graph, pages, page_tokens, device, tapped=taps, seats=batch + 1)
        self.seats = torch.arange(batch, 0, -1, dtype=torch.int32, device=device)
        if interleaved:  # unless "heads first", tokens lie outside heads; unless "apart", a key's value follows it
            pools = [it.new_empty(pages, page_tokens, it.shape[1], 2, it.shape[3]) for it in self.cache.keys]
            pools = [it.transpose(1, 2) for it in pools]
            pools = [it.contiguous() for it in pools] if interleaved == "heads first" else pools
            halves = [it[..., 0, :] for it in pools], [it[..., 1, :] for it in pools]
            self.cache.keys, self.cache.values = halves[::-1] if interleaved == "apart" else halves
        self.exact = PagedCache(self.graph, pages, page_tokens, device, torch.float32, taps, batch + 1)
        if device == "cpu":
            kind, image = EmulatedKernel, compile_for_host(program)
        elif target.gpu.code_path == "cp.async":
            kind, image = Megakernel, compile_ptx(program.source, program.headers, target.gpu.arch)
        else:
            kind, image = Megakernel, compile_cubin(program.source, program.headers, program.arch).cubin
        info = describe(self.schedules, program, target, registers=0)
        if ranks > 1:
            self.kernel = Ranks(info, image, sharding, self.weights, self.cache)
        else:
            tensors = self.weights, self.cache.keys, self.cache.values, self.cache.taps
            self.kernel = kind(info, image, graph, *tensors, recurrent=self.cache.recurrent)

    def pools(self, cache):
        return (*cache.keys, *cache.values)

    def states(self, cache):
        return list(cache.recurrent.states.values()) if cache.recurrent else []

    def seated(self, rows):
        return {"seats": self.seats[rows]} if self.cache.recurrent else {}

    def fill(self, lengths, seed=0):
        """Random keys, values and recurrent state before each row's new token, and NaN everywhere else."""
        generator = torch.Generator().manual_seed(seed)
        for pool, exact in zip(self.pools(self.cache), self.pools(self.exact), strict=True):
            pool.fill_(torch.nan)
            for row, length in enumerate(lengths):
                positions = torch.arange(max(length - 1, 0), device=self.device)
                entries = torch.randn(len(positions), pool.shape[1], pool.shape[3], generator=generator)
                pages = self.tables[row, positions // pool.shape[2]]
                pool[pages, :, positions % pool.shape[2]] = (1.5 * entries).to(pool)
            exact.copy_(pool)
        for state, exact in zip(self.states(self.cache), self.states(self.exact), strict=True):
            state.fill_(torch.nan)
            for seat, length in zip(self.seats.tolist(), lengths, strict=False):
                if length > 1:
                    state[self.cache.recurrent.place(seat, length - 1)] = torch.randn(
                        len(state[0]), generator=generator
                    )
            exact.copy_(state)

    def inputs(self, tokens, lengths):
        tokens, lengths = (torch.tensor(values, dtype=torch.int32, device=self.device) for values in (tokens, lengths))
        return tokens, lengths, self.tables[: len(tokens)]

    def step(self, tokens, lengths):
        self.kernel.logits.fill_(torch.nan)
        self.kernel.step(*self.inputs(tokens, lengths), **self.seated(slice(len(tokens))))
        self.kernel.check()
        return self.kernel.logits[: len(tokens)].clone()

    def reference(self, tokens, lengths):
        """Logits of the rows that are not idle. Where experts nearly tie, it follows the kernel's last step."""
        rows = [
            Row([tokens[i]], n - 1, self.tables[i].tolist(), seat=int(self.seats[i]))
            for i, n in enumerate(lengths)
            if n
        ]
        weights = {name: each.float() if each.is_floating_point() else each for name, each in self.weights.items()}
        choices = self.kernel.expert_choices()[:, [i for i, n in enumerate(lengths) if n]] if self.graph.route else None
        return Interpreter(self.graph, weights, self.exact).forward(rows, choices)

    def assert_matches(self, lengths, seed=0):
        """Logits, the chosen tokens, the entries written, and that nothing else in the pool changed."""
        tokens = [(17 * row + 5 * seed + 3) % self.graph.vocabulary for row in range(len(lengths))]
        live = [row for row, length in enumerate(lengths) if length]
        self.fill(lengths, seed)
        pools, exacts = ([*self.pools(cache), *self.states(cache)] for cache in (self.cache, self.exact))
        before = [pool.clone() for pool in pools]
        logits, expected = self.step(tokens, lengths)[live], self.reference(tokens, lengths)
        tolerance = TOLERANCES[self.graph.dtype]
        for row, (got, wanted) in enumerate(zip(logits, expected, strict=True)):
            assert distance(got, wanted) < tolerance, f"row {live[row]} of {lengths}"
        assert self.kernel.next_tokens[live].tolist() == logits.argmax(-1).tolist()
        for old, pool, exact in zip(before, pools, exacts, strict=True):
            new = old.isnan() & ~exact.isnan()
            assert torch.equal(pool[~new].view(torch.int16), old[~new].view(torch.int16))
            assert distance(pool[new], exact[new]) < tolerance
        return logits
