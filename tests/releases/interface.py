"""What a program can rely on, as lines of `SUBJECT` or `SUBJECT: PROPERTY`. A subject's last word is its own name."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import adamk
from adamk.artifact.store import open_artifact
from adamk.cli.main import COMMANDS, command_parser
from adamk.config import presets
from adamk.config.schema import Config
from adamk.ir.choices import CHOICES
from adamk.presets import CONF
from adamk.runtime.server.schema import ChatBody, CompletionBody
from tests.registry.mock import serving
from tests.releases import measured
from tests.releases.samples import FILE, LOCK, run, tune
from tests.server.harness import running

CALLED = (
    "adamk:build", "adamk:load", "adamk.artifact.store:open_artifact", "adamk.artifact.vllm:engine_options",
    "adamk.errors:AdamkError", "adamk.errors:InputError", "adamk.errors:DoesNotFitError", "adamk.errors:CheckError",
    "adamk.errors:UnavailableError", "adamk.runtime.plugins.trtllm:install",
    "adamk.runtime.plugins.trtllm:install_from_shim", "adamk.runtime.serving:open_service",
    "adamk.runtime.serving.api:Options", "adamk.runtime.serving.api:Request", "adamk.runtime.serving.api:Sampling",
    "adamk.artifact.graph:Graph", "adamk.artifact.graph:Op", "adamk.artifact.graph:Weight", "adamk.tune.fit:refit",
    "adamk.ir.dialect:ScaleOp.of",
)  # fmt: skip
"""Functions, and classes that a program makes itself. The default pipeline's passes and their options count too."""
GIVEN = (
    "adamk:__version__", "adamk.artifact.vllm:ENVIRONMENT", "adamk.compiler:BuildResult", "adamk.compiler:RefusedError",
    "adamk.runtime:Engine", "adamk.runtime:Completion", "adamk.runtime:Piece", "adamk.runtime.serving.api:Service",
    "adamk.runtime.serving.api:Event", "adamk.runtime.serving.api:Logprobs", "adamk.runtime.serving.api:Statistics",
    "adamk.runtime.serving.api:ParameterError", "adamk.runtime.serving.api:QueueFullError",
    "adamk.runtime.serving.api:NotServingError", "adamk.artifact.artifact:Artifact", "adamk.artifact.bundle:Bundle",
    "adamk.artifact.plan:Plan", "adamk.checkpoint:Checkpoint", "adamk.ir.opgraph:OpGraph", "adamk.passes.base:Pass",
    "adamk.passes.base:Value", "adamk.spec:Deployment", "adamk.spec:Target",
)  # fmt: skip
"""Values, and classes whose instances come from adamk: their members are public, and their constructors are not."""
_ONLY = {
    "Artifact": "digest kernel_digest name path plan graph",
    "Bundle": "with_files summary files",
    "Checkpoint": "config dtype max_positions",
    "Engine": "generate stream generate_batch teacher_force notes weights close",
    "RefusedError": "plan exit_code",
}
"""The other members of these classes are adamk's own."""

_KEYED_BY_DATA = {"files", "weight_files", "formats", "timings", "items", "pin", "architecture", "pipeline", "passes"}
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def interface(artifact):
    """Writes in the working folder, which has the samples' deployment file, lock, record and checkpoint."""
    return {*_commands(), *_config(), *_python(), *_results(artifact), *_http(artifact)}


def broken(pinned, now):
    """What is gone or has changed, and what an existing command, function or section has come to require."""
    gone = {line for line in pinned - now if not line.endswith(": required")}
    demands = {line for line in now - pinned if line.endswith(": required")}
    return sorted(gone | {line for line in demands if line.partition(": ")[0].rpartition(" ")[0] in pinned})


def _facts(subject, *properties):
    return [subject, *(f"{subject}: {text}" for text in properties if text)]


def _commands():
    for name in COMMANDS:
        yield f"command {name}"
        actions = command_parser(name)._actions
        positional = [action for action in actions if not action.option_strings]
        for action in actions:
            values = {None: "takes a value", 0: "a switch"}.get(action.nargs, f"takes {action.nargs}")
            required = action.required and action.nargs not in ("*", "?")
            default = action.default not in (None, False, [], "==SUPPRESS==") and f"default {action.default}"
            choices = [f"may be {choice}" for choice in action.choices or ()]
            for flag in action.option_strings or [f"argument{positional.index(action)}"]:
                yield from _facts(f"command {name} {flag}", values, required and "required", default, *choices)
    source = "".join(path.read_text() for path in Path(adamk.__file__).parent.rglob("*.py"))
    yield from (f"environment {name}" for name in re.findall(r'"(ADAMK_[A-Z_]+)"', source))


def _config():
    yield from _keys("config", Config)
    yield from (f"config search pin {name}" for name in CHOICES)
    for group in presets.GROUPS:
        yield from (f"preset {group} {path.stem}" for path in presets.options(group, [CONF]))


