"""What a plan says of the plugins: which engines take the deployment, and what it needs of the card inside one."""

from dataclasses import replace
from math import prod

from adamk.artifact.engines import ENGINE_BYTES, declined_features, engines_of, short_window
from adamk.artifact.plan import Plan
from adamk.checkpoint import Checkpoint
from adamk.graph import PACKED_COPY, Graph
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.cost import cache_bytes, seat_bytes
from adamk.graph.quantised import own_copies
from adamk.spec import ModelSpec, Target


def with_plugins(plan: Plan, graph: Graph, checkpoint: Checkpoint, model: ModelSpec, target: Target) -> Plan:
    if declined := declined_features(graph, checkpoint.config, model, target.max_context):
        return replace(plan, plugins_decline=declined)
    memory = plan.memory
    held = (1, target.cache_tokens) if target.cache_tokens else (target.batch_sizes[-1], target.max_context)
    cache = max(memory.cache_bytes, cache_bytes(graph, *held, target.page_tokens))  # No layer holds only its window.
    needed = memory.weight_bytes + _originals_bytes(plan, graph, checkpoint) + cache + memory.working_bytes
    # An engine keeps one copy of a state. But its KV blocks are as large, so a sequence's last can waste as much again.
    needed += target.batch_sizes[-1] * seat_bytes(graph)
    needed += memory.packed_bytes * (target.packing == "lossless")
    causes = ["weights that a plugin must load a second time"] * bool(memory.plugin_bytes)
    causes += ["windowed layers that must keep every token under a plugin"] * (cache > memory.cache_bytes)
    if causes and needed > memory.available_bytes:
        reason = f"{' and '.join(causes)}, and would then need {needed / 2**30:.1f} GiB"
        return replace(plan, plugins_decline=(reason,), engine_bytes=needed)
    windowed = short_window(graph, target.max_context)
    engines = [engine for engine in engines_of(checkpoint.config) if not (windowed and engine == "trtllm")]
    plan = replace(plan, plugins_decline=(), plugin_engines=tuple(engines), engine_bytes=needed)
    if target.packing == "lossless" or not memory.packed_bytes:
        return plan
    has_room = needed + memory.packed_bytes + ENGINE_BYTES <= memory.available_bytes
    return replace(plan, engine_packed_bytes=memory.packed_bytes * has_room)


def _originals_bytes(plan: Plan, graph: Graph, checkpoint: Checkpoint) -> int:
    """The engine's own tensors, of which the plugin has a second copy. It loads them as the checkpoint has them."""
    if checkpoint.scheme:
        return plan.memory.plugin_bytes
    shapes = graph.tensors()
    return sum(prod(shapes[name]) for name in own_copies(graph) if not name.endswith(PACKED_COPY)) * ELEMENT_BYTES
