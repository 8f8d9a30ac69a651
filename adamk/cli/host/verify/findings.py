"""How `adamk verify` shows what it finds."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json


def show(args: Namespace, label: str, text: str, result: dict[str, Any]) -> None:
    """Each finding is shown as it is made, so that a later failure does not lose it."""
    report.field(label, text)  # on standard error under --json
    if args.json:
        print_json(result)
