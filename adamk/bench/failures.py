"""What goes wrong in a benchmark is raised after its figures, so that it costs none of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import format_exc

from adamk.errors import AdamkError, CheckError, UnavailableError


class Failures:
    """Reports each row's error at once, and keeps the first for the end."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._first: Exception | None = None

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except Exception as error:
            known = "\n".join((str(error), *getattr(error, "__notes__", ())))
            self._note(f"{name} failed: {known if isinstance(error, AdamkError) else format_exc()}")
            # Its traceback would keep the row's weights on the card.
            error.__context__ = error.__cause__ = error.__traceback__ = None
            self._first = self._first or error

    def raise_first(self) -> None:
        if self._first:
            raise self._first


def raise_findings(faults: Sequence[str], baseline_failures: Sequence[str]) -> None:
    if faults:
        raise CheckError("\n".join(faults))
    if baseline_failures:
        raise UnavailableError("\n".join([*baseline_failures, "--no-baseline skips PyTorch."]))
