"""`adamk bench --plugins`: a step over other engines' KV layouts, beside the built-in engine's."""

from argparse import Namespace
from functools import partial

from adamk.artifact.artifact import Artifact
from adamk.bench.modes import default_context, deployment_for
from adamk.bench.plugins import MAX_OVERHEAD, PluginRow, plugin_rows
from adamk.bench.prepare import prepare
from adamk.bench.results import measure_each
from adamk.bench.suite import select
from adamk.cli.measure.bench import given
from adamk.cli.measure.tables import MET, named_artifact, print_table, reporting
from adamk.cli.terminal.output import printable, stdout
from adamk.errors import CheckError, InputError
from adamk.measure.local import build_in_cache

_OTHERS = ("ablation", "serve", "paper", "registry", "gigabytes", "tls", "streams", "seconds", "peer")


def execute(args: Namespace) -> None:
    if others := given(args, *_OTHERS):
        raise InputError(f"--plugins and --{others[0]} belong to different benchmarks. Give one of them.")
    named = named_artifact(args)
    weights = args.weights if named or args.weights is not None else "random"
    rows: list[PluginRow] = []
    cells = partial(_cells, on_gpu=args.device != "cpu")
    with reporting(args, "plugins", rows, cells, _print_table) as (device, progress, finished):

        def measure(artifact: Artifact, context: int) -> None:
            for row in plugin_rows(artifact, weights, context, device):
                finished(row)

        if args.suite:
            cases = select(args.rows, for_plugins=True)
            built = prepare([deployment_for(c.overrides, c.context, device) for c in cases], device, False, progress)
            measure_each([(case.name, case.context) for case in cases], built, measure, progress.note)
        else:
            artifact = named or build_in_cache(deployment_for(args.words, args.context, device), progress)
            measure(artifact, args.context or default_context(artifact.max_context))
    if wrong := [f"{row.model}, {row.layout}: the logits are {row.error:.3g} off." for row in rows if not row.right]:
        raise CheckError("\n".join(wrong))


def _cells(row: PluginRow, on_gpu: bool) -> dict[str, str]:
    return {
        "model": printable(row.model),
        "layout": row.layout,
        "batch": str(row.batch),
        "context": str(row.context),
        "built-in ms": f"{row.builtin_ms:.3f}",
        "kernel ms": f"{row.kernel_ms:.3f}",
        "step ms": f"{row.step_ms:.3f}",
        "slower by": f"{row.overhead:+.1%}",
        "error": f"{row.error:.4f}",
        "met": MET[row.met] if on_gpu else "",
    }


def _print_table(gpu: str, rows: list[PluginRow]) -> None:
    print_table(f"Measured on {gpu}", [_cells(row, gpu != "cpu") for row in rows], ("model", "layout"))
    if gpu != "cpu":
        stdout.print(f"In a layout that adamk serves, a step must be within {MAX_OVERHEAD:.0%}.", style="dim")
