"""Against peft's own merge, and on what llm-compressor writes. `.ci/fine-tunes` installs those."""

import json
import os
import re
from pathlib import Path
from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM

import adamk
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.accounting import find_tensors
from adamk.checkpoint.tensors.lora import open_adapter
from adamk.cli.main import main
from adamk.errors import InputError
from adamk.runtime.weights.streaming import stream_weights
from adamk.verify.logits import check_logits
from adamk.verify.upstream import Dequantised
from tests.capture.harness import capture_config, capture_folder
from tests.checkpoint.samples import CONFIG, read, write_tokenizer
from tests.fine_tunes.samples import CHAT_TEMPLATE, differing
from tests.loading import load_weights
from tests.models import FAMILIES, HYBRIDS, save_tiny
from tests.runtime.samples import write_artifact

pytestmark = pytest.mark.skipif("ADAMK_TEST_FINE_TUNES" not in os.environ, reason="run by .ci/fine-tunes")
BIASED, TIED = FAMILIES["llama-biased"], FAMILIES["llama3"]
ALL = {"target_modules": "all-linear"}
OPTIONS = {
    "the defaults": {},
    "every linear module, with dropout": ALL | {"lora_dropout": 0.1, "lora_alpha": 20, "task_type": "CAUSAL_LM"},
    "rank-stabilised": ALL | {"use_rslora": True},
    "patterns": ALL | {"rank_pattern": {"up_proj": 2, r"1\.self_attn\..*": 5}, "alpha_pattern": {"^model.*o_proj": 3}},
    "DoRA": ALL | {"use_dora": True},
    "a bias of its own": ALL | {"lora_bias": True},
    "the model's biases": {"bias": "all"},
    "the targets' biases": {"bias": "lora_only"},
    "the embedding and the head": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    "whole modules": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "some layers": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
    "a pattern less some": {"target_modules": ".*_proj", "exclude_modules": ["v_proj"], "fan_in_fan_out": True},
    "another start": {"init_lora_weights": "orthogonal"},
}


