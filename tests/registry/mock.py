"""A registry in memory, on loopback. A test gives it a fault or a quirk by adding to `hooks`."""

import json
import re
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from adamk.artifact.encoding import digest_of
from adamk.artifact.manifest import MANIFEST


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes

    def gets(self, digest):
        return self.method == "GET" and self.path.endswith(digest)


@dataclass
class Reply:
    status: int | None
    """None hangs up without an answer."""
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """How much of the body is sent before the connection is cut."""
    stall: threading.Event | None = None
    """Is awaited at the cut."""


class MockRegistry(ThreadingHTTPServer):
    """All its repositories share their content. The first hook to give a Reply answers; else `answer` does."""

    request_queue_size = 64

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.host}"
        self.blobs, self.manifests, self.uploads, self.hooks, self.requests = {}, {}, {}, [], []
        self._lock = threading.Lock()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.file, certificate.key)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def reference(self, suffix=":1"):
        return f"{self.host}/models/tiny{suffix}"

    def hold(self, bundle, tag="1"):
        contents = dict(bundle.contents())
        self.hold_manifest(contents.pop(MANIFEST), tag)
        self.blobs |= {digest_of(data): data for data in contents.values()}
        return self.reference(f":{tag}")

    def hold_manifest(self, manifest, tag="1"):
        self.manifests[tag] = self.manifests[digest_of(manifest)] = manifest

    def downloads(self, digest):
        """The Range of each request for a blob."""
        return [request.headers["Range"] for request in self.requests if request.gets(digest)]

    def answer(self, request):
        found = re.fullmatch(r"/v2/.+/(manifests|blobs/uploads|blobs|tags)/([^/]*)", request.path)
        if not found:
            return Reply(404, b"404 page not found")
        with self._lock:
            return getattr(self, "_" + found[1].rpartition("/")[2])(request, found[2])

    def handle_error(self, request, client_address):
        """Clients are killed and hang up on purpose."""

    def _tags(self, request, name):
        return Reply(200, json.dumps({"tags": [tag for tag in self.manifests if ":" not in tag]}).encode())

    def _manifests(self, request, name):
        if request.method == "PUT":
            self.hold_manifest(request.body, name)
            return Reply(201, headers={"Docker-Content-Digest": digest_of(request.body)})
        return Reply(200, self.manifests[name]) if name in self.manifests else Reply(404)

    def _blobs(self, request, digest):
        if (data := self.blobs.get(digest)) is None:
            return Reply(404)
        if not (wanted := request.headers["Range"]):
            return Reply(200, data)
        if (start := int(wanted[len("bytes=") : -1])) >= len(data):
            return Reply(416)
        return Reply(206, data[start:], {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"})

    def _uploads(self, request, name):
        if request.method == "POST":
            self.uploads[name := str(len(self.uploads))] = b""
        if request.method == "DELETE":
            self.uploads[name] = None
            return Reply(204)
        if (held := self.uploads[name]) is None:
            return Reply(404)
        if int(request.headers.get("Content-Range", f"{len(held)}-").partition("-")[0]) != len(held):
            return Reply(416)
        self.uploads[name] = held = held + request.body
        if request.method != "PUT":
            headers = {"Location": f"{name}?state=a%2Fb", "Range": f"0-{max(len(held) - 1, 0)}"}
            return Reply(204 if request.method == "GET" else 202, headers=headers)
        if request.query != {"state": ["a/b"], "digest": [digest_of(held)]}:
            return Reply(400, complaint("digest did not match uploaded content"))
        self.blobs[digest_of(held)] = held
        return Reply(201)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        """As Go's server does, it answers a TLS handshake on a plain port in plain text."""
        if self.rfile.peek(1)[:1] == b"\x16":
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, url.path, parse_qs(url.query), self.headers, body))
        reply = next(filter(None, (hook(request) for hook in (*self.server.hooks, self.server.answer))))
        if reply.status:
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body[: reply.cut_at])
        if reply.stall:
            reply.stall.wait(60)
        if reply.status is None or reply.cut_at is not None:
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def complaint(message):
    return json.dumps({"errors": [{"code": "DENIED", "message": message}]}).encode()


def forbid_what_is_absent(registry):
    """As Artifactory does."""

    def hook(request):
        if request.method in ("GET", "HEAD") and "/uploads/" not in request.path:
            return registry.answer(request).status == 404 and Reply(403, complaint("no permission for manifest"))

    registry.hooks.append(hook)


def times(count, hook):
    """`hook`, until it has answered `count` times."""
    left = iter(range(count))
    return lambda request: (reply := hook(request)) and next(left, None) is not None and reply


@contextmanager
def serving(certificate=None):
    with MockRegistry(certificate) as registry:
        threading.Thread(target=registry.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield registry
        finally:
            registry.shutdown()
