"""Every key of a deployment, with its type, range and meaning. The JSON Schema and `adamk init` are made from this."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from adamk.config.cards import REGISTERS, SMEM_BYTES
from adamk.spec import (
    GPU_COUNTS,
    MOST_ROWS,
    WIDEST_BEAM,
    BatchSpec,
    ChainChoice,
    CodePath,
    DType,
    GpuSpec,
    Packing,
    Quantization,
    SloSpec,
)

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"

_MILLISECONDS = {"": "1", "ms": "1", "s": "1000", "sec": "1000", "us": "0.001", "\u03bcs": "0.001"}
_BYTES = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_DTYPES = {"fp16": "fp16", "float16": "fp16", "half": "fp16", "bf16": "bf16", "bfloat16": "bf16", "auto": None}
_QUANTIZATIONS = {name: name for name in ("w4a16", "w8a16", "fp8", "mxfp4", "nvfp4", "none")}
_CAPABILITIES = {
    spelling: name
    for name in SMEM_BYTES
    for spelling in (name, name.removesuffix(".0"), f"sm_{name.replace('.', '')}", f"sm_{name.replace('.', '')}a")
}


def _folded(value: object) -> str:
    """Without letter case, full-width digits, underscores or spaces at the ends."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower().replace("_", "")


def _one_of(spellings: Mapping[str, object], expected: str) -> BeforeValidator:
    """The JSON Schema lists the same spellings."""
    values = {_folded(spelling).removesuffix(".0"): value for spelling, value in spellings.items()}

    def read(text: object) -> object:
        if (word := _folded(text).removesuffix(".0")) not in values:
            raise ValueError(f"expected {expected}")
        return values[word]

    return BeforeValidator(read, json_schema_input_type=Literal[tuple(spellings)])


def _quantity(value: object, units: Mapping[str, int | str], expected: str) -> Decimal:
    """Decimal, so that 0.0333s and 33.3ms are the same float and give the same digest."""
    match = re.fullmatch(rf"({NUMBER})\s*(\D*)", _folded(value))
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    return Decimal(match[1]) * Decimal(units[match[2]])


def _milliseconds(value: object) -> float:
    return float(_quantity(value, _MILLISECONDS, "a time such as 25, 25ms or 0.025s"))


def _bytes(value: object) -> int:
    """`memory_bytes: 48` means gigabytes to whoever wrote it, and must not pass for 48 bytes."""
    size = _quantity(value, _BYTES, "a size such as 101376 or 99KiB")
    if 0 < size < 1000:
        raise ValueError("that is a number of bytes; add a unit, as in 99KiB or 45GiB")
    return int(size)


def _percentile(value: object) -> float:
    expected = "a percentile above 1 and up to 100, such as 99 or 99.9"
    if not 1 < (percent := float(_quantity(_folded(value).removeprefix("p"), {"": 1, "%": 1}, expected))) <= 100:
        raise ValueError(f"expected {expected}")
    return percent


def _label(value: str) -> str:
    if not value.strip():
        raise ValueError("expected some text; leave the key out for its default")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in value):
        raise ValueError("expected one line of UTF-8 text, without control characters")
    return value


def _catalogue_name(value: str) -> str:
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", value):
        raise ValueError("expected a name of up to 64 lower-case letters, digits, _ and -")
    return value


def _class_path(value: str) -> str:
    if "." not in value or not all(part.isidentifier() for part in value.split(".")):
        raise ValueError("expected the import path of a class, such as my_package.passes.MyPass")
    return value


_COMMAS = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
"""`8` and `1,2,4` are lists too."""

