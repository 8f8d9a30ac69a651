"""`adamk serve --engine vllm` over HTTP, as an operator starts it, with the real vLLM on the CPU."""

import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from adamk.gitops.servers import SERVERS
from tests.models import save_tiny, tiny_model
from tests.vllm_engine.samples import NEEDS_VLLM, PYTHON, ROOT, build, config_of, log_probabilities

pytestmark = NEEDS_VLLM

CONFIG = config_of("qwen3")
POISON = 201
"""Its embedding is NaN. The plugin's comparison at start-up does not draw it."""
ON_A_CPU = [
    "--dtype=float32", "--attention-backend=auto", "--enforce-eager", "--distributed-executor-backend=uni",
    f"--kv-cache-memory-bytes={64 << 20}", '--compilation-config={"custom_ops": ["none"]}', "--skip-tokenizer-init",
]  # fmt: skip
WAIT_SECONDS = 900


@dataclass
class Server:
    process: subprocess.Popen
    http: httpx.Client
    folder: Path

    def complete(self, prompt, count, **more):
        body = {"model": "ranker", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | {"return_token_ids": True} | more)

    def wait_for(self, condition):
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            with suppress(httpx.TransportError):
                if condition():
                    return
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-6000:]
            time.sleep(0.2)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def report(self):
        return json.loads((self.folder / "report").read_text())


@pytest.fixture(scope="module")
def server(environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    file = save_tiny(folder / "checkpoint", CONFIG, dtype=torch.float32) / "model.safetensors"
    weights = load_file(file)
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(weights, file)
    built = build(file.parent, CONFIG)
    # adamk replaces itself with vLLM, so the shim gets in as a plugin of vLLM's.
    (package := folder / "path/shim-0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: shim\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.general_plugins]\nshim = tests.vllm_engine.shim:install\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [
        *(PYTHON, "-m", "adamk", "serve", built["artifact"], "--weights", built["model"], f"--port={port}"),
        *(*SERVERS["vllm"].arguments, f"{SERVERS['vllm'].drain_option}60", "--served-model-name=ranker"),
        *(f"--engine-arg={word}" for word in ON_A_CPU),
    ]
    variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{package.parent}"}
    variables |= {"ADAMK_API_KEY": "sesame", "ADAMK_REPORT": str(folder / "report")}
    key = {"Authorization": "Bearer sesame"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=key, timeout=WAIT_SECONDS, trust_env=False) as http,
    ):
        try:
            (server := Server(process, http, folder)).wait_for(lambda: http.get("/health").status_code == 200)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_greedy(reply, prompt, count):
    assert reply.status_code == 200, reply.text
    tokens = reply.json()["choices"][0]["token_ids"]
    assert len(tokens) == count
    log_probabilities(tiny_model(CONFIG), prompt, tokens)


def test_the_kernel_decodes_the_tokens_of_transformers(server):
    before = server.report["kernel_steps"]
    assert_greedy(server.complete([5, 6, 7], 40), [5, 6, 7], 40)
    server.wait_for(lambda: server.report["kernel_steps"] >= before + 39)
    assert server.report["declined"] is None and "takes over vLLM's decode-only batches" in server.log


def test_logits_that_are_not_finite_fail_their_request_alone(server):
    """A prompt of one token is a step of the kernel's, and a longer one the engine's."""
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(server.complete, [9, 8], 90)
        assert [server.complete(prompt, 5).status_code for prompt in ([POISON], [5, POISON, 7])] == [500, 500]
        stream = server.complete([POISON], 5, stream=True).text
        assert '"error"' in stream and '"token_ids":[' not in stream.replace("prompt_token_ids", "")
        assert_greedy(beside.result(), [9, 8], 90)
    assert_greedy(server.complete([3], 5), [3], 5)
    assert server.log.count("has failed. Its logits are not finite") == 3


def test_the_key_guards_v1_and_an_autoscaler_finds_its_metrics(server):
    def status(path):
        return server.http.post(path, json={"prompt": [5], "max_tokens": 1}, headers={"Authorization": ""}).status_code

    assert (status("/v1/completions"), status("/invocations")) == (401, 200)
    assert not SERVERS["vllm"].key_guards_all and "sesame" not in server.log
    text = server.http.get(SERVERS["vllm"].metrics_path).text
    assert all(f"\n{SERVERS['vllm'].metric_prefix}num_requests_{name}{{" in text for name in ("running", "waiting"))


def test_sigterm_ends_it(server):
    server.process.terminate()
    assert server.process.wait(WAIT_SECONDS) == 0, server.log[-6000:]
