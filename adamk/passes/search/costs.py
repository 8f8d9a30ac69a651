"""What each kind of node costs on a card."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from math import sqrt
from typing import Any, NamedTuple

import yaml

from adamk.errors import InputError
from adamk.ir.dag import Node
from adamk.ir.layout import ceil_div
from adamk.ir.schedule import PREFETCH_SHARE, Ring
from adamk.passes.search.lower import WORD_BYTES
from adamk.presets import CONF
from adamk.spec import GpuSpec

KIB = 1024
_WARPS = 8
"""The consumer warps that the figures for a KiB assume."""
_LINK_NS, _LINK_SHARE = 2000, 0.7
"""Assumed, not measured: a store's way to another card, and the part of a link's rate in use."""


@dataclass(frozen=True)
class Timings:
    """In nanoseconds, unless they are shares. The defaults are rounded from an H100's, and every fit starts there."""

    launch: float = 8300
    stream_copy: float = 0.24
    """What each copy costs the stream: short runs of bytes make less of a DRAM row."""
    stream_jump: float = 1.6
    """And each row that is broken off, to be read on with the next chunk."""
    stream_share: float = 0.995
    """Of the datasheet's bandwidth."""
    memory_latency: float = 370
    cache_latency: float = 180
    receive_kib: float = 16
    """For one SM to take in a KiB."""
    issue_page: float = 440
    prefetch_page: float = 480
    issue_bulk_copy: float = 21
    issue_share: float = 0.83
    """Of the time to issue a frame's copies, the part for which its place in the queue stays empty."""
    issue_async_kib: float = 34
    product: float = 200
    few_warps_share: float = 0.091
    """Of the time that halving the consumer warps would add if they were always busy."""
    few_warps_unpacking_share: float = 0.65
    drain_page: float = 27
    drain_kib: float = 10
    drain_quad_kib: float = 3.2
    drain_input_kib: float = 4.9
    unpack_kib: float = 18
    unpack_codes: float = 1.5
    unpack_octet_codes: float = 5.4
    """These two are for 1,024 packed weights; the second for each 8 batch rows."""
    digit_kib: float = 6
    digit_duo_codes: float = 2.3
    """Likewise for a product in digits, the second for each 2 batch rows."""
    to_digits: float = 60
    to_digits_kib: float = 20
    handover: float = 240
    round_trip: float = 220
    queue_share: float = 0.3
    """Of the time that the loads in flight take, the part that a trip to L2 waits behind them."""
    free_queue: float = 1400
    longest_queue: float = 2700
    """Loads in flight delay nothing up to the first of these, and no further beyond the second."""
    prefetcher_delay: float = 28
    loader_delay: float = 17
    """What the prefetcher, and each loader warp, add to a trip."""
    crowding_kib: float = 1.6
    """What each KiB of activations that an SM reads takes from its memory stream."""
    leak_share: float = 1.6
    """SMs drift apart, so even a stall that the ring covers on average idles the stream for a part of it."""
    prefetch_cover_share: float = 0.38
    """What a prefetched frame covers of a stall, against a frame of the ring."""
    prefetch_waste_share: float = 0.04
    """What a bulk prefetcher takes from the stream. An H100 loses none, but an H200 lost 10% and more."""
    deep_queue_share: float = 0.015
    """The stream lost to unfairness between SMs, for each microsecond of loads in flight."""
    gather_kib: float = 38
    gather_row_kib: float = 13
    later_trip_share: float = 0.25
    """The first row's words are often read twice. Later rows' have arrived by the time that they are asked for."""
    fetch: float = 300
    fetch_kib: float = 10.5
    fetch_norm_kib: float = 4.4
    few_warps_fetching_share: float = 1.7
    """These four are for a direct gather."""
    count: float = 120
    announce: float = 1100
    """What the fence before a counter costs the SM that adds to it."""
    copy_kib: float = 33
    norm: float = 73
    norm_kib: float = 18
    reduce: float = 260
    reduce_turn: float = 41
    scan_page: float = 50
    scan_round: float = 210
    scan_kib: float = 18
    scan_hold: float = 1300
    """How long a warp keeps a frame of cached tokens after its turn has come."""
    reread_kib: float = 1.7
    """What each KiB of cached tokens that another SM reads too takes from the memory stream."""
    merge: float = 460
    merge_turn: float = 100
    join_kib: float = 220
    join_split: float = 140
    choose_expert: float = 30
    widen_kib: float = 14
    widen_octet_codes: float = 5.4
    """As for unpacking, where weights are packed losslessly."""
    widen_phase: float = 650
    """What such a phase takes from the stream besides its bytes."""
    stream_kib: float = 8
    hold_unit: float = 95
    hold_kib: float = 1.6
    hold_norm_kib: float = 4.8
    held_page: float = 90
    held_kib: float = 8.1
    held_octet_kib: float = 0.95
    """These seven are for inputs that come by bulk copies, and their product. They come from traces on an H200."""


