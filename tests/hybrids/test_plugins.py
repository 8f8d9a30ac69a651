"""What is said of hybrids and the plugins without an engine. tests/vllm_engine runs them in one."""

from types import SimpleNamespace as Bag

import pytest
import torch

from adamk.artifact.engines import WRAPPER, declined_features, engines_of, require_taken
from adamk.errors import InputError
from adamk.runtime.plugins.pool import Pool
from adamk.runtime.plugins.states import HostedStates, RowStates
from adamk.runtime.plugins.vllm.hybrids import SplitBlocks, check_hybrid
from adamk.spec import ModelSpec
from tests.graphs import decoder, hybrid

GRAPH, QWEN = hybrid(decoder(layers=3), [1, 1, 0]), {"model_type": "qwen3_5_text", WRAPPER: "qwen3_5"}


def test_only_vllms_plugin_takes_a_hybrid():
    assert (declined_features(GRAPH, QWEN, ModelSpec("tiny"), 96), engines_of(QWEN)) == ((), ("vllm",))
    with pytest.raises(InputError, match="with --engine vllm, or without"):
        require_taken((), engines_of(QWEN), "trtllm")
    (reason,) = declined_features(hybrid(decoder(layers=3), [1, 0, 0]), QWEN, ModelSpec("tiny"), 96)
    assert "several block tables" in reason


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("speculative decoding", {"speculative_config": Bag()}),
        ("ReplaySSM", {"use_replayssm": True}),
        ("--mamba-ssm-cache-dtype float32", {"mamba_ssm_cache_dtype": "bfloat16"}),
    ],
)
def test_settings_of_vllm_that_are_declined(reason, change):
    config = Bag(speculative_config=None, use_replayssm=False)
    config.mamba_ssm_cache_dtype, config.cache_config = "float32", config
    check_hybrid(config)
    vars(config).update(change)
    with pytest.raises(InputError, match=reason):
        check_hybrid(config)


def test_a_state_in_another_layout_is_declined():
    host, blocks = HostedStates(GRAPH, 1, torch.device("cpu")), torch.ones((2, 1), dtype=torch.int32)
    matrices, tails = (torch.zeros((2, 3, *shape)) for shape in (host.shape.matrices, host.shape.tail))
    RowStates.of(host, matrices, tails, blocks)
    for reason, views in (
        ("is torch.bfloat16", (matrices.bfloat16(), tails)),
        ("convolution states are", (matrices, tails.mT.contiguous().mT)),
        ("has 1 recurrent layers", (matrices[:1], tails[:1])),
    ):
        with pytest.raises(InputError, match=reason):
            RowStates.of(host, *views, blocks)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_a_large_block_is_read_as_pages(order):
    """The blocks have their heads first, or their tokens."""
    blocks = torch.randn([(5, 3, 48, 8)[axis] for axis in order]).permute(order)
    split, table = SplitBlocks(Pool.of([blocks], [blocks]), 16), torch.tensor([[4, 1, 2]], dtype=torch.int32)
    (pages,), _ = split.pool.views()
    read = pages[split.tables(table)[0].long()]
    assert torch.equal(read.transpose(0, 1).flatten(1, 2), blocks[table[0].long()].transpose(0, 1).flatten(1, 2))
    with pytest.raises(InputError, match="--block-size 32"):
        SplitBlocks(split.whole, 32)
