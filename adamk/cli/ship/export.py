"""`adamk export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from adamk.cli.options import add_artifact_options, open_named, path
from adamk.cli.terminal import report
from adamk.cli.terminal.output import Destination, print_json, print_note
from adamk.view.wording import size


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    parser.add_argument(
        "--out", type=path, metavar="FILE", help="the tar file to write (default: NAME-VERSION-GPU-DIGEST.tar)"
    )


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import TransferDisplay
    from adamk.registry.exporting import archive
    from adamk.registry.signatures import kept_signatures

    artifact = open_named(args.artifact, args, new_signatures=True)
    file = args.out or Path(f"{artifact.record.folder_name(artifact.digest)}.tar")
    destination = Destination(file, "--out")
    destination.check(artifact)
    with TransferDisplay() as progress:
        written = destination.write(archive(artifact, progress))
    if not artifact.bundles_weights:
        print_note("The file holds no weights. Carry them too, or build with bundle_weights=true.")
    if artifact.draft and artifact.record.deployment.speculation.has_checkpoint and not artifact.draft.bundles_weights:
        print_note("The file lacks the draft model's weights, so a host without the hub will not use the draft.")
    signatures = len(kept_signatures(artifact.path, artifact.digest))
    if args.json:
        print_json(
            {"digest": artifact.digest, "path": str(file.absolute()), "bytes": written, "signatures": signatures}
        )
        return
    report.heading(f"Exported {artifact.name} version {artifact.record.deployment.version}")
    report.verbatim("file", [f"{report.short_path(file)} ({size(written)}, {'' if signatures else 'un'}signed)"])
    report.verbatim("digest", [artifact.digest])
    report.verbatim("import", [f"adamk pull {report.short_path(file)}"])
