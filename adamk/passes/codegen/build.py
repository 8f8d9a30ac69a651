"""Generates and compiles a kernel for each batch size."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import ClassVar

from adamk.artifact.kernel import KernelInfo
from adamk.graph import Graph
from adamk.ir.schedule import Kernels, Proven, Schedule
from adamk.passes.codegen.nvrtc import compile_cubin, nvrtc_version
from adamk.passes.codegen.program import ENTRY, Program, can_lend, generate
from adamk.spec import Target

MOST_COMPILERS = 4
"""At once. Each takes a few hundred megabytes."""
_ATTEMPTS = (
    (False, False, False),
    (True, False, False),
    (True, True, False),
    (False, True, False),
    (False, True, True),
    (False, False, True),
)
"""Lent registers, lean source, and a thrifty assembler.

The solver only estimates registers, so a kernel that spills tries the next."""


@dataclass(frozen=True)
class Codegen:
    name: ClassVar[str] = "codegen"
    needs: ClassVar[tuple[type, ...]] = (Proven, Target)
    gives: ClassVar[type] = Kernels

    trace: bool = False
    """Whether the kernel records when each SM reaches each phase."""

    def run(self, proven: Proven, target: Target) -> Kernels:
        def build(job: tuple[int, bool]) -> Built:
            batch, plain = job
            winners = proven.schedules.plain if plain else proven.schedules.winners
            schedules = [winner.schedule for winner in winners if winner.schedule.batch == batch]
            built = compile_kernel(proven.schedules.stages.graph, schedules, target, self.trace)
            renamed = replace(built.info, cubin=f"kernels/batch{batch}-plain.cubin")
            return replace(built, info=renamed) if plain else built

        jobs = [(batch, False) for batch in target.step_rows]
        jobs += dict.fromkeys((winner.schedule.batch, True) for winner in proven.schedules.plain)
        with ThreadPoolExecutor(MOST_COMPILERS) as pool:  # NVRTC releases the GIL
            chain, graph = proven.schedules.chain_schedule, proven.schedules.stages.graph
            chained = chain and pool.submit(compile_kernel, graph, [chain], target, self.trace)
            kernels = list(pool.map(build, jobs))
        infos, count = tuple(built.info for built in kernels), len(target.step_rows)
        kernels += [chained.result()] if chained else []
        sources = {f"source/{PurePosixPath(built.info.cubin).stem}.cu": built.program.source for built in kernels}
        sources |= {f"source/{name}": text for built in kernels for name, text in built.program.headers.items()}
        cubins = {built.info.cubin: built.cubin for built in kernels}
        chain_info = kernels[-1].info if chained else None
        return Kernels(infos[:count], cubins, sources, nvrtc_version(), infos[count:], chain_info)


@dataclass(frozen=True)
class Built:
    info: KernelInfo
    cubin: bytes
    program: Program
    local_bytes: int
    """Each thread's stack frame, spilled registers included."""


def compile_kernel(graph: Graph, schedules: Sequence[Schedule], target: Target, trace: bool = False) -> Built:
    """`schedules` are one batch size's, in order of context."""
    attempts = []
    for lends, lean, thrifty in _ATTEMPTS:
        if lends and not can_lend(schedules, target):
            continue
        program = generate(graph, schedules, target, trace, lean, lends)
        compiled = compile_cubin(program.source, program.headers, program.arch, thrifty)
        info = describe(schedules, program, target, compiled.registers)
        attempts.append(Built(info, compiled.cubin, program, compiled.local_bytes))
        if not compiled.local_bytes:
            break
    return min(attempts, key=lambda built: built.local_bytes)


def describe(schedules: Sequence[Schedule], program: Program, target: Target, registers: int) -> KernelInfo:
    batch = schedules[0].batch
    return KernelInfo(
        batch=batch,
        max_context=target.max_context,
        page_tokens=target.page_tokens,
        code_path=target.gpu.code_path,
        cubin=f"kernels/batch{batch}.cubin",
        entry=ENTRY,
        blocks=schedules[0].sms,
        threads=program.threads,
        smem_bytes=max(schedule.smem_bytes for schedule in schedules),
        registers=registers,
        scratch_bytes=program.scratch_bytes,
        arguments=program.arguments,
        pointers=program.pointers,
        waits=program.waits,
        trace_marks=program.trace_marks,
        choices_offset=program.choices_offset,
        taps=target.taps,
    )
