"""Whether more cards of the same kind would pass."""

from contextlib import suppress
from dataclasses import replace

from adamk.artifact.graph import Graph
from adamk.errors import InputError
from adamk.passes.fuse import fuse
from adamk.passes.plan.memory import memory_of
from adamk.passes.plan.trial import Trial
from adamk.passes.shard import shardings
from adamk.spec import GPU_COUNTS, SloSpec, Target


def more_cards(whole: Graph, slo: SloSpec, target: Target, fits: bool, ending: str) -> list[str]:
    """`fits` is whether it does on the cards that it has. `ending` follows any overrides."""
    graphs = {count: it.graph for count, it in shardings(whole).items() if count > target.gpu.count}
    targets = {count: replace(target, gpu=replace(target.gpu, count=count)) for count in graphs}
    holding = [count for count, graph in graphs.items() if memory_of(graph, targets[count]).fits]
    passing = next((count for count in holding if _passes(graphs[count], slo, targets[count])), None)
    sentences = []
    if not fits and holding and holding[0] != passing:
        sentences.append(f"It needs {holding[0]} of these cards to fit, but was not found to pass on them.")
    elif not fits and not holding:
        most = max(graphs, default=target.gpu.count)
        bound = "that adamk uses" if most == GPU_COUNTS[-1] else "that this model can be divided among"
        cards = "1 card" if most == 1 else f"{most} of these cards"
        sentences.append(f"It does not fit on {cards}, the most {bound}.")
    if passing:
        verb = "It needs" if not fits and passing == holding[0] else "It would pass on"
        sentences.append(f"{verb} {passing} of these cards: gpu.count={passing}{ending}")
    return sentences


def _passes(graph: Graph, slo: SloSpec, target: Target) -> bool:
    with suppress(InputError):
        return Trial(fuse(graph), slo).passes_when_searched(target)
    return False
