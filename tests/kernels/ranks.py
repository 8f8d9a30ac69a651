"""The ranks of a sharded kernel in one process, behind the face of one: on SMs of one GPU, or on the emulator."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from adamk.graph.ops import Recurrent
from adamk.runtime.device.megakernel import Megakernel
from adamk.runtime.ranks.parts import parts_of
from adamk.runtime.recurrent_cache import RecurrentCache
from tests.emulator import EmulatedKernel, run_together
from tests.ranks.cutting import cut_weights


class OnItsOwnSms(Megakernel):
    """Takes over half of an SM's shared memory, so that no two blocks share one."""

    def __init__(self, info, *arguments, **options):
        half = torch.cuda.get_device_properties(0).shared_memory_per_multiprocessor // 2
        super().__init__(replace(info, smem_bytes=max(info.smem_bytes, half)), *arguments, **options)
        # Cooperative launches need not run side by side. The function must not end up in a cycle: a collection could
        # then unload it between two ranks' launches, and wait for the first rank while that waits for the second.
        launch = self._launcher.launch
        self._launcher = SimpleNamespace(launch=lambda *launched, cooperative: launch(*launched))


def _numbers_of(sharding, layer, rank):
    """Where a rank's recurrent state lies in the whole model's: its heads' matrices, and its columns of the tail."""
    state, ranks = sharding.whole.recurrences[layer], sharding.graph.ranks
    matrices, tail = state.parts(torch.arange(state.numbers))
    (name,) = (op.weights[0].in_layer(layer) for op in sharding.graph.layer(layer) if op.is_a(Recurrent))
    columns = parts_of(sharding)[name].take({name: tail.T}, rank, tail.dtype).T
    return torch.cat((matrices.chunk(ranks)[rank].flatten(), columns.flatten()))


class Ranks:
    def __init__(self, info, image, sharding, weights, cache):
        """Each rank works on its own heads of the whole model's cache, or where they must be contiguous, on a copy."""
        graph, on_gpu = sharding.graph, cache.device.type == "cuda"
        self.weights = [cut_weights(sharding, weights, rank) for rank in range(graph.ranks)]
        self.kernels, self._copies, self._states = [], [], []

        def own_heads(pool, rank, count):
            view = pool[:, rank * pool.shape[1] // graph.ranks :][:, :count]
            if graph.has_one_cache_shape:
                return view
            self._copies.append((view, view.clone(memory_format=torch.contiguous_format)))
            return self._copies[-1][1]

        def own_states(rank):
            if not (whole := cache.recurrent):
                return None
            own = RecurrentCache(graph, whole.seats, whole.snapshots, cache.device)
            for layer, state in whole.states.items():
                self._states.append((state, _numbers_of(sharding, layer, rank).to(cache.device), own.states[layer]))
            return own

        for rank, part in enumerate(self.weights):
            keys, values = (
                [own_heads(pool, rank, count) for pool, (count, _) in zip(pools, graph.cache_shapes, strict=True)]
                for pools in (cache.keys, cache.values)
            )
            kind = OnItsOwnSms if on_gpu else EmulatedKernel
            self.kernels.append(kind(info, image, graph, part, keys, values, recurrent=own_states(rank)))
        peers = [tuple(tensor.data_ptr() for tensor in kernel.exposed) for kernel in self.kernels]
        for rank, kernel in enumerate(self.kernels):
            kernel.connect(rank, peers)
        self.logits, self.next_tokens = self.kernels[0].logits, self.kernels[0].next_tokens
        self.expert_choices = self.kernels[0].expert_choices
        self._streams = [torch.cuda.Stream() for _ in self.kernels] if on_gpu else None
        if not on_gpu:
            run_together(self.kernels)

    def step(self, tokens, lengths, tables, advance=False, tree=None, seats=None):
        inputs = [(tokens, lengths), *((tokens.clone(), lengths.clone()) for _ in self.kernels[1:])]
        self.step_each(inputs, tables, advance, tree=tree, seats=seats)
        for kernel, (own_tokens, own_lengths) in zip(self.kernels, inputs, strict=True):
            assert torch.equal(kernel.next_tokens, self.next_tokens)
            assert torch.equal(own_tokens, tokens)
            assert torch.equal(own_lengths, lengths)
            rows = [row for row, length in enumerate(lengths.tolist()) if length and self.next_tokens[row] >= 0]
            assert torch.equal(kernel.logits[rows], self.logits[rows])

    def step_each(self, inputs, tables, advance=False, steps=1, tree=None, seats=None):
        """Each rank has its own tokens and lengths. Between `steps`, only the kernels keep the ranks in time."""
        launches = [
            partial(kernel.step, *own, tables, advance, tree=tree, seats=seats)
            for kernel, own in zip(self.kernels, inputs, strict=True)
        ]
        self._run(launches, steps)

    def replay(self, lasts=None):
        self._run([partial(kernel.replay, lasts) for kernel in self.kernels])

    def _run(self, launches, steps=1):
        for view, copy in self._copies:
            copy.copy_(view)
        for whole, numbers, own in self._states:
            own.copy_(whole[:, numbers])
        if self._streams:
            torch.cuda.synchronize()
        for _ in range(steps):
            for rank, launch in enumerate(launches):
                with torch.cuda.stream(self._streams[rank]) if self._streams else nullcontext():
                    launch()
        if self._streams:
            torch.cuda.synchronize()
        for view, copy in self._copies:
            view.copy_(copy)
        for whole, numbers, own in self._states:
            whole[:, numbers] = own

    def check(self):
        for kernel in self.kernels:
            kernel.check()

    def reset(self):
        for kernel in self.kernels:
            kernel.reset()
