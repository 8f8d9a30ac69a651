"""What a kernel promises of recurrent state. The same checks run on the emulator and on a GPU."""

from copy import copy
from dataclasses import replace
from functools import partial
from math import prod

import pytest
import torch

from adamk.errors import CheckError, InputError
from adamk.runtime.device.megakernel import Tree, bind
from adamk.runtime.device.streams import captured
from adamk.runtime.plugins.pool import Step
from adamk.runtime.plugins.states import HostedStates, RowStates
from tests.graphs import decoder, hybrid, nemotron
from tests.kernels.rig import Rig

CHAIN_ROWS = 3
_SMALL = decoder(hidden=64, inner=64, heads=2, kv_heads=1)
DIVIDED = {
    "Gated DeltaNet, with copies of a key head": hybrid(_SMALL, [1, 0], 2, 1, 32, 32),
    "Mamba-2, with a group on each": nemotron(
        decoder(hidden=64, inner=64, heads=2, kv_heads=1, layers=3), [1, 2, 0], 4, 2
    ),
}
"""For two ranks."""


CHAINED = {
    "Gated DeltaNet": hybrid(_SMALL, [1, 0], 2, 1, 32, 32),
    "Mamba-2 in two layers": nemotron(decoder(hidden=64, inner=64, heads=2, kv_heads=1, layers=4), [1, 2, 1, 0], 4, 2),
}
"""Attention comes last, since it adds a chain's tokens in another order."""


def rig_on(device, graph, **options):
    graph = graph.with_chain_rows(CHAIN_ROWS)
    return Rig(graph, device, batch=5, max_context=32, trees=True, attention_splits=1, attention_rows=2, **options)


def _step(rig, rows, slots=None):
    """Each row is a sequence's number, a token, and its position. A sequence's rows form a chain."""
    sequences, tokens, positions = map(list, zip(*rows, strict=True))
    ancestors = [sum(1 << at for at in range(row) if sequences[at] == own) for row, own in enumerate(sequences)]
    tokens, lengths, _ = rig.inputs(tokens, [position + 1 for position in positions])
    tree = Tree(torch.tensor(ancestors, device=rig.device), lengths - 1 if slots is None else lengths.new_tensor(slots))
    rig.kernel.step(tokens, lengths, rig.tables[sequences], tree=tree, seats=rig.seats[sequences])
    rig.kernel.check()
    return rig.kernel.logits[: len(rows)].clone()


def _state_after(rig, row):
    place = rig.cache.recurrent.place(int(rig.seats[row[0]]), row[2] + 1)
    return torch.cat([state[place] for state in rig.states(rig.cache)])


def a_replay_leaves_the_state_of_plain_steps(rig):
    """The sequences' rows are mingled, and the second has nothing cached."""
    rows, apart, states = [(0, 5, 7), (1, 6, 0), (0, 8, 8), (1, 9, 1), (0, 4, 9)], [], []
    rig.fill([8, 1])
    for row in rows:
        apart.append(_step(rig, [row]))
        states.append(_state_after(rig, row))
    for lasts in (None, [2, 1], [3, 0]):
        rig.fill([8, 1])
        together = _step(rig, rows)
        rig.kernel.replay(lasts and torch.tensor(lasts, device=rig.device))
        rig.kernel.check()
        for last in lasts or (3, 4):
            assert torch.equal(_state_after(rig, rows[last]), states[last]), (lasts, last)
    torch.testing.assert_close(together, torch.cat(apart), rtol=0, atol=0.03)


def rejected_rows_leave_no_trace(rig):
    results = []
    for draft in ([(0, 8, 8), (0, 4, 9)], []):
        rig.fill([8])
        _step(rig, [(0, 5, 7), *draft])
        rig.kernel.replay(torch.tensor([0], device=rig.device))
        results.append(_step(rig, [(0, 11, 8), (0, 12, 9)]))
    assert torch.equal(*results)
    assert torch.equal(_step(rig, [(0, 11, 8), (0, 12, 9)]), results[0])
    with pytest.raises(InputError, match="lasts must be contiguous int64"):
        rig.kernel.replay(rig.seats[:1])


