"""`adamk inspect`."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import ADAPTER
from adamk.artifact.plan import Variant
from adamk.checkpoint.heads import head_of
from adamk.cli.host.engines import serve_commands
from adamk.cli.options import add_artifact_options, open_named, path
from adamk.cli.terminal import report
from adamk.cli.terminal.output import Destination, print_json, printable, stderr, stdout
from adamk.errors import InputError
from adamk.graph.heads import OFFSETS
from adamk.store.places import remembered_weights
from adamk.view import wording
from adamk.view.trace import read_trace
from adamk.view.wording import size


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    parser.add_argument("--html", type=path, metavar="FILE", help="write a self-contained page of figures instead")
    parser.add_argument(
        "--trace",
        type=path,
        action="append",
        default=[],
        metavar="FILE",
        help="with --html: show a timeline from `adamk trace` beside the prediction; once for each variant",
    )


def execute(args: Namespace) -> None:
    if args.trace and not args.html:
        raise InputError("--trace needs --html FILE: a trace is shown on the page.")
    artifact = open_named(args.artifact, args)
    if args.html:
        _write_page(artifact, args.html, args.trace)
    if args.json:
        print_json(_describe(artifact) | ({"html": str(args.html.absolute())} if args.html else {}))
    elif not args.html:
        _print_text(artifact)


def _write_page(artifact: Artifact, file: Path, traces: list[Path]) -> None:
    from adamk.view.page import render_page

    destination = Destination(file, "--html")
    destination.check(artifact, *traces)
    page = render_page(artifact, [read_trace(trace, artifact) for trace in traces])
    destination.write(page)
    stderr.print(printable(f"Wrote {file} ({size(len(page))}). Open it in a browser."), soft_wrap=True)


def _print_text(artifact: Artifact) -> None:
    report.heading(report.title(artifact.record.deployment))
    report.print_identity(artifact)
    report.print_plan(artifact.plan)
    _print_contents(artifact)
    _print_host(artifact)
    report.section("In another engine")
    report.print_engine_commands(artifact)
    for variant in artifact.plan.variants:
        _print_choices(variant, artifact)
    report.section("Files, each checked against its digest")
    files = artifact.folder.blobs.items()
    report.table(("path", "size"), ((name, size(blob.size)) for name, blob in sorted(files)), left=1)


def _describe(artifact: Artifact) -> dict[str, Any]:
    return {
        "digest": artifact.digest,
        "path": str(artifact.path),
        "format_version": artifact.folder.format_version,
        **asdict(artifact.record),
        "plan": artifact.plan.to_json(),
        "serve_commands": serve_commands(artifact),
        "weight_files": {name: asdict(file) for name, file in artifact.weight_files.items()},
        "files": {name: asdict(blob) for name, blob in artifact.folder.blobs.items()},
    }


def _print_contents(artifact: Artifact) -> None:
    report.section("Inside")
    graph, tools = artifact.graph, artifact.record.tools
    for index, block in enumerate(graph.blocks):
        ops = ", ".join(f"{count} {kind}" for kind, count in Counter(op.kind for op in block).items())
        report.field("" if index else "graph", f"{graph.layer_blocks.count(index)} layers of {ops}")
    for kernel in artifact.engine_kernels:
        traced = ", traced" if kernel.trace_marks else ""
        report.field(
            "kernel",
            f"batch {kernel.batch}: {kernel.blocks} blocks of {kernel.threads} threads, {kernel.registers} registers, "
            f"{size(kernel.smem_bytes)} shared memory, {kernel.code_path} loads{traced}"
            + ", takes trees"
            * kernel.takes_trees,
        )
    report.field("", "kernel_digest:", artifact.kernel_digest)
    report.field("KV cache", f"up to {artifact.max_context} tokens a row, in pages of {artifact.page_tokens}")
    report.field("weights", *_weights(artifact))
    if (speculation := artifact.record.deployment.speculation).draft != "none":
        model = _draft_model(artifact.draft) if artifact.draft else ""
        count = f"{speculation.tokens} tokens a round" if speculation.tokens else "as many tokens as pay"
        report.field("draft", f"{speculation.draft}{model}; {count}")
    for name, source in artifact.catalogues.items():
        report.field("items", f"the catalogue {name}, from", source)
    limits = {name: value for name, value in asdict(artifact.slo).items() if name.endswith("_ms") and value is not None}
    if limits:
        report.field("SLO", f"{report.settings(limits)}, at percentile {artifact.slo.percentile:g}")
    outside = (f"{target} {version or '(no version)'}" for target, version in tools.passes.items())
    report.field("built by", ", ".join((f"adamk {tools.adamk}", f"NVRTC {tools.nvrtc}", *outside)))


def _draft_model(draft: Artifact) -> str:
    if not (head := head_of(draft.model_config)):
        return f", of {draft.plan.model.parameters:,} parameters"
    parameters = sum(prod(shape) for name, shape in head.tensors(draft.graph).items() if name != OFFSETS)
    return f", {head.label} of {parameters:,} parameters, on the inputs of layers {', '.join(map(str, head.taps))}"


def _weights(artifact: Artifact) -> list[str]:
    files = artifact.weight_files.values()
    total = size(sum(file.size for file in files))
    hashed = f"{total} in {len(files)} file{'s' * (len(files) > 1)}, known by hash" if files else "no hashes recorded"
    lines = [f"{'bundled' if artifact.bundles_weights else 'not included'}; {hashed}"]
    if artifact.adapter_files:
        lines.append(f"merged on loading with the adapter in {ADAPTER}/, which is included")
    if folder := remembered_weights(artifact.digest):
        lines.append(f"on this machine at {folder}")
    if artifact.hub_id:
        lines.append(f"on the hub as {artifact.hub_id}" + (f" at {artifact.revision}" if artifact.revision else ""))
    return lines


def _print_host(artifact: Artifact) -> None:
    report.section("A host needs")
    host = artifact.record.host
    card = f"{host.arch} with {host.sms} SMs and {size(host.smem_bytes)} of shared memory a block"
    report.field("GPU", card if host.gpus == 1 else f"{host.gpus} x {card}, and peer access between them")
    report.field("memory", f"{size(host.memory_bytes)} on {'the' if host.gpus == 1 else 'each'} GPU")
    report.field("driver", f"for CUDA {host.cuda}" + (f": {host.driver} or later" if host.driver else ""))


def _print_choices(variant: Variant, artifact: Artifact) -> None:
    report.section(f"Choices at {report.variant_name(artifact.plan, variant)}")
    report.field("chosen", report.settings(wording.kernel_choices(variant.choices)))
    if pinned := artifact.record.deployment.search.pin:
        report.field("pinned", report.settings(pinned))
    report.field("why", wording.why_chosen(variant, artifact.record.deployment.search.record))
    for index, loser in enumerate(variant.runners_up):
        changes = " ".join(wording.differences(loser, variant))
        report.field("" if index else "lost", f"{wording.behind(loser, variant)} predicted with {changes}")
        report.field("", loser.lost_on, style="dim")
    peaks = (f"{size(peak):>10}  {name}" for name, peak in wording.smem_peaks(variant))
    report.verbatim("smem", ("the peak, with K-splitting and reuse:", *peaks))
    names, stages = wording.stage_choices(variant.choices)
    if stages:
        rows = ((wording.short(stage), *(str(row.get(name, "")) for name in names)) for stage, row in stages.items())
        stdout.print()
        report.table(("stage", *(name.replace("_", "_\n", len(names) > 3) for name in names)), rows, left=1)
