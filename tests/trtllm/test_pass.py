"""The `trtllm` pass, and the checks on its files."""

import ast
import shutil

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import OPTIONS, PACKAGE, SHIM, SHIM_TEXT, check_plugin, read_options
from adamk.config import load_deployment
from adamk.errors import CheckError, InputError
from adamk.passes.trtllm import TrtLlm, engine_options
from adamk.spec import Target
from tests.artifact.samples import GPU, sample_bundle, write_sample

TARGET = Target(GPU, "fp16", (1, 2, 8), 2048, 64)


def packaged(folder, **replaced):
    files = TrtLlm().run(sample_bundle(), TARGET).layers
    added = {name: data for name, data in files.items() if name.startswith("trtllm/")} | replaced
    return Artifact.from_folder(write_sample(folder, sample_bundle().with_files(added)))


@pytest.mark.parametrize("pipeline", ["default", "traced"])
def test_it_is_in_both_pipelines(pipeline):
    passes = load_deployment(["model=llama7b", "gpu=l20", f"pipeline={pipeline}"]).pipeline
    assert passes[-1]["_target_"] == "adamk.passes.trtllm.TrtLlm"


def test_the_options_follow_the_deployment(tmp_path):
    assert read_options(packaged(tmp_path)) == {
        "max_batch_size": 8,
        "max_seq_len": 2048,
        "max_num_tokens": 8192,
        "cuda_graph_config": {"batch_sizes": [1, 2, 8], "enable_padding": True},
        "kv_cache_config": {"tokens_per_block": 64, "enable_block_reuse": False},
        "model_kwargs": {"dtype": "float16"},
    }


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.integers(1, 64), min_size=1), st.integers(2, 2**20))
def test_every_batch_that_the_engine_can_schedule_has_a_kernel(sizes, context):
    options = engine_options(Target(GPU, "bf16", tuple(sorted(sizes)), context))
    graphs = options["cuda_graph_config"]["batch_sizes"]
    assert all(min(size for size in graphs if size >= rows + 1) in sizes for rows in range(options["max_batch_size"]))
    assert options["max_seq_len"] == context <= options["max_num_tokens"]


def test_the_shim_imports_only_adamk_and_is_the_same_for_every_deployment():
    other = TrtLlm().run(sample_bundle("other"), Target(GPU, "bf16", (1,), 64))
    assert other.layers[SHIM] == TrtLlm().run(sample_bundle(), TARGET).layers[SHIM] == SHIM_TEXT
    imports = [node for node in ast.walk(ast.parse(SHIM_TEXT)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [node.module for node in imports] == ["adamk.runtime.plugins.trtllm"]


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({SHIM: SHIM_TEXT + b"print()\n"}, "not adamk's shim"),
        ({"trtllm/torch.py": b""}, "could import trtllm/torch.py"),
        ({f"{PACKAGE}/__pycache__/__init__.cpython-312.pyc": b""}, "could import .*__pycache__"),
        ({OPTIONS: yaml.safe_dump({"trust_remote_code": True}).encode()}, "sets trust_remote_code"),
        ({OPTIONS: yaml.safe_dump({"model_kwargs": {"auto_map": {}}}).encode()}, "sets model_kwargs.auto_map"),
        ({OPTIONS: b"["}, "not a YAML mapping"),
    ],
)
def test_nothing_else_reaches_the_engine_even_with_a_matching_manifest(tmp_path, files, fault):
    with pytest.raises(CheckError, match=fault):
        check_plugin(packaged(tmp_path, **files))


def test_bytecode_from_an_earlier_run_is_dropped_and_another_stray_refused(tmp_path):
    artifact = packaged(tmp_path)
    bytecode = artifact.path / PACKAGE / "__pycache__"
    bytecode.mkdir()
    (bytecode / "__init__.cpython-312.pyc").write_bytes(b"")
    check_plugin(artifact)
    assert not bytecode.exists()
    shutil.copy(artifact.path / SHIM, artifact.path / "trtllm" / "yaml.py")
    with pytest.raises(CheckError, match=r"trtllm/yaml\.py"):
        check_plugin(artifact)


def test_an_artifact_from_a_pipeline_without_the_pass_says_so(tmp_path):
    with pytest.raises(InputError, match=r"Add adamk\.passes\.trtllm\.TrtLlm"):
        check_plugin(Artifact.from_folder(write_sample(tmp_path)))
