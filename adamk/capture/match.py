"""Covers every node that reaches the logits with a pattern, and lists what is left."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

from torch.fx import Node

from adamk.capture import patterns
from adamk.capture.attention import attention
from adamk.capture.experts import marked
from adamk.capture.latent import latent
from adamk.capture.recurrent import recurrent
from adamk.capture.rope import position_scale, rope
from adamk.capture.trace import Match, NearMiss, Trace, bare, mutates, name_of
from adamk.capture.view import is_plain, view_of

Pattern = Callable[[Trace, Node], Match | NearMiss | None]

PATTERNS: tuple[Pattern, ...] = (
    marked,
    attention,
    recurrent,
    latent,
    rope,
    position_scale,
    patterns.layer_norm,
    patterns.rms_norm,
    patterns.plain_rms_norm,
    patterns.embedding,
    patterns.linear,
    patterns.activation,
    patterns.clamped_swiglu,
    patterns.scale,
    patterns.learned_scale,
    patterns.elementwise,
)
"""The first that fits is taken, so a pattern comes before those of its parts."""


def match_all(trace: Trace) -> tuple[dict[Node, Match], list[str]]:
    """The ops by the node that gives their result, in the graph's order, and a clause on what is left, if anything is.

    If nothing is, the ops' inputs are keys too.
    """
    matches: dict[Node, Match] = {}
    # A write in place changes values that no edge leads to, and so can a node that hides a graph of its own.
    missing = {node: name_of(node) for node in trace.graph.nodes if mutates(node) or _hides_a_graph(node)}
    wanted = set()

    def want(node: Node) -> Node:
        view = view_of(node)
        wanted.add(view.root)
        if view.moves and not view.whole:
            if part := view.as_slice():
                matches[bare(node)] = Match("slice", (view.root,), attrs=part)
                return cast(Node, bare(node))
            missing.update({move: name_of(move) for move in view.moves})
        return view.root

    want(trace.logits)
    for node in reversed(trace.graph.nodes):
        if node not in wanted:
            continue
        plain = all(is_plain(it) for it in (node, *node.all_input_nodes) if trace.is_activation(it))
        found = next(filter(None, (pattern(trace, node) for pattern in PATTERNS if plain)), None)
        if isinstance(found, Match):
            matches[node] = replace(found, inputs=tuple(map(want, found.inputs)))
            continue
        # Go on past the node, so that one refusal names all that the model lacks.
        if node.op == "call_function":
            missing[node] = found.name if found else name_of(node)
        inputs = found.inputs if found else node.all_input_nodes
        wanted.update(view_of(it).root for it in inputs if trace.is_activation(bare(it)))
    ordered = ((node, missing[node]) for node in trace.graph.nodes if node in missing)
    obstacles = ["no op matches these parts of its decode step:" + _listing(trace, ordered)] if missing else []
    return {node: matches[node] for node in trace.graph.nodes if node in matches}, obstacles


def _hides_a_graph(node: Node) -> bool:
    return any(parent.op == "get_attr" for parent in node.all_input_nodes)


def _listing(trace: Trace, missing: Iterable[tuple[Node, str]]) -> str:
    """A line for each module, with the layers folded into one."""
    lines: dict[str, dict[str, None]] = {}
    for node, name in missing:
        path, cls = trace.owner(node)
        if (layer := trace.layer(node)) is not None:
            path = path.replace(f"{trace.layers_path}.{layer}", f"{trace.layers_path}.*", 1)
        if name not in ("cached", "getitem"):
            lines.setdefault(f"{path} ({cls})" if path else cls, {})[name] = None
    return "".join(f"\n  {module}: {', '.join(names)}" for module, names in lines.items()) or " its use of the cache"
