"""Turns the entries of conf/pipeline/ into passes, and refuses a pipeline that cannot work before any of it runs."""

import inspect
import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from importlib import metadata
from typing import Any

from adamk.artifact.encoding import decode
from adamk.errors import InputError
from adamk.passes.base import Pass, Value

TARGET = "_target_"
_QUIET = logging.NullHandler()
_SCALARS = {kind.__name__: kind for kind in (bool, int, float, str)}


def target_of(entry: Mapping[str, Any]) -> str:
    target = entry.get(TARGET)
    if not isinstance(target, str) or "." not in target or not all(map(str.isidentifier, target.split("."))):
        raise InputError(f"pipeline: each pass needs a {TARGET} such as my_package.passes.MyPass, not {target!r}.")
    return target


def load_passes(entries: Sequence[Mapping[str, Any]], given: Iterable[type], wanted: Iterable[type]) -> list[Pass]:
    """`given` are the types that the pipeline starts with; `wanted` those that it must end with."""
    passes = [_instantiate(entry) for entry in entries]
    _check_flow(passes, given, wanted)
    return passes


def run_pass(pass_: Pass, values: Mapping[type, Any]) -> Value:
    value = pass_.run(*(values[kind] for kind in pass_.needs))
    if not isinstance(value, pass_.gives):
        raise InputError(
            f"pipeline: the pass {pass_.name} declares that it gives {pass_.gives.__name__}, "
            f"but its run() returned {type(value).__name__}."
        )
    return value


def _instantiate(entry: Mapping[str, Any]) -> Pass:
    target = target_of(entry)
    kind = _import(target)
    if fault := _not_a_pass(kind):
        raise InputError(f"pipeline: {target} is not a pass: {fault}. See adamk.passes.base.Pass.")
    signature = inspect.signature(kind)
    try:
        options = {key: _option(signature, key, value) for key, value in entry.items() if key != TARGET}
        signature.bind(**options)
        pass_: Pass = kind(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"pipeline: bad options for {target}: {str(error).rstrip('.')}.") from error
    return pass_


def _import(target: str) -> Any:
    from hydra.utils import get_object

    logging.getLogger("hydra.utils").addHandler(_QUIET)  # It would also print the error that it raises.
    try:
        return get_object(target)
    except ImportError as error:
        module_name, _, name = target.rpartition(".")
        if module := sys.modules.get(module_name):
            raise InputError(f"pipeline: {module_name} has no {name}.{_suggestion(name, dir(module))}") from error
        raise InputError(
            f"pipeline: cannot import {target}: {error.__cause__}. Check the {TARGET}, and that it is installed."
        ) from error


def _not_a_pass(kind: Any) -> str | None:
    if not isinstance(kind, type):
        return "it is not a class"
    if missing := [name for name in ("name", "needs", "gives", "run") if not hasattr(kind, name)]:
        return f"it has no {', '.join(missing)}"
    declared: Any = kind
    # The name becomes a folder under --dump.
    if not isinstance(declared.name, str) or not re.fullmatch(r"[\w.-]{1,64}", declared.name):
        return "its name must be a word of letters, digits and _ . -"
    if not isinstance(declared.needs, tuple) or not all(isinstance(need, type) for need in declared.needs):
        return "its needs must be a tuple of classes"
    if not isinstance(declared.gives, type) or not issubclass(declared.gives, Value):
        return "it must give a class with summary() and files()"
    return None


def _option(signature: inspect.Signature, key: str, value: Any) -> Any:
    parameter = signature.parameters.get(key)
    if parameter is None:
        if any(other.kind is other.VAR_KEYWORD for other in signature.parameters.values()):
            return value
        raise ValueError(f"it has no option {key!r} (options: {', '.join(signature.parameters) or 'none'})")
    # An annotation is text under `from __future__ import annotations`.
    scalar = _SCALARS.get(getattr(parameter.annotation, "__name__", str(parameter.annotation)))
    if scalar is None:
        return value
    try:
        return decode(scalar, value)
    except ValueError:
        raise ValueError(f"{key} must be of type {scalar.__name__}, not {value!r}") from None


def _check_flow(passes: Sequence[Pass], given: Iterable[type], wanted: Iterable[type]) -> None:
    """Every need is met, and never by a value that a later rewrite has left out of date.

    A graph rewritten after code generation would otherwise be packaged beside a kernel that computes the old one.
    """
    sources: dict[type, set[type]] = {kind: set() for kind in given}
    outdated: dict[type, Pass] = {}

    def require(kind: type, user: str) -> None:
        if kind not in sources:
            giver = next(
                (pass_.name for pass_ in passes if pass_.gives is kind and user != f"the pass {pass_.name}"), None
            )
            remedy = f"Move it after {giver}." if giver else "Add a pass that gives it."
            raise InputError(f"pipeline: {user} needs {kind.__name__}, which no earlier pass gives. {remedy}")
        if rewrite := outdated.get(kind):
            raise InputError(
                f"pipeline: {user} needs {kind.__name__}, which was made before {rewrite.name} rewrote "
                f"{rewrite.gives.__name__}. Move {rewrite.name} ahead of the passes that read {rewrite.gives.__name__}."
            )

    for pass_ in passes:
        for kind in pass_.needs:
            require(kind, f"the pass {pass_.name}")
        read = set(pass_.needs).union(*(sources[kind] for kind in pass_.needs))
        # What the rewrite itself consulted, such as an analysis, is not out of date.
        outdated |= {kind: pass_ for kind, made_of in sources.items() if pass_.gives in made_of and kind not in read}
        outdated.pop(pass_.gives, None)
        sources[pass_.gives] = read
    for kind in wanted:
        require(kind, "the build")


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), 1)
    return f" Did you mean {close[0]}?" if close else ""


def package_of(entry: Mapping[str, Any]) -> str:
    return target_of(entry).partition(".")[0]


def outside_entries(pipeline: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [entry for entry in pipeline if package_of(entry) != "adamk"]


def outside_versions(pipeline: Sequence[Mapping[str, Any]]) -> dict[str, str | None]:
    """By `_target_`. None for a module that no installed distribution claims."""
    return {target_of(entry): _version(package_of(entry)) for entry in outside_entries(pipeline)}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        # Slow, as it reads the file list of every distribution; most are named after their package.
        owners = sorted(set(metadata.packages_distributions().get(package, ())))
        return ", ".join(metadata.version(owner) for owner in owners) or None
