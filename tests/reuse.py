"""For tests that build one tiny model again and again on the way to something else. Not for tests of builds."""

import json
from copy import deepcopy

import pytest

_GRAPHS, _COMPILED = {}, {}


@pytest.fixture(scope="module", autouse=True)
def reused_steps():
    """A capture or a compile with the very inputs of an earlier one in this process gives that one's result."""
    from adamk import capture as steps
    from adamk.passes.codegen import nvrtc

    def capture(config, *settings, real=steps.capture):
        if (key := (json.dumps(config, sort_keys=True), *settings)) not in _GRAPHS:
            _GRAPHS[key] = real(config, *settings)
        return deepcopy(_GRAPHS[key])

    def compile(source, headers, *settings, real=nvrtc._compile):
        if (key := (source, *headers.items(), *settings)) not in _COMPILED:
            _COMPILED[key] = real(source, headers, *settings)
        return _COMPILED[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "capture", capture)
        patch.setattr(nvrtc, "_compile", compile)
        yield
