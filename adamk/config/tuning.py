"""The tuning record as a file: what `adamk tune` writes and `search.record` names."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, create_model

from adamk.config.schema import BatchSize, Count, Digest, Label, Rate, Section, Sizes
from adamk.config.validate import validate
from adamk.config.yaml_text import read_file
from adamk.errors import InputError
from adamk.spec import CodePath, DType, PrefillRates, TunedVariant, Tuning

FORMAT_KEY, FORMAT = "adamk_tuning", 1

_COMMENTS = {
    FORMAT_KEY: "Written by `adamk tune`. Name this file as search.record, and builds use it with no GPU.",
    "gpu": "It holds for this card, model and workload only.",
    "pin": "The pins that it was tuned under.",
    "budget": "The most candidates that were measured for each variant.",
    "timings": "The cost model's figures for the card.",
    "prefill": "How near this model's prefill comes to the card's datasheet.",
    "variants": "The fastest schedule for each batch size, and for rows of up to `context` tokens.",
}


class _Variant(Section):
    batch: BatchSize
    context: Count
    measured_ms: Rate
    predicted_ms: Rate
    choices: Annotated[dict[str, int], Field(min_length=1)]


_RATES: dict[str, Any] = dict.fromkeys(vars(PrefillRates()), (Rate, ...))
_Prefill: Any = create_model("_Prefill", __base__=Section, **_RATES)
"""It has no defaults: with other defaults, the same record would give another plan."""


class _Record(Section):
    gpu: Label
    compute_capability: Label
    sms: Count
    smem_bytes: Count
    bandwidth_gb_s: Rate
    code_path: CodePath
    graph: Digest
    dtype: DType
    batch_sizes: Sizes
    max_context: Count
    page_tokens: Count
    pin: dict[str, int] = Field(default_factory=dict)
    budget: Count
    timings: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
    prefill: _Prefill | None = None
    variants: tuple[_Variant, ...]


def read_tuning(path: Path) -> Tuning:
    tree, _ = read_file(path)
    version = tree.get(FORMAT_KEY)
    if version is None:
        raise InputError(f"{path} is not a tuning record: it has no {FORMAT_KEY}. Name a file from `adamk tune`.")
    if version.value != str(FORMAT):
        raise version.origin.error(
            f"the tuning record has format {version.plain()}, and this adamk reads format {FORMAT}. "
            "Upgrade adamk, or run `adamk tune` again with this one."
        )
    record = validate(_Record, tree.without(FORMAT_KEY))
    _check_variants(record, path)
    # Sorted, so that the order of lines in the file cannot reach the artifact.
    variants = (
        TunedVariant(**_sorted(variant.model_dump()))
        for variant in sorted(record.variants, key=lambda variant: (variant.batch, variant.context))
    )
    sizes = tuple(sorted(set(record.batch_sizes)))
    prefill = record.prefill and PrefillRates(**record.prefill.model_dump())
    return Tuning(
        **_sorted(record.model_dump() | {"batch_sizes": sizes, "prefill": prefill, "variants": tuple(variants)})
    )


def tuning_text(record: Tuning) -> str:
    values = asdict(record)
    values["variants"] = [{name: each[name] for name in _Variant.model_fields} for each in values["variants"]]
    parts = []
    for name, value in [
        (FORMAT_KEY, FORMAT),
        *((name, values[name]) for name in _Record.model_fields if values[name] is not None),
    ]:
        comment = f"\n# {_COMMENTS[name]}\n" if name in _COMMENTS else ""
        flow = None if name == "batch_sizes" else False
        parts.append(comment + yaml.safe_dump({name: value}, default_flow_style=flow, sort_keys=False))
    return "".join(parts).lstrip()


def _sorted(values: dict[str, Any]) -> dict[str, Any]:
    return {name: dict(sorted(value.items())) if isinstance(value, dict) else value for name, value in values.items()}


def _check_variants(record: _Record, path: Path) -> None:
    """Every length of every batch size must have exactly one schedule."""
    for batch in sorted({*record.batch_sizes, *(variant.batch for variant in record.variants)}):
        contexts = [variant.context for variant in record.variants if variant.batch == batch]
        if batch not in record.batch_sizes:
            fault = f"a variant for batch {batch}, which is not among its batch_sizes"
        elif len(set(contexts)) < len(contexts):
            fault = f"two variants for one context at batch {batch}"
        elif max(contexts, default=0) != record.max_context:
            fault = f"no last variant for batch {batch} that ends at its max_context, {record.max_context}"
        else:
            continue
        raise InputError(f"{path} has {fault}. Restore the file, or run `adamk tune` again.")
