"""The names, numbers and offsets that the parts of one generated kernel agree on."""

import re
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence

from adamk.artifact.kernel import BAD_LENGTH, BAD_TOKEN
from adamk.graph import Graph, Op, Weight
from adamk.ir.layout import FRAGMENT_ROWS, OCTET_ROWS, UNIT_COLUMNS, PointerTable, round_up
from adamk.ir.schedule import Schedule, read_as_words, written
from adamk.ir.stages import Link, Section

SCRATCH_HEADER = {"ARRIVALS_OFFSET": 4, "BEST_OFFSET": 128}
"""Scratch starts with the fault word, a count of finished SMs and a best key for each row. The buffers follow."""
_LINE_BYTES = 128


class Resources:
    """What the schedules in one kernel share."""

    def __init__(self, graph: Graph, batch: int, taps: Sequence[int], packed: Collection[str]) -> None:
        self.pointers, self.taps = PointerTable(graph, packed), taps
        self.contiguous_cache = not graph.has_one_cache_shape
        self.waits = ["nothing"] * 3
        self.waits[BAD_LENGTH] = "a length is negative, or more than the tables or max_context allow"
        self.waits[BAD_TOKEN] = "a token id is outside the vocabulary"
        self.headers: set[str] = set()
        self._named: dict[str, int] = {}
        self.scratch_bytes = self.header_bytes = round_up(SCRATCH_HEADER["BEST_OFFSET"] + batch * 8, _LINE_BYTES)
        self.choices_offset = self.allocate(graph.layers * batch * graph.route.attrs["top"] * 4) if graph.route else 0

    def site(self, waits_for: str) -> int:
        if waits_for not in self.waits:
            self.waits.append(waits_for)
        return self.waits.index(waits_for)

    def allocate(self, size_bytes: int) -> int:
        """An offset in scratch, on a cache line of its own."""
        offset = self.scratch_bytes
        self.scratch_bytes += round_up(size_bytes, _LINE_BYTES)
        return offset

    def allocate_once(self, name: str, size_bytes: int) -> int:
        """The same for all the schedules."""
        if name not in self._named:
            self._named[name] = self.allocate(size_bytes)
        return self._named[name]


