"""`adamk diff`."""

from argparse import ArgumentParser, Namespace

from adamk.cli.options import add_access_options, registry_access
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json, stdout


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a deployment file, a lock file, an artifact or a reference")
    parser.add_argument("new", metavar="NEW", help="the same")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="applied to NEW, if it is a deployment file")
    parser.add_argument(
        "--format", choices=("text", "markdown", "json"), default="text", help="markdown suits a pull request"
    )
    add_access_options(parser)


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.gitops import summary
    from adamk.gitops.diff import Diff, open_side

    access = registry_access(args)
    with ProgressDisplay() as progress:
        diff = Diff(open_side(args.old, (), access, progress), open_side(args.new, args.overrides, access, progress))
    if args.json or args.format == "json":
        print_json(diff.to_json())
        return
    if args.format == "markdown":
        print(summary.markdown(diff), end="")
        return

    for label, side in (("old", diff.old), ("new", diff.new)):
        report.verbatim(label, dict.fromkeys([side.label, side.digest or side.label]))
    for table in summary.tables(diff):
        stdout.print()
        report.table(table.columns, table.rows, left=len(table.columns) if table.verbatim else 1)
    stdout.print()
    if steady := summary.steady(diff):
        stdout.print(steady)
    objections = summary.objections(diff)
    report.field("verdict", summary.verdict(diff), style="red" if objections else "green")
    report.field("", *objections)
    report.field("rebuild", summary.rebuild(diff))
    if diff.new.stale_lock:
        report.field("lock", summary.STALE_LOCK, style="yellow")
