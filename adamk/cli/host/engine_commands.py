"""The commands with which TensorRT-LLM and vLLM serve an artifact."""

import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from adamk.artifact import engines as trtllm
from adamk.artifact import vllm
from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import unserved_features
from adamk.errors import InputError
from adamk.store.places import remembered_weights

Spell = Callable[[Path], str]
"""How a path is written."""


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

    @property
    def missing(self) -> str:
        return f"{self.title} is not installed beside adamk. {self.how_to_install}"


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
    return ENGINES[engine].command(artifact, model, folder, listening or Listening(), spell)


def serve_commands(artifact: Artifact, spell: Spell = os.path.abspath) -> dict[str, str]:
    """By engine, for each that the artifact has the files for. None if the plugins do not serve its model."""
    if unserved_features(artifact):
        return {}
    engines = [engine for engine in ENGINES if engine != "trtllm" or trtllm.has_plugin(artifact)]
    return {engine: str(serve_command(engine, artifact, spell=spell)) for engine in engines}


def _trtllm(artifact: Artifact, model: str, folder: Path | None, listening: Listening, spell: Spell) -> Command:
    name, *aliases = listening.names or [artifact.name]
    if aliases:
        raise InputError("TensorRT-LLM takes one --served-model-name, and no aliases.")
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
        "no-enable-prefix-caching": True,  # vLLM reuses blocks across clients, which tells one what another has sent.
        "served-model-name": list(listening.names or [artifact.name]),
        "host": listening.host,
        "port": listening.port,
    }
    environment = {"ADAMK_ARTIFACT": spell(artifact.path), **vllm.ENVIRONMENT}
    if folder and artifact.graph.formats():
        environment["ADAMK_WEIGHTS"] = model
    return Command(["vllm", "serve", model, *_words(flags)], environment)


def _words(flags: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is None or value is True:
            words += [f"--{name}"] * bool(value)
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
