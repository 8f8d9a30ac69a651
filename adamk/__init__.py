"""adamk compiles an LLM's decode step into one persistent CUDA kernel.

Importing it is instant: `build` and `load` import what they need when they are called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adamk.version import __version__

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from torch import Tensor

    from adamk.artifact.artifact import Artifact
    from adamk.compiler import BuildResult
    from adamk.runtime import Engine

__all__ = ["__version__", "build", "load"]


def build(
    *overrides: str,
    file: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    dump: str | PathLike[str] | None = None,
    allow_miss: bool = False,
    locked: bool = False,
    update: bool = False,
    push: str | None = None,
) -> BuildResult:
    """`adamk deploy`, as in `adamk.build("+model=llama7b", "+gpu=l20")`.

    `file` gets a lock file beside it, which `locked` only checks. `push` is a registry reference to upload to.
    Progress and notes go to the `adamk` logger, and failures are `adamk.errors.AdamkError`s.
    """
    from pathlib import Path

    from adamk.compiler.deploy import deploy
    from adamk.errors import InputError

    for override in overrides:
        if not isinstance(override, str):
            raise InputError(f'Give each override as a string, as in build("+model=llama7b"), not {override!r}.')
    file, out, dump = (None if path is None else Path(path).expanduser() for path in (file, out, dump))
    if push is not None:
        from adamk import registry

        registry.Reference.parse(push)
    result = deploy(overrides, file, out, locked=locked, update=update, dump=dump, allow_miss=allow_miss).result
    if push is not None:
        registry.push(result.artifact, push)
    return result


def load(
    artifact: str | PathLike[str] | Artifact,
    weights: str | PathLike[str] | Mapping[str, Tensor] | None = None,
    device: str = "cuda",
) -> Engine:
    """An engine with `generate`, `stream` and `beam_search`. `artifact` is a folder, a digest or what `build` gave.

    `weights` is a checkpoint folder, `"random"` or tensors by name. Without it, the folder that the artifact was
    built from is used, then the model hub.
    """
    import os
    from pathlib import Path

    from adamk import runtime

    return runtime.load(
        Path(artifact) if isinstance(artifact, os.PathLike) else artifact,
        Path(weights) if isinstance(weights, os.PathLike) else weights,
        device,
    )
