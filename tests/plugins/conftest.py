import pytest

from tests.plugins.samples import build


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sample"))
