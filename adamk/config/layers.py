"""Merges the layers into one tree, and resolves its references. Nothing of a replaced model or card lingers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce
from typing import Any, cast

from adamk.config.compose import Choice, Layer
from adamk.config.nodes import Node, merge

_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{(?:(\w[\w.-]*)\})?")
"""An unescaped `${`. Its group is empty unless a plain key follows, as for a resolver or a nested reference."""


def flatten(layers: Sequence[Layer]) -> Node:
    chosen = reduce(_overlay, [layer.values for layer in layers if layer.chosen], Node({}, layers[-1].values.origin))
    written: list[Node] = []
    for layer in (layer for layer in layers if not layer.chosen):
        for choice in layer.choices:
            stale = _superseded(choice, chosen, written)
            written = [_drop(values, choice.group, stale) for values in written]
        written.append(layer.values)
    return reduce(_overlay, written, chosen)


def describes_card(values: Node) -> bool:
    """Whether `gpu` stands for a card of its own, rather than changing a few figures of another."""
    return bool(values.get("gpu", "compute_capability") and values.get("gpu", "sms"))


def _describes_model(values: Node) -> bool:
    return bool(values.get("model", "source") or values.get("model", "architecture", "model_type"))


def _superseded(choice: Choice, chosen: Node, written: Sequence[Node]) -> set[str]:
    """Which of the keys written so far give way when a later file, or the command line, makes a choice.

    Hydra would keep them all, so that `model=llama13b` would silently build the file's `model.source`.
    """
    keys = {name for values in written for name in _keys(values, choice.group)}
    if not choice.entries:
        return keys
    if choice.group == "model":
        kept = {"dtype", "quantization", "head_quantization", "cache_quantization", "packing"}
        return keys - kept if any(map(_describes_model, written)) else set()
    if choice.group == "gpu":
        return keys - {"code_path", "count"} if any(map(describes_card, written)) else set()
    return _keys(chosen, choice.group)


def _keys(values: Node, group: str) -> set[str]:
    return set(node.entries) if (node := values.get(group)) else set()


def _drop(values: Node, group: str, names: set[str]) -> Node:
    return values.set((group,), node.without(*names)) if (node := values.get(group)) else values


def _overlay(base: Node, over: Node) -> Node:
    if over.get("model", "source") and base.get("model", "source"):
        base = _drop(base, "model", {"revision"})
    if _describes_model(over):
        # A checkpoint's own config.json wins over a preset's.
        base = _drop(base, "model", {"architecture"})
    if (known := base.get("model", "architecture")) and (changes := over.get("model", "architecture")):
        # config.json has no fixed set of keys, so a new one is let in unless it is all but one that is there.
        for name, node in changes.entries.items():
            if name not in known.entries and (near := get_close_matches(name, known.entries, n=1, cutoff=0.9)):
                raise node.origin.error(f"model.architecture has no key {name!r}. Did you mean {near[0]}?")
    return merge(base, over)


def resolve(tree: Node) -> Node:
    """Replaces each `${key}` with that key's text, and refuses references that reach outside the deployment."""
    references = {key: node for key, node in tree.leaves() if node.value == "???" or "${" in str(node.value)}
    if not references:
        return tree
    for key, node in references.items():
        if node.value == "???":
            raise node.origin.error(f"{'.'.join(key)} is still ???. Give it a value.")
        if not all(_REFERENCE.findall(str(node.value))):
            raise node.origin.error(
                f"{'.'.join(key)} is {node.value!r}, but ${{...}} may only name another key, as in ${{gpu.name}}: "
                "a build must not depend on the environment or the clock. Pass the value as an override instead, "
                "or write \\${ for those two characters."
            )

    from omegaconf import OmegaConf, errors  # Here, since it is slow to import and few deployments need it.

    config = OmegaConf.create(cast(dict[str, Any], tree.plain()))
    for key, node in references.items():
        try:
            value: Any = config
            for part in key:
                value = value[int(part) if OmegaConf.is_list(value) else part]
        except (errors.OmegaConfBaseException, RecursionError) as error:
            cause = str(error).splitlines()[0]
            raise node.origin.error(f"cannot resolve {'.'.join(key)}, {node.value!r}: {cause}.") from None
        # OmegaConf would write the word None, or a whole section, into the text.
        targets = [tree.get(*name.split(".")) for name in _REFERENCE.findall(str(node.value))]
        if not all(target and isinstance(target.value, str) for target in targets):
            raise node.origin.error(f"{'.'.join(key)} is {node.value!r}, which must name a key that has one value.")
        tree = tree.set(key, replace(node, value=value))
    return tree
