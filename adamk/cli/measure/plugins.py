"""`adamk bench --plugins`: a step over other engines' KV layouts, beside the built-in engine's."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

from adamk.cli.measure.tables import named_artifact, open_device, print_line, print_table
from adamk.cli.terminal.output import print_json, print_note, printable, stdout
from adamk.errors import CheckError, InputError

if TYPE_CHECKING:
    import torch

    from adamk.artifact.artifact import Artifact
    from adamk.bench.plugins import PluginRow


def add_plugin_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--plugins", action="store_true", help="time a step over TensorRT-LLM's and vLLM's KV layouts, without them"
    )


def execute_plugins(args: Namespace) -> None:
    from adamk.bench.results import Failures

    if other := next((flag for flag in ("ablation", "serve", "paper") if getattr(args, flag, False)), None):
        raise InputError(f"--plugins and --{other} are different benchmarks. Give one of them.")
    named = named_artifact(args)

    from adamk.bench.plugins import MAX_OVERHEAD, plugin_rows

    device, gpu = open_device(args.device)
    on_gpu = device.type == "cuda"
    weights = args.weights if named or args.weights is not None else "random"
    rows: list[PluginRow] = []
    failures = Failures(print_note)
    try:
        for name, artifact, context in _jobs(args, named, device):
            with failures.of(name) if args.suite else nullcontext():
                if isinstance(artifact, Exception):
                    raise artifact
                for row in plugin_rows(artifact, weights, context, device):
                    rows.append(row)
                    print_line(_cells(row, on_gpu))
        failures.raise_first()
    finally:
        if args.json:
            print_json({"gpu": gpu, "megakernel": on_gpu, "plugins": [row.to_json() for row in rows]})
        elif rows:
            print_table(f"Measured on {gpu}", [_cells(row, on_gpu) for row in rows], ("model", "layout"))
            if on_gpu:
                stdout.print(f"In a layout that adamk serves, a step must be within {MAX_OVERHEAD:.0%}.", style="dim")
    if wrong := [f"{row.model}, {row.layout}: the logits are {row.error:.3g} off." for row in rows if not row.right]:
        raise CheckError("\n".join(wrong))


def _jobs(
    args: Namespace, named: Artifact | None, device: torch.device
) -> Iterator[tuple[str, Artifact | Exception, int]]:
    from adamk.bench.modes import DEFAULT_CONTEXT
    from adamk.bench.prepare import prepare
    from adamk.bench.suite import select
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.measure.local import build_in_cache, local_deployment

    if not args.suite:
        if named is None:
            deployment = local_deployment(args.words, args.context or DEFAULT_CONTEXT, device, exact=bool(args.context))
            with ProgressDisplay() as progress:
                named = build_in_cache(deployment, progress)
        yield named.name, named, args.context or min(DEFAULT_CONTEXT, named.max_context)
        return
    cases = select(args.rows, for_plugins=True)
    with ProgressDisplay() as progress:
        built = prepare([local_deployment(c.overrides, c.context, device) for c in cases], device, False, progress)
    for case, artifact in zip(cases, built, strict=True):
        yield case.name, artifact, case.context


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
        "met": {None: "", True: "yes", False: "NO"}[row.met] if on_gpu else "",
    }
