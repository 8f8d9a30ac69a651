"""The scheme of a compressed-tensors checkpoint, as llm-compressor writes one."""

from collections.abc import Callable

from adamk.artifact.formats import WHOLE_ROW, Codes, ScaleType
from adamk.checkpoint.quantisation.scheme import OTHER_CHECKPOINT, Scheme, Settings, Storage
from adamk.spec import DType

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_SCALE_TYPES: dict[str, ScaleType] = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_PATTERN = "re:"


def compressed_scheme(settings: Settings, dtype: DType) -> Scheme:
    _refuse_other_changes(settings)
    groups = settings.inner("config_groups")
    targets: dict[str, tuple[Callable[[str], bool], Storage | None]] = {}
    activations = False
    for group in map(groups.inner, groups.values):
        activations |= any(group.values.get(key) for key in ("input_activations", "output_activations"))
        storage = None
        if group.values.get("weights"):
            (group if group.values.get("format") else settings).choice("format", _FORMATS)
            storage = _storage(group.inner("weights"), dtype)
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


def _storage(weights: Settings, dtype: DType) -> Storage:
    codes: Codes = "fp8"
    if weights.choice("type", ("int", "float"), "int") == "int":
        codes = "int4" if weights.choice("num_bits", (4, 8), 8) == 4 else "int8"
    else:
        weights.choice("num_bits", (8,), 8)
        weights.choice("symmetric", (True,), True)
    weights.choice("dynamic", (False,), False)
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
