"""TensorRT-LLM and vLLM on the command line: the commands that serve with them, and `adamk serve --engine`."""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from adamk.artifact import engines as trtllm
from adamk.artifact import vllm
from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import check_plugin, require_servable, serving_engines
from adamk.cli.options import opened_artifact
from adamk.cli.terminal.output import print_note
from adamk.errors import InputError, UnavailableError
from adamk.graph.quantised import own_copies
from adamk.store.places import lock, mark, place, remembered_weights

Spell = Callable[[Path], str]
"""How a path is written."""
_STRICT = "ADAMK_STRICT"
_BUILT_IN_ONLY = (
    "max_queue", "max_body_bytes", "drain_seconds", "choice_list", "no_request_log", "max_batch", "cache_tokens",
    "chunk_tokens", "stall_seconds", "no_prefix_reuse", "no_cuda_graphs", "share_prefixes", "upload_seconds",
    "long_chunk_tokens",
    "max_idle_connections",
)  # fmt: skip


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    environment: Mapping[str, str]

    def __str__(self) -> str:
        """For a shell."""
        settings = [f"{name}={shlex.quote(text)}" for name, text in self.environment.items()]
        return " ".join([*settings, shlex.join(self.words)])


@dataclass(frozen=True)
class Listening:
    host: str = "127.0.0.1"
    port: int = 8000
    names: Sequence[str] = ()
    """What requests call the model. Without any, the artifact's name."""


@dataclass(frozen=True)
class Engine:
    title: str
    package: str
    """Its import name."""
    how_to_install: str
    command: Callable[[Artifact, str, Path | None, Listening, Spell], Command]

    def require_installed(self) -> None:
        """An engine from another environment could not import the plugin."""
        if find_spec(self.package) is None:
            raise UnavailableError(f"{self.title} is not installed beside adamk. {self.how_to_install}")


def serve_command(
    engine: str,
    artifact: Artifact,
    weights: Path | None = None,
    listening: Listening | None = None,
    spell: Spell = os.path.abspath,
) -> Command:
    """Without `weights`, the model is the folder that this machine knows, else the hub id, else DIR."""
    folder = weights or artifact.own_weights() or remembered_weights(artifact.digest)
    model = spell(folder) if folder else artifact.hub_id or "DIR"
    command = ENGINES[engine].command(artifact, model, folder, listening or Listening(), spell)
    return Command(command.words, {_STRICT: "1", **command.environment})


def serve_commands(artifact: Artifact, spell: Spell = os.path.abspath) -> dict[str, str]:
    """By engine, for each whose plugin serves the model, and that the artifact has the files for."""
    if artifact.catalogues:
        return {}
    engines = [engine for engine in serving_engines(artifact) if engine != "trtllm" or trtllm.has_plugin(artifact)]
    return {engine: str(serve_command(engine, artifact, spell=spell)) for engine in engines}


def _trtllm(artifact: Artifact, model: str, folder: Path | None, listening: Listening, spell: Spell) -> Command:
    (name,) = listening.names or [artifact.name]
    flags = {
        "hf_revision": None if folder else artifact.revision,
        "custom_module_dirs": spell(artifact.path / trtllm.PACKAGE),
        "config": spell(artifact.path / trtllm.OPTIONS),
        "served_model_name": name,
        "host": listening.host,
        "port": listening.port,
    }
    return Command(["trtllm-serve", model, *_words(flags)], {})


def _vllm(artifact: Artifact, model: str, folder: Path | None, listening: Listening, spell: Spell) -> Command:
    flags = {
        "revision": None if folder else artifact.revision,
        **{name.replace("_", "-"): value for name, value in vllm.engine_options(artifact).items()},
        "served-model-name": list(listening.names or [artifact.name]),
        "host": listening.host,
        "port": listening.port,
    }
    environment = {"ADAMK_ARTIFACT": spell(artifact.path), **vllm.ENVIRONMENT}
    if folder and own_copies(artifact.graph):
        environment["ADAMK_WEIGHTS"] = model
    return Command(["vllm", "serve", model, *_words(flags)], environment)


