"""From files and overrides to a `Deployment`: compose, merge, check, then fill in the defaults."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from adamk.config import cards, presets, schema
from adamk.config.compose import compose
from adamk.config.layers import describes_card, flatten, resolve
from adamk.config.nodes import Node, Origin, merge, nest
from adamk.config.tuning import read_tuning
from adamk.config.validate import check_keys, untyped, validate
from adamk.config.yaml_text import read_file
from adamk.errors import InputError
from adamk.presets import CONF
from adamk.spec import BatchSpec, Deployment, GpuSpec, ModelSpec, QuantizationRule, SearchSpec, SloSpec, Tuning

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def load_deployment(
    overrides: Sequence[str] = (),
    file: Path | None = None,
    *,
    default_gpu: GpuSpec | None = None,
    with_record: bool = True,
) -> Deployment:
    """Composes conf/, the operator's `file` and `overrides`, or raises InputError.

    `default_gpu` stands in when no GPU is chosen; `gpu.KEY=` overrides apply on top of it. Without `with_record`,
    the file that `search.record` names is not read, and need not exist.
    """
    tree = _tree(overrides, file, default_gpu)
    _require_choices(tree, file)

    config = validate(schema.Config, tree)
    model = _model(config.model, tree.entries["model"])
    pins = {name: value for name, value in sorted(config.search.pin.items()) if value is not None}
    record = None
    if config.search.record and with_record:
        record = _record(config.search.record, tree.nearest(("search", "record")).origin)
    return Deployment(
        name=config.name or model.name,
        version=config.version,
        model=model,
        gpu=_gpu(config.gpu, tree.entries["gpu"]),
        batch=BatchSpec(tuple(sorted(set(config.batch.sizes))), config.batch.max_context, config.batch.page_tokens),
        slo=SloSpec(**config.slo.model_dump()),
        search=SearchSpec(pins, record),
        pipeline=tuple(untyped(tree.nearest(("pipeline", "passes")), ("pipeline", "passes"))),
        bundle_weights=config.bundle_weights,
    )


def load_gpu(overrides: Sequence[str], file: Path | None, default_gpu: GpuSpec) -> GpuSpec:
    """As `load_deployment(...).gpu`, but no model need be chosen."""
    node = _tree(overrides, file, default_gpu).entries["gpu"]
    return _gpu(validate(schema.Gpu, node, ("gpu",)), node)


def record_file(overrides: Sequence[str], file: Path | None) -> Path | None:
    """The file that `search.record` names. A `Deployment` has only its contents."""
    node = _tree(overrides, file, None).get("search", "record")
    return node.origin.locate(str(node.value)) if node else None


def _tree(overrides: Sequence[str], file: Path | None, default_gpu: GpuSpec | None) -> Node:
    layers = compose(overrides, None if file is None else Path(os.path.expanduser(file)))
    for layer in layers:
        check_keys(layer.values)
    tree = flatten(layers)
    card_chosen = describes_card(tree) or any(layer.chosen and layer.values.get("gpu") for layer in layers)
    if default_gpu and not card_chosen:
        origin = Origin("this machine's GPU", Path.cwd())
        card = Node({name: Node(str(value), origin) for name, value in asdict(default_gpu).items()}, origin)
        tree = merge(nest(["gpu"], card), tree)
    return resolve(tree)


def gpu_presets() -> dict[str, GpuSpec]:
    """The shipped cards, by name."""
    specs = {}
    for path in presets.options("gpu", [CONF]):
        values, _ = read_file(path)
        values = values.set(("name",), Node(path.stem, values.origin))
        specs[path.stem] = _gpu(validate(schema.Gpu, values, ("gpu",)), values)
    return dict(sorted(specs.items()))


def model_presets() -> tuple[str, ...]:
    """The names of the shipped models."""
    return _shipped("model")


def _shipped(group: str) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in presets.options(group, [CONF])))


def _require_choices(tree: Node, file: Path | None) -> None:
    where = f" in {file} or on the command line" if file else ""
    missing = []
    if not tree.get("model", "source") and not tree.get("model", "architecture"):
        missing.append(
            f"No model is chosen{where}. Add model=NAME for a preset, or model.source=FOLDER_OR_HUB_ID; in a file, "
            f"`model: NAME`. The presets are {', '.join(_shipped('model'))}."
        )
    if not any(tree.get("gpu", name) for name in ("compute_capability", "sms", "product")):
        missing.append(
            f"No GPU is chosen{where}. Add gpu=NAME for a preset, or gpu=FILE.yaml for your own card; in a file, "
            f"`gpu: NAME`. The presets are {', '.join(_shipped('gpu'))}."
        )
    if missing:
        raise InputError("\n".join(missing))


def _record(text: str, origin: Origin) -> Tuning:
    path = origin.locate(text)
    if not os.path.exists(path):
        raise origin.error(
            f"search.record names {path}, which does not exist. Write it with `adamk tune --out FILE` on the card, "
            "or build without it: search.record=null."
        )
    return read_tuning(path)


def _model(model: schema.Model, node: Node) -> ModelSpec:
    architecture = None
    if written := node.get("architecture"):
        if not written.get("model_type"):
            raise written.origin.error(
                "model.architecture has no model_type. It changes a preset's figures, or stands for a whole "
                "config.json; to change a checkpoint's figures, edit its own config.json."
            )
        architecture = untyped(written, ("model", "architecture"))
    source = _source(model.source, node.entries["source"].origin) if model.source else None
    name = model.name or (_name_of(source) if source else str(node.nearest(("architecture", "model_type")).value))
    rules = tuple(
        QuantizationRule(rule.quantization, rule.layers, rule.modules and tuple(map(str.strip, rule.modules)))
        for rule in model.quantization_rules or ()
    )
    formats = model.quantization, model.head_quantization, rules or None
    return ModelSpec(name, source, model.revision, model.dtype, architecture, *formats)


def _source(text: str, origin: Origin) -> str:
    """A hub id as it is, or an absolute path."""
    if origin.folder == CONF / "model":
        return text  # A preset means the hub, whatever was downloaded into the working folder.
    path = origin.locate(text)
    # What is a folder only in the working directory is not what a file elsewhere means: the path says so.
    if _HUB_ID.fullmatch(text) and not os.path.exists(path) and not os.path.exists(text):
        return text
    if "://" in text:
        return text  # Not a path: left as it is for the checkpoint's reader to explain.
    # Folding `..` after a link would name another folder.
    return os.path.realpath(path) if ".." in path.parts else str(path)


def _name_of(source: str) -> str:
    path = Path(source)
    if os.path.isfile(path):
        path = path.parent
    # The hub's cache keeps a model in models--ORG--NAME/snapshots/COMMIT.
    if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
        return path.parent.parent.name.rpartition("--")[2]
    return path.name or "model"


def _gpu(gpu: schema.Gpu, node: Node) -> GpuSpec:
    capability = gpu.compute_capability
    card = f"{gpu.product or gpu.name} (compute capability {capability})"
    if gpu.smem_bytes and gpu.smem_bytes > (limit := cards.SMEM_BYTES[capability]):
        raise node.entries["smem_bytes"].origin.error(
            f"gpu.smem_bytes is {gpu.smem_bytes:,}, but {card} allows at most {limit:,}."
        )
    if gpu.code_path == "bulk" and cards.best_code_path(capability) != "bulk":
        raise node.entries["code_path"].origin.error(
            f"gpu.code_path is bulk, but {card} has no bulk copies, which came with Hopper (9.0). "
            "Use cp.async, or leave the key out."
        )
    return GpuSpec(
        name=gpu.name,
        product=gpu.product or gpu.name,
        compute_capability=capability,
        sms=gpu.sms,
        smem_bytes=gpu.smem_bytes or cards.SMEM_BYTES[capability],
        registers=gpu.registers or cards.REGISTERS,
        memory_bytes=gpu.memory_bytes,
        bandwidth_gb_s=gpu.bandwidth_gb_s,
        tensor_tflops=gpu.tensor_tflops,
        code_path=gpu.code_path or cards.best_code_path(capability),
        count=gpu.count,
        link_gb_s=gpu.link_gb_s,
    )
