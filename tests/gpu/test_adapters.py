"""An adapter that is merged on the card."""

import pytest
import torch

from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.accounting import find_tensors
from adamk.checkpoint.tensors.lora import open_adapter
from adamk.runtime.weights.given import adopt_weights
from adamk.runtime.weights.streaming import stream_weights
from tests.checkpoint.samples import GRAPH, read, tensors, write_checkpoint
from tests.fine_tunes.samples import differing, lora_tensors, merged, write_adapter

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_the_merged_weights_are_those_of_the_cpu(tmp_path, quantization):
    base, device = Folder(write_checkpoint(tmp_path / "base")), torch.device("cuda", 0)
    graph = read(base.path, quantization=quantization).quantised(GRAPH)
    stored = open_adapter(str(write_adapter(tmp_path / "lora")), None).applied(graph, find_tensors(graph, base))
    wanted = adopt_weights(merged(tensors(), lora_tensors()), graph, device)
    assert differing(stream_weights(base, stored, graph, device, torch.bfloat16), wanted) == []
