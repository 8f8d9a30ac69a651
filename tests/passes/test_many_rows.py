"""The most rows, as a tree, on the card with the least shared memory."""

from dataclasses import replace

from adamk.passes.check import prove
from adamk.spec import MOST_ROWS
from tests.graphs import decoder
from tests.passes.shapes import search, target

QWEN3_8B = decoder(4096, 12288, 32, 8, 128, layers=2, vocabulary=151936, head_norm=True)


def test_a_tree_of_64_rows_fits_an_l20_and_is_proven():
    pin = {"loader_warps": 4}  # It only shortens the search.
    wanted = replace(target(QWEN3_8B, "l20", MOST_ROWS, context=128, pin=pin), tree_rows=(MOST_ROWS,))
    schedule = search(QWEN3_8B, wanted, beam_width=1).winners[-1].schedule
    assert schedule.takes_trees and schedule.smem_bytes <= wanted.gpu.smem_bytes == 99 * 1024
    assert prove(schedule, QWEN3_8B, wanted.gpu) > 100
