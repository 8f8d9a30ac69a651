"""An editor with the JSON Schema takes all that the tool takes, and refuses its wrong keys, types, ranges and names."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from adamk.config import load_deployment
from adamk.config.nodes import Origin
from adamk.config.schema import SECTIONS, Config
from adamk.config.starter import json_schema
from adamk.config.validate import check_keys, validate
from adamk.config.yaml_text import parse
from adamk.errors import InputError
from adamk.presets import CONF
from tests.config.test_properties import examples

EDITOR = Draft7Validator(json_schema(CONF))
CARD = {"compute_capability": 9.0, "sms": 132, "memory_bytes": "80GB", "bandwidth_gb_s": 3000, "tensor_tflops": 900}
WHOLE = {"model": {"source": "org/x"}, "gpu": CARD, "pipeline": {"passes": [{"_target_": "a.B"}]}}
KEYS = [
    *((name,) for name in Config.model_fields if name not in SECTIONS),
    *((section, name) for section, schema in SECTIONS.items() for name in schema.model_fields),
]
NAMED = [
    ("bundle_weights",),
    ("batch", "page_tokens"),
    *(("model", name) for name in ("dtype", "quantization", "head_quantization")),
    *(("gpu", name) for name in ("compute_capability", "code_path", "count")),
]
NUMBERS = [-1, 0, 0.5, 1, 1.5, 2, 8.0, 8.6, 8.8, 9, 16, 17, 48, 99.9, 100, 101, 999, 1000, 1024, 1025, 65537, 2**31]
WORDS = [
    *("", " ", "x", "a.B", "a..b", "two\nlines", "模型", "true", "No", "OFF", "maybe", "1,2", "1, 17", "1,", "4k"),
    *("25ms", "0.025 s", "25 MS", "0ms", "-5ms", "25min", "250µs", "25,5", "p99", "99.9%", "p1", "1e3", "1_024"),
    *("99KiB", "45 GiB", "48Gi", "0GB", "45,589 MiB", "12 apples", "sm_89", "SM90a", "sm_75", "nan", "inf", "0x10"),
    *("fp16", "BFloat16", "torch.half", "auto", "fp32", "bulk", "cp-async", "CP_ASYNC", "tma"),
]
OTHERS = [True, False, [], [1], [1, "8"], [0], [1, 17], [None], [[1]], {}, {"a": 1}, {"a": "b"}, [{"_target_": "a.B"}]]
TEXT = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "", " ", "+", "-", "p", "0"]),
    st.integers(0, 20) | st.integers(0, 2**32) | st.sampled_from(NUMBERS),
    st.sampled_from(["", "", "", ".0", ".5", "x"]),
    st.sampled_from(["", "", "", " ", "ms", " S", "us", "%", "KiB", " gb", "h"]),
)


def check_one_value(key, value):
    """At the speed of the validators alone. The tests below go through files."""
    written = {key[0]: value} if len(key) == 1 else {key[0]: {key[1]: value}}
    whole = WHOLE | (written if len(key) == 1 else {key[0]: WHOLE.get(key[0], {}) | written[key[0]]})
    tree = parse(json.dumps(whole), lambda _: Origin("d.yaml", Path()))
    try:
        check_keys(tree)
        validate(Config, tree)
        refusal = None
    except InputError as error:
        refusal = error
    if refusal and isinstance(value, str) and key not in NAMED:
        return  # What a free text or a quantity comes to is left to the tool.
    assert EDITOR.is_valid(written) == (refusal is None), (written, refusal)
    assert EDITOR.is_valid({".".join(key): value}) == (refusal is None)


def test_the_schema_is_valid_and_describes_every_key():
    Draft7Validator.check_schema(EDITOR.schema)
    for key in KEYS:
        node = EDITOR.schema
        for part in key:
            node = node["properties"][part]
        assert node["description"], key


@pytest.mark.parametrize("key", KEYS, ids=".".join)
def test_they_agree_on_usual_values_and_usual_mistakes(key):
    for value in (*NUMBERS, *map(str, NUMBERS), *WORDS, *OTHERS):
        check_one_value(key, value)


@examples(400)
@given(key=st.sampled_from(KEYS), value=TEXT | st.integers(-2, 2**32) | st.lists(st.integers(0, 18), max_size=3))
def test_they_agree_on_any_value(key, value):
    check_one_value(key, value)


@pytest.mark.parametrize(
    ("written", "good"),
    [
        ({"gpu": "H100 PCIe", "model": "Llama7B"}, True),
        ({"gpu": 4090}, True),
        ({"gpu": "GeForce RTX 4090"}, True),
        ({"gpu": 4091}, False),
        ({"gpu": "l2O"}, False),
        ({"gpu": "a40"}, True),
        ({"gpu": "gpu/a40.yaml"}, True),
        ({"gpu": ["l20"]}, False),
        ({"model": "org/name"}, True),
        ({"model": "lama7b"}, False),
        ({"modle": "llama7b"}, False),
        ({"slo": {"tpot_sm": 5}}, False),
        ({"slo": "none"}, True),
        ({"slo": 25}, False),
        ({"slo": {"tpot_ms": "fast"}}, False),
        ({"model": {"source": "org/x", "dtype": "fp32"}}, False),
        ({"slo": None, "name": None, "batch": {"sizes": None}}, True),
        ({"batch": 8}, True),
        ({"batch": [1, 8]}, True),
        ({"batch": "1,8"}, True),
        ({"batch": 65}, False),
        ({"search": "x"}, False),
        ({"search.pin.pages": 4}, True),
        ({"search.pin.pages": "many"}, False),
        ({"pipeline": "traced"}, True),
        ({"pipeline": [{"_target_": "a.B", "option": [1]}]}, True),
        ({"pipeline": [{"option": 1}]}, False),
        ({"pipeline": []}, False),
        ({"name": "ranker-${gpu.name}", "slo": {"prompt_tokens": "${batch.page_tokens}"}}, True),
        ({"name": "\\${HOME}"}, True),
        ({"gpu": CARD | {"code_path": "bulk", "smem_bytes": 232448}}, True),
        ({"defaults": ["base", {"gpu": "h100"}, "_self_"]}, True),
        ({"defaults": "base"}, False),
        ({"defaults": [["base"]]}, False),
    ],
    ids=str,
)
def test_they_agree_on_whole_files(write, written, good):
    write("base.yaml", "model: llama7b\ngpu: l20")
    write("gpu/a40.yaml", json.dumps(CARD))
    path = write("d.yaml", json.dumps({"defaults": ["base"]} | written))
    assert Draft7Validator(json_schema(path.parent)).is_valid(written) == good
    if good:
        load_deployment(file=path)
    else:
        with pytest.raises(InputError):
            load_deployment(file=path)
