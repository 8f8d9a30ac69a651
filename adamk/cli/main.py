"""Picks the command, and turns its outcome into an exit code. Only the chosen command's module is imported."""

import errno
import io
import os
import re
import sys
import traceback
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from difflib import get_close_matches
from importlib import import_module
from typing import NoReturn

from adamk.errors import AdamkError, InputError, UnavailableError
from adamk.version import __version__

COMMANDS = {
    "init": ("build", "write a commented deployment file"),
    "config": ("build", "print a deployment's resolved config, or the JSON Schema for editors"),
    "deploy": ("build", "build an artifact for a model and a GPU"),
    "plan": ("build", "show fit, limits and predicted latency; build nothing"),
    "compare": ("build", "find the cheapest cards, batch size and weights for a workload"),
    "diff": ("build", "show what changes between two deployments or artifacts"),
    "inspect": ("build", "show what is inside an artifact and why it was chosen"),
    "push": ("ship", "upload an artifact to an OCI registry"),
    "pull": ("ship", "download an artifact, and check every byte"),
    "export": ("ship", "write an artifact to one file, for a site without a network"),
    "prune": ("ship", "free space in the local store"),
    "render": ("build", "write Kubernetes manifests that serve an artifact"),
    "run": ("host", "generate text with an artifact"),
    "serve": ("host", "serve an artifact over the OpenAI API"),
    "verify": ("host", "check an artifact's digests, host fit and logits"),
    "trace": ("host", "record a step's real timeline, for Perfetto"),
    "bench": ("measure", "measure a step beside the memory limit and PyTorch"),
    "tune": ("build", "measure candidates on the card, and record the fastest"),
}
"""Each command's package in adamk.cli, and its summary."""

# As a shell reports death by SIGINT and SIGPIPE.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except OSError as error:
        if error.errno != errno.EPIPE:
            with suppress(OSError):
                print(f"error: Cannot write the output: {error.strerror}.", file=sys.stderr, flush=True)
        # Python flushes both streams again as it exits, and would complain.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _BROKEN_PIPE if error.errno == errno.EPIPE else UnavailableError.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    return code


def _run(words: list[str]) -> int:
    if "--json" not in words or {"-h", "--help", "--version"} & set(words):
        return _attempt(words)[0]
    from adamk.cli.terminal.output import JsonOutput, print_json

    with redirect_stdout(JsonOutput()) as output:
        code, message = _attempt(words)
    print_json(output.result | ({"error": {"exit_code": code, "message": message}} if code else {}))
    return code


def _attempt(words: list[str]) -> tuple[int, str]:
    """The exit code and, unless it is 0, the reason."""
    try:
        _dispatch(words)
    except _Answered:
        pass
    except AdamkError as error:
        from adamk.cli.terminal.output import print_error  # Here, so that --help need not import rich.

        message = "\n  ".join((str(error), *getattr(error, "__notes__", ())))
        print_error(message)
        return error.exit_code, message
    except KeyboardInterrupt:
        return _INTERRUPTED, "Interrupted."
    except BrokenPipeError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"{error.strerror}. Free some space, and try again."
            print(f"error: {message}", file=sys.stderr)
            return UnavailableError.exit_code, message
        traceback.print_exc()
        print(f"This is a bug in adamk {__version__}, or in a pass from another package.", file=sys.stderr)
        return AdamkError.exit_code, f"{type(error).__name__}: {error}"
    return 0, ""


def _dispatch(words: list[str]) -> None:
    # argparse's own subcommands cannot take overrides on both sides of a flag.
    name = next((word for word in words if not word.startswith("-")), None)
    if name not in COMMANDS:
        _top_parser().parse_args([word for word in words if word.startswith("-") and word != "--json"][:1])
        if name is None:
            raise InputError(f"Give a command: {', '.join(COMMANDS)}. See `adamk --help`.")
        close = get_close_matches(name, COMMANDS, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"There is no command {name!r}. {hint}")
    package, summary = COMMANDS[name]
    command = import_module(f"adamk.cli.{package}.{name}")
    parser = _Parser(prog=f"adamk {name}", description=summary, allow_abbrev=False)
    command.add_arguments(parser)
    if name != "serve":
        parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    position = words.index(name)
    command.execute(parser.parse_intermixed_args(words[:position] + words[position + 1 :]))


def _top_parser() -> ArgumentParser:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = _Parser(
        prog="adamk",
        usage="adamk COMMAND [ARGUMENT...]",
        description=f"Compiles an LLM's decode step into one persistent CUDA kernel.\n\ncommands:\n{commands}",
        epilog="example:\n  adamk deploy +model=llama7b +gpu=l20\n\n`adamk COMMAND --help` lists a command's options.",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"adamk {__version__}")
    return parser


class _Answered(BaseException):
    """--help or --version has been printed."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        overrides = any(action.dest == "overrides" for action in self._actions)
        if overrides and (flag := re.match(r"unrecognized arguments:.* --(model|gpu)\b", message)):
            message += f". Write it as an override: {flag[1]}=NAME"
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _Answered
