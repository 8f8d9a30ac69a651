"""`adamk trace`: the real timeline of one decode step."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from adamk.artifact.artifact import Artifact
from adamk.cli.options import add_artifact_options, open_named, path, whole_number
from adamk.cli.terminal import report
from adamk.cli.terminal.output import Destination, print_json, print_note, stdout
from adamk.errors import InputError
from adamk.graph.sharding import require_one_card
from adamk.view.schedules import Schedule, read_schedules
from adamk.view.trace import PhaseTimes, Trace, encode_trace, phase_times
from adamk.view.wording import milliseconds, short

_COARSE_TICK_NS = 100


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    parser.add_argument("--out", type=path, required=True, metavar="FILE", help="the trace, as JSON for Perfetto")
    parser.add_argument("--batch", type=whole_number(1), metavar="N", help="rows (default: the largest batch size)")
    parser.add_argument("--context", type=whole_number(1), metavar="N", help="tokens in each row (default: the most)")
    parser.add_argument(
        "--weights", default="random", metavar="DIR|random", help="a checkpoint folder (default: seeded random weights)"
    )
    parser.add_argument("--device", default="cuda", metavar="cuda[:N]", help="the GPU (default: cuda)")


def execute(args: Namespace) -> None:
    artifact = open_named(args.artifact, args)
    require_one_card(artifact.gpu, "adamk trace")
    rows = args.batch or artifact.largest_batch
    context = args.context or artifact.max_context
    digest, schedule = _schedule_that_runs(artifact, rows, context)
    destination = Destination(args.out, "--out")
    destination.check(artifact)

    from adamk.view.recording import record

    samples = record(artifact, digest, schedule, rows, context, args.weights, args.device)
    trace = samples[len(samples) // 2]
    destination.write(encode_trace(trace))
    phases, tick_ns = phase_times(trace, schedule), trace.tick_ns
    if tick_ns > _COARSE_TICK_NS:
        print_note(f"This GPU's timer moves in ticks of about {tick_ns:,} ns, so shorter times show as 0 or a tick.")
    if args.json:
        variant = {"batch": schedule.batch, "context": schedule.context}
        named = [{"step" if key == "phase" else key: it for key, it in asdict(each).items()} for each in phases]
        print_json(
            {"path": str(args.out.absolute()), "gpu": trace.subject.gpu, "batch": rows, "context": context}
            | {"variant": variant, "step_ms": trace.duration_ns / 1e6, "tick_ns": tick_ns}
            | {"samples_ms": [sample.duration_ns / 1e6 for sample in samples], "steps": named}
        )
    else:
        _print_summary(args, artifact, schedule, samples, phases)


def _schedule_that_runs(artifact: Artifact, rows: int, context: int) -> tuple[str, Schedule]:
    if not all(kernel.trace_marks for kernel in artifact.kernels):
        raise InputError(
            f"{artifact.name} was built without tracing. Add +pipeline=traced to the command that built it, or in a "
            f"pipeline of your own give Codegen `trace: true`:\n  {_traced_command(artifact)}"
        )
    largest = max(kernel.batch for kernel in artifact.kernels)
    for option, asked, most in (("--batch", rows, largest), ("--context", context, artifact.max_context)):
        if asked > most:
            raise InputError(f"{option} is {asked}, but {artifact.name} was built for at most {most}.")
    for digest, schedule in read_schedules(artifact).items():
        if schedule.batch >= rows and schedule.context >= context:
            return digest, schedule
    raise InputError(f"{artifact.path} has no schedule to name the phases by. Build it again with +pipeline=traced.")


def _traced_command(artifact: Artifact) -> str:
    """With all that shapes the schedule, so that the trace is of this one."""
    from adamk.config import gpu_presets
    from adamk.runtime.rebuild import rebuild_command

    gpu, search = artifact.gpu, artifact.record.deployment.search
    preset = gpu_presets().get(gpu.name)
    words = [f"gpu.{key}={value}" for key, value in asdict(gpu).items() if preset and value != getattr(preset, key)]
    words += [f"search.pin.{name}={value}" for name, value in search.pin.items()]
    words += ["search.record=RECORD.yaml"] * (search.record is not None)
    command = shlex.split(rebuild_command(artifact, gpu.name if preset else "CARD.yaml"), comments=True)
    return shlex.join([*command, *words, "+pipeline=traced", *["--allow-miss"] * bool(artifact.plan.advice)])


def _print_summary(
    args: Namespace, artifact: Artifact, schedule: Schedule, samples: list[Trace], phases: list[PhaseTimes]
) -> None:
    subject = samples[0].subject
    quickest, median, slowest = (milliseconds(samples[i].duration_ns / 1e6) for i in (0, len(samples) // 2, -1))
    report.heading(f"Traced {artifact.name} at batch {subject.rows} and context {subject.context} on {subject.gpu}")
    report.field("variant", f"batch {schedule.batch}, for contexts up to {schedule.context}")
    report.field("a token", f"{median} measured, the median of {len(samples)} ({quickest} to {slowest})")
    stdout.print()
    stdout.print("Measured us over SMs and layers: median (10th-90th percentile)")
    rows = ((short(s.phase), str(s.wait), str(s.work), str(s.finish), f"{s.share:.1%}") for s in phases)
    report.table(("phase", "wait", "work", "finish", "time"), rows, left=1)
    file = report.short_path(args.out.absolute())
    stdout.print()
    command = f"adamk inspect {report.short_path(artifact.path)} --html page.html --trace {file}"
    report.command(f"open {file} in Perfetto, or see it beside the prediction", command)
