"""A deployment as frozen values, free of the YAML and overrides that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

DType = Literal["fp16", "bf16"]
CodePath = Literal["bulk", "cp.async"]
Quantization = Literal["w4a16", "w8a16", "fp8", "mxfp4", "nvfp4"]
Packing = Literal["auto", "lossless", "none"]
ChainChoice = Literal["auto", "always", "never"]

GPU_COUNTS = (1, 2, 4, 8)
MOST_ROWS = 64
"""In one step."""
WIDEST_BEAM = 256
PAGE_COPY_BYTES = 64 * 2**20
"""Beams copy their keys and values through about this much memory."""
_ADAPTIVE_CHAIN_ROWS = 8
_ADAPTIVE_ROWS = (4, 8, 16)
DRAFT_FOLDER, ADAPTER_FOLDER = "DRAFT_FOLDER", "ADAPTER_FOLDER"


@dataclass(frozen=True)
class GpuSpec:
    """A target card."""

    name: str
    """The preset's name, such as `l20`."""
    product: str
    """The name that people know it by, such as `NVIDIA L20`."""
    compute_capability: str
    """Such as `8.9`."""
    sms: int
    smem_bytes: int
    """The shared memory that one block may use."""
    registers: int
    """32-bit registers on one SM."""
    memory_bytes: int
    """What CUDA reports, not what the label says."""
    bandwidth_gb_s: float
    """From the datasheet."""
    tensor_tflops: float
    """Dense 16-bit, from the datasheet."""
    code_path: CodePath
    count: int = 1
    """The cards of one host that share each step, by tensor parallelism. One of GPU_COUNTS."""
    link_gb_s: float = 32.0
    """In one direction between two cards, from the datasheet. The default is PCIe 4.0 x16."""

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps can multiply as one. Only Hopper's can."""
        return self.compute_capability == "9.0"

    @property
    def arch(self) -> str:
        return "sm_" + self.compute_capability.replace(".", "")


@dataclass(frozen=True)
class QuantizationRule:
    """Gives some of the layers' matrices a format of their own."""

    quantization: Literal["w4a16", "w8a16", "fp8", "mxfp4", "nvfp4", "none"]
    layers: tuple[int, ...] | None = None
    """Counted from 0, or from -1 at the end. None is all."""
    modules: tuple[str, ...] | None = None
    """Such as `down_proj` or `mlp`. None is all."""


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str | None = None
    """A folder or a hub id. A preset names its hub id, but builds from `architecture` alone."""
    revision: str | None = None
    dtype: DType | None = None
    """None takes the checkpoint's."""
    architecture: Mapping[str, Any] | None = None
    """A preset's config.json. None when the checkpoint at `source` is to be read."""
    quantization: Quantization | None = None
    """For the layers' matrices. None keeps the checkpoint's format."""
    head_quantization: Quantization | None = None
    quantization_rules: tuple[QuantizationRule, ...] | None = None
    """A later rule wins."""
    adapter: str | None = field(default=None, kw_only=True, metadata={"optional": True})
    """A LoRA adapter's folder or hub id. An artifact records a folder as ADAPTER_FOLDER."""
    adapter_revision: str | None = field(default=None, kw_only=True, metadata={"optional": True})
    packing: Packing = field(default="auto", metadata={"optional": True})
    """Whether kernels read losslessly packed copies of the bf16 matrices."""
    cache_quantization: Literal["fp8"] | None = field(default=None, metadata={"optional": True})
    """None keeps keys and values in the model's type."""


@dataclass(frozen=True)
class BatchSpec:
    sizes: tuple[int, ...] = (1,)
    """Ascending, without repeats."""
    max_context: int | None = None
    """Tokens in a row, the one being decoded included. None takes 2048, or the model's limit if smaller."""
    page_tokens: int = 32
    """Tokens in a page of the KV cache: a power of two, 16 or more."""
    cache_tokens: int | None = None
    """The KV cache that the sequences share. None takes the largest batch at full context."""
    chains: ChainChoice = field(default="auto", metadata={"optional": True})
    """Whether an artifact without kernels for drafts or beams gets one for short prompts and forced tokens."""


@dataclass(frozen=True)
class SpeculationSpec:
    draft: str = "none"
    """`none`, `lookup`, `mtp`, or a model: a preset, a hub id or a folder. A folder is recorded as DRAFT_FOLDER."""
    tokens: int | None = None
    """How many of a sequence's tokens are drafted in a round. None adapts while serving."""
    revision: str | None = None
    """Of a draft model on the hub."""

    @property
    def has_model(self) -> bool:
        return self.draft not in ("none", "lookup")

    @property
    def has_checkpoint(self) -> bool:
        """An MTP head's weights are among its model's."""
        return self.has_model and self.draft != "mtp"


