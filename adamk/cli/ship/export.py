"""`adamk export`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from adamk.cli.options import add_artifact_argument, add_source_options, open_named, path
from adamk.cli.terminal.output import print_json, print_note


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_argument(parser)
    parser.add_argument(
        "--out", type=path, metavar="FILE", help="the tar file to write (default: NAME-VERSION-GPU-DIGEST.tar)"
    )
    add_source_options(parser)


def execute(args: Namespace) -> None:
    from adamk.cli.terminal import report
    from adamk.cli.terminal.output import Destination
    from adamk.cli.terminal.progress import TransferDisplay
    from adamk.registry.exporting import archive
    from adamk.registry.signatures import kept_signatures
    from adamk.view.wording import size

    artifact = open_named(args.artifact, args, new_signatures=True)
    file = args.out or Path(f"{artifact.record.folder_name(artifact.digest)}.tar")
    Destination(file, "--out").check(artifact)
    with TransferDisplay() as progress:
        written = _write(file, archive(artifact, progress))
    if not artifact.bundles_weights:
        print_note("The file holds no weights. Carry them too, or build with bundle_weights=true.")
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


def _write(file: Path, pieces: Iterable[bytes]) -> int:
    """Whole or not at all, unless it is a pipe or a device, which a rename would replace."""
    from adamk.store.writing import cannot_write, new_file

    is_stream = os.path.exists(file) and not os.path.isfile(file)
    try:
        with nullcontext(file) if is_stream else new_file(file.resolve()) as draft, draft.open("wb") as stream:
            written = sum(map(stream.write, pieces))
            stream.flush()
            if not is_stream:
                os.fsync(stream.fileno())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(file, "--out", error) from error
    return written
