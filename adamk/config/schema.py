"""Every key of a deployment, with its type, range and meaning. The JSON Schema and `adamk init` are made from this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from adamk.config import cards, patterns, scalars
from adamk.spec import GPU_COUNTS, BatchSpec, CodePath, DType, GpuSpec, Quantization, SloSpec

MAX_BATCH = 16
PAGE_TOKENS = [2**power for power in range(4, 31)]


@dataclass(frozen=True, eq=False)
class Spelt:
    """What an editor is to know about the validator beside it, which it cannot see into."""

    pattern: str
    """The text that passes."""
    expected: str
    typed: dict[str, Any] = field(default_factory=dict)
    """JSON Schema keywords, mostly for a value that YAML takes for a number."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        known = handler(schema)
        if "enum" in known:
            known = {"type": known["type"], "examples": known["enum"]}
        return known | {"pattern": self.pattern, "patternErrorMessage": f"Expected {self.expected}."} | self.typed


Label = Annotated[
    str,
    AfterValidator(scalars.label),
    Spelt(patterns.LABEL, "one line of text, where ${...} names a key", {"type": ["number", "boolean"]}),
]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Bytes = Annotated[
    int,
    Field(gt=0, lt=2**63),
    BeforeValidator(scalars.byte_size),
    Spelt(patterns.BYTES, "a size such as 101376 or 99KiB", {"type": "number", "minimum": scalars.LEAST_BARE_BYTES}),
]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False), Spelt(patterns.RATE, "a number above 0")]
Milliseconds = Annotated[
    Rate, BeforeValidator(scalars.milliseconds), Spelt(patterns.MILLISECONDS, "a time such as 25, 25ms or 0.025s")
]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH)]
Sizes = Annotated[
    tuple[BatchSize, ...],
    Field(min_length=1),
    BeforeValidator(scalars.sizes),
    Spelt(
        "{0}(?:,{0})*".format(patterns.count(MAX_BATCH)),
        "a list such as [1, 8]",
        {"type": ["array", "integer"], "minimum": 1, "maximum": MAX_BATCH},
    ),
]
PageTokens = Annotated[
    Count,
    AfterValidator(scalars.power_of_two),
    Spelt(patterns.among(PAGE_TOKENS), "a power of two, 16 or more", {"numbers": PAGE_TOKENS}),
]
GpuCount = Annotated[
    int,
    AfterValidator(scalars.gpu_count),
    Spelt(patterns.among(GPU_COUNTS), "1, 2, 4 or 8", {"numbers": list(GPU_COUNTS)}),
]
Percentile = Annotated[
    float,
    BeforeValidator(scalars.percentile),
    Spelt(patterns.PERCENTILE, "a percentile such as 99 or 99.9", {"exclusiveMinimum": 1, "maximum": 100}),
]
Capability = Annotated[
    str,
    BeforeValidator(scalars.compute_capability),
    Spelt(
        patterns.CAPABILITY,
        f"one of {', '.join(cards.SMEM_BYTES)}",
        {"type": "number", "numbers": [float(name) for name in cards.SMEM_BYTES]},
    ),
]
Flag = Annotated[
    bool,
    BeforeValidator(scalars.flag),
    Spelt(patterns.FLAG, "true or false", {"type": ["boolean", "integer"], "numbers": [0, 1]}),
]
SpeltDType = Annotated[Annotated[DType, Spelt(patterns.DTYPE, "fp16 or bf16")] | None, BeforeValidator(scalars.dtype)]
_QUANTIZATION = Spelt(patterns.QUANTIZATION, "w4a16, w8a16, fp8 or none")
SpeltQuantization = Annotated[
    Annotated[Quantization, _QUANTIZATION] | None, BeforeValidator(scalars.quantization_or_none)
]
RuleQuantization = Annotated[Literal[Quantization, "none"], BeforeValidator(scalars.quantization), _QUANTIZATION]
Layers = Annotated[
    tuple[int, ...],
    Field(min_length=1),
    BeforeValidator(scalars.sizes),
    Spelt(f"{patterns.INTEGER}(?:,{patterns.INTEGER})*", "a list such as [0, -1]", {"type": ["array", "integer"]}),
]
Modules = Annotated[
    tuple[Label, ...],
    Field(min_length=1),
    BeforeValidator(scalars.sizes),
    Spelt(patterns.LABEL, "a list such as [down_proj, self_attn]"),
]
SpeltCodePath = Annotated[CodePath, BeforeValidator(scalars.code_path), Spelt(patterns.CODE_PATH, "bulk or cp.async")]
ClassPath = Annotated[str, AfterValidator(scalars.class_path), Spelt(patterns.CLASS_PATH, "the import path of a class")]


