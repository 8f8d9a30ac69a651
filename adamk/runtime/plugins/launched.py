"""What each plugin's `launch` gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launched:
    llm: Any
    """The engine's offline API."""
    generate: Callable[[list[list[int]], int], list[list[int]]]
    """From prompts and a count to that many greedy tokens for each."""
