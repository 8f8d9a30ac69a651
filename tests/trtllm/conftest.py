import pytest

from adamk.store.places import remember_folder
from tests.trtllm.samples import build
from tests.trtllm_stand_in import stand_in


@pytest.fixture
def trtllm():
    with stand_in() as module:
        yield module


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A tiny model of a family and its artifact, made once for each set of arguments."""
    made = {}

    def make(family="llama3", **options):
        if (key := (family, *options.items())) not in made:
            made[key] = build(tmp_path_factory.mktemp(family), family, **options)
        # Other tests share the cache, and may have changed what it remembers.
        remember_folder(made[key].artifact.digest, made[key].checkpoint)
        return made[key]

    return make
