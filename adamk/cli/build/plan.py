"""`adamk plan`."""

from argparse import ArgumentParser, Namespace

from adamk.cli.options import add_deployment_options
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json
from adamk.view.wording import kernel_choices


def add_arguments(parser: ArgumentParser) -> None:
    add_deployment_options(parser)


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.compiler.deploy import Source
    from adamk.compiler.driver import enforce, passes

    source = Source.load(args.overrides, args.file)
    with ProgressDisplay() as progress:
        plan = source.plan(progress, args.dump)
    if args.json:
        print_json(plan.to_json())
    else:
        report.heading(f"Plan for {report.title(source.deployment, 'on')}")
        report.print_plan(plan, explain=passes(plan))
        for index, variant in enumerate(plan.variants):
            report.field("" if index else "choices", f"{report.variant_name(plan, variant)}:", style="bold")
            report.field("", report.settings(kernel_choices(variant.choices)))
    enforce(plan)
