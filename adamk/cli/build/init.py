"""`adamk init`."""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from adamk.cli.options import Once, path
from adamk.cli.terminal.output import Destination, print_json, printable, stdout, write_generated
from adamk.cli.terminal.report import short_path
from adamk.errors import InputError

_DEFAULT = Path("deployment.yaml")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="values to write, such as model=qwen3-8b or gpu=h100"
    )
    parser.add_argument("-f", "--file", type=path, action=Once, help=f"the file to write (default: {_DEFAULT})")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def execute(args: Namespace) -> None:
    from adamk.config.presets import is_file_name
    from adamk.config.starter import SCHEMA_FILE, SCHEMA_MARK, json_schema, starter

    named = next((word for word in args.overrides if "=" not in word and is_file_name(word)), None)
    file = args.file or (path(named) if named else _DEFAULT)
    overrides = [word for word in args.overrides if args.file or word != named]
    if not is_file_name(file.name):
        raise InputError(f"A deployment file's name ends in .yaml. Give one such as {file / _DEFAULT}.")
    if os.path.lexists(file) and not args.force:
        raise InputError(f"{file} exists. Give another name with -f FILE, or replace it with --force.")

    file = file.absolute()
    text, schema = starter(overrides, file.parent), file.with_name(SCHEMA_FILE)
    write_generated(schema, json.dumps(json_schema(file.parent), indent=2) + "\n", SCHEMA_MARK, "-f")
    Destination(file, "-f").write(text.encode())
    if args.json:
        print_json({"path": str(file), "schema": str(schema)})
        return
    name = printable(short_path(file))
    stdout.print(f"Wrote {name}, and {SCHEMA_FILE} beside it for your editor. Edit it, then:", soft_wrap=True)
    stdout.print(f"adamk plan -f {name}\nadamk deploy -f {name}", soft_wrap=True)
