"""The GPU at hand, and whether an artifact can run on it."""

import re
from dataclasses import dataclass

import torch
from cuda.bindings import driver

from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError, DoesNotFitError, InputError, UnavailableError
from adamk.graph import cost
from adamk.presets import gpu_preset_for
from adamk.runtime.device.cuda import call
from adamk.runtime.rebuild import rebuild_command

GIB = 2**30
_TELLS_OF_MPS = 12030
"""The first driver that has the attribute, for CUDA 12.3."""


@dataclass(frozen=True)
class Card:
    product: str
    compute_capability: str
    sms: int
    smem_bytes: int
    registers: int
    memory_bytes: int
    bandwidth_gb_s: float
    cuda: int
    """The newest major version of CUDA that the driver supports."""
    mps: bool = False
    """Whether this process reaches the card through MPS, which may limit its SMs and its memory."""

    @property
    def arch(self) -> str:
        return "sm_" + self.compute_capability.replace(".", "")


def select_device(name: str) -> torch.device:
    """`cpu`, `cuda` or `cuda:N`. It never stands one in for another."""
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise InputError(f"The device is `{name}`; it must be cuda, cuda:N or cpu.")
    if not torch.cuda.is_available():
        cause = "No CUDA GPU was found" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
        raise UnavailableError(
            f"{cause}. `--device cpu` runs the artifact's graph with PyTorch, without the megakernel."
        )
    index = torch.cuda.current_device() if match[1] is None else int(match[1])
    if index >= torch.cuda.device_count():
        raise UnavailableError(f"There is no {name}: this host shows {torch.cuda.device_count()} GPU(s).")
    return torch.device("cuda", index)


def describe(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    call(driver.cuInit, 0)
    (handle,) = call(driver.cuDeviceGet, torch.cuda.current_device() if device.index is None else device.index)

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, key, handle)[0])

    # Memory moves data on both edges of its clock, which is given in kHz.
    bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 / 1e6
    (version,) = call(driver.cuDriverGetVersion)
    return Card(
        product=properties.name,
        compute_capability=f"{properties.major}.{properties.minor}",
        sms=properties.multi_processor_count,
        smem_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        registers=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        memory_bytes=properties.total_memory,
        bandwidth_gb_s=round(bandwidth),
        cuda=version // 1000,
        mps=version >= _TELLS_OF_MPS and bool(attribute("MPS_ENABLED")),
    )


def check_host(artifact: Artifact, device: torch.device, resident_bytes: int = 0) -> None:
    """Call before any weights load. `resident_bytes` of them are on the device already."""
    if device.type != "cuda":
        return
    check_card(artifact, card := describe(device))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    check_memory(artifact, card, torch.cuda.mem_get_info(device)[0] + unused + resident_bytes)


def check_card(artifact: Artifact, card: Card) -> None:
    """Cards with one chip and SM count, such as the H100 SXM and the H200, run each other's artifacts."""
    needs = artifact.record.host
    if (card.arch, card.sms) != (needs.arch, needs.sms) or card.smem_bytes < needs.smem_bytes:
        preset = None if _is_slice(card) else gpu_preset_for(card.compute_capability, card.sms, card.memory_bytes)
        cause = fewer_sms_cause(card) if card.arch == needs.arch and card.sms < needs.sms else ""
        raise CheckError(
            f"The artifact is for {artifact.gpu.product} ({needs.arch}, {needs.sms} SMs, {needs.smem_bytes:,} bytes of "
            f"shared memory), and this GPU is {card.product} ({card.arch}, {card.sms} SMs, {card.smem_bytes:,} bytes). "
            f"{cause}{'Or rebuild' if cause else 'Rebuild'} it:\n{rebuild_command(artifact, preset or 'YOUR_GPU_FILE')}"
        )
    if card.cuda < needs.cuda:
        branch = f" ({needs.driver} or later)" if needs.driver else ""
        raise CheckError(
            f"The artifact needs a driver for CUDA {needs.cuda}{branch}; this one is for CUDA {card.cuda}."
        )


def fewer_sms_cause(card: Card) -> str:
    """Why this process may see only part of the card, as sentences that end in a space. Empty if it sees all."""
    if _is_slice(card):
        return "That is a MIG slice, which has only some of its card's SMs. Run it on a whole card. "
    if card.mps:
        return (
            "This process runs under MPS, which hides SMs if it limits the active thread percentage. Set that to 100, "
            "in CUDA_MPS_ACTIVE_THREAD_PERCENTAGE and in the control daemon. "
        )
    return ""


def _is_slice(card: Card) -> bool:
    return "MIG" in card.product.split()  # As in "NVIDIA H100 80GB HBM3 MIG 3g.40gb".


def check_memory(artifact: Artifact, card: Card, free_bytes: int) -> None:
    memory = artifact.plan.memory
    needed = cost.weight_bytes(artifact.graph) + memory.cache_bytes + memory.state_bytes + memory.draft_bytes
    needed -= artifact.draft.plan.memory.packed_bytes if artifact.draft else 0  # It can do without those.
    if needed > free_bytes:
        cause = "That is a MIG slice, which has only some of its card's memory. " * _is_slice(card)
        cause += "This process runs under MPS, which may limit it: see CUDA_MPS_PINNED_DEVICE_MEM_LIMIT. " * card.mps
        raise DoesNotFitError(
            f"The weights and the KV cache need {needed / GIB:.1f} GiB, and the GPU has {free_bytes / GIB:.1f} GiB "
            f"free: {(needed - free_bytes) / GIB:.2f} GiB too much. "
            f"{cause}Stop its other users, or build for a smaller context."
        )
