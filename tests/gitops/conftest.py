import json

import pytest

from adamk.artifact.store import open_artifact
from adamk.cli.main import main
from adamk.compiler.inputs import Inputs
from tests.artifact.samples import write_sample
from tests.compiler.toy import toy_in
from tests.gitops.pods import CERTIFICATE, PRIVATE, PUBLIC


@pytest.fixture
def toy(tmp_path, monkeypatch):
    # No distribution has the toy's passes, and finding that out takes a second each time.
    monkeypatch.setattr("importlib.metadata.packages_distributions", dict)
    with toy_in(tmp_path) as toy:
        yield toy


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs.of_artifact(open_artifact(write_sample(tmp_path_factory.mktemp("sample"))))


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cosign.pub").write_text(PUBLIC)
    (tmp_path / "ca.pem").write_text(PRIVATE + CERTIFICATE)
    return write_sample(tmp_path)


@pytest.fixture
def adamk(capsys):
    """Runs a command line. Gives the object under --json, else what was printed."""

    def run(*words, code=0):
        found = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert found == code, printed.err
        return json.loads(printed.out) if "--json" in words else printed

    return run
