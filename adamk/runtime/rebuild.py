"""Artifacts that must be built again before they run here, and the command that does it."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml

from adamk.artifact.artifact import Artifact
from adamk.artifact.record import Record
from adamk.checkpoint.config import canonical_config
from adamk.checkpoint.quantisation.settings import KEY, settings_in_config
from adamk.errors import CheckError
from adamk.presets import CONF
from adamk.spec import BatchSpec, SloSpec
from adamk.store.places import remembered_folder


def require_runnable(artifact: Artifact) -> None:
    """Format 1 gave short sequences longrope's long factors, if the artifact's context was long."""
    config = artifact.model_config
    given = config.get("rope_parameters", {})
    for rope in (given, *given.values()):
        if not isinstance(rope, dict) or rope.get("rope_type") != "longrope" or artifact.graph.short_context:
            continue
        key = "original_max_position_embeddings"
        # Without either key, transformers takes Phi-3's default, or else the model's whole context.
        default = 4096 if config["model_type"] == "phi3" else config.get("max_position_embeddings", 2048)
        short_context = config.get(key) or rope.get(key) or default
        if artifact.max_context > short_context and rope["short_factor"] != rope["long_factor"]:
            raise CheckError(
                f"adamk {artifact.record.tools.adamk} built this artifact with longrope's long factors alone, so it "
                f"gives wrong tokens for sequences of up to {short_context:,}. Rebuild it:\n"
                + rebuild_command(artifact, artifact.gpu.name)
            )


def rebuild_command(artifact: Artifact, gpu_name: str) -> str:
    """The same deployment for that card. Pinned choices are left out: they belong to the artifact's own."""
    return deploy_command(artifact.record, artifact.model_config, remembered_folder(artifact.digest), gpu_name)


def deploy_command(record: Record, config: Mapping[str, Any], folder: Path | None, gpu_name: str) -> str:
    """`config` is the model's config.json, and `folder` the checkpoint that this machine built from."""
    deployment = record.deployment
    model, batch = deployment.model, deployment.batch
    slo = vars(deployment.slo) | {"trace": deployment.slo.trace and "FILE"}
    settings = [
        ("name", deployment.name, model.name),
        ("version", deployment.version, "0"),
        ("model.revision", model.revision, None),
        ("model.adapter", model.adapter, None),
        ("model.adapter_revision", model.adapter_revision, None),
        ("model.dtype", model.dtype, None),
        ("model.quantization", model.quantization, None),
        ("model.head_quantization", model.head_quantization, None),
        ("model.quantization_rules", json.dumps(list(map(asdict, model.quantization_rules or ()))), "[]"),
        ("model.cache_quantization", model.cache_quantization, None),
        ("model.packing", model.packing, "auto"),
        ("gpu.count", deployment.gpu.count, 1),
        ("batch.sizes", f"[{','.join(map(str, batch.sizes))}]", "[1]"),
        ("batch.max_context", batch.max_context, None),
        ("batch.page_tokens", batch.page_tokens, BatchSpec.page_tokens),
        ("batch.cache_tokens", batch.cache_tokens, None),
        ("batch.chains", batch.chains, BatchSpec.chains),
        ("speculation.draft", deployment.speculation.draft, "none"),
        ("speculation.revision", deployment.speculation.revision, None),
        ("speculation.tokens", deployment.speculation.tokens, None),
        ("beam.width", deployment.beam.width, None),
        *((f"catalogues.{name}", "FILE", None) for name in deployment.catalogues),
        ("bundle_weights", str(deployment.bundle_weights).lower(), "false"),
        *((f"slo.{field.name}", slo[field.name], field.default) for field in fields(SloSpec)),
    ]
    words = [*_model_words(record, config, folder), f"+gpu={gpu_name}"]
    words += [f"{key}={value}" for key, value, default in settings if value != default]
    if any(kernel.trace_marks for kernel in record.kernels):
        words.append("+pipeline=traced")
    outside = ", ".join(record.tools.passes)
    return shlex.join(["adamk", "deploy", *words]) + (f"  # add the pipeline with {outside}" if outside else "")


def _model_words(record: Record, config: Mapping[str, Any], folder: Path | None) -> list[str]:
    model = record.deployment.model
    source = model.source or folder
    if record.model_origin != "preset":
        named = source is not None and Path(source).name == model.name
        return [f"model.source={source or 'CHECKPOINT_FOLDER'}", *[f"model.name={model.name}"] * (not named)]
    if _is_shipped(model.name, model.source, config):
        return [f"+model={model.name}"]
    # A changed or renamed preset, or the operator's own model file, which this host need not have.
    words = [f"model.name={model.name}", f"model.architecture={json.dumps(config, ensure_ascii=False)}"]
    return [*words, f"model.source={source}"] if source else words


def _is_shipped(name: str, source: str | None, config: Mapping[str, Any]) -> bool:
    path = next((path for path in (CONF / "model").glob("*.yaml") if path.stem == name), None)
    if path is None:
        return False
    preset = yaml.safe_load(path.read_text(encoding="utf-8"))
    own = {key: value for key, value in config.items() if key not in ("dtype", KEY)}, config.get(KEY, {})
    shipped = canonical_config(preset["architecture"], str(path)), settings_in_config(preset["architecture"])
    return (source, own) == (preset["source"], shipped)
