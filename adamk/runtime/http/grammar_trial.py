"""Tries a client's own grammar in a process that can be stopped. This file is also that process's program.

llguidance's limits do not bound how long terminals take that nest through many rules. Schemas and regexes cannot nest
so deeply.
"""

import resource
import subprocess
import sys

_PROCESSOR_S, _WAIT_S = 1, 30
_MEMORY_BYTES = 2**31
_REFUSED = 3


def tried_lark(grammar: str) -> str:
    """From Lark or GBNF. Raises `ValueError` with the reason."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=_WAIT_S, check=False
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"It was not compiled within {_WAIT_S} s.") from None
    if trial.returncode < 0:
        raise ValueError(f"It nests too deeply, or takes more than {_PROCESSOR_S} s to compile. Make it simpler.")
    if trial.returncode == _REFUSED:
        raise ValueError(" ".join(trial.stdout.decode().split()))
    trial.check_returncode()
    return trial.stdout.decode()


def _main() -> int:
    for kind, most in (
        (resource.RLIMIT_CPU, _PROCESSOR_S),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        lark = any_to_lark(sys.stdin.buffer.read().decode())
        limits = LLParserLimits(verbose_errors=False)
        reason = LLMatcher(LLTokenizer("byte"), lark, log_level=0, limits=limits).get_error()
    except Exception as error:  # The reader of GBNF raises plain Exceptions.
        reason = str(error) or type(error).__name__
    sys.stdout.buffer.write((reason or lark).encode())
    return _REFUSED if reason else 0


if __name__ == "__main__":
    sys.exit(_main())
