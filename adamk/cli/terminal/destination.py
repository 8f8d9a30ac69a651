"""Files that a command was told to write. Generated text must not replace what a person wrote."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.artifact.manifest import MANIFEST
from adamk.errors import InputError, UnavailableError
from adamk.store.writing import write_file


@dataclass(frozen=True)
class Destination:
    path: Path
    option: str

    def check(self, artifact: Artifact, *inputs: Path) -> None:
        """Saves work that could not be kept, and what the command reads from being replaced."""
        real = self._real
        read = (*(artifact.path / name for name in (MANIFEST, *artifact.folder.blobs)), *inputs)
        if str(real) in map(os.path.realpath, read):
            raise InputError(f"{self.option} {self.path} would replace a file that it is made from. Give another name.")
        nearest = next(folder for folder in (*real.parents, real) if os.path.lexists(folder))
        if os.path.isdir(real) or not os.path.isdir(nearest):
            raise self._error(errno.EISDIR if os.path.isdir(real) else errno.ENOTDIR)
        if not self._is_stream and not os.access(nearest, os.W_OK | os.X_OK):
            raise self._error(errno.EACCES)

    def write(self, data: bytes) -> None:
        """Whole or not at all, unless it is a pipe or a device, which a rename would replace."""
        try:
            if self._is_stream:
                self.path.write_bytes(data)
            else:
                write_file(self._real, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise self._error(error.errno or errno.EIO) from error

    @property
    def _real(self) -> Path:
        return Path(os.path.realpath(self.path))

    @property
    def _is_stream(self) -> bool:
        return os.path.exists(self.path) and not os.path.isfile(self.path)

    def _error(self, code: int) -> InputError | UnavailableError:
        fault = f"Cannot write {self.path}: {os.strerror(code)}."
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return UnavailableError(f"{fault} Free some space, or change {self.option}.")
        return InputError(f"{fault} Give {self.option} a file that can be written.")


def write_generated(path: Path, text: str, mark: str, option: str = "--out") -> None:
    """`mark` stands near the top of `text`, and so of any earlier version of the file.

    It is ASCII, which UTF-16 only pads with zero bytes, so it is also found in a file that PowerShell saved.
    """
    if os.path.isfile(path):
        try:
            with path.open("rb") as file:
                start, more = file.read(1024), file.read(1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Delete it, or give another name.") from None
        if (start.strip() or more) and mark.encode() not in start.replace(b"\0", b""):
            raise InputError(f"{path} exists, and this command did not write it. Delete it, or give another name.")
    Destination(path, option).write(text.encode())
