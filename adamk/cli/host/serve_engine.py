"""`adamk serve --engine`: checks the artifact and its weights, and hands the process over to another engine."""

import os
import re
import shutil
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import NoReturn

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import check_plugin, require_servable
from adamk.cli.host.engine_commands import ENGINES, Command, Listening, serve_command
from adamk.cli.options import opened_artifact
from adamk.cli.terminal.output import print_note
from adamk.errors import InputError, UnavailableError
from adamk.store.leases import lock, mark
from adamk.store.places import place

_BUILT_IN_ONLY = (
    "max_queue", "max_body_bytes", "drain_seconds", "choice_list", "no_request_log", "max_batch", "cache_tokens",
    "chunk_tokens", "stall_seconds", "no_prefix_reuse", "no_cuda_graphs", "share_prefixes", "upload_seconds",
    "max_idle_connections",
)  # fmt: skip


def serve_with_engine(args: Namespace, api_key: str | None) -> NoReturn:
    engine = ENGINES[args.engine]
    _refuse_flags(args, api_key)
    hidden = _device(args.device) | ({"VLLM_API_KEY": api_key} if api_key else {})  # Out of `ps` and the log.
    # An engine from another environment could not import the plugin.
    if find_spec(engine.package) is None:
        raise UnavailableError(engine.missing)
    with opened_artifact(args) as artifact:
        from adamk.runtime.weights.sources import find_weights

        require_servable(artifact)
        if args.engine == "trtllm":
            check_plugin(artifact)
        weights = find_weights(artifact, args.weights)
        for note in weights.notes:
            print_note(note)
        listening = Listening(args.host, args.port, list(dict.fromkeys(args.served_model_name or ())))
        command = serve_command(args.engine, artifact, weights.folder.path, listening)
        mark("served", artifact.digest)
        _become(Command([*command.words, *(args.engine_arg or ())], command.environment), hidden, artifact)


def _refuse_flags(args: Namespace, api_key: str | None) -> None:
    title = ENGINES[args.engine].title
    for name in _BUILT_IN_ONLY:
        if (value := getattr(args, name)) is not None and value is not False and value != []:
            raise InputError(
                f"--{name.replace('_', '-')} is for the built-in engine. Give {title} its own flag with --engine-arg."
            )
    if args.weights == "random":
        raise InputError(f"--weights random is for the built-in engine. {title} needs a checkpoint's folder.")
    if args.engine == "trtllm" and api_key:
        raise InputError(
            "TensorRT-LLM checks no API key, so --api-key or ADAMK_API_KEY would protect nothing. Leave both unset, "
            "and put a proxy in front."
        )
    if args.engine == "vllm" and "adamk" not in os.environ.get("VLLM_PLUGINS", "adamk").split(","):
        raise InputError("VLLM_PLUGINS leaves adamk out, so vLLM would not load the plugin. Add adamk to it.")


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
