import threading

import pytest

from adamk.runtime.eager.interpreter import InterpretedKernel
from tests.checkpoint.samples import read, write_checkpoint, write_tokenizer
from tests.http.harness import TEMPLATE, running
from tests.http.scripts import scripted
from tests.runtime.samples import write_artifact


def pytest_itemcollected(item):
    # The official client calls /v1/completions deprecated.
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


@pytest.fixture(scope="session", autouse=True)
def _no_key_from_outside():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ADAMK_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Its tokenizer has a token for each byte, and starts a text with token 1."""
    folder = write_checkpoint(tmp_path_factory.mktemp("checkpoint"), eos_token_id=2)
    return write_tokenizer(folder, "bytes", chat_template=TEMPLATE)


@pytest.fixture(scope="session")
def artifact(tmp_path_factory, checkpoint):
    return write_artifact(tmp_path_factory.mktemp("artifact"), read(checkpoint), batch_sizes=(1, 2), max_context=128)


@pytest.fixture(scope="module")
def served(artifact):
    with running(artifact, "--served-model-name", "tiny", "--served-model-name", "acme/tiny") as served:
        yield served


class Gate:
    """Holds the CPU engine's decode steps while it is shut, or makes them raise `error`."""

    def __init__(self):
        self._open = threading.Event()
        self.open, self.shut, self.error = self._open.set, self._open.clear, None
        self.reached = 0
        self.open()

    def enter(self):
        self.reached += 1
        self._open.wait(60)
        if self.error:
            raise self.error


@pytest.fixture
def gate(monkeypatch):
    gate, step = Gate(), InterpretedKernel.step

    def gated(*arguments, **options):
        gate.enter()
        return step(*arguments, **options)

    monkeypatch.setattr(InterpretedKernel, "step", gated)
    yield gate
    gate.open()


@pytest.fixture(scope="module")
def actor(tmp_path_factory, checkpoint):
    """See `scripted`. It takes the API keys `one` and `two`."""
    with scripted(tmp_path_factory.mktemp("actor"), read(checkpoint), "--api-key", "one", "--api-key", "two") as actor:
        actor.http.headers["authorization"] = "Bearer one"
        yield actor
