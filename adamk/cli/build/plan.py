"""`adamk plan`."""

from argparse import ArgumentParser, Namespace

from adamk.cli.options import add_deployment_options
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json
from adamk.errors import DoesNotFitError


def add_arguments(parser: ArgumentParser) -> None:
    add_deployment_options(parser)


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.compiler.deploy import Source
    from adamk.compiler.driver import RefusedError, enforce, passes

    source = Source.load(args.overrides, args.file)
    with ProgressDisplay() as progress:
        plan = source.plan(progress, args.dump)
    if args.json:
        print_json(plan.to_json())
        return enforce(plan)
    report.heading(f"Plan for {report.title(source.deployment, 'on')}")
    report.print_engines(plan)
    report.print_verdict(plan)
    if not passes(plan):
        raise DoesNotFitError(RefusedError(plan).headline)
