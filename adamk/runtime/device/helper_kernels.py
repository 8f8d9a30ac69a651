"""An artifact's helper kernels, loaded."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

from adamk.artifact.artifact import Artifact
from adamk.artifact.encoding import decode, renamed_since_format_1
from adamk.artifact.folder import damaged
from adamk.artifact.helpers import HELPERS, HELPERS_CUBIN, HelperInfo
from adamk.runtime.device.megakernel import Launcher


@dataclass(frozen=True)
class Helpers:
    info: HelperInfo
    load: Callable[[str, int], Launcher]
    """By a kernel's entry and its bytes of shared memory."""


def read_helper_info(artifact: Artifact) -> HelperInfo | None:
    if HELPERS not in artifact.folder.blobs:
        return None
    try:
        return decode(HelperInfo, json.loads(artifact.read(HELPERS), object_hook=renamed_since_format_1))
    except ValueError as error:
        raise damaged(artifact.path, HELPERS, f"is not valid ({error})") from error


def load_helpers(artifact: Artifact, device: torch.device) -> Helpers | None:
    """None on a CPU, and for an artifact whose pipeline left them out."""
    if device.type != "cuda" or (info := read_helper_info(artifact)) is None:
        return None
    from adamk.runtime.device.cuda import Function  # needs a CUDA driver

    cubin = artifact.read(HELPERS_CUBIN)
    return Helpers(info, lambda entry, smem_bytes: Function(cubin, entry, device, smem_bytes))


def address_of(tensor: torch.Tensor | None) -> int:
    """As a kernel's argument, where 0 stands for none."""
    return 0 if tensor is None else tensor.data_ptr()
