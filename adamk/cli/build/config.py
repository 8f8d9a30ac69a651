"""`adamk config`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from adamk.cli.options import Once, path
from adamk.cli.terminal.output import print_json, write_generated
from adamk.errors import InputError

_MARK = "# Written by `adamk config`"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as +model=llama7b or slo.tpot_ms=25")
    parser.add_argument("-f", "--file", type=path, action=Once, help="a deployment file; overrides apply on top")
    parser.add_argument("--schema", action="store_true", help="give the JSON Schema of deployment files instead")
    parser.add_argument("--out", type=path, action=Once, metavar="FILE", help="write FILE, with paths relative to it")


def execute(args: Namespace) -> None:
    if args.schema:
        from adamk.config.starter import SCHEMA_MARK, json_schema

        if args.overrides:
            raise InputError(f"The schema does not depend on overrides. Leave out {args.overrides[0]}.")
        beside = args.file or args.out
        values = json_schema(beside.absolute().parent if beside else Path.cwd())
        text, mark = json.dumps(values, indent=2) + "\n", SCHEMA_MARK
    else:
        from adamk.compiler.deploy import Source
        from adamk.config.deployment import record_file, resolved
        from adamk.config.yaml_text import to_yaml

        deployment = Source.load(args.overrides, args.file).deployment
        record = record_file(args.overrides, args.file) if deployment.search.record else None
        values = resolved(deployment, record, args.out.absolute().parent if args.out else None)
        text, mark = f"{_MARK}: every preset, default and override is spelt out.\n{to_yaml(values)}", _MARK
    if args.out:
        write_generated(args.out, text, mark)
    if args.json:
        print_json(values)
    elif not args.out:
        print(text, end="")
