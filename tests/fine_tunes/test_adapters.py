"""`model.adapter`, from a deployment file to the weights that run. test_packages.py holds the merge to peft's."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import adamk
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.accounting import find_tensors
from adamk.checkpoint.tensors.lora import open_adapter
from adamk.cli.main import main
from adamk.errors import CheckError, InputError
from adamk.passes.shard import sharding_of
from adamk.runtime.plugins.fit import Host, check_host
from adamk.runtime.ranks.parts import load_parts
from adamk.runtime.weights import merging
from adamk.runtime.weights.given import adopt_weights
from adamk.runtime.weights.sources import TokenizerSource, find_weights
from adamk.runtime.weights.streaming import Reader, stream_weights
from adamk.verify.quality import open_original
from tests.checkpoint.mock_hub import HUB_ID, serving
from tests.checkpoint.samples import GRAPH, HEAD, TIED, read, tensors, write_checkpoint, write_json, write_tokenizer
from tests.fine_tunes.samples import CHAT_TEMPLATE, PREFIX, differing, lora_tensors, merged, write_adapter
from tests.graphs import decoder, dense_first
from tests.quantised import write_gptq
from tests.ranks.cutting import cut_weights

CPU = torch.device("cpu")
LORA = lora_tensors()
MERGED = merged(tensors(), LORA)
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("base")), chat_template="the base's")
    write_json(folder / "generation_config.json", {"temperature": 0.5})
    return folder


def build(folder, base, adapter, *overrides, **options):
    file = folder / "tuned.yaml"
    file.write_text(f"gpu: l20\nbatch: {{max_context: 16}}\nmodel: {{source: {base}, adapter: {adapter}}}\n")
    return adamk.build(*overrides, file=file, out=folder, **options)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("tuned")
    write_adapter(folder / "lora")
    return build(folder, base, "./lora")


def stored_in(base, adapter, graph=GRAPH):
    return open_adapter(str(adapter), None).applied(graph, find_tensors(graph, Folder(base)))


def test_a_host_needs_only_the_base_model_and_the_lock_covers_the_adapter(tmp_path, base, tuned, capsys):
    write_adapter(tmp_path / "lora")
    built = build(tmp_path, base, "./lora")
    assert built.digest == tuned.digest
    assert str(tmp_path) not in (tmp_path / "tuned.lock").read_text()

    write_adapter(tmp_path / "lora", lora_tensors(seed=1))
    with pytest.raises(CheckError, match=r"checkpoint\.adapter\.adapter_model\.safetensors: locked"):
        build(tmp_path, base, "./lora", locked=True)
    again = build(tmp_path, base, "./lora")
    assert again.digest != built.digest and again.kernel_digest == built.kernel_digest
    capsys.readouterr()
    main(["diff", str(built.path), str(again.path), "--json"])
    needs = json.loads(capsys.readouterr().out)["rebuild"]
    assert needs["weights"] and not needs["kernels"]

    shutil.rmtree(tmp_path / "lora")
    assert differing(adamk.load(built, base, "cpu").weights, MERGED) == []


def test_the_lock_holds_an_adapter_from_the_hub_at_its_commit(tmp_path, base, empty_cache):
    with serving(tmp_path / "downloads") as hub:
        commit = hub.publish(write_adapter(tmp_path / "first"))
        first = build(tmp_path, base, HUB_ID, "bundle_weights=true")
        hub.publish(write_adapter(tmp_path / "second", lora_tensors(seed=1)))
        assert build(tmp_path, base, HUB_ID, "bundle_weights=true", locked=True).digest == first.digest
        assert build(tmp_path, base, HUB_ID, "bundle_weights=true", update=True).digest != first.digest
    assert first.artifact.record.deployment.model.adapter_revision == commit
    assert first.artifact.own_weights()
    assert differing(adamk.load(first, None, "cpu").weights, MERGED) == []


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_weights_are_merged_before_they_are_rounded_or_divided(base, tuned, quantization):
    graph, found = read(base, quantization=quantization).quantised(GRAPH), find_weights(tuned.artifact, base)
    wanted, sharding = adopt_weights(MERGED, graph, CPU), sharding_of(graph, 2)
    assert differing(stream_weights(found.folder, found.tensors, graph, CPU, torch.bfloat16), wanted) == []
    assert differing(load_parts(sharding, found, CPU, 1), cut_weights(sharding, wanted, 1)) == []


def test_verifys_original_has_the_adapter_too(base, tuned):
    folder, stored = open_original(tuned.artifact, base)
    assert torch.equal(Reader(folder, CPU).read([stored[f"{UP}.weight"]])[0], MERGED[f"{UP}.weight"])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(first=st.integers(0, 255), count=st.integers(1, 256), piece=st.integers(1, 20_000))
def test_any_rows_merge_as_they_do_in_the_whole(base, tuned, first, count, piece):
    rows, name = slice(first, min(first + count, 256)), f"{UP}.weight"
    stored = find_weights(tuned.artifact, base).tensors[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merging, "_PIECE_NUMBERS", piece)
        assert torch.equal(Reader(Folder(base), CPU).read([stored.cut(rows)])[0], MERGED[name][rows])


def test_a_router_and_single_experts_in_a_multimodal_checkpoint(tmp_path):
    graph, stored = dense_first(decoder(inner=64)), {}
    for name, tensor in tensors(graph).items():
        apart = {name.replace(".experts.", f".experts.{number}."): it.clone() for number, it in enumerate(tensor)}
        stored |= apart if tensor.ndim == 3 else {name: tensor}
    lora = lora_tensors({name: it.shape for name, it in stored.items() if ".experts.3." not in name})
    wrapped = {name.replace(".model.layers", ".model.language_model.layers"): it for name, it in lora.items()}
    wrapped |= lora_tensors({"model.vision_tower.layers.0.up_proj.weight": (8, 8)})
    base = write_checkpoint(tmp_path / "base", stored)
    found = stored_in(base, write_adapter(tmp_path / "lora", wrapped), graph)
    wanted = adopt_weights(merged(stored, lora), graph, CPU)
    assert differing(stream_weights(Folder(base), found, graph, CPU, torch.bfloat16), wanted) == []


@pytest.mark.parametrize("whole", [True, False], ids=["a tokenizer", "a template alone"])
def test_the_adapters_tokenizer_takes_the_place_of_the_models(tmp_path, base, tuned, whole):
    def tokenizer_of(built):
        return TokenizerSource(built.artifact, find_weights(built.artifact, base)).require()

    if whole:
        write_tokenizer(write_adapter(tmp_path / "lora"), "bytes", chat_template=CHAT_TEMPLATE)
    else:
        (write_adapter(tmp_path / "lora") / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    own, plain = tokenizer_of(build(tmp_path, base, "./lora")), tokenizer_of(tuned)
    assert (own.chat_template, plain.chat_template) == (CHAT_TEMPLATE, "the base's")
    assert (own.encode("hello") != plain.encode("hello")) == whole
    assert own.folder.json("generation_config.json") == {"temperature": 0.5}


def test_what_would_run_without_the_adapter_is_refused(tuned):
    with pytest.raises(InputError, match="an adapter, which the engine's own weights would lack"):
        check_host(tuned.artifact, Host(CPU, torch.bfloat16, 16))
    with pytest.raises(InputError, match=r"has a model\.adapter"):
        adamk.load(tuned, tensors(), "cpu")


def test_a_quantised_base_is_refused_at_the_build_and_on_loading(tmp_path, base):
    write_gptq(base, tmp_path / "gptq")
    adapter = write_adapter(tmp_path / "lora")
    graph = (checkpoint := read(tmp_path / "gptq", adapter=str(adapter))).quantised(GRAPH)
    for step in (lambda: checkpoint.account_for(graph), lambda: stored_in(tmp_path / "gptq", adapter, graph)):
        with pytest.raises(InputError, match="quantised already"):
            step()


def part(name, *shape):
    return {f"{PREFIX}{name}": torch.ones(shape)}


REFUSED = {
    "'peft_type' is \"IA3\"": ({"peft_type": "IA3"}, LORA),
    "(?s)'task_type'.*'init_lora_weights' is \"pissa\".*'newest' is 3": (
        {"task_type": "SEQ_CLS", "init_lora_weights": "pissa", "newest": 3, "unset": None}, LORA,
    ),
    "'r' is \"4\"": ({"r": "4"}, LORA),
    "'lora_alpha' is missing": ({"lora_alpha": None}, LORA),
    "no regular expression": ({"alpha_pattern": {"(": 2}}, LORA),
    "give it the rank 2": ({"rank_pattern": {"up_proj": 2}}, LORA),
    "'target_modules'.*leaves out": ({"target_modules": ["q_proj"]}, LORA),
    "'exclude_modules'.*leaves out": ({"exclude_modules": ".*up_proj"}, LORA),
    "'layers_to_transform'.*leaves out 'model.layers.0": ({"layers_to_transform": [1]}, LORA),
    "'use_dora' is true.*lacks the tensor": ({"use_dora": True}, LORA),
    "'lora_bias' is missing.*has the tensor": ({}, LORA | part(f"{UP}.lora_B.bias", 256)),
    "only one of lora_A and lora_B": ({}, part(f"{UP}.lora_A.weight", 4, 128)),
    "lora_A.default.weight.*no part of a LoRA": ({}, part(f"{UP}.lora_A.default.weight", 4, 128)),
    "changes no weight": ({}, {}),
    "layers.2.mlp.up_proj.weight, which": ({}, lora_tensors({"model.layers.2.mlp.up_proj.weight": (8, 8)})),
    r"in the shape \[256, 64\]": ({}, lora_tensors({f"{UP}.weight": (256, 64)})),
    r"in the shape \[322, 128\].*adds tokens": ({}, part(HEAD, 322, 128)),
    "not finite": ({}, LORA | {f"{PREFIX}{UP}.lora_B.weight": torch.full((256, 4), torch.nan)}),
}  # fmt: skip


@pytest.mark.parametrize("message", REFUSED)
def test_an_adapter_that_is_refused(tmp_path, base, message):
    options, lora = REFUSED[message]
    with pytest.raises(InputError, match=message):
        stored = stored_in(base, write_adapter(tmp_path, lora, **options))
        stream_weights(Folder(base), stored, GRAPH, CPU, torch.bfloat16)


def test_a_head_that_would_part_from_its_table_is_refused(tmp_path):
    with pytest.raises(InputError, match="the model ties the two"):
        open_adapter(str(write_adapter(tmp_path, part(HEAD, 320, 128))), None).fitted(TIED)


def test_folders_as_trainers_and_editors_leave_them(tmp_path):
    inner = write_adapter(tmp_path / "run" / "checkpoint-500", base_model_name_or_path="some/base")
    file, clean = inner / "adapter_config.json", open_adapter(str(inner), None)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert replace(open_adapter(str(inner), None), files=clean.files) == clean
    assert "trained on some/base" in clean.notes("other/base", None)[0] and not clean.notes("Some/Base", None)
    (inner / "adapter_model.safetensors").rename(inner / "adapter_model.bin")
    for folder, message in {
        inner.parent: "Did you mean .*checkpoint-500",
        inner: "pickle",
        inner / "x": "not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            open_adapter(str(folder), None)
