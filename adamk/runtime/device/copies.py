"""Copies between the host and the device that wait for neither. On a CPU they are plain copies."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WARM_BYTES = [1 << power for power in range(2, 19)]
_WARM_COPIES = 8


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True, copy=True)


def upload_into(target: Tensor, values: NDArray[Any]) -> None:
    """Fills the start of a flat tensor."""
    target[: len(values)].copy_(_staged(values, target.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Read the result only after an event that was recorded later."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def reserve_staging(device: torch.device) -> None:
    """Pinning takes about a millisecond. PyTorch keeps pinned blocks, by powers of two, so pin some ahead."""
    _ = [_staged(np.empty(size, np.uint8), device) for size in _WARM_BYTES for _ in range(_WARM_COPIES)]


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    # PyTorch does not hand a pinned block out again before the copies from it have run.
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor
