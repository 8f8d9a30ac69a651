"""The scheme of each `quant_method`."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from adamk.checkpoint.quantisation.settings import OTHER_CHECKPOINT, Layout, Scheme, Settings, Storage
from adamk.checkpoint.tensors.multimodal import wrapped_name
from adamk.errors import InputError
from adamk.graph.codecs import BLOCK_COLUMNS, MXFP4, NVFP4, WHOLE_ROW, Codes, ScaleType, WeightFormat
from adamk.spec import DType

_HEAD = "lm_head"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision")
_ROW_FP8 = WeightFormat("fp8", WHOLE_ROW, True, "fp32")
_ALGORITHMS = {"nvfp4": NVFP4, "w4a16_nvfp4": NVFP4, "fp8": _ROW_FP8, "fp8_per_channel_per_token": _ROW_FP8}
"""ModelOpt's."""
_MIXED = "mixed_precision"
_SCALE_TYPES: dict[str, ScaleType] = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_PATTERN = "re:"


def scheme_of(values: Mapping[str, Any], dtype: DType, where: str) -> Scheme:
    """For settings in canonical form. Raises InputError for any that adamk cannot follow."""
    scheme, mentioned = _scheme(Settings(values, where), dtype), json.dumps(values)

    def storage_of(module: str) -> Storage | None:
        """In a multimodal checkpoint, the settings name the wrapper's modules, and the head in either way."""
        storage = scheme.storage_of(wrapped_name(module, mentioned))
        return storage and scheme.storage_of(module) if module == _HEAD else storage

    return replace(scheme, storage_of=storage_of)


class UnreadMethod(InputError):
    """The weights are quantised by a method that adamk does not read."""


def _scheme(settings: Settings, dtype: DType) -> Scheme:
    match method := settings.values.get("quant_method"):
        case "gptq":
            return _gptq(settings)
        case "awq":
            return _awq(settings)
        case "fp8":
            return _fp8(settings)
        case "compressed-tensors":
            return _compressed(settings, dtype)
        case "mxfp4":
            return _mxfp4(settings)
        case "modelopt":
            return _modelopt(settings)
    raise UnreadMethod(
        f"{settings.where} says that the weights are quantised ({method or 'method not named'}). adamk reads gptq, "
        f"awq, compressed-tensors, fp8, mxfp4 and modelopt. {OTHER_CHECKPOINT}"
    )


def _gptq(settings: Settings) -> Scheme:
    layouts: tuple[Layout, ...] = ("gptq", "gptq_v2")
    layout = settings.choice("checkpoint_format", layouts, "gptq")
    settings.choice("is_marlin_format", (False,), False)
    return _grouped(settings, layout)


def _awq(settings: Settings) -> Scheme:
    settings.choice("version", ("gemm",), "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.error("backend", f"adamk reads only AutoAWQ's GEMM layout. {OTHER_CHECKPOINT}")
    return _grouped(settings, "awq")


def _grouped(settings: Settings, layout: Layout) -> Scheme:
    """GPTQ and AWQ, which GPTQModel describes with the same keys."""
    for key in ("rotation", "adapter"):
        if settings.values.get(key):
            raise settings.error(key, f"adamk does not apply that. {OTHER_CHECKPOINT}")
    default = _grouped_storage(settings, layout)
    dynamic = settings.inner("dynamic")
    rules: list[tuple[re.Pattern[str], Storage | None]] = []
    for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):  # Exclusions first, as in GPTQModel.
        pattern = settings.pattern("dynamic", re.sub("^[-+]:", "", key))
        if key.startswith("-:"):
            rules.append((pattern, None))
        else:
            own = dynamic.inner(key)
            rules.append((pattern, _grouped_storage(replace(own, values={**settings.values, **own.values}), layout)))
    with_head = settings.get("lm_head", bool, False)
    skipped, listed = settings.names("modules_to_not_convert"), settings.names("modules_in_block_to_quantize")

    def storage_of(module: str) -> Storage | None:
        wanted = with_head if module == _HEAD else not listed or any(f".{module}".endswith(f".{it}") for it in listed)
        if not wanted or any(_names(module, it) for it in skipped):
            return None
        return next((storage for pattern, storage in rules if pattern.match(module)), default)

    return Scheme(storage_of, default)


def _grouped_storage(settings: Settings, layout: Layout) -> Storage:
    settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    bits = settings.choice("bits", (4,), 4) if layout == "awq" else settings.choice("bits", (4, 8))
    size = settings.get("group_size", int, 128)
    group = WHOLE_ROW if size == -1 else size or -1
    symmetric = layout != "awq" and settings.get("sym", bool, True)
    form = settings.form("group_size", "int4" if bits == 4 else "int8", group, symmetric, "fp16")
    # With static groups, the order of quantising changes and the groups stay where they were.
    scattered = settings.get("desc_act", bool, False) and not settings.get("static_groups", bool, False)
    return Storage(layout, form, ordered=scattered and layout != "awq" and group != WHOLE_ROW)


def _fp8(settings: Settings) -> Scheme:
    for key in ("fmt", "format"):
        settings.choice(key, ("e4m3", "float8_e4m3fn"), "e4m3")
    if settings.values.get("weight_scale_semantics"):  # GPTQModel's files divide by a tensor that others multiply by.
        raise settings.error("weight_scale_semantics", f"adamk does not read GPTQModel's FP8. {OTHER_CHECKPOINT}")
    default = Storage("fp8", _ROW_FP8)
    if settings.values.get("weight_block_size") is not None:
        rows, columns = settings.block("weight_block_size")
        default = Storage("fp8", settings.form("weight_block_size", "fp8", columns, True, "fp32"), block_rows=rows)
    skipped = [_HEAD, *settings.names("modules_to_not_convert"), *settings.names("ignored_layers")]
    unapplied = ("activations", *["the KV cache"] * bool(settings.values.get("kv_cache_scheme")))
    return Scheme(lambda module: None if any(_names(module, it) for it in skipped) else default, default, unapplied)


def _mxfp4(settings: Settings) -> Scheme:
    """As in transformers, it is for experts alone."""
    storage, skipped = Storage("mxfp4", MXFP4), settings.names("modules_to_not_convert")

    def storage_of(module: str) -> Storage | None:
        return storage if ".experts." in module and not any(_names(module, it) for it in skipped) else None

    return Scheme(storage_of, storage)


