"""What the search and each of the kernel's ideas are worth: one deployment, with one of them taken away at a time."""

from collections.abc import Mapping
from dataclasses import replace

from adamk.errors import InputError
from adamk.spec import Deployment, SearchSpec

ARMS: Mapping[str, Mapping[str, int]] = {
    "searched": {},
    "fixed default": {
        "page_bytes": 16384,
        "in_flight": 3,
        "loader_warps": 1,
        "prefetch_pages": 0,
        "tile_rows": 8,
        "attention_splits": 4,
        "attention_heads": 1,
    },
    "no run-ahead": {"run_ahead": 0},
    "no page reuse": {"page_reuse": 0},
    "no fine hand-overs": {"counted": 1},
    "no direct gathers": {"direct": 0},
}
"""The pins of each."""


def arms_of(deployment: Deployment) -> dict[str, Deployment]:
    """The operator's own pins hold in every arm, unless the arm has another value for them."""
    if deployment.search.record:
        raise InputError("--ablation compares searches, and search.record would replace them all. Leave it out.")
    return {
        name: replace(deployment, search=SearchSpec({**deployment.search.pin, **pin})) for name, pin in ARMS.items()
    }
