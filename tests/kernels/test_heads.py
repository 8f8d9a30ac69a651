"""The kernels of draft heads, and of their models, on the emulator."""

from random import Random

import pytest

from tests.kernels import heads, trees
from tests.kernels.accesses import assert_proof_matches
from tests.kernels.rig import Rig


@pytest.mark.parametrize("case", heads.TAPS)
def test_hidden_states_are_kept(case):
    graph, options = heads.TAPS[case]
    rig = Rig(graph, trees=True, max_context=64, **options)
    heads.assert_hidden_states_are_kept(rig, count=3)
    forest = trees.chain(rig.batch, 14)
    assert_proof_matches(rig, forest.lengths, forest)


@pytest.mark.parametrize("case", heads.BLOCKS)
def test_a_blocks_rows_see_each_other(case):
    graph, options = heads.BLOCKS[case]
    rig = Rig(graph, trees=True, max_context=112, **options)
    heads.assert_blocks_match(rig, count=4)
    heads.assert_rows_beyond_the_step_are_refused(rig)
    for blocks in (heads.whole_block(rig.batch, 14), heads.draw_blocks(Random(1), rig)):
        assert_proof_matches(rig, blocks.lengths, blocks)
