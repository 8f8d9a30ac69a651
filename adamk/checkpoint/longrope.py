"""Longrope has two sets of factors, and an artifact has one.

transformers changes from the short set to the long one when a sequence outgrows the original context, and then works
the whole cache out again. A cache that rows share and that only grows needs one set from the first token on.
"""

from typing import Any


def settle_longrope(config: Any, max_context: int) -> None:
    """Gives both sets in a transformers config the factors that a sequence of `max_context` tokens has."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            original = getattr(config, "original_max_position_embeddings", None)
            original = original or rope.get("original_max_position_embeddings") or config.max_position_embeddings
            rope["original_max_position_embeddings"] = original
            chosen = rope.get("long_factor" if max_context > original else "short_factor")
            rope["short_factor"] = rope["long_factor"] = chosen
