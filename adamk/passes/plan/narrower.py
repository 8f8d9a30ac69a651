"""Whether 4-bit weights, and then an 8-bit head, would pass."""

from collections.abc import Iterator

from adamk.artifact.cost import step_bytes
from adamk.artifact.graph import Graph
from adamk.artifact.quantised import HEAD, linears, unquantised, with_formats
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.requested import FORMATS
from adamk.passes.fuse import fuse
from adamk.passes.plan.latency import latency_of
from adamk.passes.plan.memory import GIB, memory_of
from adamk.passes.plan.trial import Trial
from adamk.passes.shard import shardings
from adamk.spec import SloSpec, Target

_COST = "Rounding costs accuracy, which `adamk verify` measures."


def narrower_weights(whole: Graph, slo: SloSpec, checkpoint: Checkpoint, target: Target, ending: str) -> list[str]:
    """One sentence, or none where nothing is left to narrow. `ending` follows any overrides."""
    options = [
        (subject, overrides, sharding.graph)
        for subject, overrides, graph in _options(whole, checkpoint)
        if (sharding := shardings(graph).get(target.gpu.count))
    ]
    for subject, overrides, graph in options:
        if Trial(fuse(graph), slo).passes_when_searched(target):
            if not overrides:
                return [f"{subject} would pass."]
            return [f"{_COST} {subject} would pass: {overrides}{ending}"]
    if not options:
        return []
    subject, _, graph = min(options, key=lambda option: step_bytes(option[2], 1, 0))
    memory, latency = memory_of(graph, target), latency_of(graph, target, slo, 0, False)
    obstacles = ["memory"] * (not memory.fits) + [f"slo.{key}" for key in latency.ruled_out]
    outcome = f"{' and '.join(obstacles)} would still rule it out" if obstacles else "that was not found to pass"
    each = " on each card" * (target.gpu.count > 1)
    return [
        f"{subject} would need {memory.needed_bytes / GIB:.1f} GiB{each} and have a limit of "
        f"{latency.tpot.limit_ms:.3g} ms a token, but {outcome}."
    ]


def _options(graph: Graph, checkpoint: Checkpoint) -> Iterator[tuple[str, str, Graph]]:
    """What to call each, the overrides that give it, and its graph. The least loss comes first."""
    formats = {name: form for name, weight, layer in linears(graph) if (form := weight.format_in(layer or 0))}
    layers = [name for name, _, layer in linears(graph) if layer is not None]
    narrow = with_formats(unquantised(graph), formats | dict.fromkeys(layers, FORMATS["w4a16"]))
    stored = checkpoint.scheme and formats  # Such weights are not quantised a second time.
    head, small_head = "model.head_quantization=w8a16", {HEAD: FORMATS["w8a16"]}
    if not stored and step_bytes(narrow, 1, 0) < step_bytes(graph, 1, 0):
        drop = " model.quantization_rules=null" * bool(checkpoint.asked.quantization_rules)
        overrides = f"model.quantization=w4a16{drop}"
        yield "4-bit weights", overrides, narrow
        if HEAD not in formats:
            yield "4-bit weights with an 8-bit head", f"{overrides} {head}", with_formats(narrow, small_head)
    elif HEAD not in formats:
        yield "An 8-bit head", head, with_formats(graph, small_head)
    if stored and not any(form.bits == 4 for form in formats.values()):
        yield "A checkpoint with 4-bit weights", "", narrow