Label = Annotated[str, AfterValidator(_label)]
CatalogueName = Annotated[str, AfterValidator(_catalogue_name)]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Bytes = Annotated[int, Field(ge=1000, lt=2**63), BeforeValidator(_bytes)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
RequestRate = Annotated[Rate, Field(le=10**9)]
Milliseconds = Annotated[Rate, BeforeValidator(_milliseconds)]
Percentile = Annotated[float, Field(gt=1, le=100), BeforeValidator(_percentile)]
BatchSize = Annotated[int, Field(ge=1, le=MOST_ROWS)]
Sizes = Annotated[tuple[BatchSize, ...], Field(min_length=1), _COMMAS]
Layers = Annotated[tuple[int, ...], Field(min_length=1), _COMMAS]
Modules = Annotated[tuple[Label, ...], Field(min_length=1), _COMMAS]
Flag = Annotated[bool, _one_of(_FLAGS, "true or false")]
PageTokens = Annotated[int, _one_of({str(2**n): 2**n for n in range(4, 31)}, "a power of two, 16 or more")]
GpuCount = Annotated[int, _one_of({str(count): count for count in GPU_COUNTS}, "1, 2, 4 or 8")]
Capability = Annotated[
    str, _one_of(_CAPABILITIES, f"one of {', '.join(SMEM_BYTES)}; cards before Ampere (8.0) are not supported")
]
SpeltCodePath = Annotated[
    CodePath, _one_of({"bulk": "bulk"} | {f"cp{mark}async": "cp.async" for mark in ".-_"}, "bulk or cp.async")
]
SpeltDType = Annotated[
    DType | None,
    _one_of(
        _DTYPES | {f"torch.{name}": dtype for name, dtype in _DTYPES.items()},
        "fp16 or bf16; leave it out for the checkpoint's own (float32 runs in bf16)",
    ),
]
DraftTokens = Annotated[int, Field(ge=1, lt=MOST_ROWS)]
BeamWidth = Annotated[int, Field(ge=1, le=WIDEST_BEAM)]
_FORMATS = "w4a16, w8a16, fp8, mxfp4, nvfp4 or none. A quantised checkpoint's own format needs no key"
RuleQuantization = Annotated[Literal[Quantization, "none"], _one_of(_QUANTIZATIONS, _FORMATS)]
SpeltCacheQuantization = Annotated[
    Literal["fp8"] | None, _one_of({"fp8": "fp8", "fp8_e4m3": "fp8", "none": None}, "fp8 or none")
]
SpeltChainChoice = Annotated[
    ChainChoice, _one_of({name: name for name in get_args(ChainChoice)}, "auto, always or never")
]
SpeltPacking = Annotated[Packing, _one_of({name: name for name in get_args(Packing)}, "auto, lossless or none")]
SpeltQuantization = Annotated[Quantization | None, _one_of({**_QUANTIZATIONS, "none": None}, _FORMATS)]


def _key(description: str, default: Any = None) -> Any:
    """A default of `...` makes the key required."""
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Rule(Section):
    layers: Layers | None = _key("Counted from 0, or from -1 at the end. By default all.")
    modules: Modules | None = _key("Such as down_proj, mlp or self_attn.q_proj. By default all.")
    quantization: RuleQuantization = _key("w4a16, w8a16, fp8, mxfp4, nvfp4, or none for 16 bits.", ...)


class Model(Section):
    name: Label | None = _key("The model's name. By default the preset's, or the source's last part.")
    source: Label | None = _key("A checkpoint folder, relative to this file, or a hub id.")
    revision: Label | None = _key("A branch, tag or commit on the hub.")
    dtype: SpeltDType = _key("fp16 or bf16. By default the checkpoint's.")
    architecture: dict[str, Any] | None = _key("The keys of a config.json.")
    quantization: SpeltQuantization = _key(
        "w4a16, w8a16, fp8, mxfp4 or nvfp4: packs the layers' 16-bit weights as they load. "
        "By default the checkpoint's format."
    )
    head_quantization: SpeltQuantization = _key("The same for the head, which model.quantization leaves alone.")
    quantization_rules: tuple[Rule, ...] | None = _key("Other formats for some layers or modules. A later rule wins.")
    adapter: Label | None = _key("A LoRA adapter's folder, relative to this file, or hub id. It is merged on loading.")
    adapter_revision: Label | None = _key("A branch, tag or commit of that adapter on the hub.")
    packing: SpeltPacking = _key(
        "lossless, none, or auto: decodes from bf16 weights in 12 bits where that gains and there is room.", "auto"
    )
    cache_quantization: SpeltCacheQuantization = _key("fp8 halves the KV cache, and changes the output. Or none.")


class Gpu(Section):
    name: Label = _key("The card's short name, for folder names.", "custom")
    product: Label | None = _key("The name that people know the card by.")
    compute_capability: Capability = _key("Such as 8.9. Cards before Ampere (8.0) are not supported.", ...)
    sms: Annotated[int, Field(ge=1, le=1024)] = _key("Streaming multiprocessors.", ...)
    smem_bytes: Bytes | None = _key("Shared memory that a block may use. It can only be lowered.")
    registers: Annotated[int, Field(ge=1, le=REGISTERS)] = _key("32-bit registers on an SM.", REGISTERS)
    memory_bytes: Bytes = _key("The memory that CUDA reports, such as 45GiB.", ...)
    bandwidth_gb_s: Rate = _key("Memory bandwidth, from the datasheet.", ...)
    tensor_tflops: Rate = _key("The dense 16-bit rate, from the datasheet.", ...)
    code_path: SpeltCodePath | None = _key("How weights reach shared memory: bulk, from 9.0 on, or cp.async.")
    count: GpuCount = _key("The cards of one host that share the model: 1, 2, 4 or 8.", GpuSpec.count)
    link_gb_s: Rate = _key("Between two cards, in one direction. By default PCIe 4.0's.", GpuSpec.link_gb_s)


class Batch(Section):
    sizes: Sizes = _key(f"The batch sizes to compile, each from 1 to {MOST_ROWS}.", BatchSpec.sizes)
    max_context: Count | None = _key("Tokens in a row. By default 2048, or the model's limit if that is smaller.")
    page_tokens: PageTokens = _key("Tokens in a KV cache page: a power of two, 16 or more.", BatchSpec.page_tokens)
    cache_tokens: Count | None = _key(
        "The KV cache that sequences share. By default the largest batch at full context."
    )
    chains: SpeltChainChoice = _key(
        "always, never, or auto: builds a kernel for short prompts and forced tokens where that gains.", "auto"
    )


class Speculation(Section):
    draft: Label = _key(
        "none, lookup (the request's own text), mtp (the model's own head), or a smaller model: a preset, folder or "
        "hub id.",
        "none",
    )
    revision: Label | None = _key("A draft model's branch, tag or commit on the hub.")
    tokens: DraftTokens | None = _key("Drafts this many tokens in a round. By default as many as pay, or none.")


class Beam(Section):
    width: BeamWidth | None = _key(f"The widest beam to compile and plan for, up to {WIDEST_BEAM}.")


class Slo(Section):
    tpot_ms: Milliseconds | None = _key("A request's mean time per output token, such as 25, 25ms or 0.025s.")
    ttft_ms: Milliseconds | None = _key("Time to the first token.")
    request_ms: Milliseconds | None = _key("Time for a whole request.")
    prompt_tokens: Count = _key("The prompt that those times are for.", SloSpec.prompt_tokens)
    output_tokens: Count = _key("The reply that those times are for.", SloSpec.output_tokens)
    percentile: Percentile = _key("The share of requests, in percent, that must meet them.", float(SloSpec.percentile))
    requests_per_s: RequestRate | None = _key(
        "The traffic over all replicas. Without it, the largest batch is kept full."
    )
    trace: Label | None = _key("A CSV or JSON Lines file of requests' times and lengths, to replay at that rate.")


class Search(Section):
    pin: dict[str, int | None] = _key("Choices that the search must take as given; `adamk inspect` lists them.", {})
    record: Label | None = _key("A file from `adamk tune`. Its measured schedules replace the search.")


class Pass(BaseModel):
    """Any other key is an option of the pass."""

    target: Annotated[str, AfterValidator(_class_path)] = Field(alias="_target_")


class Pipeline(Section):
    passes: Annotated[tuple[Pass, ...], Field(min_length=1)] = _key("The passes, in order.", ...)


class Config(Section):
    name: Label | None = _key("Names the artifact and the served model. By default the model's name.")
    version: Label = _key("Text, so 1.10 stays 1.10. It is the artifact's default tag in a registry.", "0")
    model: Model = _key("A preset, a checkpoint folder, a hub id, a YAML file, or keys such as source and dtype.", ...)
    gpu: Gpu = _key("A preset, a YAML file that describes a card, or a card's keys.", ...)
    batch: Batch = _key("The workload to compile for.", Batch())
    speculation: Speculation = _key(
        "Verifies several drafted tokens in one step. The output stays the same.", Speculation()
    )
    beam: Beam = _key("Beam search. With a width, slo.request_ms is for a whole search.", Beam())
    slo: Slo = _key("Latency targets under traffic. A build that misses one is refused.", Slo())
    search: Search = _key("Steers the choice of schedules.", Search())
    pipeline: Pipeline = _key("The compiler's passes: a name, a YAML file or a list.", ...)
    catalogues: dict[CatalogueName, Label] = _key(
        "Lists that an answer can be restricted to, each as NAME: FILE. They go into the artifact.", {}
    )
    bundle_weights: Flag = _key("Puts the weights and the tokenizer into the artifact, so hosts need no hub.", False)


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
