"""The decoders that calibration measures, and their raw times, which can be fitted again without the card."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Literal

from adamk.artifact.encoding import decode, encode
from adamk.errors import InputError
from adamk.graph import CARRIED, LAYER, Graph, Op, Weight
from adamk.graph.codecs import WeightFormat
from adamk.spec import DType, GpuSpec, Target

_INT4 = "int4/g128/sym/fp16"


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    vocabulary: int
    dtype: DType = "fp16"
    head_norm: bool = False
    packing: str | None = None
    """The weight format of the layers' matrices."""
    experts: int = 0
    top: int = 0
    """In a mixture, a token takes so many of the experts, each of which is `inner` wide."""

    def graph(self) -> Graph:
        hidden = self.hidden
        q, k, v = self._head("q", self.heads), self._head("k", self.kv_heads), self._head("v", self.kv_heads)
        attrs = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        rules = {"scale": self.head_dim**-0.5, "windows": (0,) * self.layers}
        body = (
            _norm("input_norm", CARRIED, hidden, hidden),
            *q,
            *k,
            *v,
            Op("attention", (q[-1].output, k[-1].output, v[-1].output), "mixed", q[-1].width, attrs=attrs | rules),
            _linear("o_proj", "mixed", hidden, q[-1].width),
            Op("add", (CARRIED, "o_proj"), "middle", hidden),
            _norm("middle_norm", "middle", hidden, hidden),
            *self._mlp(),
            Op("add", ("middle", "down_proj"), "out", hidden),
        )
        prologue = (Op("embedding", (), "embedded", hidden, (Weight("table", (self.vocabulary, hidden)),)),)
        epilogue = (
            _norm("last_norm", CARRIED, hidden, hidden, stem=""),
            _linear("logits", "last_norm", self.vocabulary, hidden, stem=""),
        )
        return Graph(self.dtype, self.layers, prologue, tuple(map(self._packed, body)), epilogue)

    def _mlp(self) -> list[Op]:
        width = self.inner * (self.top or 1)
        ops = [
            _linear("gate_proj", "middle_norm", self.inner, self.hidden),
            Op("silu", ("gate_proj",), "gate", width),
            _linear("up_proj", "middle_norm", self.inner, self.hidden),
            Op("mul", ("gate", "up_proj"), "gated", width),
            _linear("down_proj", "gated", self.hidden, self.inner),
        ]
        if not self.experts:
            return ops
        route = Op("route", ("router",), "route", 2 * self.top, attrs={"top": self.top, "normalise": 1})
        return [_linear("router", "middle_norm", self.experts, self.hidden), route, *map(self._routed, ops)]

    def _routed(self, op: Op) -> Op:
        if not op.weights:
            return op
        stack = replace(op.weights[0], shape=(self.experts, *op.weights[0].shape))
        kind, width = ("expert_sum", op.width) if op.output == "down_proj" else ("expert_linear", self.top * op.width)
        return Op(kind, (*op.inputs, "route"), op.output, width, (stack,))

    def _packed(self, op: Op) -> Op:
        if op.kind != "linear" or not self.packing:
            return op
        return replace(op, weights=(replace(op.weights[0], formats=(WeightFormat.parse(self.packing),)),))

    def _head(self, letter: str, count: int) -> list[Op]:
        size, width = self.head_dim, count * self.head_dim
        ops = [_linear(f"{letter}_proj", "input_norm", width, self.hidden)]
        if letter == "v":
            return ops
        if self.head_norm:
            ops.append(_norm(f"{letter}_norm", ops[-1].output, width, size))
        frequencies = tuple(1e4 ** (-2 * index / size) for index in range(size // 2))
        attrs = {"head_dim": size, "frequencies": frequencies, "scale": 1.0}
        return [*ops, Op("rope", (ops[-1].output,), f"{letter}_rope", width, attrs=attrs)]


def _linear(name: str, source: str, width: int, columns: int, stem: str = f"layers.{LAYER}.") -> Op:
    return Op("linear", (source,), name, width, (Weight(stem + name, (width, columns)),))


def _norm(name: str, source: str, width: int, size: int, stem: str = f"layers.{LAYER}.") -> Op:
    return Op("rms_norm", (source,), name, width, (Weight(stem + name, (size,)),), {"eps": 1e-5})


@dataclass(frozen=True)
class Probe:
    """A decoder, and the workload that it is measured under."""

    shape: Shape
    batch: int
    context: int
    older_path: bool = False
    """On a card with bulk copies, use cp.async and the shared memory of the cards that have only that."""
    lossless: bool = False
    """Whether its kernels read losslessly packed copies."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """A second length costs no compile, and tells attention's fixed costs from those that grow."""
        return (self.context, self.context // 8) if self.context >= 1024 else (self.context,)


# A step reads at least 512 MiB, four times the largest L2, so narrow models are deeper. Those run in fp16, whose
# rounding stays far from the check's bound at any depth. The slowest to search come first.
PROBES = (
    Probe(Shape(4608, 11776, 36, 9, 128, 4, 40000, "bf16"), 16, 768),
    Probe(Shape(3584, 13312, 28, 7, 128, 6, 64000, "bf16", head_norm=True), 8, 1024),
    Probe(Shape(3840, 10496, 30, 30, 128, 5, 24000), 8, 384, older_path=True),
    Probe(Shape(2560, 7168, 20, 5, 128, 18, 24000, packing=_INT4), 16, 192),
    Probe(Shape(3328, 9216, 26, 13, 128, 10, 24000, packing="fp8/g128/sym/fp32"), 6, 256),
    Probe(Shape(5376, 14336, 42, 6, 128, 6, 24000, packing=_INT4), 1, 384),
    Probe(Shape(1920, 6400, 15, 5, 128, 24, 24000, packing=_INT4), 1, 640),
    Probe(Shape(5120, 12800, 40, 40, 128, 4, 24000), 1, 448),
    Probe(Shape(4352, 12032, 34, 17, 128, 4, 24000), 1, 1536, older_path=True),
    Probe(Shape(3072, 10240, 24, 3, 128, 8, 48000, "bf16"), 1, 8192),
    Probe(Shape(2560, 8960, 20, 20, 128, 8, 40000), 2, 2048),
    Probe(Shape(2304, 6144, 18, 6, 128, 12, 64000), 16, 256),
    Probe(Shape(1792, 5632, 14, 7, 128, 16, 112000, head_norm=True), 8, 640),
    Probe(Shape(1792, 7168, 28, 7, 64, 12, 112000), 1, 4096),
    Probe(Shape(1664, 4864, 26, 13, 64, 16, 48000), 4, 1024, older_path=True),
    Probe(Shape(1280, 3584, 20, 4, 64, 24, 64000), 4, 320),
    Probe(Shape(1280, 4096, 16, 8, 128, 24, 140000, head_norm=True), 1, 576),
    Probe(Shape(896, 2816, 12, 6, 128, 28, 140000, head_norm=True), 1, 1024),
    Probe(Shape(4096, 9728, 32, 8, 128, 5, 40000, "bf16"), 8, 256, lossless=True),
    Probe(Shape(2048, 5120, 16, 4, 128, 8, 96000, "bf16"), 1, 384, lossless=True),
    Probe(Shape(3584, 11264, 28, 7, 128, 6, 40000, "bf16"), 32, 384, lossless=True),
    Probe(Shape(3072, 8704, 24, 8, 128, 8, 40000, "bf16"), 16, 512, lossless=True),
    Probe(Shape(4608, 12288, 36, 9, 128, 5, 40000, "bf16"), 1, 512, lossless=True),
    Probe(Shape(3584, 12800, 28, 7, 128, 6, 40000), 64, 384),
    Probe(Shape(1536, 512, 16, 4, 128, 20, 40000, experts=96, top=12), 1, 256),
    Probe(Shape(1536, 3072, 16, 4, 128, 12, 40000, experts=12, top=2), 1, 256),
    Probe(Shape(768, 2304, 12, 2, 64, 32, 96000), 1, 64),
)


@dataclass(frozen=True)
class Measurement:
    shape: Shape
    target: Target
    """With one batch size. The schedule is for its `max_context`."""
    choices: Mapping[str, int]
    length: int
    """Tokens in every row."""
    ms: float


@dataclass(frozen=True)
class Survey:
    """All that was measured on one card."""

    gpu: GpuSpec
    read_gb_s: float
    measurements: tuple[Measurement, ...]
    format: Literal[1] = 1

    def to_bytes(self) -> bytes:
        return encode(self)

    @classmethod
    def read(cls, path: Path) -> "Survey":
        try:
            survey = decode(cls, json.loads(path.read_bytes()))
            if not survey.measurements or not all(0 < each.ms < inf for each in survey.measurements):
                raise ValueError("it needs measurements, each with a positive `ms`")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError as error:
            raise InputError(f"{path} is not a file from `adamk tune --measurements`: {error}.") from None
        return survey
