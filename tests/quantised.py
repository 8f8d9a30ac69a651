"""Writes GPTQ and AWQ checkpoints from a 16-bit folder, by rounding to nearest. It shares no code with the loader."""

import json
import shutil
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_SAME_INPUT = {"kv_a_proj_with_mqa": "q_a_proj", "k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def write_gptq(source, target, bits=4, group=128, ordered=True, symmetric=True, version=1, head=False):
    """Gives the float32 values that the new checkpoint stands for, under the 16-bit one's names."""

    def store(module, weight):
        stem, _, last = module.rpartition(".")
        seed = torch.Generator().manual_seed(zlib.crc32(f"{stem}.{_SAME_INPUT.get(last, last)}".encode()))
        groups = in_turn(weight.shape[1], group)
        groups = groups[torch.randperm(len(groups), generator=seed)] if ordered else groups
        codes, scales, zeros, values = rounded(weight, groups, bits, symmetric)
        qzeros = words(zeros.T - int(version == 1), bits)
        return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}, values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": ordered, "sym": symmetric}
    settings |= {"checkpoint_format": "gptq" if version == 1 else "gptq_v2", "lm_head": head}
    return rewrite(source, target, store, settings, head)


def write_awq(source, target, group=128):
    """As `write_gptq`."""

    def interleaved(numbers):
        return words(numbers.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    def store(module, weight):
        codes, scales, zeros, values = rounded(weight, in_turn(weight.shape[1], group), 4, symmetric=False)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return rewrite(source, target, store, settings)


def rewrite(source, target, store, settings, head=False):
    """`store(module, weight)` gives a matrix's tensors by their last names, and the values that they stand for."""
    source, target = Path(source), Path(target)
    target.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.is_file() and "safetensors" not in file.name:
            shutil.copyfile(file, target / file.name)
    stored, values = {}, {}
    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            module = name.removesuffix(".weight")
            if tensor.dim() == 2 and (".layers." in name or (head and module == "lm_head")):
                parts, values[name] = store(module, tensor)
                stored |= {f"{module}.{part}": it.contiguous() for part, it in parts.items()}
            else:
                stored[name], values[name] = tensor, tensor.float()
    save_file(stored, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return values


def in_turn(columns, group):
    return torch.arange(columns) // (columns if group == -1 else group)


def rounded(weight, groups, bits, symmetric):
    """Codes, fp16 scales, zero points, and the values that they give. `groups` has each column's."""
    weight, top = weight.float(), 2**bits - 1
    nothing, index = torch.zeros(len(weight), int(groups.max()) + 1), groups.expand_as(weight)
    low, high = (nothing.scatter_reduce(1, index, weight, end) for end in ("amin", "amax"))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).clamp(min=1e-6).half()
    zeros = nothing + 2 ** (bits - 1) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.int(), scales, zeros.int(), (codes - zeros[:, groups]) * scales[:, groups]


def words(numbers, bits):
    """Packs each row into int32 words, from the lowest bits up. It adds, so a -1 borrows, as in GPTQModel's files."""
    return (numbers.unflatten(1, (-1, 32 // bits)).long() << torch.arange(0, 32, bits)).sum(-1).int()