def _words(flags: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is None or isinstance(value, bool):
            words += [f"--{name}" if value else f"--no-{name}"] * (value is not None)
            continue
        items = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        texts = [str(item) for item in items]
        if not any(text.startswith("-") for text in texts):
            words += [f"--{name}", *texts]
        elif len(texts) == 1:  # By itself it would pass for a flag.
            words.append(f"--{name}={texts[0]}")
        else:
            raise InputError(f"Where --{name} has several values, none may start with a dash.")
    return words


ENGINES = {
    "trtllm": Engine("TensorRT-LLM", "tensorrt_llm", trtllm.HOW_TO_INSTALL, _trtllm),
    "vllm": Engine("vLLM", "vllm", vllm.HOW_TO_INSTALL, _vllm),
}


def serve_with_engine(args: Namespace, api_key: str | None) -> NoReturn:
    if args.engine == "vllm" and "adamk" not in os.environ.get("VLLM_PLUGINS", "adamk").split(","):
        raise InputError("VLLM_PLUGINS leaves adamk out, so vLLM would not load the plugin. Add adamk to it.")
    hidden = _device(args.device) | ({"VLLM_API_KEY": api_key} if api_key else {})  # Out of `ps` and the log.
    ENGINES[args.engine].require_installed()
    if args.engine == "vllm" and "adamk" not in entry_points(group="vllm.general_plugins").names:
        raise UnavailableError("adamk runs from a folder, where vLLM would not find the plugin. Install it with pip.")
    with opened_artifact(args) as artifact:
        from adamk.runtime.weights.sources import find_weights

        require_servable(artifact, args.engine)
        if artifact.catalogues:
            raise InputError(
                f"The artifact has catalogues, and {ENGINES[args.engine].title} would not keep answers to them. "
                "Leave --engine out, or deploy without catalogues."
            )
        if args.engine == "trtllm":
            check_plugin(artifact)
        weights = find_weights(artifact, args.weights)
        for note in weights.notes:
            print_note(note)
        listening = Listening(args.host, args.port, list(dict.fromkeys(args.served_model_name or ())))
        command = serve_command(args.engine, artifact, weights.folder.path, listening)
        mark("served", artifact.digest)
        # Only the operator's own word lets the engine serve without the megakernel.
        strict = "0" if args.allow_fallback else os.environ.get(_STRICT) or "1"
        environment = {**command.environment, _STRICT: strict}
        _become(Command([*command.words, *(args.engine_arg or ())], environment), hidden, artifact)


def require_suitable_flags(args: Namespace, has_key: bool) -> None:
    """`args` are those of `adamk serve`, with or without --engine."""
    if not args.engine:
        if args.engine_arg or args.allow_fallback:
            flag = "--engine-arg" if args.engine_arg else "--allow-fallback"
            raise InputError(f"{flag} is for another engine. Add --engine trtllm or vllm, or leave it out.")
        return
    title = ENGINES[args.engine].title
    for name in _BUILT_IN_ONLY:
        if (value := getattr(args, name)) is not None and value is not False and value != []:
            raise InputError(
                f"--{name.replace('_', '-')} is for the built-in engine. Give {title} its own flag with --engine-arg."
            )
    if args.weights == "random":
        raise InputError(f"--weights random is for the built-in engine. {title} needs a checkpoint's folder.")
    if args.engine == "trtllm" and has_key:
        raise InputError(
            "TensorRT-LLM checks no API key, so --api-key or ADAMK_API_KEY would protect nothing. Leave both unset, "
            "and put a proxy in front."
        )
    if args.engine == "trtllm" and len(set(args.served_model_name or ())) > 1:
        raise InputError("TensorRT-LLM takes one --served-model-name, and no aliases.")


def _device(name: str) -> dict[str, str]:
    if not (found := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise InputError(f"With --engine, --device must be cuda or cuda:N, not {name!r}.")
    if found[1] is None:
        return {}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"CUDA_VISIBLE_DEVICES": str(int(found[1]))}
    cards = [card for card in visible.split(",") if card]
    if int(found[1]) >= len(cards):
        raise UnavailableError(f"There is no {name}: CUDA_VISIBLE_DEVICES names {len(cards)} GPUs.")
    return {"CUDA_VISIBLE_DEVICES": cards[int(found[1])]}


def _become(command: Command, hidden: Mapping[str, str], artifact: Artifact) -> NoReturn:
    """From here on, signals and the exit code are the engine's."""
    name = command.words[0]
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if program is None:
        raise UnavailableError(f"There is no {name} beside adamk or on the PATH. Install the engine again.")
    # The engine inherits a lease, so that pruning keeps the artifact for as long as it runs.
    with suppress(OSError):
        if (lease := lock(place("leases", artifact.digest), shared=True)) is not None:
            os.set_inheritable(lease, True)
    print_note(f"adamk runs: {command}")
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        os.execve(program, list(command.words), {**os.environ, **command.environment, **hidden})
    except OSError as error:
        raise UnavailableError(f"Cannot run {program}: {error.strerror}.") from None