def what_is_no_chain_is_refused(rig):
    rig.fill([8])
    for rows, slots in (([(0, 5, 7 + at) for at in range(CHAIN_ROWS + 1)], None), ([(0, 5, 7), (0, 6, 8)], [7, 9])):
        with pytest.raises(CheckError, match=f"not in a chain of up to {CHAIN_ROWS} rows"):
            _step(rig, rows, slots)
        assert rig.kernel.next_tokens[: len(rows)].tolist() == [-1] * len(rows)
        rig.kernel.reset()
    with pytest.raises(InputError, match="seats must be contiguous int32"):
        rig.kernel.step(*rig.inputs([5], [8]), seats=rig.seats[:1].long())


def _hosted(rig):
    """The rig's kernel, over another engine's state."""
    host, kernel = HostedStates(rig.graph, rig.batch, rig.cache.device), copy(rig.kernel)
    kernel._recurrent = host
    kernel._binding = bind(kernel.info, rig.graph, rig.weights, rig.cache.keys, rig.cache.values, None, host)
    return host, kernel


def another_engines_state_is_changed_in_place(rig):
    """As in vLLM, a block has a 16-bit tail, the matrices and some padding, and each layer has its own blocks."""
    lengths, (host, kernel), own = [9, 0, 1, 20, 2], _hosted(rig), rig.states(rig.cache)
    tail_bytes, size = 2 * prod(host.shape.tail), 4 * prod(host.shape.matrices)
    memory = torch.full((len(own), 7, tail_bytes + size + 48), 255, dtype=torch.uint8, device=rig.device)
    tails = memory[..., :tail_bytes].view(torch.bfloat16).unflatten(2, host.shape.tail)
    matrices = memory[..., tail_bytes:][..., :size].view(torch.float32).unflatten(2, host.shape.matrices)
    blocks = torch.tensor([[5, 0, 1, 6, 3], [2, 0, 6, 4, 1], [1, 0, 2, 3, 4]][: len(own)], device=rig.device).int()
    states, live = RowStates.of(host, matrices, tails, blocks), [row for row, n in enumerate(lengths) if n]

    def seated(row, position):
        return torch.stack([state[rig.cache.recurrent.place(int(rig.seats[row]), position)] for state in own])

    rig.fill(lengths)
    for _, tail in map(host.shape.parts, own):
        tail.copy_(tail.bfloat16())
    for row in live:
        states.write(row, seated(row, lengths[row] - 1))
    expected, (tokens, lengths_, tables) = rig.step([5] * 5, lengths), rig.inputs([5] * 5, lengths)
    idle = Step(tokens, torch.zeros_like(lengths_), tables, tables, states=replace(states, blocks=blocks * 0))
    launch = partial(idle.launch, kernel)
    if blocks.is_cuda:  # As in an engine, the graph is captured on idle rows, and its inputs are filled later.
        (launch,) = captured([launch], blocks.device)
    idle.lengths.copy_(lengths_)
    idle.states.blocks.copy_(blocks)
    kernel.logits.zero_()
    launch()
    kernel.check()
    assert torch.equal(kernel.logits[live], expected[live])
    for row in live:
        got, wanted = map(host.shape.parts, (states.read(row), seated(row, lengths[row]).cpu()))
        assert torch.equal(got[0], wanted[0]) and torch.equal(got[1], wanted[1].bfloat16().float())
    assert (~matrices.isnan()).flatten(2).any(2).sum() == len(own) * len(live) and tails[:, 0].isnan().all()


CHECKS = (
    another_engines_state_is_changed_in_place,
    a_replay_leaves_the_state_of_plain_steps,
    rejected_rows_leave_no_trace,
    what_is_no_chain_is_refused,
)
