"""From files and overrides to a `Deployment`, and back to the values of one file that needs no other."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from adamk.artifact.encoding import digest_of
from adamk.config import cards, presets, schema
from adamk.config.compose import compose
from adamk.config.layers import describes_card, flatten, resolve
from adamk.config.nodes import Node, Origin, merge, nest, suggestion
from adamk.config.traces import read_traffic
from adamk.config.tuning import read_tuning
from adamk.config.validate import check_keys, untyped, validate
from adamk.config.yaml_text import read_file
from adamk.errors import InputError
from adamk.presets import CONF
from adamk.spec import (
    BatchSpec,
    BeamSpec,
    Deployment,
    GpuSpec,
    ModelSpec,
    QuantizationRule,
    SearchSpec,
    SloSpec,
    SpeculationSpec,
    Tuning,
)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_DRAFT_WORDS = dict.fromkeys(("none", "off", "no", "false"), "none") | dict.fromkeys(("lookup", "ngram"), "lookup")
_DRAFT_WORDS |= {"mtp": "mtp"}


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
    record = _record(node) if with_record and (node := tree.get("search", "record")) else None
    return Deployment(
        name=config.name or model.name,
        version=config.version,
        model=model,
        gpu=_gpu(tree.entries["gpu"]),
        batch=replace(BatchSpec(**config.batch.model_dump()), sizes=tuple(sorted(set(config.batch.sizes)))),
        slo=_slo(config.slo, tree),
        search=SearchSpec(pins, record),
        pipeline=tuple(untyped(tree.nearest(("pipeline", "passes")), ("pipeline", "passes"))),
        bundle_weights=config.bundle_weights,
        speculation=_speculation(config.speculation, tree),
        beam=BeamSpec(config.beam.width),
        catalogues={
            name: str(tree.nearest(("catalogues", name)).origin.locate(file))
            for name, file in sorted(config.catalogues.items())
        },
    )


def load_gpu(overrides: Sequence[str], file: Path | None, default_gpu: GpuSpec) -> GpuSpec:
    """As `load_deployment(...).gpu`, but no model need be chosen."""
    return _gpu(_tree(overrides, file, default_gpu).entries["gpu"])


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
    files = {path.stem: read_file(path)[0] for path in presets.options("gpu")}
    return {name: _gpu(card.set(("name",), Node(name, card.origin))) for name, card in sorted(files.items())}


def model_presets() -> tuple[str, ...]:
    """The names of the shipped models."""
    return presets.names("model")


def _require_choices(tree: Node, file: Path | None) -> None:
    where = f" in {file} or on the command line" if file else ""
    missing = []
    if not tree.get("model", "source") and not tree.get("model", "architecture"):
        missing.append(
            f"No model is chosen{where}. Add model=NAME for a preset, or model.source=FOLDER_OR_HUB_ID; in a file, "
            f"`model: NAME`. The presets are {', '.join(presets.names('model'))}."
        )
    if not any(tree.get("gpu", name) for name in ("compute_capability", "sms", "product")):
        missing.append(
            f"No GPU is chosen{where}. Add gpu=NAME for a preset, or gpu=FILE.yaml for your own card; in a file, "
            f"`gpu: NAME`. The presets are {', '.join(presets.names('gpu'))}."
        )
    if missing:
        raise InputError("\n".join(missing))


def _slo(slo: schema.Slo, tree: Node) -> SloSpec:
    spec, origin = SloSpec(**slo.model_dump(exclude={"trace"})), tree.nearest(("slo", "trace")).origin
    if slo.trace is None:
        return spec
    if slo.requests_per_s is None:
        raise origin.error("slo.trace gives the pattern of the requests, but not their rate. Add slo.requests_per_s.")
    return replace(spec, trace=read_traffic(origin.locate(slo.trace)))


def _speculation(speculation: schema.Speculation, tree: Node) -> SpeculationSpec:
    if speculation.tokens and not tree.get("speculation", "draft"):
        raise tree.nearest(("speculation", "tokens")).origin.error(
            "speculation.tokens is set, but nothing drafts them. Add speculation.draft=lookup."
        )
    draft = _draft(speculation.draft.strip(), tree.nearest(("speculation", "draft")).origin)
    spec = SpeculationSpec(draft, None if draft == "none" else speculation.tokens)
    return replace(spec, revision=speculation.revision) if spec.has_checkpoint else spec


def _draft(text: str, origin: Origin) -> str:
    if text.lower() in _DRAFT_WORDS:
        return _DRAFT_WORDS[text.lower()]
    if preset := presets.find(text, presets.options("model")):
        return preset.stem
    if "/" not in (source := _source(text, origin)):
        choices = ("none", "lookup", "mtp", *presets.names("model"))
        raise origin.error(
            f"speculation.draft is {text!r}.{suggestion(text, choices)} It takes none, lookup, mtp, or a smaller "
            "model: a preset, a checkpoint's folder, or a hub id as OWNER/NAME."
        )
    return source


def _record(node: Node) -> Tuning:
    if not os.path.exists(path := node.origin.locate(str(node.value))):
        raise node.origin.error(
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
    adapter = _source(model.adapter, node.entries["adapter"].origin) if model.adapter else None
    formats = model.quantization, model.head_quantization, rules or None, model.packing
    spec = ModelSpec(name, source, model.revision, model.dtype, architecture, *formats, model.cache_quantization)
    return replace(spec, adapter=adapter, adapter_revision=model.adapter_revision) if adapter else spec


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


def _gpu(node: Node) -> GpuSpec:
    gpu = validate(schema.Gpu, node, ("gpu",))
    limit, best = cards.SMEM_BYTES[gpu.compute_capability], cards.best_code_path(gpu.compute_capability)
    card = f"{gpu.product or gpu.name} (compute capability {gpu.compute_capability})"
    if gpu.smem_bytes and gpu.smem_bytes > limit:
        raise node.entries["smem_bytes"].origin.error(
            f"gpu.smem_bytes is {gpu.smem_bytes:,}, but {card} allows at most {limit:,}."
        )
    if gpu.code_path == "bulk" and best != "bulk":
        raise node.entries["code_path"].origin.error(
            f"gpu.code_path is bulk, but {card} has no bulk copies, which came with Hopper (9.0). "
            "Use cp.async, or leave the key out."
        )
    defaults: dict[str, Any] = {"product": gpu.name, "smem_bytes": limit, "code_path": best}
    return GpuSpec(**defaults | gpu.model_dump(exclude_none=True))


def settings(deployment: Deployment) -> dict[str, Any]:
    """Under the keys of a deployment file. `search.record` is null: a `Deployment` does not know its file.

    `slo.trace` is the digest of the requests that are replayed.
    """
    values, trace = asdict(replace(deployment, search=replace(deployment.search, record=None))), deployment.slo.trace
    values["slo"]["trace"] = trace and digest_of(str(trace).encode())
    return values | {"pipeline": {"passes": values["pipeline"]}}


def resolved(deployment: Deployment, record: Path | None, folder: Path | None) -> dict[str, Any]:
    """What loads as `deployment` from a file in `folder`. Without one, paths are absolute and hold anywhere."""
    values = settings(deployment)
    if os.path.isabs(source := deployment.model.source or ""):
        values["model"]["source"] = _from(folder, Path(source))
    if os.path.isabs(adapter := deployment.model.adapter or ""):
        values["model"]["adapter"] = _from(folder, Path(adapter))
    if os.path.isabs(draft := deployment.speculation.draft):
        values["speculation"]["draft"] = _from(folder, Path(draft))
    values["catalogues"] = {name: _from(folder, Path(file)) for name, file in deployment.catalogues.items()}
    if trace := deployment.slo.trace:
        values["slo"]["trace"] = _from(folder, Path(trace.file))
    if record:
        values["search"]["record"] = _from(folder, record)
    return dict(_escaped(values))


def _from(folder: Path | None, path: Path) -> str:
    if folder is None:
        return str(path)
    # `..` climbs from where the folder really is. The last part stays, since it may have named the model.
    relative = os.path.relpath(Path(os.path.realpath(path.parent), path.name), os.path.realpath(folder))
    return relative if relative.startswith("../") else f"./{relative}"


def _escaped(value: Any) -> Any:
    """So that `${` in a value is not read as a reference a second time."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
