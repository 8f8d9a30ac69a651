import subprocess
import sys
from pathlib import Path

import pytest
import torch

from adamk.checkpoint.requested import FORMATS
from adamk.errors import InputError
from adamk.graph import cost
from adamk.graph.quantised import with_formats
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights import streaming
from adamk.runtime.weights.given import adopt_weights, random_weights
from adamk.scheduling.rows import Row
from tests.checkpoint.samples import GRAPH, HEAD, TABLE, TIED, tensors, write_checkpoint
from tests.graphs import decoder
from tests.loading import load_weights

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_random_weights_follow_their_seed(device):
    first, again, other = (random_weights(decoder(bias=True), device, seed) for seed in (0, 0, 1))
    assert all(torch.equal(first[name], again[name]) and not torch.equal(first[name], other[name]) for name in first)
    assert len({tensor.flatten()[:8].float().cpu().numpy().tobytes() for tensor in first.values()}) == len(first)


@pytest.mark.parametrize("tied", [False, True])
def test_random_weights_give_logits_of_order_one_that_do_not_echo_the_input(tied):
    graph = decoder(hidden=256, layers=4, vocabulary=1000, bias=True, tied=tied)
    interpreter = Interpreter(graph, random_weights(graph, CPU), PagedCache(graph, 32, 16, CPU))
    logits = interpreter.forward([Row([5, 6, token], 0, [token]) for token in range(32)])
    assert 0.5 < logits.std() < 2
    assert (logits.argmax(-1) == torch.arange(32)).sum() <= 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_tensors_larger_than_the_buffer_arrive_whole(tmp_path, monkeypatch, device, dtype):
    monkeypatch.setattr(streaming, "_BUFFER_BYTES", 5000)
    types = [torch.bfloat16, torch.float16, torch.float32]
    stored = {name: (tensor.float() / 3).to(types[i % 3]) for i, (name, tensor) in enumerate(tensors().items())}
    with torch.inference_mode():
        loaded = load_weights(write_checkpoint(tmp_path, stored, shards=3), GRAPH, device, dtype)
    expected = {name: tensor.to(device, dtype) for name, tensor in stored.items()}
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


LARGE = decoder(vocabulary=400_000)
PACKED_HEAD = with_formats(LARGE, {HEAD: FORMATS["w4a16"]})


@pytest.mark.parametrize("name", ["LARGE", "PACKED_HEAD"])
def test_loading_keeps_no_second_copy(tmp_path, name):
    graph = globals()[name]
    write_checkpoint(
        tmp_path, {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in graph.tensors().items()}
    )
    code = (
        "import re, sys; from tests.loading import load_weights; "
        f"from tests.runtime.test_weights import {name} as graph;"
        "peak = lambda: int(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1]) * 1024;"
        "before = peak(); load_weights(sys.argv[1], graph, 'cpu'); print(peak() - before)"
    )
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel does not report a process's peak memory")
    grown = int(subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2]))
    buffers = streaming._BUFFER_BYTES * streaming._MAX_READERS
    resident = cost.weight_bytes(graph)
    assert resident // 2 < grown < resident + buffers + (24 << 20)  # One table takes 98 MiB.


def test_given_tensors_are_used_in_place_and_float32_stays():
    given = tensors(TIED)
    adopted = adopt_weights(given | {HEAD: given[TABLE]}, TIED, CPU)
    assert [tensor.data_ptr() for tensor in adopted.values()] == [tensor.data_ptr() for tensor in given.values()]
    wide = {name: tensor.float() for name, tensor in given.items()}
    assert adopt_weights(wide, TIED, CPU)[TABLE].dtype == torch.float32
    assert adopt_weights(given | {TABLE: wide[TABLE]}, TIED, CPU)[TABLE].dtype == torch.bfloat16


def test_a_given_tensor_that_the_kernel_could_not_read_is_copied():
    given = tensors()
    shifted = torch.cat([given[HEAD].new_zeros(1), given[HEAD].flatten()])[1:].view_as(given[HEAD])
    adopted = adopt_weights(given | {HEAD: shifted, TABLE: given[TABLE].T.contiguous().T}, GRAPH, CPU)
    for name in (HEAD, TABLE):
        assert torch.equal(adopted[name], given[name])
        assert adopted[name].is_contiguous()
        assert adopted[name].data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("given", "graph", "message"),
    [
        (tensors() | {HEAD: [1.0]}, GRAPH, f"{HEAD} is not one"),
        (tensors() | {HEAD: tensors()[HEAD].to("meta")}, GRAPH, f"{HEAD} is not one"),
        (tensors(TIED), GRAPH, f"lack the tensor {HEAD}"),
        (tensors(), TIED, f"{HEAD}, which the model does not use"),
        (tensors() | {HEAD: torch.ones(3)}, GRAPH, rf"'{HEAD}' is torch.float32 \[3\]"),
    ],
)
def test_given_tensors_are_accounted_for(given, graph, message):
    with pytest.raises(InputError, match=message):
        adopt_weights(given, graph, CPU)
