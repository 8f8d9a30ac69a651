"""Catalogues as clients see them, and their replacement in a running server."""

import hashlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.checkpoint.samples import read, write_checkpoint, write_tokenizer
from tests.http.harness import TEMPLATE, Running, running
from tests.runtime.samples import write_artifact

SAMPLES = {"choice_list": "ads", "n": 48, "seed": 1, "temperature": 100}


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_an_answer_is_a_whole_item_with_its_ids(tmp_path, kind):
    folder = write_checkpoint(tmp_path / "model", eos_token_id=2)
    write_tokenizer(folder, kind, ["<b_3>"], chat_template=TEMPLATE)
    (file := tmp_path / "ads.csv").write_text(
        "id,text,token_ids\n1,<s><b_3>,\n2,<s><b_3>,\n007,<s><b_3> do,\n,hello,\n4,,319"
    )
    expected = {"<s><b_3>": ["1", "2"], "<s><b_3> do": ["007"], "hello": [], "": ["4"]}
    with running(write_artifact(tmp_path, read(folder), batch_sizes=(8,)), "--choice-list", f"ads={file}") as served:
        choices = served.answer(prompt="a", **SAMPLES)["choices"]
        assert {choice["text"]: choice["item_ids"] for choice in choices} == expected
        chats = served.answer(messages=[{"role": "user", "content": "a"}], **SAMPLES)["choices"]
        assert {chat["message"]["content"]: chat["item_ids"] for chat in chats} == expected

        pieces = [event["choices"][0] for event in served.events(prompt="a", **SAMPLES)]
        assert all(("item_ids" in piece) == bool(piece["finish_reason"]) for piece in pieces)
        for choice in choices:
            own = [piece for piece in pieces if piece["index"] == choice["index"]]
            assert ("".join(it["text"] for it in own), own[-1]["item_ids"]) == (choice["text"], choice["item_ids"])

        (sent,) = served.answer(prompt="a", guided_choice=["<s><b_3>"])["choices"]
        assert sent["text"] == "<s><b_3>" and "item_ids" not in sent


@contextmanager
def serving_process(*words):
    """Gives a client, and a function that sends SIGHUP and returns what the server then logs of its catalogue."""
    command = [sys.executable, "-m", "adamk", "serve", *words, "--device", "cpu", "--port", "0", "--no-request-log"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}

    def reload():
        process.send_signal(signal.SIGHUP)
        return next(line for line in process.stderr if "The catalogue" in line)

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        (watchdog := threading.Timer(120, process.kill)).start()
        try:
            url = next(line for line in process.stderr if "Ready at" in line).split()[4].removesuffix(",")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield Running(None, http), reload
            process.terminate()
            assert process.wait(60) == 0
        finally:
            watchdog.cancel()
            process.kill()


def offered(served):
    """The one item of the catalogue, and the catalogue's digest."""
    (choice,) = served.answer(prompt="a", choice_list="ads")["choices"]
    return choice["text"], *choice["item_ids"], served.http.get("/version").json()["catalogues"]["ads"]


def write_catalogue(file, text, name):
    file.write_text(f"text,id\n{text},{name}")
    return text, name, f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"


def test_a_new_file_is_taken_without_dropping_a_request_and_a_bad_one_is_not(artifact, tmp_path):
    monday = write_catalogue(file := tmp_path / "ads.csv", "boots", "1")
    with serving_process(artifact.path, "--choice-list", f"ads={file}") as (served, reload):
        assert offered(served) == monday
        tuesday, done = write_catalogue(file, "sandals", "2"), threading.Event()
        assert offered(served) == monday

        def ask():
            return {offered(served)[:2] for _ in iter(lambda: done.wait(0.02), True)}

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(ask) for _ in range(2)]
            try:
                assert f"ads now has 1 item of up to 7 tokens ({tuesday[2]})" in reload()
            finally:
                done.set()
            assert all({monday[:2]} <= client.result() <= {monday[:2], tuesday[:2]} for client in clients)
        assert offered(served) == tuesday

        file.write_text("text,id\nhats,3\n,4")
        assert f"stay as they were. {file}, line 3" in reload()
        assert offered(served) == tuesday
