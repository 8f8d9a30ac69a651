"""Each definition against its device function, so that a new op is tested without being listed."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from adamk.graph import OPS, Op
from adamk.graph.ops import Elementwise
from adamk.passes.codegen.program import included_headers
from tests.emulator import compile_for_host

ELEMENTWISE = {kind: definition for kind, definition in OPS.items() if isinstance(definition, Elementwise)}
CONSTANTS = (0.37, 1.9, 2.5, 7.0)
"""For its weights and then its attrs, in order."""


@pytest.fixture(scope="module")
def library():
    lines = ['#include "ops/elementwise.cuh"']
    for kind, definition in ELEMENTWISE.items():
        arguments = [f"x[{i}]" for i in range(len(definition.inputs + definition.weights + definition.attrs))]
        lines.append(f'extern "C" float call_{kind}(const float* x) {{ return op_{kind}({", ".join(arguments)}); }}')
    source = "\n".join(lines)
    return compile_for_host(SimpleNamespace(source=source, headers=included_headers(source)))


def on_the_device(library, kind, inputs):
    function, constants = getattr(library, f"call_{kind}"), CONSTANTS[: len(OPS[kind].weights + OPS[kind].attrs)]
    function.restype = ctypes.c_float
    rows = ([*row, *constants] for row in inputs.T.tolist())
    return torch.tensor([function((ctypes.c_float * len(row))(*row)) for row in rows])


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_a_device_function_gives_what_its_definition_does(library, kind):
    definition, generator = ELEMENTWISE[kind], torch.Generator().manual_seed(0)
    inputs = torch.randn(len(definition.inputs), 600, generator=generator) * torch.logspace(-4, 3, 600)
    inputs[:, 0] = 0
    weights = torch.tensor(CONSTANTS[: len(definition.weights)])[:, None]
    attrs = {attr.name: constant for attr, constant in zip(definition.attrs, CONSTANTS[len(weights) :], strict=False)}
    op = Op(kind, definition.inputs, "y", 600, attrs=attrs)
    wanted = definition.forward(op, None, *inputs[:, None].double(), *weights)
    torch.testing.assert_close(on_the_device(library, kind, inputs), wanted[0].float(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_a_device_function_hides_no_nan(library, kind):
    count = len(ELEMENTWISE[kind].inputs)
    assert on_the_device(library, kind, torch.ones(count, count).fill_diagonal_(torch.nan)).isnan().all()
