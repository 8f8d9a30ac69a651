"""Sharded artifacts with no compiled kernel, and ranks that are threads of the test's process."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed import HashStore

from adamk.artifact.bundle import Bundle
from adamk.artifact.encoding import encode
from adamk.artifact.graph import SHARDING, graph_to_json, sharding_to_json
from adamk.artifact.record import GRAPH, RECORD
from adamk.artifact.store import open_artifact
from adamk.passes.shard import sharding_of
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.ranks.collectives import Collectives
from adamk.scheduling.rows import Row
from adamk.store.places import remember_folder, remembered_folder
from tests.artifact.samples import write_sample
from tests.ranks.cutting import cut_weights

CPU = torch.device("cpu")


def divided(artifact, ranks):
    """The same deployment on several cards, in a folder beside it."""
    sharding, record = sharding_of(artifact.graph, ranks), artifact.record
    deployment = replace(record.deployment, gpu=replace(artifact.gpu, count=ranks))
    record = replace(record, deployment=deployment, host=replace(record.host, gpus=ranks))
    layers = {name: artifact.read(name) for name in artifact.folder.blobs if name not in (RECORD, "modelpack.json")}
    layers |= {GRAPH: encode(graph_to_json(sharding.graph)), SHARDING: encode(sharding_to_json(sharding))}
    result = open_artifact(write_sample(artifact.path.parent, Bundle(record, layers)))
    if folder := remembered_folder(artifact.digest):
        remember_folder(result.digest, folder)
    return result


def on_threads(ranks, work):
    """`work(rank, collectives)` for each rank, over gloo."""
    store = HashStore()
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda rank: work(rank, Collectives(store, rank, ranks, CPU)), range(ranks)))


def decoded(graph, weights, tokens, prompt, collectives=None):
    """The logits that follow the first `prompt` tokens, and each later one."""
    pages, dtype = range(-(-len(tokens) // 16)), next(iter(weights.values())).dtype
    interpreter = Interpreter(graph, weights, PagedCache(graph, len(pages), 16, CPU, dtype), collectives)
    rows = [Row(tokens[:prompt], 0, pages), *(Row([tokens[at]], at, pages) for at in range(prompt, len(tokens)))]
    return torch.cat([interpreter.forward([row]) for row in rows])


def decoded_by_ranks(whole, weights, ranks, tokens, prompt):
    sharding = sharding_of(whole, ranks)
    parts = [cut_weights(sharding, weights, rank) for rank in range(ranks)]
    first, *others = on_threads(
        ranks, lambda rank, it: decoded(sharding.graph, parts[rank], tokens, prompt, it.by_kind)
    )
    assert all(torch.equal(first, other) for other in others)
    return first


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
