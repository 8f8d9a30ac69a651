"""`adamk deploy`."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.cli.host.engines import serve_commands
from adamk.cli.options import add_access_options, add_deployment_options, path
from adamk.cli.ship.push import add_upload_options, print_next_steps, push_artifact
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json
from adamk.errors import AdamkError, DoesNotFitError, InputError
from adamk.store.places import remembered_weights

if TYPE_CHECKING:
    from adamk.compiler.deploy import Deployed


def add_arguments(parser: ArgumentParser) -> None:
    add_deployment_options(parser)
    parser.add_argument("--out", type=path, metavar="DIR", help="where the artifact's folder goes (default: artifacts)")
    parser.add_argument("--allow-miss", action="store_true", help="build even if the SLO is missed")
    parser.add_argument("--locked", action="store_true", help="exit 4 unless the build is what the lock file records")
    parser.add_argument("--update", action="store_true", help="take the hub's newest commit, and write the lock anew")
    parser.add_argument("--push", metavar="REF", help="then upload to HOST/REPOSITORY[:TAG] (default tag: the version)")
    add_access_options(parser)
    add_upload_options(parser)


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.compiler import RefusedError
    from adamk.compiler.deploy import StaleError, deploy

    _check_push(args)
    try:
        with ProgressDisplay() as progress:
            deployed = deploy(
                args.overrides,
                args.file,
                args.out,
                locked=args.locked,
                update=args.update,
                dump=args.dump,
                allow_miss=args.allow_miss,
                progress=progress,
            )
    except RefusedError as refusal:
        if args.json:
            print_json({"plan": refusal.plan.to_json()})
        else:
            report.print_verdict(refusal.plan)
        refused = refusal if args.json else DoesNotFitError(refusal.headline)
        if refusal.plan.memory.fits:
            refused.add_note("To build it all the same, add --allow-miss.")
        raise refused from None
    except StaleError as error:
        if args.json:
            print_json({"stale": [change.key for change in error.stale]})
        raise
    result = deployed.result
    if args.json:
        print_json(
            {
                "digest": result.digest,
                "path": str(result.path),
                "kernel_digest": result.kernel_digest,
                "cached": result.cached,
                "lock": str(deployed.lock.absolute()) if deployed.lock else None,
                "plan": result.plan.to_json(),
                "serve_commands": serve_commands(result.artifact),
            }
        )
    pushed = None if args.push is None else _push(result.artifact, args)
    if args.json:
        print_json({"reference": pushed})
    else:
        _print_summary(deployed, pushed, args)


def _check_push(args: Namespace) -> None:
    """Before the build, so that a typo costs none."""
    if args.push is not None:
        from adamk.registry import Reference

        Reference.parse(args.push)
    elif given := [name for name in ("ca_file", "plain_http", "move_tag", "chunk_size") if getattr(args, name)]:
        raise InputError(f"--{given[0].replace('_', '-')} is for a push. Add --push REF, or leave it out.")


def _push(artifact: Artifact, args: Namespace) -> str:
    from adamk.cli.terminal.progress import TransferDisplay

    try:
        with TransferDisplay() as progress:
            return str(push_artifact(artifact, args.push, args, progress).pinned(artifact.digest))
    except AdamkError as error:
        command = f"adamk push {report.short_path(artifact.path)} {shlex.quote(args.push)}"
        error.add_note(f"The artifact is built. Unless the deployment changes, a push alone will do: {command}")
        raise


def _print_summary(deployed: Deployed, pushed: str | None, args: Namespace) -> None:
    artifact, cached = deployed.result.artifact, deployed.result.cached
    title = report.title(artifact.record.deployment)
    if cached:
        lock = "; the lock is up to date" * bool(deployed.lock and not deployed.lock_written)
        report.heading(f"Unchanged: {title}, in {report.short_path(artifact.path)}{lock}")
    else:
        report.heading(f"Built {title}")
        report.print_identity(artifact)
    if deployed.lock and (deployed.lock_written or not cached):
        state = "written; commit it" if deployed.lock_written else "up to date"
        report.verbatim("lock", [f"{report.short_path(deployed.lock)}, {state}"])
    if pushed:
        report.verbatim("pushed", [pushed])
    if not cached:
        report.print_verdict(artifact.plan)
    if pushed:
        print_next_steps(pushed, artifact, args)
    elif not cached:
        _print_local_steps(artifact, deployed.result.takes_text)


def _print_local_steps(artifact: Artifact, takes_text: bool) -> None:
    folder = report.short_path(artifact.path)
    has_weights = artifact.bundles_weights or artifact.hub_id or remembered_weights(artifact.digest)
    weights = "" if has_weights else " --weights DIR"
    if any(kernel.trace_marks for kernel in artifact.kernels):
        first = f"adamk trace {folder} --out trace.json"
    else:
        first = f"adamk verify {folder}{weights}"
    second = f"adamk serve {folder}{weights}" if takes_text else f"adamk run {folder}{weights} --token-ids 1,2,3"
    report.verbatim("next", [first, second])