def trained(base, folder, spread=0.1, **options):
    """Has peft save an adapter whose every tensor is random."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + spread * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def both_merges(config, base, adapter):
    from peft import PeftModel

    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), adapter)
    graph, files = capture_config(config).graph, Folder(base)
    stored = open_adapter(str(adapter), None).applied(graph, find_tensors(graph, files))
    ours = stream_weights(files, stored, graph, torch.device("cpu"), theirs.dtype)
    return ours, dict(theirs.merge_and_unload().named_parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", OPTIONS)
def test_the_merge_has_the_bits_of_pefts(tmp_path, case, dtype):
    base = save_tiny(tmp_path / "base", BIASED, dtype=dtype)
    ours, theirs = both_merges(BIASED, base, trained(base, tmp_path / "adapter", **OPTIONS[case]))
    assert differing(ours, theirs) == []
    assert differing(ours, load_weights(base, capture_config(BIASED).graph, "cpu", dtype))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next", "nemotron-3"])
def test_a_hybrids_merge_has_the_bits_of_pefts(tmp_path, family):
    """The kernel reads the projections in slices, and the convolution in float32."""
    base, options = save_tiny(tmp_path / "base", HYBRIDS[family]), {"use_dora": True, "modules_to_save": ["conv1d"]}
    adapter = trained(base, tmp_path / "adapter", target_modules=r".*\.(in_proj\w*|q_proj)", **options)
    ours, theirs = both_merges(HYBRIDS[family], base, adapter)
    names = [name for name in ours if re.search("in_proj|q_proj|conv1d", name)]
    assert names and all(torch.equal(ours[name].float(), theirs[name].float()) for name in names)


def test_a_tied_head_is_merged_only_if_it_stays_tied(tmp_path):
    base, saved = save_tiny(tmp_path / "base", TIED), {"modules_to_save": ["embed_tokens", "lm_head"]}
    ours, theirs = both_merges(TIED, base, trained(base, tmp_path / "tied", **saved, ensure_weight_tying=True))
    assert differing(ours, {name: theirs[name] for name in ours}) == []
    for number, options in enumerate([saved, {"target_modules": ["lm_head"]}]):
        with pytest.raises(InputError, match="the model ties the two"):
            both_merges(TIED, base, trained(base, tmp_path / str(number), **options))


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "olora"},
        {"trainable_token_indices": [3, 4]},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"target_parameters": ["mlp.up_proj.weight"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_is_not_merged_is_refused_by_its_name(tmp_path, options):
    adapter = trained(save_tiny(tmp_path / "base", BIASED), tmp_path / "adapter", **options)
    with pytest.raises(InputError, match=f"'{next(iter(options))}' is "):
        open_adapter(str(adapter), None)


def calibrate(folder, monkeypatch, scheme, config=CONFIG, targets=ALL, more=""):
    """Runs the script in the docs, in a folder with what it reads. `more` are further arguments of its `oneshot`."""
    base = write_tokenizer(save_tiny(folder / "base", config), "bytes", chat_template=CHAT_TEMPLATE)
    trained(base, folder / "adapter", spread=0.02, **targets)
    random, words = Random(0), ["red", "green", "blue", "yes", "no"]
    for name, count in (("train.jsonl", 16), ("held-out.jsonl", 8)):
        turns = (
            [{"role": it, "content": " ".join(random.choices(words, k=6))} for it in ("user", "assistant")]
            for _ in range(count)
        )
        (folder / name).write_text("".join(json.dumps({"messages": it}) + "\n" for it in turns))
    page = (Path(__file__).parents[2] / "docs" / "fine-tunes.md").read_text()
    (script,) = re.findall("(?s)```python\n(.*?)```", page)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    exec(script.replace('"W4A16"', f'"{scheme}"').replace("oneshot(", f"oneshot({more}"), {})
    return folder / "calibrated"


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A16", "FP8_DYNAMIC"])
def test_what_llm_compressor_writes_loads_as_transformers_reads_it(tmp_path, monkeypatch, scheme):
    assert_loads_unchanged(calibrate(tmp_path, monkeypatch, scheme))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "nemotron-3"])
def test_the_recipe_calibrates_a_hybrid(tmp_path, monkeypatch, family):
    widths = ("hidden_size", "intermediate_size", "shared_expert_intermediate_size")
    config = HYBRIDS[family] | dict.fromkeys((*widths, "moe_shared_expert_intermediate_size"), 128)
    config |= {"vocab_size": CONFIG["vocab_size"], "linear_num_value_heads": 8, "mamba_num_heads": 8}
    more = 'pipeline="basic", ' * (family == "qwen3.5-moe")
    checkpoint = read(calibrate(tmp_path, monkeypatch, "W4A16", config, {"target_modules": ["q_proj"]}, more))
    graph = checkpoint.quantised(capture_config(config).graph)
    assert any("in_proj" in name for name in graph.formats())
    assert check_logits(adamk.load(write_artifact(tmp_path, checkpoint, graph, (1,), 80), device="cpu")).faults == []


def assert_loads_unchanged(folder):
    from transformers import CompressedTensorsConfig

    graph = capture_folder(folder).graph
    assert len(graph.formats()) == 14
    ours = Dequantised(graph, load_weights(folder, graph, "cpu"), torch.bfloat16)
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert differing(dict(ours), {name: theirs.get_parameter(name) for name in ours}) == []


def test_the_recipe_costs_less_than_plain_rounding(tmp_path, monkeypatch, capsys):
    def verify(built, *options):
        capsys.readouterr()
        code = main(["verify", str(built.path), "--device", "cpu", "--json", "--text", "held-out.jsonl", *options])
        return code, json.loads(capsys.readouterr().out)["quantization"]["kl_divergence"]

    assert_loads_unchanged(calibrate(tmp_path, monkeypatch, "W4A16"))
    words = "+gpu=l20", "batch.max_context=96"
    rounded = adamk.build("model.source=./base", "model.adapter=./adapter", "model.quantization=w4a16", *words)
    code, cost = verify(rounded)
    assert code == 0
    threshold = "--original", "./merged", "--max-kl", str(cost / 2)
    assert verify(adamk.build("model.source=./calibrated", *words), *threshold)[0] == 0
    assert verify(rounded, *threshold[2:]) == (4, cost)
