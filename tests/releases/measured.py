"""The JSON of commands that need a GPU, another engine or minutes: each runs with its measuring replaced.

What is measured is made up from its class's fields, none of them null, so that every key shows with its type.
"""

import json
from collections.abc import Sequence
from dataclasses import is_dataclass
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints
from unittest.mock import patch

from adamk.bench import engine_check, plugins
from adamk.bench.paper.result import Result
from adamk.bench.requests import RequestTime
from adamk.bench.row import Row
from adamk.bench.served.figure import Figure
from adamk.bench.transfer import run as transfer
from adamk.bench.variants import Case
from adamk.bench.verify import LogitsCheck
from adamk.cli import verify
from adamk.runtime.plugins.comparison import Comparison
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.takeover import Takeover
from adamk.view.spread import StepTimes
from adamk.view.trace import Subject, Trace
from tests.releases.samples import FILE, run

_CPU = ("--device", "cpu")
_VALUES = {bool: True, int: 1, float: 0.01, str: "a"}


def specimen(kind, **given):
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return kind(
            **{name: specimen(hint) for name, hint in get_type_hints(kind).items() if name not in given} | given
        )
    if origin in (tuple, Sequence):
        return (specimen(arguments[0]),)
    if origin in (Union, UnionType):
        return specimen(arguments[0])
    return arguments[0] if origin is Literal else _VALUES[kind]


def results(artifact):
    """By command. The working folder is as for `interface`."""
    yield from (("bench", result) for result in _benchmarks(artifact))
    yield from (("verify", result) for result in _verifications(artifact))
    yield "trace", _trace(artifact)
    yield "plugin-report", _report(artifact)


def _benchmarks(artifact):
    def measuring(found):
        return lambda _device, _baselines, _progress, finished, *_: SimpleNamespace(artifact=lambda *_: finished(found))

    with patch("adamk.bench.run.Run", measuring(specimen(Row))):
        yield run("bench", artifact, *_CPU, code=5)  # A baseline has failed.
    with patch("adamk.bench.served.ServedRun", measuring(specimen(Figure))):
        yield run("bench", artifact, "--serve", *_CPU)
    with patch("adamk.bench.paper.run.run_paper", lambda *given: given[-1](specimen(Result))):
        yield run("bench", "--paper", *_CPU, code=5)
    with patch.object(plugins, "plugin_rows", return_value=[specimen(plugins.PluginRow, layout=min(plugins.SERVED))]):
        yield run("bench", artifact, "--plugins", *_CPU)
    runs = [specimen(transfer.Run, command=command) for command in (transfer.PULL, transfer.ORAS_PULL)]
    with patch.object(transfer, "measure", return_value=specimen(transfer.Result, runs=runs)):
        yield run("bench", "--registry")


def _verifications(artifact):
    times = [specimen(engine_check.StepTimes)], {"kernel_steps": 1, "engine_steps": 1}
    check = SimpleNamespace(compare=lambda: [specimen(engine_check.Agreement)], time=lambda: times)
    with patch("adamk.cli.verify_engine.find_spec"), patch.object(engine_check, "EngineCheck", return_value=check):
        yield run("verify", artifact, "--engine", "vllm", *_CPU)

    timed = run("deploy", "-f", FILE, "version=3", "slo.ttft_ms=1000")["path"]
    with (
        patch.object(verify, "_verify_logits", verify._verify_variants),  # Only a GPU comes to the variants.
        patch("adamk.bench.variants.check_variants", return_value=[(specimen(Case), specimen(LogitsCheck))]),
        patch("adamk.bench.requests.time_requests", return_value=specimen(RequestTime)),
    ):
        yield run("verify", timed, "--weights", "random", *_CPU)


def _trace(artifact):
    with (
        patch("adamk.cli.trace._schedule_that_runs", return_value=("", SimpleNamespace(batch=1, context=1))),
        patch("adamk.view.record.record", return_value=[Trace(specimen(Subject), (), ((0, 1),))]),
        patch("adamk.view.perfetto.encode_trace", return_value=b""),
        patch("adamk.view.spread.step_times", return_value=[specimen(StepTimes)]),
    ):
        return run("trace", artifact, "--out", "trace.json")


def _report(artifact):
    """The file of ADAMK_REPORT."""
    takeover = Takeover("vllm", Settings(str(artifact), report=Path("report.json")), quiet=True)
    takeover.comparisons.append(specimen(Comparison))
    takeover.decline("a reason")
    return json.loads(Path("report.json").read_text())
