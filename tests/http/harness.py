"""A real server in the test's process, over the CPU engine or over a service that follows a script."""

import json
import threading
import time
from argparse import ArgumentParser
from contextlib import contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import httpx
from prometheus_client.parser import text_string_to_metric_families

from adamk.cli.host import serve
from adamk.cli.host.catalogues import CatalogueLoader
from adamk.runtime.http.server import Server
from adamk.runtime.serving.api import Admission, Event, Statistics

TEMPLATE = (
    "<s>{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not ' ~ m.content) }}{% endif %}"
    "[{{ m.role }}{{ m.name }}]{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}[{{ mood }}]{% endif %}"
)


def arguments(artifact, *flags):
    parser = ArgumentParser()
    serve.add_arguments(parser)
    return parser.parse_args([str(artifact.path), "--port", "0", "--device", "cpu", *flags])


@dataclass
class Running:
    server: Server
    http: httpx.Client

    @property
    def url(self):
        return self.server.url

    def openai(self, key="none"):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60)

    def post(self, **body):
        return self.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)

    def answer(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, **body):
        response = self.post(**body, stream=True)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, nothing = response.text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, name, **labels):
        return metric(self.http.get("/metrics").text, name, **labels)


def metric(text, name, **labels):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    (value,) = [s.value for s in samples if s.name in (name, f"adamk:{name}") and labels.items() <= s.labels.items()]
    return value


@contextmanager
def listening(artifact, *flags):
    server = Server(artifact, serve.settings_of(arguments(artifact, *flags), artifact))
    try:
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False, verify=False) as http:
            yield Running(server, http)
    finally:
        server.close()


@contextmanager
def running(artifact, *flags, service=None, tokenizer=None):
    with listening(artifact, *flags) as started:
        if service:
            started.notes = started.server.start(service, tokenizer)
        else:
            args = arguments(artifact, *flags)
            started.notes = serve.load(started.server, artifact, args, CatalogueLoader(artifact, args))
        started.server.open()
        yield started


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class Scripted:
    """A service that gives every request the tokens of `script`, one a step, and a step every `step_s`."""

    notes, failure, end_tokens = (), None, frozenset({2})

    def __init__(self, artifact, script=(), step_s=0):
        self.artifact, self.script, self.step_s = artifact, script, step_s
        self.requests = []
        self._inbox, self._open = SimpleQueue(), {}

    def start(self, on_events, on_failure):
        self._on_events = on_events
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, requests):
        self.requests = list(requests)
        self._inbox.put(lambda: self._open.update({request.id: self._events(request) for request in requests}))

    def cancel(self, request):
        self._inbox.put(lambda: self._open.pop(request, None) and self._on_events([Event(request, None, "cancelled")]))

    def statistics(self):
        return Statistics(running=len(self._open), batch_limit=16)

    def close(self):
        self._inbox.put(None)
        self._thread.join()

    def _events(self, request):
        script = self.script[: request.max_tokens]
        ends = request.stop_tokens | (frozenset() if request.ignore_eos else self.end_tokens)
        for count, token in enumerate(script, 1):
            reason = "stop" if token in ends else "length" if count == len(script) else None
            yield Event(request.id, token, reason, token in ends, admission=Admission(0, 0) if count == 1 else None)

    def _run(self):
        due = 0
        while True:
            try:
                idle = not self._open
                if (action := self._inbox.get(block=idle)) is None:
                    return
                action()
                due = time.perf_counter() if idle else due
            except Empty:
                due += self.step_s
                time.sleep(max(due - time.perf_counter(), 0))
                events = [next(each) for each in self._open.values()]
                self._open = {e.request: self._open[e.request] for e in events if not e.finish_reason}
                self._on_events(events)