UNCALIBRATED = Timings(stream_share=0.92)
"""No card with GDDR memory was measured, and those are said to reach less of their datasheet's bandwidth."""


class FrameCosts(NamedTuple):
    """For each frame of one load, in nanoseconds."""

    issue: float
    receive: float
    gap: float
    """Between arrivals from memory, when the loaders ask as fast as they may."""
    paced_gap: float
    """The same when the prefetcher asks."""


@dataclass(frozen=True)
class Costs:
    gpu: GpuSpec
    timings: Timings

    def frame_costs(self, load: Node, ring: Ring) -> FrameCosts:
        t, kib = self.timings, load.size_bytes / KIB / load.frames
        bulk = self.gpu.code_path == "bulk"
        copying = load.repeats / load.frames * t.issue_bulk_copy if bulk else kib * t.issue_async_kib
        receive = kib * t.receive_kib
        ideal = load.other_bytes / load.frames * self.gpu.sms / self.gpu.bandwidth_gb_s
        turnaround = t.memory_latency + receive + t.issue_share * copying / ring.loader_warps
        # Latency varies, so a shallow queue costs bandwidth before it becomes the bound. Squares and roots are exact
        # to the last bit on every machine, which a general power is not.
        crowded = 1 + t.deep_queue_share * ring.in_flight * ideal / 1000
        crowded += t.prefetch_waste_share * (bulk and ring.prefetch_frames > 0)
        breaks = (load.repeats * t.stream_copy + load.broken_rows * t.stream_jump) / load.frames
        streamed, waited = (
            _fourth(ideal * crowded / t.stream_share + breaks * load.other_bytes / load.size_bytes),
            _fourth(turnaround / ring.in_flight),
        )
        gap = max(sqrt(sqrt(streamed + waited)), ideal)
        paced_gap = max(ideal / min(PREFETCH_SHARE, t.stream_share), copying + t.prefetch_page)
        return FrameCosts(t.issue_page + copying / ring.loader_warps, receive, gap, paced_gap)

    def queue_ns(self, in_flight_bytes: float) -> float:
        """How long a trip to L2 waits behind the loads in flight, given each SM's."""
        t, queue = self.timings, in_flight_bytes * self.gpu.sms / self.gpu.bandwidth_gb_s
        return t.queue_share * max(min(queue, t.longest_queue) - t.free_queue, 0)

    def busy_ns(self, node: Node, ring: Ring, queue_ns: float) -> float:
        """The time that a node takes once its inputs and frames are there."""
        t, kib = self.timings, node.size_bytes / KIB
        busy_share = t.few_warps_unpacking_share if node.codes else t.few_warps_share
        effort = 1 + busy_share * (_WARPS / ring.consumer_warps - 1)
        delay = queue_ns + bool(ring.prefetch_frames) * t.prefetcher_delay + ring.loader_warps * t.loader_delay
        trip = t.round_trip + delay
        match node.kind:
            case "product":
                if node.digits:
                    work = kib * t.digit_kib + node.codes / KIB * node.repeats * t.digit_duo_codes
                elif node.lossless:
                    work = kib * t.widen_kib + node.codes / KIB * ceil_div(node.repeats, 2) * t.widen_octet_codes
                elif node.codes:
                    octets = ceil_div(node.repeats, 2)
                    work = kib * t.unpack_kib + node.codes / KIB * (t.unpack_codes + octets * t.unpack_octet_codes)
                elif node.bulk_inputs:
                    work = kib * (t.held_kib + node.repeats * t.held_octet_kib)
                else:
                    work = kib * (t.drain_kib + node.repeats * t.drain_quad_kib)
                if node.bulk_inputs:
                    return node.frames * t.held_page + work * effort
                work += node.other_bytes / KIB * t.drain_input_kib
                return t.product + node.frames * t.drain_page + work * effort
            case "scan":
                return node.frames * t.scan_page + node.repeats * t.scan_round + kib * t.scan_kib
            case "gather" | "lookup":
                later = node.other_bytes / KIB
                trips = 1 + (node.repeats - 1) * t.later_trip_share if later else node.repeats
                moving = trips * trip + (kib - later) * t.gather_kib + later * t.gather_row_kib
                return moving + node.digits * (t.to_digits + kib * t.to_digits_kib)
            case "fetch":
                norm = bool(node.other_bytes) * t.norm + node.other_bytes / KIB * t.fetch_norm_kib
                work = (kib * t.fetch_kib + norm) * (
                    1 + t.few_warps_fetching_share * (_WARPS / ring.consumer_warps - 1)
                )
                return (trip + t.fetch) * max(node.repeats, t.later_trip_share) + work
            case "join":
                return node.repeats * trip + kib * t.join_kib + node.other_bytes / WORD_BYTES * t.join_split
            case "count":
                return t.count + trip
            case "copy":
                return trip + kib * t.copy_kib
            case "stream":
                return trip * node.size_bytes / max(node.other_bytes, node.size_bytes) + kib * t.stream_kib
            case "hold":
                return node.repeats * t.hold_unit + kib * t.hold_kib + node.other_bytes / KIB * t.hold_norm_kib
            case "norm":
                return t.norm + kib * t.norm_kib * effort
            case "reduce":
                return t.reduce + node.repeats * t.reduce_turn
            case "merge":
                return t.merge + node.repeats * t.merge_turn
            case "route":
                return node.repeats * t.choose_expert
            case "exchange":
                sending = node.size_bytes * self.gpu.sms / (self.gpu.link_gb_s * _LINK_SHARE)
                return _LINK_NS + sending + node.repeats * trip
            case "handover":
                return t.handover + delay
        raise ValueError(f"a {node.kind} runs on the loader warps")


