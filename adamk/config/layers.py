"""Merges the layers into one tree. Later layers win, and nothing of a replaced model or card lingers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce

from adamk.config.compose import Layer
from adamk.config.nodes import Node, merge


def flatten(layers: Sequence[Layer]) -> Node:
    chosen = reduce(_overlay, [layer.values for layer in layers if layer.chosen], Node({}, layers[-1].values.origin))
    written: list[Node] = []
    for layer in layers:
        if layer.chosen:
            continue
        for choice in layer.choices:
            stale = _superseded(choice.group, chosen if choice.document else None, written)
            written = [_drop(values, choice.group, stale) for values in written]
        written.append(layer.values)
    return reduce(_overlay, written, chosen)


def describes_card(values: Node) -> bool:
    """Whether `gpu` stands for a card of its own, rather than changing a few figures of another."""
    return bool(values.get("gpu", "compute_capability") and values.get("gpu", "sms"))


def _superseded(group: str, chosen: Node | None, written: Sequence[Node]) -> set[str]:
    """Which of the keys written so far give way when a later file, or the command line, chooses `group`.

    Hydra would keep them all, so that `model=llama13b` would silently build the file's `model.source`.
    """
    keys = {name for values in written for name in _section(values, group)}
    if chosen is None:
        return keys
    if group == "model":
        whole = any(v.get("model", "source") or v.get("model", "architecture", "model_type") for v in written)
        return keys - {"dtype", "quantization", "head_quantization"} if whole else set()
    if group == "gpu":
        return keys - {"code_path", "count"} if any(map(describes_card, written)) else set()
    return set(_section(chosen, group))


def _section(values: Node, group: str) -> Mapping[str, Node]:
    node = values.get(group)
    return node.entries if node else {}


def _drop(values: Node, group: str, names: set[str]) -> Node:
    node = values.get(group)
    return values.set((group,), node.without(*names)) if node else values


def _overlay(base: Node, over: Node) -> Node:
    if over.get("model", "source") and base.get("model", "source"):
        base = _drop(base, "model", {"revision"})
    if over.get("model", "source") or over.get("model", "architecture", "model_type"):
        # A checkpoint's own config.json wins over a preset's.
        base = _drop(base, "model", {"architecture"})
    known, changes = base.get("model", "architecture"), over.get("model", "architecture")
    if known and changes:
        _refuse_typos(known, changes)
    merged = merge(base, over)
    # A section is reported at the last place that wrote to it.
    for name, node in over.entries.items():
        merged = merged.set((name,), replace(merged.entries[name], origin=node.origin))
    return merged


def _refuse_typos(known: Node, changes: Node) -> None:
    """config.json has no fixed set of keys, so a new one is let in unless it is all but one that is there."""
    for name, node in changes.entries.items():
        if name not in known.entries and (near := get_close_matches(name, known.entries, n=1, cutoff=0.9)):
            raise node.origin.error(f"model.architecture has no key {name!r}. Did you mean {near[0]}?")
