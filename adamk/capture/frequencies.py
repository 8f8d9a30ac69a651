"""Rope frequencies from a config, in arithmetic that gives the same bits with any torch, transformers or CPU.

Each step is done in doubles and rounded to float32 where transformers holds a float32, so the results are
transformers' own but for the last bit of torch's `pow`. The rope pattern checks them against the exported tables.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from adamk.capture.model import Unsupported

Frequencies = tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    parameters: Mapping[str, Any]
    """A `rope_parameters` as transformers has completed it."""
    max_positions: int
    max_context: int
    """The artifact's."""

    def attrs(self, head_dim: int) -> dict[str, Any]:
        """Those of a rope op."""
        frequencies, scale = self.turns(head_dim)
        attrs = {"head_dim": head_dim, "frequencies": frequencies, "scale": scale}
        given = self.parameters
        if given["rope_type"] == "longrope" and self.max_context > given["original_max_position_embeddings"]:
            long, _ = replace(self, parameters={**given, "short_factor": given.get("long_factor")}).turns(head_dim)
            if long != frequencies:
                attrs |= {"long_frequencies": long, "short_context": given["original_max_position_embeddings"]}
        return attrs

    def turns(self, head_dim: int) -> tuple[Frequencies, float]:
        """Radians a position for each pair of columns, and the factor on the result."""
        kind = self.parameters["rope_type"]
        try:
            base = float32(self.parameters["rope_theta"])
            powers = tuple(float32(math.pow(base, float32(i / head_dim))) for i in range(0, head_dim, 2))
            frequencies, scale = _KINDS[kind](self, powers)
            turning = filter(None, frequencies) if kind == "proportional" else frequencies
            if not all(math.isfinite(it) and it > 0 for it in (*turning, scale)):
                raise ValueError("a frequency is not positive")
        except (ArithmeticError, KeyError, TypeError, ValueError, struct.error) as error:
            raise Unsupported(f"rope_parameters {dict(self.parameters)} give no frequencies ({error})") from error
        return frequencies, float32(scale)


def ropes_of(config: Any, max_context: int) -> tuple[Rope, ...]:
    """The ropes that a transformers config describes: none, one, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    sets = [it for it in parameters.values() if isinstance(it, dict)]
    if "rope_type" in parameters:
        if sets:  # transformers has added its defaults for each type of layer, and would ignore what was given.
            raise Unsupported("it has a rope for each type of layer: give rope_parameters an entry for each")
        sets = [parameters]
    if unknown := [each.get("rope_type") for each in sets if each.get("rope_type") not in _KINDS]:
        raise Unsupported(*(f"rope_type {kind!r} is not one of {', '.join(_KINDS)}" for kind in unknown))
    return tuple(Rope(each, getattr(config, "max_position_embeddings", None) or 0, max_context) for each in sets)


def check_pairs(config: Any, ropes: Sequence[Rope], found: Sequence[Mapping[str, Any]]) -> None:
    """`found` has each rope op's attrs. Some models' code ignores these keys, and so is not what was trained."""
    obstacles = []
    if found and not any("turned" in attrs for attrs in found):
        whole = (each.parameters for each in ropes if each.parameters["rope_type"] != "proportional")
        shares = {given.get("partial_rotary_factor") or 1 for given in whole} - {1}
        obstacles += [f"partial_rotary_factor is {it}, but transformers turns the whole head" for it in sorted(shares)]
    if found and not any("interleaved" in attrs for attrs in found):
        keys = (key for key in ("rope_interleaved", "rope_interleave") if getattr(config, key, False))
        obstacles += [f"{key} is set, but transformers pairs each column with the one half a head away" for key in keys]
    if obstacles:
        raise Unsupported(*obstacles)


def float32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


def _default(rope: Rope, powers: Frequencies) -> tuple[Frequencies, float]:
    return tuple(float32(1 / power) for power in powers), 1.0


def _linear(rope: Rope, powers: Frequencies) -> tuple[Frequencies, float]:
    factor = float32(rope.parameters["factor"])
    return tuple(float32(frequency / factor) for frequency in _default(rope, powers)[0]), 1.0


def _llama3(rope: Rope, powers: Frequencies) -> tuple[Frequencies, float]:
    """Slows the pairs that turn less than `low` times in the original context, and keeps those above `high`."""
    low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
    frequencies = []
    for kept, slowed in zip(_default(rope, powers)[0], _linear(rope, powers)[0], strict=True):
        turns = rope.parameters["original_max_position_embeddings"] * kept / math.tau
        share = 0 if turns < low else 1 if turns > high else (turns - low) / (high - low)
        frequencies.append(float32(share * kept + (1 - share) * slowed))
    return tuple(frequencies), 1.0


def _yarn(rope: Rope, powers: Frequencies) -> tuple[Frequencies, float]:
    """As llama3, but blends by the pair's index, and makes up for the flatter attention with a factor."""
    given, pairs = rope.parameters, len(powers)
    context = given["original_max_position_embeddings"]
    factor = rope.max_positions / context if given["factor"] is None else given["factor"]

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (times * math.tau)) / math.log(given["rope_theta"])

    def gain(strength: float) -> float:
        return 1.0 if factor <= 1 else 1 + 0.1 * strength * math.log(factor)

    start, end = pair_that_turns(given.get("beta_fast") or 32), pair_that_turns(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * pairs - 1)
    frequencies = []
    for pair, power in enumerate(powers):
        share = min(max((pair - start) / (end - start or 0.001), 0), 1)
        frequencies.append(float32(share * float32(1 / float32(factor * power)) + (1 - share) * float32(1 / power)))
    scale = given.get("attention_factor")
    if scale is None:
        both = given.get("mscale") and given.get("mscale_all_dim")
        scale = gain(given["mscale"]) / gain(given["mscale_all_dim"]) if both else gain(1)
    return tuple(frequencies), scale


def _longrope(rope: Rope, powers: Frequencies) -> tuple[Frequencies, float]:
    """A factor for each pair: those for a short sequence."""
    given = rope.parameters
    context = given["original_max_position_embeddings"]
    factor = given.get("factor") or rope.max_positions / context
    scale = given.get("attention_factor")
    if scale is None:
        scale = 1.0 if factor <= 1 else math.sqrt(1 + math.log(factor) / math.log(context))
    pairs = zip(given["short_factor"], powers, strict=True)
    return tuple(float32(1 / float32(float32(slowing) * power)) for slowing, power in pairs), scale


def _proportional(rope: Rope, powers: Frequencies) -> tuple[Frequencies, float]:
    """The pairs and their frequencies are those of the whole head, but only the first of them turn."""
    turning = int(rope.parameters.get("partial_rotary_factor", 1) * len(powers))
    factor = float32(rope.parameters.get("factor", 1))
    return tuple(float32(it / factor) * (pair < turning) for pair, it in enumerate(_default(rope, powers)[0])), 1.0


_KINDS: dict[str, Callable[[Rope, Frequencies], tuple[Frequencies, float]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