class Tables:
    """The part of a `DeviceCode` that all kernels share."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        """What must come before the code."""
        self._tables: dict[str, str] = {}

    def real(self, value: float) -> str:
        return real(value)

    def cache_scales(self, keys: Sequence[float], values: Sequence[float]) -> list[str]:
        """For attention's struct: each layer's scales for an FP8 cache, if it has any, and their inverses."""
        tables = {"key_scale": keys, "value_scale": values} if keys else {}
        tables |= {name.replace("scale", "factor"): [1 / it for it in own] for name, own in tables.items()}
        reads = {
            name: real(own[0]) if len(set(own)) == 1 else f"{self.table(own)}[layer]" for name, own in tables.items()
        }
        return [f"static DEV float {name}(int layer) {{ return {read}; }}" for name, read in reads.items()]

    def table(self, entries: Sequence[float]) -> str:
        """Equal arrays share one. A warp reads one whole number together, but each lane its own real one."""
        whole = all(isinstance(it, int) for it in entries)
        text = ", ".join(map(str if whole else real, entries))
        if text not in self._tables:
            name = self._tables[text] = f"TABLE_{len(self._tables)}"
            self.declarations.append(f"{'TABLE int' if whole else 'GLOBAL_TABLE float'} {name}[] = {{{text}}};")
        return self._tables[text]


class Symbols(Tables):
    """One schedule's. It has buffers of its own, because tags and counters must see every launch that uses them."""

    layer, position, length = "c.layer()", "position", "position + 1"

    def __init__(self, resources: Resources, schedule: Schedule) -> None:
        super().__init__()
        self.pointers, self.headers, self.taps = resources.pointers, resources.headers, resources.taps
        self.site, self.allocate, self.allocate_once = resources.site, resources.allocate, resources.allocate_once
        self.layer_blocks = schedule.layer_blocks
        self.choices_offset, self.batch = resources.choices_offset, schedule.batch
        self.contiguous_cache, self._schedule = resources.contiguous_cache, schedule
        self._buffers: dict[str, str] = {}
        for link in (link for phase in schedule.phases for link in written(phase)):
            if link.buffer not in self._buffers:
                self._declare_buffer(link, schedule)

    def channel(self, link: Link) -> str:
        return f"Channel<{self._buffers[link.buffer]}, K>(c, {_version(link)})"

    def keep_tap(self, hidden: Link, value: str) -> str:
        """The carried value's version is the number of the layer that reads it."""
        self.headers.add("ops/taps.cuh")
        places = [self.taps.index(layer) if layer in self.taps else -1 for layer in range(self._schedule.layers + 1)]
        place = f"{self.table(places)}[{_version(hidden)}]"
        return f"keep_tap<{len(self.taps)}, {hidden.width}>(c, {place}, row, column, {value})"

    def all_reduce(self, all_reduce: Op, section: Section) -> str:
        value, schedule = all_reduce.output, self._schedule
        if value + " terms" not in self._buffers:
            name = self._buffers[value + " terms"] = type_name(value, f"Terms{len(self._buffers)}")
            stride = round_up(all_reduce.width, UNIT_COLUMNS)
            fields = constants(
                STRIDE=stride,
                WORDS=self.allocate(2 * all_reduce.attrs["ranks"] * schedule.batch * stride * 4),
                TURNS=schedule.layers if section == "body" else 1,
                SITE=self.site(f"the other ranks' terms of `{value}`"),
            )
            self.declarations.append(f"struct {name} {{ {fields} }};")
        return f"AllReduce<{self._buffers[value + ' terms']}, K>(c)"

    def weight(self, weight: Weight, packed: bool = False) -> str:
        return _pointer(*self.pointers.weight(weight, packed))

    def cache(self, values: bool) -> str:
        return _pointer(*self.pointers.cache(values))

    def _declare_buffer(self, link: Link, schedule: Schedule) -> None:
        """Only the forms that some phase reads are written. An offset of 0 stands for none."""
        name = self._buffers[link.buffer] = type_name(link.buffer, f"Buffer{len(self._buffers)}")
        stride = round_up(link.width, UNIT_COLUMNS)
        words = any(read.buffer == link.buffer for phase in schedule.phases for read in read_as_words(phase))
        counted, in_octets = schedule.counted_forms(link.buffer), link.buffer in schedule.octet_buffers
        rows = round_up(schedule.batch, OCTET_ROWS if in_octets else 1)
        narrow_bytes = rows * stride * 2
        fields = constants(
            STRIDE=stride,
            WORDS=words and self.allocate(schedule.batch * stride * 4),
            PACKED=0 in counted and self.allocate(narrow_bytes),
            COUNTERS=bool(counted) and self.allocate((schedule.layers + 1) * 4),
            SITE=self.site(f"`{link.buffer}` from other SMs"),
            **(self._halves(link.buffer, narrow_bytes) if link.buffer in schedule.halved_buffers else {}),
            **({"OCTETS": rows // OCTET_ROWS} if in_octets else {}),
            **({"FRAGMENTS": self.allocate(round_up(rows, FRAGMENT_ROWS) * stride * 2)} if 1 in counted else {}),
        )
        self.declarations.append(f"struct {name} {{ {fields} }};")

    def _halves(self, buffer: str, size_bytes: int) -> dict[str, int]:
        """A version for each layer, or the only one, takes the first place. One after those has its own."""
        versions = self._schedule.versions(buffer)
        in_turn, first = min(versions, self._schedule.layers), self.allocate(size_bytes)
        last = self.allocate(size_bytes) if versions > in_turn else first
        return {"HALVES": first, "HALF_VERSIONS": in_turn, "LAST_HALVES": last}


def type_name(text: str, prefix: str) -> str:
    """A C++ name for text from the graph. The prefix makes it unique."""
    return prefix + "".join(word.capitalize() for word in re.findall("[A-Za-z0-9]+", text))


def constants(**values: int) -> str:
    return "static constexpr int " + ", ".join(f"{name} = {int(value)}" for name, value in values.items()) + ";"


def region_constants(regions: Mapping[str, int]) -> str:
    return constants(**{name.upper(): offset for name, offset in regions.items()})


def real(value: float) -> str:
    """Nine digits name a float32 exactly."""
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return f"{rounded:.8e}f"


def optional_real(name: str, value: float | None) -> list[str]:
    """Device code asks whether its struct has such a constant."""
    return [] if value is None else [f"static constexpr float {name} = {real(value)};"]


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"  {line}" if line else "" for line in lines), closing]


def _version(link: Link) -> str:
    return " + ".join(["c.layer()"] * link.per_layer + [str(link.offset)] * bool(link.offset)) or "0"


def _pointer(first: int, per_layer: int) -> str:
    return f"c.pointer({first} + {per_layer} * c.layer())" if per_layer else f"c.pointer({first})"