def _key(description: str, default: Any = None) -> Any:
    """A default of `...` makes the key required."""
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Rule(Section):
    layers: Layers | None = _key("Counted from 0, or from -1 at the end. By default all.")
    modules: Modules | None = _key("Such as down_proj, mlp or self_attn.q_proj. By default all.")
    quantization: RuleQuantization = _key("w4a16, w8a16, fp8, or none for 16 bits.", ...)


class Model(Section):
    name: Label | None = _key("The model's name. By default the preset's, or the source's last part.")
    source: Label | None = _key("A checkpoint folder, relative to this file, or a hub id.")
    revision: Label | None = _key("A branch, tag or commit on the hub.")
    dtype: SpeltDType = _key("fp16 or bf16. By default the checkpoint's.")
    architecture: dict[str, Any] | None = _key("The keys of a config.json.")
    quantization: SpeltQuantization = _key(
        "w4a16, w8a16 or fp8: packs the layers' 16-bit weights as they load. By default the checkpoint's format."
    )
    head_quantization: SpeltQuantization = _key("The same for the head, which model.quantization leaves alone.")
    quantization_rules: tuple[Rule, ...] | None = _key("Other formats for some layers or modules. A later rule wins.")


class Gpu(Section):
    name: Label = _key("The card's short name, for folder names.", "custom")
    product: Label | None = _key("The name that people know the card by.")
    compute_capability: Capability = _key("Such as 8.9.", ...)
    sms: Annotated[int, Field(ge=1, le=1024)] = _key("Streaming multiprocessors.", ...)
    smem_bytes: Bytes | None = _key("Shared memory that a block may use. It can only be lowered.")
    registers: Annotated[int, Field(ge=1, le=cards.REGISTERS)] | None = _key("32-bit registers on an SM.")
    memory_bytes: Bytes = _key("The memory that CUDA reports, such as 45GiB.", ...)
    bandwidth_gb_s: Rate = _key("Memory bandwidth, from the datasheet.", ...)
    tensor_tflops: Rate = _key("The dense 16-bit rate, from the datasheet.", ...)
    code_path: SpeltCodePath | None = _key("How weights reach shared memory: bulk, from 9.0 on, or cp.async.")
    count: GpuCount = _key("The cards of one host that share the model: 1, 2, 4 or 8.", GpuSpec.count)
    link_gb_s: Rate = _key("Between two cards, in one direction. By default PCIe 4.0's.", GpuSpec.link_gb_s)


class Batch(Section):
    sizes: Sizes = _key(f"The batch sizes to compile, each from 1 to {MAX_BATCH}.", BatchSpec.sizes)
    max_context: Count | None = _key("Tokens in a row. By default 2048, or the model's limit if that is smaller.")
    page_tokens: PageTokens = _key("Tokens in a KV cache page: a power of two, 16 or more.", BatchSpec.page_tokens)


class Slo(Section):
    tpot_ms: Milliseconds | None = _key("Time per output token, such as 25, 25ms or 0.025s.")
    ttft_ms: Milliseconds | None = _key("Time to the first token.")
    request_ms: Milliseconds | None = _key("Time for a whole request.")
    prompt_tokens: Count = _key("The prompt that those times are for.", SloSpec.prompt_tokens)
    output_tokens: Count = _key("The reply that those times are for.", SloSpec.output_tokens)
    percentile: Percentile = _key("The share of requests, in percent, that must meet them.", float(SloSpec.percentile))


class Search(Section):
    pin: dict[str, int | None] = _key("Choices that the search must take as given; `adamk plan` lists them.", {})
    record: Label | None = _key("A file from `adamk tune`. Its measured schedules replace the search.")


class Pass(BaseModel):
    """Any other key is an option of the pass."""

    target: ClassPath = Field(alias="_target_")


class Pipeline(Section):
    passes: Annotated[tuple[Pass, ...], Field(min_length=1)] = _key("The passes, in order.", ...)


class Config(Section):
    name: Label | None = _key("Names the artifact and the served model. By default the model's name.")
    version: Label = _key("Text, so 1.10 stays 1.10. It is the artifact's default tag in a registry.", "0")
    model: Model = _key("A preset, a checkpoint folder, a hub id, a YAML file, or keys such as source and dtype.", ...)
    gpu: Gpu = _key("A preset, a YAML file that describes a card, or a card's keys.", ...)
    batch: Batch = _key("The workload to compile for.", Batch())
    slo: Slo = _key("Latency targets at the largest batch and max_context. A build that misses one is refused.", Slo())
    search: Search = _key("Steers the choice of schedules.", Search())
    pipeline: Pipeline = _key("The compiler's passes: a name, a YAML file or a list.", ...)
    bundle_weights: Flag = _key("Puts the weights and the tokenizer into the artifact, so hosts need no hub.", False)


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