def _keys(subject, model):
    yield subject
    for name, field in model.model_fields.items():
        key, kinds = f"{subject} {field.alias or name}", list(_nested(field.annotation))
        default = field.default if isinstance(field.default, int | float | str | tuple) else None
        words = [f"may be {word}" for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
        yield from _facts(key, field.is_required() and "required", default is not None and f"default {default}", *words)
        for kind in kinds:
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from _keys(key, kind)


def _nested(kind):
    yield kind
    for argument in get_args(kind):
        yield from _nested(argument)


def _python():
    pipeline = (CONF / "pipeline" / "default.yaml").read_text()
    passes = [":".join(found) for found in re.findall(r"_target_: (\S+)\.(\w+)", pipeline)]
    for name in (*CALLED, *passes, *GIVEN):
        value, subject = resolve_name(name), f"python {name.replace(':', '.')}"
        yield subject
        if name not in GIVEN and (is_dataclass(value) or not inspect.isclass(value)):
            yield from _parameters(subject, value)
        if inspect.isclass(value) and name not in passes:
            yield from _members(subject, value)


def _members(subject, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("adamk")]
    if issubclass(kind, Exception):
        yield from _facts(subject, f"exit code {kind.exit_code}", *(f"is a {base.__name__}" for base in own[1:]))
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    if only := _ONLY.get(kind.__name__):
        names = {*names, *kind.__init__.__code__.co_names} & set(only.split())
    for name in (name for name in names if not name.startswith("_")):
        yield f"{subject}.{name}"
        is_field = is_dataclass(kind) and name in [field.name for field in fields(kind)]
        if not is_field and (inspect.isfunction(member := getattr(kind, name, None)) or inspect.ismethod(member)):
            yield from _parameters(f"{subject}.{name}", member)


def _parameters(subject, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, parameter in enumerate(parameters):
        name = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, parameter.name)
        default = parameter.default
        yield from _facts(
            f"{subject} {name}",
            parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and f"position {place}",
            default is parameter.empty and name == parameter.name and "required",
            isinstance(default, int | float | str | None) and f"default {default!r}",
        )


def _json(subject, value, name=""):
    """A key whose value is null says nothing of its type."""
    yield from _facts(subject, _JSON_TYPES.get(type(value)))
    if isinstance(value, list) and name not in _KEYED_BY_DATA:
        for item in value:
            yield from _json(f"{subject}[]", item)
    elif isinstance(value, dict) and name not in _KEYED_BY_DATA:
        for key, item in value.items():
            if name != "choices" or "." not in key:  # The others go by the stages that the search picks.
                yield from _json(f"{subject}.{key}", item, key)


def _results(artifact):
    cpu, image = ("--device", "cpu"), ("--image", "registry.example.com/adamk:1")
    untuned = ("-f", FILE, "search.record=null")
    with serving() as registry:
        results = {
            "init": run("init", "new.yaml", "--force"),
            "config": run("config", *untuned),
            "plan": run("plan", *untuned),
            "diff": run("diff", artifact, FILE, "slo.tpot_ms=30"),
            "deploy-stale": run("deploy", "-f", FILE, "version=2", "--locked", code=4),
            "deploy": run("deploy", "-f", FILE, "version=2", "--push", registry.reference("")),
            "inspect": run("inspect", artifact, "--html", "page.html"),
            "push": run("push", artifact, registry.reference(":1")),
            "pull": run("pull", registry.reference(":1")),
            "export": run("export", artifact, "--out", "again.tar"),
            "prune": run("prune", "--dry-run"),
            "render": run("render", LOCK, "--repository", registry.reference(""), *image, "--out", "pods.yaml"),
            "run": run("run", artifact, "--prompt", "a", "--max-tokens", 1, *cpu),
            "verify": run("verify", artifact, *cpu),
            "bench": run("bench", artifact, "--context", 16, "--no-baseline", *cpu),
            "tune": tune("-f", FILE, "--out", "again.tuning.yaml"),
        }
    for command, result in (*results.items(), *measured.results(artifact)):
        yield from _json(f"json {command}", result)


def _http(artifact):
    yield from _keys("request /v1/completions", CompletionBody)
    yield from _keys("request /v1/chat/completions", ChatBody)
    options = {"max_tokens": 1, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    text = {"prompt": "a", **options}
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 1, **options}
    usage = {"stream_options": {"include_usage": True}}
    with running(open_artifact(artifact)) as served:
        answers = {
            "/v1/completions": served.answer(**text),
            "/v1/completions-stream": served.events(**text, **usage),
            "/v1/chat/completions": served.answer(**chat),
            "/v1/chat/completions-stream": served.events(**chat, **usage),
            "error": served.post(prompt="a", n=0).json(),
            **{path: served.http.get(path).json() for path in ("/v1/models", "/health", "/version")},
        }
        metrics = served.http.get("/metrics").text
    yield from (f"route {method} {route.path}" for route in served.server.app.routes for method in route.methods)
    for path, answer in answers.items():
        yield from _json(f"response {path}", answer)
    for family in text_string_to_metric_families(metrics):
        if family.name.startswith("adamk:") and not family.name.endswith("_created"):
            labels = (f"label {label}" for sample in family.samples for label in sample.labels)
            yield from _facts(f"metric {family.name}", family.type, *labels)
