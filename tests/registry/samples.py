"""Artifacts with bundled weights, and the ways that tests run adamk and other programs."""

import base64
import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from adamk.artifact.encoding import digest_of
from adamk.store.writing import write_folder
from tests.artifact.samples import read_tree, sample_bundle

MIB = 1 << 20
TENSORS = "weights/model.safetensors"
WEIGHTS = random.Random(0).randbytes(3 * MIB + 17)
WEIGHTS_DIGEST = digest_of(WEIGHTS)
USER, PASSWORD = "operator", "open:sesame"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def bundled(weights=WEIGHTS, version="1", **options):
    files = {TENSORS: weights, "weights/tokenizer.json": b"{}"}
    return replace(sample_bundle(version=version, **options), bundled=files)


def written(parent, bundle):
    write_folder(folder := parent / bundle.record.folder_name(bundle.digest), bundle.contents())
    return folder


def holds_exactly(folder, bundle):
    return read_tree(Path(folder)) == bundle.contents()


def log_in(config):
    folder = Path(os.environ["DOCKER_CONFIG"])
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def start_adamk(*words, **options):
    command = [sys.executable, "-m", "adamk", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def need(*programs):
    """ADAMK_TEST_NEED_PROGRAMS=1 makes a missing one a failure, as in CI."""
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("ADAMK_TEST_NEED_PROGRAMS") else pytest.skip
        stop(f"needs {' and '.join(missing)} on the PATH; see docs/testing.md")


def run(program, *words, succeeds=True):
    need(program)
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout
