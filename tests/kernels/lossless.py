"""Weights that need every way of the lossless codec, and what the emulator and a GPU must both make of them."""

import os

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from adamk.graph.codecs.lossless import CODE_BYTES, COLUMNS, PATCHES, RECORD_BYTES
from adamk.graph.codecs.lossless_packing import pack
from tests.gpu.cut_smollm2 import HUB_ID
from tests.graphs import decoder
from tests.kernels.rig import Rig

HEAD = "lm_head.weight"
_NORMED = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight", HEAD)


def with_misfits(weights):
    """Of each three slabs behind a norm, one is crowded, and another is nothing but patches.

    A weight that no code holds is usually too small to show in a logit. Here ordinary ones are such misfits, beside a
    huge weight in each record's first column, which a gain of 0 silences.
    """
    generator = torch.Generator().manual_seed(0)
    for name, tensor in weights.items():
        if name.endswith("norm.weight"):
            tensor[::COLUMNS] = 0
        elif name.endswith(_NORMED) and tensor.is_floating_point():
            slabs = tensor.view(-1, tensor.shape[-1]).split(8)
            for slab in slabs[1::3]:
                for record in slab.split(COLUMNS, dim=1):
                    places = torch.randperm(record.numel(), generator=generator)[:PATCHES].to(tensor.device)
                    rows, columns = places // record.shape[1], places % record.shape[1]
                    kept = 8 * record[rows, columns]
                    record.zero_()[rows, columns] = kept
            for slab in (*slabs[1::3], *slabs[2::3]):
                slab[:, ::COLUMNS] = 2.0**15


def assert_every_weight_counts(device, batch=2, **options):
    """An identity in the head shows the kernel's own input to it. The others must follow to float32's last bits."""
    size, odd = 320, {0: torch.nan, 8: torch.inf, 17: 2.0**100, 24: -(2.0**-133)}

    def edit(weights):
        with_misfits(weights)
        head = weights[HEAD]
        head[:size] = torch.eye(size)
        for row, value in odd.items():
            head[size + row, 300 - row] = value

    graph = decoder(size, 64, heads=2, kv_heads=1, layers=1, vocabulary=2 * size + 5)
    rig = Rig(graph, device, batch, max_context=16, lossless=True, edit=edit, **options)
    assert len(pack(rig.weights[HEAD]).spill) > 20
    rig.fill([5] * batch)
    logits = rig.step(list(range(batch)), [5] * batch).double()
    inputs, head = logits[:, :size], rig.weights[HEAD][size:].double()
    assert (inputs != 0).sum() == batch * (size - 2)
    torch.testing.assert_close(logits[:, size:], inputs @ head.T, rtol=2e-6, atol=1e-5, equal_nan=True)
    assert rig.kernel.next_tokens.tolist() == [-1] * batch


def smollm2():
    """The file of its weights."""
    folder = os.environ.get("ADAMK_TEST_SMOLLM2")
    return os.path.join(folder, "model.safetensors") if folder else hf_hub_download(HUB_ID, "model.safetensors")


def assert_trained_weights_match(path, device, layers=1, batch=1, **options):
    """SmolLM2's first layers, and the first rows of its tied head."""

    def edit(weights):
        with safe_open(path, "pt") as stored:
            for name, tensor in weights.items():
                tensor.copy_(stored.get_tensor(name)[: len(tensor)])

    graph = decoder(576, 1536, 9, 3, 64, layers, vocabulary=1001, tied=True)
    rig = Rig(graph, device, batch, max_context=16, lossless=True, edit=edit, **options)
    copies = [pack(rig.weights[name]) for name in rig.kernel.info.packed]
    assert len(copies) == 7 * layers + 1 and not any(len(copy.spill) for copy in copies)
    assert all(copy.records.view(-1, RECORD_BYTES)[:, CODE_BYTES + 1].any() for copy in copies)
    rig.assert_matches([1] * batch)
