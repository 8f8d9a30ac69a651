"""The scales that a checkpoint gives an FP8 KV cache."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from adamk.errors import InputError
from tests.checkpoint import samples
from tests.checkpoint.mock_hub import HUB_ID, go_offline

SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
SETTINGS = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": SCHEME}
SCALES = {"0.self_attn.k_scale": 0.25, "0.self_attn.v_scale": 0.03125, "1.self_attn.k_scale": 0.5}


def calibrated(folder, scales):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": SETTINGS}
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"model.layers.{name}": torch.as_tensor(scale) for name, scale in scales.items()}
    save_file(load_file(folder / "model.safetensors") | named, folder / "model.safetensors")
    return folder


def scales_of(source):
    graph = samples.read(source, cache_quantization="fp8").quantised(samples.GRAPH)
    return [[side.scale for side in state.fp8] for state in graph.states.values()]


@pytest.mark.parametrize(
    ("stored", "first"),
    [
        ({}, [1, 1]),
        ({"0.self_attn.k_scale": torch.tensor([0.5], dtype=torch.bfloat16), "0.self_attn.q_scale": 7.0}, [0.5, 1]),
        ({"0.self_attn.k_proj.k_scale": 0.5, "0.self_attn.v_proj.v_scale": torch.tensor(2.0).half()}, [0.5, 2]),
        ({"0.self_attn.kv_scale": 3.0, "0.self_attn.k_proj.input_scale": 7.0}, [3, 3]),
        ({"0.self_attn.v_proj.output_scale": 3.0, "0.self_attn.q_proj.output_scale": 7.0}, [1, 3]),
        ({"0.self_attn.k_scale": torch.tensor([0.5, 4.0]).view(2, 1, 1)}, [4, 1]),
    ],
)
def test_scales_are_found_as_each_tool_stores_them(tmp_path, stored, first):
    assert scales_of(calibrated(samples.write_checkpoint(tmp_path), stored)) == [first, [1, 1]]


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf, 3, torch.empty(0)])
def test_a_scale_that_was_never_calibrated_is_named(tmp_path, scale):
    folder = calibrated(samples.write_checkpoint(tmp_path), {"1.self_attn.v_scale": scale})
    with pytest.raises(InputError, match=r"no usable scale in 'model\.layers\.1\.self_attn\.v_scale'"):
        scales_of(folder)
    assert not samples.read(folder).quantised(samples.GRAPH).caches_fp8


def test_scales_come_from_the_hub_without_its_weights(tmp_path, hub, monkeypatch):
    hub.publish(calibrated(samples.write_checkpoint(tmp_path / "repository"), SCALES))
    assert scales_of(HUB_ID) == [[0.25, 0.03125], [0.5, 1]]
    assert "model.safetensors" not in hub.downloads
    go_offline(monkeypatch)
    assert scales_of(HUB_ID) == [[0.25, 0.03125], [0.5, 1]]