def _modelopt(settings: Settings) -> Scheme:
    mixed = settings.choice("quant_algo", (*_ALGORITHMS, _MIXED)) == _MIXED
    layers = settings.inner("quantized_layers")
    if mixed and not layers.values:
        raise settings.error("quantized_layers", "It must give each quantised module's 'quant_algo'. Export it again.")
    parts = {name: layers.inner(name) for name in layers.values} if mixed else {"": settings}
    storages = {name: _modelopt_storage(part) for name, part in parts.items()}
    skipped = [*settings.names("ignore"), *settings.names("exclude_modules")]

    def storage_of(module: str) -> Storage | None:
        """A name stands for all that its module holds."""
        owners = [module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1)]
        if mixed:
            return next((storages[owner] for owner in owners if owner in storages), None)
        return None if any(fnmatchcase(owner, it) for owner in owners for it in skipped) else storages[""]

    activations = any(part.values["quant_algo"].lower() != "w4a16_nvfp4" for part in parts.values())
    cache = any(settings.values.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo"))
    return Scheme(storage_of, storages.get(""), (*["activations"] * activations, *["the KV cache"] * cache))


def _modelopt_storage(settings: Settings) -> Storage:
    form = _ALGORITHMS[settings.choice("quant_algo", tuple(_ALGORITHMS))]
    if form.is_fp4:
        settings.choice("group_size", (BLOCK_COLUMNS,), BLOCK_COLUMNS)
    return Storage("modelopt", form)


def _names(module: str, entry: str) -> bool:
    """An entry is a run of whole parts of the name, or, as transformers allows, a pattern for its start."""
    with suppress(re.error):
        if re.match(rf"(?:{entry})(?:\.|$)", module):
            return True
    return f".{entry.strip('.')}." in f".{module}."


def _compressed(settings: Settings, dtype: DType) -> Scheme:
    _refuse_other_changes(settings)
    groups = settings.inner("config_groups")
    targets: dict[str, tuple[Callable[[str], bool], Storage | None]] = {}
    activations = False
    for group in map(groups.inner, groups.values):
        activations |= any(group.values.get(key) for key in ("input_activations", "output_activations"))
        storage = None
        if group.values.get("weights"):
            storage = _compressed_storage(group.inner("weights"), dtype)
            formats = _FP4_FORMATS if storage.form.is_fp4 else _FORMATS
            (group if group.values.get("format") else settings).choice("format", formats)
            if "Embedding" in group.names("targets"):
                raise group.error("targets", f"adamk keeps the embedding in 16 bits. {OTHER_CHECKPOINT}")
        targets |= {target: (_matcher(group, "targets", target), storage) for target in group.names("targets")}
    ignored = [_matcher(settings, "ignore", target) for target in settings.names("ignore")]
    # As in the library: a module's own name goes before a pattern, and that before its class.
    ranked = [targets[it] for it in sorted(targets, key=lambda it: (it == "Linear", it.startswith(_PATTERN), it))]

    def storage_of(module: str) -> Storage | None:
        if any(matches(module) for matches in ignored):
            return None
        return next((storage for matches, storage in ranked if matches(module)), None)

    unapplied = ["activations"] * activations + ["the KV cache"] * bool(settings.values.get("kv_cache_scheme"))
    return Scheme(storage_of, None, tuple(unapplied))


def _refuse_other_changes(settings: Settings) -> None:
    settings.inner("sparsity_config").choice("format", ("dense",), "dense")
    transforms = settings.inner("transform_config").inner("config_groups")
    for group in map(transforms.inner, transforms.values):
        # A transform of the weights is in the stored values already. Any other would have to run in each step.
        steps = group.get("apply", list, [])
        if not all(isinstance(it, dict) and it.get("location") in ("weight_input", "weight_output") for it in steps):
            raise group.error("apply", f"adamk does not transform activations. {OTHER_CHECKPOINT}")


def _matcher(settings: Settings, key: str, target: str) -> Callable[[str], bool]:
    if target.startswith(_PATTERN):
        pattern = settings.pattern(key, target.removeprefix(_PATTERN))
        return lambda module: bool(pattern.match(module))
    return lambda module: target in (module, "Linear")


def _compressed_storage(weights: Settings, dtype: DType) -> Storage:
    codes: Codes = "fp8"
    if weights.choice("type", ("int", "float"), "int") == "int":
        codes = "int4" if weights.choice("num_bits", (4, 8), 8) == 4 else "int8"
    else:
        weights.choice("symmetric", (True,), True)
    weights.choice("dynamic", (False,), False)
    if codes == "fp8" and weights.choice("num_bits", (4, 8), 8) == 4:
        form = {BLOCK_COLUMNS: NVFP4, MXFP4.group: MXFP4}[weights.choice("group_size", (BLOCK_COLUMNS, MXFP4.group))]
        weights.choice("actorder", (False, "weight", "static"), False)
        return Storage("compressed-tensors", form)
    scale_type: ScaleType = dtype  # The library keeps scales in the model's type.
    if weights.values.get("scale_dtype") is not None:
        spellings = tuple(prefix + name for prefix in ("", "torch.") for name in _SCALE_TYPES)
        scale_type = _SCALE_TYPES[weights.choice("scale_dtype", spellings).removeprefix("torch.")]

    size = weights.get("group_size", int, -1)
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), "group" if size > 0 else "channel")
    key, rows, group = "group_size", 1, (size or -1) if strategy == "group" else WHOLE_ROW
    if strategy == "block":
        key = "block_structure"
        rows, group = weights.block(key)
    form = weights.form(key, codes, group, weights.get("symmetric", bool, True), scale_type)
    order = weights.choice("actorder", (False, True, "weight", "static", "group", "dynamic"), False)
    return Storage("compressed-tensors", form, strategy == "group" and order in (True, "group", "dynamic"), rows)
