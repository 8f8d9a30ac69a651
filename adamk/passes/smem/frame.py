"""What is settled before a stage is tiled."""

from dataclasses import dataclass

from adamk.ir.choices import Pins
from adamk.spec import Target


@dataclass(frozen=True)
class Frame:
    page_bytes: int
    warps: int
    registers: int
    """For each thread."""
    batch: int
    pins: Pins
    target: Target
