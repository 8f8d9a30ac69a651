"""A stand-in for the model hub on loopback, serving one repository from folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

HUB_ID = "some-owner/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.main = None
        self.refusal = None
        self.mask = None
        self.hang_ups = 0
        self.requests = []
        self.downloads = []

    def publish(self, folder):
        self.main = f"{len(self.commits) + 1:x}" * 40
        self.commits[self.main] = folder
        return self.main


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.hang_ups:
            hub.hang_ups -= 1
            return None
        found = re.match(rf"(?:/api/models)?/{HUB_ID}/(resolve|tree)/([^/?]+)/?([^?]*)", self.path)
        if hub.refusal or not found:
            return self._send(403 if hub.refusal else 404, {"X-Error-Code": hub.refusal or "RepoNotFound"})
        route, revision, name = found.groups()
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        if route == "tree":
            return self._send(200, {}, json.dumps([_entry(path, hub.mask) for path in folder.iterdir()]).encode())
        if not (folder / name).exists():
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, headers, content[int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(name)
        return self._send(200, headers, content)

    do_HEAD = do_GET

    def _send(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _entry(path, mask):
    size = path.stat().st_size
    entry = {"type": "file", "path": path.name, "size": size, "oid": "0" * 40}
    if path.suffix == ".safetensors":
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest() if mask is None else mask
        entry["lfs"] = {"oid": sha256, "size": size, "pointerSize": 134}
    return entry


@contextmanager
def serving(download_cache):
    """Points the hub's client at the stand-in, with a download cache of its own and no token."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(download_cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
