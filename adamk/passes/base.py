"""What a pass is. Third parties implement the same two protocols as the built-in passes."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

T = TypeVar("T")


@runtime_checkable
class Value(Protocol):
    """What a pass gives: immutable and printable."""

    def summary(self) -> str:
        """One line for the progress display."""

    def files(self) -> Mapping[str, bytes]:
        """The value as files, by relative path: what `--dump` writes."""


class Pass(Protocol):
    """A frozen dataclass whose fields are its options in conf/pipeline/.

    The pipeline keeps the latest value of each type. It calls `run` with the values that `needs` lists, in that
    order, and keeps the result under `gives`. A pass that rewrites a value needs and gives the same type.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[type, ...]]
    gives: ClassVar[type]

    def run(self, *values: Any, **_: Any) -> Value: ...


class PassCache:
    """Keeps the slow part of a pass that also reads what changes often. This one keeps nothing."""

    hits = 0

    def cached(self, reads: object, compute: Callable[[], T]) -> T:
        """`reads` is plain data that names the work, and holds everything that its result depends on."""
        return compute()


NO_CACHE = PassCache()
