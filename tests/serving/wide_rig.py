"""A wide pass and the scoring of a prompt, beside PyTorch: on a GPU, or with "cpu" on the emulator."""

import torch

from adamk.runtime.scoring import FusedScores
from adamk.runtime.weights.given import random_weights
from adamk.runtime.wide import WidePass
from adamk.scheduling.rows import Row
from tests.serving.helper_rig import PrefillRig, assert_as_close_as_pytorch, pools_of


def assert_a_wide_pass_matches(graph, device, helpers, rows, graphed=False):
    """Rows of one token that continue prompts of several lengths. Idle rows and padding must write nothing."""
    rig, lengths = PrefillRig(graph, device, helpers, 48), [16, 33, 2]
    rig.assert_matches([length - 1 for length in lengths], following=0)
    wide = WidePass(graph, random_weights(graph, device), rig.caches[0], helpers, rows, 48)
    if graphed:
        wide.capture()
    live, inputs = [0, rows // 2, rows - 2], torch.zeros((5, rows - 1), dtype=torch.int32)
    steps = [Row(own[n - 1 : n], n - 1, table) for own, n, table in zip(rig.prompts, lengths, rig.tables, strict=True)]
    inputs[:, live] = torch.tensor([[*row.tokens, row.end, *row.pages] for row in steps]).int().T
    inputs = inputs.to(device)
    wide.step(inputs[0], inputs[1], inputs[2:].T.contiguous())
    wide.check()
    for results in zip(wide.logits[live], *(eager.forward(steps) for eager in rig.references), strict=True):
        assert_as_close_as_pytorch(*results, "a wide pass")
    for pool, exact in zip(pools_of(rig.caches[0]), pools_of(rig.caches[2]), strict=True):
        assert torch.equal(pool.isnan(), exact.isnan())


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
