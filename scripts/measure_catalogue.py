"""The figures in docs/catalogues.md: the time and memory to build a catalogue, and the time to open it again.

python scripts/measure_catalogue.py 1000000 10000000    # any machine that reaches the model hub
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

from adamk.catalogue.build import stored_catalogue
from adamk.catalogue.catalogue import Catalogue
from adamk.catalogue.encoder import ItemEncoder
from adamk.catalogue.files import CatalogueFile
from adamk.checkpoint.files import TEXT_FILES
from adamk.checkpoint.hub import open_repository
from adamk.checkpoint.tokenizer import Tokenizer, load_tokenizer

_MODEL, _LEVELS, _CODES = "HuggingFaceTB/SmolLM2-135M-Instruct", "abc", 1024


def semantic_encoder() -> ItemEncoder:
    """A real tokenizer, with a special token for each code of each level."""
    repository = open_repository(_MODEL, None)
    backend = load_tokenizer(repository.download(TEXT_FILES & repository.names), {}, _MODEL).backend
    backend.add_special_tokens([f"<{level}_{code}>" for level in _LEVELS for code in range(_CODES)])
    return ItemEncoder(Tokenizer(backend, {}, None, _MODEL), backend.get_vocab_size(), ())


def measure(encoder: ItemEncoder, items: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ADAMK_CACHE"], random, times = folder, Random(0), []
        with (path := Path(folder, "items.csv")).open("w") as file:
            file.write("id,text\n")
            for number in range(items):
                file.write(f"sku-{number},{''.join(f'<{level}_{random.randrange(_CODES)}>' for level in _LEVELS)}\n")
        for _ in ("build", "open"):
            began = time.perf_counter()
            catalogue = Catalogue.from_bytes(data := stored_catalogue(CatalogueFile.read(path), encoder))
            times.append(time.perf_counter() - began)
            sizes = len(data), catalogue.tree(True).nodes.nbytes
            del catalogue, data
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return ", ".join([f"{items:,}", *(f"{s:.2f}" for s in times), *(f"{size / 2**20:,.0f}" for size in (peak, *sizes))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", type=int, nargs="+")
    print("items, s to build, s to open, peak MiB, stored MiB, MiB on the GPU")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for count in parser.parse_args().items:
            print(pool.submit(measure, semantic_encoder(), count).result(), flush=True)