def _fourth(x: float) -> float:
    return (x * x) * (x * x)


def timings_from(values: Mapping[str, float]) -> Timings:
    """Figures that are not given keep their defaults."""
    if unknown := sorted(values.keys() - {field.name for field in fields(Timings)}):
        raise InputError(f"The cost model has no timing called {', '.join(unknown)}. Run `adamk tune` again.")
    return replace(Timings(), **values)


def shipped_calibration(gpu: GpuSpec) -> Mapping[str, Any]:
    """It holds for the card that it was measured on, whatever the operator calls it. Empty for any other."""
    for path in sorted((CONF / "calibration").glob("*.yaml")):
        calibration: Mapping[str, Any] = _parsed(path.read_text(encoding="utf-8"))
        if all(calibration[key] == getattr(gpu, key) for key in ("compute_capability", "sms", "bandwidth_gb_s")):
            return calibration
    return {}


def shipped_timings(gpu: GpuSpec) -> Timings | None:
    return timings_from(calibration["timings"]) if (calibration := shipped_calibration(gpu)) else None


@cache
def _parsed(text: str) -> Any:
    """A plan's advice asks for calibrations hundreds of times."""
    return yaml.safe_load(text)


def costs_for(gpu: GpuSpec) -> Costs:
    return Costs(gpu, shipped_timings(gpu) or UNCALIBRATED)
