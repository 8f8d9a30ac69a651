"""The two steps that load an artifact's weights, for tests that have a graph and no artifact."""

from pathlib import Path

import torch

from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.accounting import find_tensors
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.runtime.weights.streaming import stream_weights


def load_weights(folder, graph, device, dtype=None):
    files = Folder(Path(folder))
    stored = find_tensors(graph, files)
    return stream_weights(files, stored, graph, torch.device(device), dtype or torch_dtype(graph.dtype))
