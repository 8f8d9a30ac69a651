"""`adamk pull`."""

import os
import shlex
from argparse import ArgumentParser, Namespace

from adamk.cli.options import add_source_options, path, registry_access
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "reference", metavar="REF", help="HOST/REPOSITORY:TAG, HOST/REPOSITORY@DIGEST, or a file from `adamk export`"
    )
    parser.add_argument(
        "--out", type=path, metavar="DIR", help="make DIR itself the artifact's folder (default: only the local store)"
    )
    add_source_options(parser)


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import TransferDisplay
    from adamk.registry import Reference, is_reference, obtain
    from adamk.registry.exporting import copy_to

    name = args.reference
    if not is_reference(name) and "/" in name and not os.path.lexists(os.path.expanduser(name.split("/")[0] or "/")):
        Reference.parse(name)  # Says what a reference looks like, which here is likelier meant than a path.
    with TransferDisplay() as progress:
        artifact = obtain(name, registry_access(args), key=args.key, progress=progress)
    folder = args.out.absolute() if args.out else artifact.path
    if args.out:
        copy_to(artifact, folder)
    if args.json:
        facts = {"signature_checked": args.key is not None, "transferred_bytes": progress.moved_bytes}
        print_json({"digest": artifact.digest, "path": str(folder), **facts})
        return
    report.heading(f"Pulled {report.title(artifact.record.deployment)}")
    report.verbatim("folder", [report.short_path(folder)])
    report.verbatim("digest", [artifact.digest])
    report.verbatim("signed", [f"by {args.key}" if args.key else "not checked; --key FILE checks it"])
    key = ["--key", str(args.key)] if args.key else []
    report.command("serve it, with no need of the registry", shlex.join(["adamk", "serve", artifact.digest, *key]))