@dataclass(frozen=True)
class BeamSpec:
    width: int | None = None
    """The widest beam to compile and plan for."""


class Arrival(NamedTuple):
    """A request in some traffic."""

    time: float
    """Scaled so that the mean gap between requests is 1."""
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class RecordedTraffic:
    """The requests that are replayed from a trace. An artifact holds them as one line of text, without the file."""

    arrivals: tuple[Arrival, ...]
    file: str = field(default="", compare=False)

    def __str__(self) -> str:
        return " ".join(",".join(map(str, arrival)) for arrival in self.arrivals)

    @classmethod
    def parse(cls, text: str) -> "RecordedTraffic":
        rows = (word.split(",") for word in text.split(" "))
        return cls(tuple(Arrival(float(time), int(prompt), int(output)) for time, prompt, output in rows))


@dataclass(frozen=True)
class SloSpec:
    tpot_ms: float | None = None
    ttft_ms: float | None = None
    request_ms: float | None = None
    prompt_tokens: int = 512
    output_tokens: int = 64
    percentile: float = 99
    requests_per_s: float | None = field(default=None, metadata={"optional": True})
    """Over all replicas. None keeps the largest batch full."""
    trace: RecordedTraffic | None = field(default=None, metadata={"optional": True})
    """It is replayed at that rate, in place of random arrivals of one request."""

    @property
    def goals(self) -> dict[str, float]:
        """The times that are set, by their keys."""
        times = {"tpot_ms": self.tpot_ms, "ttft_ms": self.ttft_ms, "request_ms": self.request_ms}
        return {key: ms for key, ms in times.items() if ms is not None}


@dataclass(frozen=True)
class PrefillRates:
    """How near prefill comes to a card's datasheet. The defaults are an H100's, but for `stream_share`."""

    op_us: float = 2.361
    """What each product adds to a pass, with the helpers around it."""
    tensor_share: float = 0.7991
    """Of the tensor cores' rate, in the library's matrix products."""
    attention_share: float = 0.2892
    """Of the same, in FlashAttention."""
    stream_share: float = 0.9
    """Of the bandwidth, in reading and unpacking weights. The default is assumed, for slower memory."""
    launch_us: float = 76.06
    """What the host takes to queue a kernel that no CUDA graph holds."""
    cudnn_share: float = 0.6281
    """Of the tensor cores' rate, in cuDNN's attention."""
    fused_share: float = 0.3209
    """Of the same, in the helper's product of a packed matrix with few tokens."""
    expert_share: float = 0.266
    """Of the same, in the helper's product by tiles, which takes experts."""
    grouped_share: float = 0.7725
    """Of the same, in the library's product with experts."""
    scored_share: float = 0.7626
    """Of the bandwidth and the tensor cores' rate, in attention whose scores go through memory."""
    pass_us: float = 549.8
    """What the host takes to describe a pass, start it and see its end."""
    scans_a_us: float = 123400.0
    """The numbers of a recurrent matrix that an SM takes a token through."""
    request_us: float = 733.0
    """What the engine takes to admit a request, draw its first token and hand that over."""
    route_us: float = 82.97
    """What a layer takes to choose its experts, sort the choices and add up the results."""
    long_share: float = 0.7039
    """As `tensor_share`, for the tokens of a pass beyond its first 1,024."""
    tail_share: float = 0.3481
    """Of a wave of tiles, what a product loses at its end."""
    unpack_share: float = 0.4858
    """Of a matrix's 16-bit bytes, what it costs to write them into the buffer."""
    attention_columns: float = 24.44
    """In FlashAttention, the softmax takes as long as so many more columns of a head."""
    cudnn_columns: float = 84.7
    """The same in cuDNN."""


@dataclass(frozen=True)
class TunedVariant:
    """The schedule that measured fastest for one batch size and range of contexts."""

    batch: int
    context: int
    """The upper end of the range."""
    choices: Mapping[str, int]
    measured_ms: float
    predicted_ms: float


@dataclass(frozen=True)
class Tuning:
    """What `adamk tune` measured, and the card, model and workload that it holds for."""

    gpu: str
    """The card's name, such as `h100`."""
    compute_capability: str
    sms: int
    smem_bytes: int
    bandwidth_gb_s: float
    code_path: CodePath
    graph: str
    """The digest of the model's op graph."""
    dtype: DType
    batch_sizes: tuple[int, ...]
    max_context: int
    page_tokens: int
    budget: int
    """The most candidates that were measured for each variant."""
    timings: Mapping[str, float]
    """The cost model's figures for this card. They replace its shipped calibration."""
    variants: tuple[TunedVariant, ...]
    """Ascending by batch, then by context. They replace the search."""
    pin: Mapping[str, int] = field(default_factory=dict)
    """The pins that it was tuned under. They hold in every build that names it."""
    prefill: PrefillRates | None = field(default=None, metadata={"optional": True})


