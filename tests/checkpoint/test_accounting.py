import pytest
import torch

from adamk.errors import InputError
from tests.checkpoint.samples import GRAPH, HEAD, TABLE, TIED, read, tensors, write_checkpoint
from tests.loading import load_weights

UP = "model.layers.1.mlp.up_proj"


def without(stored, name):
    return {key: tensor for key, tensor in stored.items() if key != name}


def renamed(stored, rename):
    return {rename(name): tensor for name, tensor in stored.items()}


@pytest.mark.parametrize(
    ("graph", "change"),
    [
        (GRAPH, lambda stored: renamed(stored, lambda name: "_orig_mod." + name)),
        (GRAPH, lambda stored: renamed(stored, lambda name: "module._orig_mod." + name)),
        (GRAPH, lambda stored: renamed(stored, lambda name: name.replace(".1.", ".1._checkpoint_wrapped_module."))),
        (GRAPH, lambda stored: stored | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}),
        (TIED, lambda stored: stored),
        (TIED, lambda stored: stored | {HEAD: stored[TABLE].clone()}),
        (TIED, lambda stored: without(stored, TABLE) | {HEAD: stored[TABLE]}),
        (TIED, lambda stored: renamed(stored, lambda name: name.removeprefix("model."))),
    ],
)
def test_the_ways_that_trainers_store_a_model_load_the_same_weights(tmp_path, graph, change):
    read(write_checkpoint(tmp_path, change(tensors(graph)), shards=2)).account_for(graph)
    torch.testing.assert_close(load_weights(tmp_path, graph, "cpu"), tensors(graph), rtol=0, atol=0)


def last_value_changed(tensor):
    changed = tensor.clone()
    changed[-1, -1] += 1
    return changed


@pytest.mark.parametrize(
    ("graph", "change", "message"),
    [
        (GRAPH, lambda stored: without(stored, HEAD), f"lacks the tensor {HEAD}.*'tie_word_embeddings' to true"),
        (GRAPH, lambda stored: without(stored, f"{UP}.weight"), f"lacks the tensor {UP}.weight"),
        (GRAPH, lambda stored: stored | {f"{UP}.bias": torch.ones(256)}, f"{UP}.bias, which the model does not use"),
        (GRAPH, lambda stored: stored | {HEAD: torch.ones(321, 128)}, rf"{HEAD}.*\[321, 128\].*needs \[320, 128\]"),
        (GRAPH, lambda stored: without(stored, HEAD) | {"score.weight": torch.ones(2)}, "holds score.weight instead"),
        (GRAPH, lambda stored: {f"base_model.{UP}.lora_A.weight": torch.ones(2)}, "merge_and_unload"),
        (GRAPH, lambda stored: without(stored, HEAD) | {"fc.weight": torch.ones(128, 256)}, "EAGLE's drafts"),
        (TIED, lambda stored: stored | {HEAD: last_value_changed(stored[TABLE])}, "'tie_word_embeddings' to false"),
    ],
)
def test_a_tensor_that_is_missing_left_over_or_misshapen_is_named(tmp_path, graph, change, message):
    write_checkpoint(tmp_path, change(tensors(graph)))
    with pytest.raises(InputError, match=message):
        read(tmp_path).account_for(graph)
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path, graph, "cpu")
