"""Proves a schedule free of deadlock and hazards, from the placements and offsets that code generation will use."""

from dataclasses import dataclass
from typing import ClassVar

from adamk.errors import CheckError
from adamk.graph import Graph
from adamk.graph.op import Invalid
from adamk.ir.schedule import Proven, Schedule, Schedules
from adamk.passes.check.cache_entries import check_cache
from adamk.passes.check.dataflow import check_dataflow
from adamk.passes.check.memory import check_memory
from adamk.spec import GpuSpec, Target


@dataclass(frozen=True)
class Check:
    name: ClassVar[str] = "check"
    needs: ClassVar[tuple[type, ...]] = (Schedules, Target)
    gives: ClassVar[type] = Proven

    def run(self, schedules: Schedules, target: Target) -> Proven:
        graph, winners = schedules.stages.graph, schedules.winners
        packing = {winner.schedule.batch for winner in winners if winner.schedule.packed_matrices}
        for kernels, batches in ((winners, target.step_rows), (schedules.plain, sorted(packing))):
            for batch in batches:
                contexts = [winner.schedule.context for winner in kernels if winner.schedule.batch == batch]
                if contexts != sorted(set(contexts)) or contexts[-1:] != [target.max_context]:
                    raise CheckError(
                        f"The ranges for batch {batch} end at {contexts}, and must rise to {target.max_context}."
                    )
        every = [*(it.schedule for it in (*winners, *schedules.plain)), *filter(None, [schedules.chain_schedule])]
        return Proven(schedules, sum(prove(schedule, graph, target.gpu) for schedule in every))


def prove(schedule: Schedule, graph: Graph, gpu: GpuSpec) -> int:
    """Returns the number of tasks that the proof covered."""
    try:
        check_memory(schedule, graph, gpu)
        tasks = check_dataflow(schedule)
        check_cache(schedule)
        return tasks
    except Invalid as flaw:
        raise CheckError(f"The schedule for batch {schedule.batch} is unsafe: {flaw}.") from None