@dataclass(frozen=True)
class SearchSpec:
    pin: Mapping[str, int] = field(default_factory=dict)
    """Choices that the search must take as given. The passes check the names and values."""
    record: Tuning | None = None
    """The contents of the file that `search.record` names."""


@dataclass(frozen=True)
class Deployment:
    """What the operator wrote, with the defaults that need no checkpoint filled in."""

    name: str
    version: str
    model: ModelSpec
    gpu: GpuSpec
    batch: BatchSpec = BatchSpec()
    slo: SloSpec = SloSpec()
    search: SearchSpec = SearchSpec()
    pipeline: tuple[Mapping[str, Any], ...] = ()
    """The passes in order: each a `_target_` and that class's keyword arguments."""
    bundle_weights: bool = False
    """Whether the weights and the tokenizer go into the artifact, as layers of their own."""
    speculation: SpeculationSpec = SpeculationSpec()
    catalogues: Mapping[str, str] = field(default_factory=dict)
    """By name, each one's file. An artifact records `FORMAT@DIGEST` of the file instead."""

    beam: BeamSpec = field(default=BeamSpec(), metadata={"optional": True})

    @property
    def tree_rows(self) -> tuple[int, ...]:
        """The sizes of the steps that verify drafts or score beams. Ascending."""
        return tuple(sorted({*self._draft_rows, *self._beam_rows}))

    @property
    def chain_rows(self) -> int:
        """The most rows that a sequence with recurrent state has in a step. Each takes in all those before it again."""
        if self.speculation.draft == "none":
            return 1
        return min(1 + self.speculation.tokens, MOST_ROWS) if self.speculation.tokens else _ADAPTIVE_CHAIN_ROWS

    @property
    def beam_pages(self) -> int:
        """What the beams of the SLO's request take beside its prompt, wherever in a page that ends."""
        written = min(self.slo.output_tokens, self.batch.max_context or self.slo.output_tokens) - 1
        return (self.beam.width or 0) * (-(-(written - 1) // self.batch.page_tokens) + 1) if written else 0

    @property
    def _beam_rows(self) -> tuple[int, ...]:
        """For one search, and for a full batch of them or a small tree."""
        if (width := self.beam.width) is None:
            return ()
        return min(width, MOST_ROWS), min(max(width * self.batch.sizes[-1], _ADAPTIVE_ROWS[-1]), MOST_ROWS)

    @property
    def _draft_rows(self) -> tuple[int, ...]:
        if self.speculation.draft == "none":
            return ()
        if self.speculation.tokens is None:
            return (*_ADAPTIVE_ROWS, *(size for size in self.batch.sizes if size > _ADAPTIVE_ROWS[-1]))
        return tuple(sorted({min(size * (1 + self.speculation.tokens), MOST_ROWS) for size in self.batch.sizes}))


@dataclass(frozen=True)
class Target:
    """What the kernel is compiled for, once the checkpoint has settled the last defaults."""

    gpu: GpuSpec
    dtype: DType
    batch_sizes: tuple[int, ...]
    max_context: int
    page_tokens: int = 32
    pin: Mapping[str, int] = field(default_factory=dict)
    tuning: Tuning | None = None
    tree_rows: tuple[int, ...] = ()
    """The sizes of the steps in which a row may continue other rows."""
    cache_tokens: int | None = None
    """As in `BatchSpec`. It and the next four bear on kernels only through `packable`."""
    draft_bytes: tuple[int, int] = (0, 0)
    """A draft model's weights, and what it caches for each token."""
    catalogue_bytes: int = 0
    """The prefix trees of the artifact's catalogues, on the GPU."""
    beam_width: int | None = None
    beam_pages: int = 0
    """As in `Deployment`. Without `cache_tokens`, the KV cache has so many more."""
    taps: tuple[int, ...] = ()
    """The layers whose input the kernels keep for a draft. The number of layers stands for the last one's output."""
    packing: Packing = "none"
    packable: tuple[str, ...] = ()
    """The matrices of which kernels may read packed copies, as the ops name them. With `lossless`, they must."""
    reserved_bytes: int = 0
    """For a draft, what its model takes of the card. It bears only on `packable`."""
    chain_rows: int = 1
    """As in `Deployment`."""
    chains: ChainChoice = "never"
    """As in `BatchSpec`."""

    @property
    def step_rows(self) -> tuple[int, ...]:
        """A kernel is compiled for each. Ascending."""
        return tuple(sorted({*self.batch_sizes, *self.tree_rows}))
