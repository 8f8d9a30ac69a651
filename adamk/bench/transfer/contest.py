"""The runs, each a whole process from an empty store, and the targets that they are held to."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from adamk.bench.transfer import stopwatch
from adamk.bench.transfer.loopback import Certificate, running_registry, write_checkpoint
from adamk.errors import UnavailableError

MOST_MEMORY_BYTES = 200_000_000
LEAST_SPEED = 0.8
"""Of a pull by oras."""
ROUNDS = 5

PUSH, PULL, ORAS_PULL = "adamk push", "adamk pull", "oras pull"
_ADAMK = (sys.executable, "-m", "adamk")
_STOPWATCH = (sys.executable, "-I", "-S", stopwatch.__file__)


@dataclass(frozen=True)
class Run:
    command: str
    wall_s: float
    cpu_s: float
    """Without the registry's."""
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    artifact_bytes: int
    runs: Sequence[Run]

    def of(self, command: str) -> list[Run]:
        return [run for run in self.runs if run.command == command]

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.of(PUSH) + self.of(PULL))

    @property
    def speed(self) -> float:
        """Over that of oras. Each pull is compared with its neighbour in time, which met much the same load."""
        pairs = zip(self.of(PULL), self.of(ORAS_PULL), strict=True)
        return statistics.median(theirs.wall_s / ours.wall_s for ours, theirs in pairs)

    @property
    def misses(self) -> list[str]:
        missed = []
        if self.peak_bytes >= MOST_MEMORY_BYTES:
            missed.append(f"A transfer took {self.peak_bytes / 1e6:.0f} MB, not under {MOST_MEMORY_BYTES / 1e6:.0f}.")
        if self.speed < LEAST_SPEED:
            missed.append(f"Pulling is {self.speed:.2f} times as fast as with oras, not {LEAST_SPEED} or more.")
        return missed


def measure(least_bytes: int, tls: bool, say: Callable[[str], None], rounds: int = ROUNDS) -> Result:
    """Works in the temporary folder, and leaves the local store alone."""
    if missing := [program for program in ("docker-registry", "oras") if not shutil.which(program)]:
        raise UnavailableError(f"This benchmark needs {' and '.join(missing)} on the PATH.")
    # The checkpoint and the artifact, then the artifact and the registry's copy.
    if (free := shutil.disk_usage(tempfile.gettempdir()).free) < (needed := 2.1 * least_bytes):
        raise UnavailableError(
            f"This benchmark needs {needed / 1e9:,.1f} GB in {tempfile.gettempdir()}, and {free / 1e9:,.1f} GB are "
            "free. Set TMPDIR to another folder, or lower --gigabytes."
        )
    with tempfile.TemporaryDirectory(prefix="adamk-bench-") as folder:
        work = Path(folder)
        say("Building the artifact...")
        artifact = _build(work, least_bytes)
        size = sum(file.stat().st_size for file in artifact.rglob("*") if file.is_file())
        certificate = Certificate.make(work) if tls else None
        access = ["--ca-file", str(certificate.file)] if certificate else ["--plain-http"]
        runs = []

        def timed(name: str, *command: str) -> None:
            os.sync()  # So that no run pays for the writes of the one before.
            runs.append(Run(name, *json.loads(_output(work, name, *_STOPWATCH, *command, *access))))
            say(f"{name}: {runs[-1].wall_s:.1f} s")
            for leftover in ("cache", "out"):
                shutil.rmtree(work / leftover, ignore_errors=True)

        with running_registry(work, certificate) as host:
            reference = f"{host}/bench:1"
            timed(PUSH, *_ADAMK, "push", str(artifact), reference)
            pulls = [(PULL, *_ADAMK, "pull", reference, "--out"), (ORAS_PULL, "oras", "pull", reference, "--output")]
            for _ in range(rounds):
                for pull in pulls:
                    timed(*pull, str(work / "out"))
                pulls.reverse()  # So that a drift in the machine's load favours neither.
    return Result(size, runs)


def _build(work: Path, least_bytes: int) -> Path:
    """With the store emptied afterwards, so that the push has to check every byte before it sends it."""
    write_checkpoint(checkpoint := work / "checkpoint", least_bytes)
    settings = [f"model.source={checkpoint}", "+gpu=l20", "batch.max_context=128", "bundle_weights=true"]
    built = _output(work, "adamk deploy", *_ADAMK, "deploy", *settings, "--out", str(work / "out"), "--json")
    for leftover in (checkpoint, work / "cache"):
        shutil.rmtree(leftover)
    return Path(json.loads(built)["path"])


def _output(work: Path, name: str, *command: str) -> str:
    environment = os.environ | {"ADAMK_CACHE": str(work / "cache"), "DOCKER_CONFIG": str(work / "docker")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UnavailableError(f"`{name}` failed in the benchmark:\n{done.stderr[-2000:].strip()}")
    return done.stdout
