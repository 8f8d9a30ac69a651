"""Checkpoints as presets, folders and the model hub give them. Importing this needs neither torch nor transformers."""

from adamk.checkpoint.checkpoint import Checkpoint, open_checkpoint
from adamk.checkpoint.tensors.headers import StoredTensor

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint"]
