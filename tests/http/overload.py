"""Ten times as many clients as a server decodes at once, with mixed lengths and cancellations. For a CPU or a GPU."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress

import httpx

from adamk.bench.served.client import connect, serving
from tests.http.harness import eventually, metric

PATH = "/v1/completions"
OUTCOMES = {"answered", "streamed", "stopped", "chosen", "left", "overlong", "queue full"}
CHOICES = [" a b", " a b c", " d"]
CHOICE_TOKENS = max(map(len, CHOICES)) + 1
"""At most: one for each character, and an end token."""
_SLACK_BYTES = 20 * 2**20
"""Both allocators keep what their busiest moment needed. This is one segment of PyTorch's."""


def overload(artifact, device, seconds):
    """Starts `adamk serve` with random weights, overloads it and drains it. Returns how the requests ended."""
    batch = max(kernel.batch for kernel in artifact.kernels)
    words = [str(artifact.path), "--weights", "random", "--device", device, "--max-queue", str(4 * batch)]
    with serving(words) as server, httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:

        def figure(name, **labels):
            return metric(http.get("/metrics").text, name, **labels)

        def canary():
            # Shorter than a page, so that no reused prefix changes its rounding.
            body = {"prompt": [5, 6, 7], "max_tokens": 20, "temperature": 0, "ignore_eos": True}
            return http.post(PATH, json=body | {"return_token_ids": True}).json()["choices"][0]["token_ids"]

        def run(seed, duration):
            asyncio.run(crowd.run(10 * batch, seed, duration))
            eventually(lambda: figure("num_requests_running") + figure("num_requests_waiting") == 0)
            assert figure("kv_cache_pages_used") == 0
            return figure("process_resident_memory_bytes"), figure("gpu_memory_bytes") if device != "cpu" else 0

        crowd, before = Crowd(server.url, artifact), canary()
        warm_host, warm_gpu = run(0, seconds / 3)
        host, gpu = run(1, 2 * seconds / 3)
        print(f"{dict(crowd.ends)}; host {warm_host:,.0f} -> {host:,.0f} B; GPU {warm_gpu:,.0f} -> {gpu:,.0f} B")
        assert gpu <= warm_gpu + _SLACK_BYTES and host <= warm_host + _SLACK_BYTES
        assert canary() == before and http.get("/health_generate").status_code == 200
        assert figure("request_failure_total", status="500") == figure("non_finite_logits_total") == 0
        assert figure("decode_steps_total", batch=str(batch)) > 0

        asyncio.run(_drain(server, min(artifact.max_context - 1, 200)))
        assert server.process.wait(60) == 0
        log = server.log.read_text()
    assert "Traceback" not in log and "ERROR" not in log, log[-3000:]
    # A client that leaves at once may be gone before the server has seen it.
    logged = log.count(" cmpl-") - 3
    assert crowd.ends.total() - crowd.ends["left"] <= logged <= crowd.ends.total()
    return crowd.ends


async def _drain(server, tokens):
    async with connect(server.url) as connection:
        body = {"prompt": [5], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        reply = await connection.post(PATH, body, parts=1)
        server.process.terminate()
        await connection.receive(reply)
    assert len(reply.events()) == tokens and reply.events()[-1][1]["choices"][0]["finish_reason"] == "length"


class Crowd:
    def __init__(self, url, artifact):
        self.url, self.context, self.vocabulary = url, artifact.max_context, artifact.graph.vocabulary
        self.ends = Counter()
        self._prefix = random.Random(0).choices(range(self.vocabulary), k=self.context // 2)

    async def run(self, clients, seed, seconds):
        deadline, self._seen = time.monotonic() + seconds, set()
        await asyncio.gather(*(self._client(random.Random(f"{seed} {i}"), deadline) for i in range(clients)))

    async def _client(self, generator, deadline):
        # On a slow machine it goes on until there has been every kind of ending.
        while time.monotonic() < deadline + (60 if self._seen != OUTCOMES else 0):
            async with connect(self.url) as connection:
                end = await self._request(connection, generator)
            self.ends[end] += 1
            self._seen.add(end)
            if end == "queue full":
                await asyncio.sleep(generator.uniform(0.02, 0.2))

    async def _request(self, connection, generator):
        body = self._body(generator)
        if generator.random() < 0.25:
            with suppress(TimeoutError):  # In the queue, in prefill or in decode.
                async with asyncio.timeout(10 ** generator.uniform(-3.5, 0)):
                    await connection.post(PATH, body, parts=generator.randint(1, 5))
            return "left"
        reply = await connection.post(PATH, body)
        if len(body["prompt"]) >= self.context:
            assert reply.status == 400 and "context_length_exceeded" in reply.text, reply.text
            return "overlong"
        if reply.status == 429:
            return "queue full"
        assert reply.status == 200, reply.text
        return self._check(body, reply)

    def _body(self, generator):
        length = round(self.context ** generator.random()) if generator.random() < 0.95 else self.context
        shared = self._prefix[: generator.choice([0, length])]
        body = {
            "prompt": shared + generator.choices(range(self.vocabulary), k=length - len(shared)),
            "max_tokens": round(min(self.context, 256) ** generator.random()),
            "n": generator.choice([1, 1, 1, 2]),
            "ignore_eos": True,
            "return_token_ids": True,
        }
        sampled = {"top_k": 40, "top_p": 0.9, "seed": generator.randrange(100)}
        penalised = {"presence_penalty": 1, "repetition_penalty": 1.2}
        body |= generator.choice([{"temperature": 0}, {"temperature": 0, "logprobs": 3}, {}, sampled, penalised])
        body |= generator.choice([{}, {}, {"stop": [" a", "e"]}, {"guided_choice": CHOICES}])
        if "guided_choice" in body:  # A choice is never cut, so it needs room.
            body["max_tokens"] = max(body["max_tokens"], CHOICE_TOKENS)
            if self.context - CHOICE_TOKENS < length < self.context:
                del body["guided_choice"]
        return body | generator.choice([{}, {"stream": True, "stream_options": {"include_usage": True}}])

    def _check(self, body, reply):
        streamed = body.get("stream")
        assert not streamed or reply.text.endswith("data: [DONE]\n\n")
        parts = [event for _, event in reply.events()] if streamed else [json.loads(reply.text)]
        assert all("error" not in part for part in parts), parts[-1]
        most, total, end = min(body["max_tokens"], self.context - len(body["prompt"])), 0, None
        for index in range(body["n"]):
            pieces = [choice for part in parts for choice in part["choices"] if choice["index"] == index]
            text, count = "".join(p["text"] for p in pieces), sum(len(p["token_ids"]) for p in pieces)
            *earlier, reason = [piece["finish_reason"] for piece in pieces]
            assert not any(earlier) and not any(stop in text for stop in body.get("stop", ()))
            if reason == "length":
                assert count == most
            elif "guided_choice" in body:
                assert reason == "stop" and text in CHOICES and count <= most
                end = "chosen"
            else:
                assert reason == "stop" and "stop" in body and count <= most
                end = "stopped"
            total += count
        usage = parts[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(body["prompt"]), total)
        return end or ("streamed" if streamed else "answered")
