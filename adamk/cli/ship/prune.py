"""`adamk prune`."""

from argparse import ArgumentParser, Namespace

from adamk.cli.options import whole_number
from adamk.cli.terminal.output import print_json, print_note, printable, stdout
from adamk.store.places import store_folder
from adamk.store.pruning import Entry, prune
from adamk.store.writing import cannot_write
from adamk.view.wording import size


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        type=whole_number(0),
        default=2,
        metavar="N",
        help="latest artifacts to keep of each name and GPU, beside what a restart or a rollback needs (default: 2)",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def execute(args: Namespace) -> None:
    try:
        pruned = prune(args.keep, dry_run=args.dry_run, waiting=lambda: print_note("Waiting for a pull or a build."))
    except OSError as error:
        raise cannot_write(store_folder(), "ADAMK_CACHE", error) from error
    if args.json:
        kept = [_describe(entry) | {"reason": reason} for entry, reason in pruned.kept]
        removed = list(map(_describe, pruned.removed))
        print_json({"kept": kept, "removed": removed, "freed_bytes": pruned.freed_bytes, "dry_run": args.dry_run})
        return
    lines = [f"keep    {_title(entry)}: {reason}" for entry, reason in pruned.kept]
    lines += [f"remove  {_title(entry)}" for entry in pruned.removed]
    lines.append(f"{'Would free' if args.dry_run else 'Freed'} {size(pruned.freed_bytes)} in {store_folder()}.")
    stdout.print(printable("\n".join(lines)), soft_wrap=True)


def _describe(entry: Entry) -> dict[str, str]:
    return {"digest": entry.digest, "name": entry.name, "version": entry.version, "gpu": entry.gpu}


def _title(entry: Entry) -> str:
    if not entry.name:
        return f"{entry.digest[7:19]}  {'(unknown)' if entry.unjudged else '(damaged)'}"
    return f"{entry.digest[7:19]}  {entry.name} version {entry.version} for {entry.gpu}"
