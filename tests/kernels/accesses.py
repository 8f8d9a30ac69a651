"""Holds the check pass to the kernel: what it says that each task reads and writes, the emulator must have logged."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from adamk.ir.layout import TILE_TOKENS
from adamk.ir.schedule import AttendPhase, phase_name, written
from adamk.passes.check.cache_entries import Unit
from adamk.passes.check.tasks import LOGITS, tasks_of
from tests.kernels.trees import Forest


def assert_proof_matches(rig, lengths, forest=None):
    """Without a `forest` of these lengths, each row is a sequence."""
    schedule = next(each for each in rig.schedules if max(lengths) <= each.context)
    watched = (*rig.kernel.exposed, *rig.pools(rig.cache))
    if forest:
        forest.fill(rig)
        log = rig.kernel._launcher.log(watched, lambda: forest.step(rig))
    else:
        forest = Forest(
            [1] * len(lengths), [[row] * bool(n) for row, n in enumerate(lengths)], [n - 1 for n in lengths]
        )
        rig.fill(lengths)
        log = rig.kernel._launcher.log(watched, lambda: rig.step(forest.tokens, lengths))
    _assert_hand_overs(rig, schedule, log, forest.live)
    _assert_cache(rig, schedule, forest, log)


def _bits(words):
    return np.flatnonzero(
        np.unpackbits(np.frombuffer(words.to_bytes(words.bit_length() // 8 + 1, "little"), "u1"), bitorder="little")
    ).tolist()


def _claimed(accesses):
    return {(access.version[0], word) for access in accesses for word in _bits(access.words)}


def _words_by_address(rig, schedule):
    """Of every form of every buffer, from the generated source. The padding after a row holds none."""
    source = rig.program.source.partition(f"namespace up_to_{schedule.context} {{")[2].partition("// namespace")[0]
    widths = {link.buffer: link.width for phase in schedule.phases for link in written(phase)}
    scratch, logits = (tensor.data_ptr() for tensor in rig.kernel.exposed)
    words = {logits + 4 * word: (LOGITS[0], word) for word in range(rig.kernel.logits.numel())}
    for struct in re.findall(r"struct Buffer.*", source):
        field = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+)", struct)}
        name, stride = rig.program.waits[field["SITE"]].split("`")[1], field["STRIDE"]
        row, column = np.divmod(np.arange(rig.batch * widths[name]), widths[name])
        pair = column % 64 // 2
        byte = (
            column // 64 * 128
            + (pair % 2 * 16 + pair // 4 % 4 * 4 + pair // 16 * 2 + pair // 2 % 2) * 4
            + column % 2 * 2
        )
        octet, lane = byte // 128 * field.get("OCTETS", 0) + row // 8, row % 4 * 8 + row // 4 % 2 * 4
        in_octets = octet * 1024 + byte // 64 % 2 * 512 + lane * 16 + byte % 64
        narrow = in_octets if "OCTETS" in field else row * stride * 2 + byte
        forms = {"WORDS": (row * stride + column) * 4, "PACKED": narrow, "HALVES": narrow, "LAST_HALVES": narrow}
        units, unit = stride // 64, column // 64
        operand = (row // 16 * units + unit % 2 * -(-units // 2) + unit // 2) * 4 + column // 16 % 4
        in_operand = (row % 8 * 4 + column // 2 % 4) * 16 + column // 8 % 2 * 8 + row // 8 % 2 * 4 + column % 2 * 2
        forms["FRAGMENTS"] = operand * 512 + in_operand
        for offsets in (field[form] + each for form, each in forms.items() if field.get(form)):
            words |= {scratch + offset: (name, word) for word, offset in enumerate(offsets.tolist())}
    return words


def _unwritten(schedule, live):
    """The idle rows' words between the step's experts."""
    phases = (phase for phase in schedule.phases if getattr(phase.stage, "shared_by_routes", False))
    idle = set(range(schedule.batch)) - set(live)
    links = [link for phase in phases for link in written(phase)]
    return {(link.buffer, row * link.width + at) for link in links for row in idle for at in range(link.width)}


def _assert_hand_overs(rig, schedule, log, live):
    words, unwritten = _words_by_address(rig, schedule), _unwritten(schedule, live)
    reads, writes = defaultdict(lambda: defaultdict(list)), defaultdict(dict)
    for time, (address, sm, run, is_write) in enumerate(log.tolist()):
        if (word := words.get(address)) and is_write:
            writes[run, sm].setdefault(word, time)
        elif word:
            reads[run, sm][word].append(time)

    written_at = {}
    for run, (index, layer) in enumerate(schedule.unrolled(schedule.layer_blocks)):
        phase, by_sm, scattered, anywhere = schedule.phases[index], defaultdict(list), set(), []
        for task in tasks_of(schedule, phase, layer, schedule.layers):
            by_sm[task.sm].append(task)
        for sm, tasks in by_sm.items():
            read, wrote, where = reads.pop((run, sm), {}), writes.pop((run, sm), {}), tasks[0].name
            if tasks[0].anywhere:
                anywhere += wrote
            else:
                assert wrote.keys() == _claimed(it for task in tasks for it in task.writes), f"the writes of {where}"
            assert read.keys() <= _claimed(it for task in tasks for it in task.reads) - unwritten, (
                f"the reads of {where}"
            )
            for task in tasks:
                own = list(wrote) if task.anywhere else _claimed(task.writes)
                times = [wrote[word] for word in own] or [len(log)]
                for accesses, deadline in ((task.gated, min(times)), (task.streamed, max(times))):
                    for version, word in ((it.version, word) for it in accesses for word in _bits(it.words)):
                        if (version[0], word) in unwritten:
                            continue
                        arrived = written_at[version, word]
                        seen = any(arrived < time < deadline for time in read.get((version[0], word), ()))
                        assert seen, f"{task.name} has not read word {word} of {version} in time"
                for it in task.writes:
                    written_at |= {(it.version, word): wrote[name, word] for name, word in own if name == it.version[0]}
            scattered |= read.keys()
        moving = _claimed(it for tasks in by_sm.values() if tasks[0].anywhere for it in tasks[0].writes)
        assert sorted(anywhere) == sorted(moving - unwritten), f"the writes of {phase_name(phase)}"
        assert _claimed(it for tasks in by_sm.values() for it in tasks[0].scattered) <= scattered, phase_name(phase)
    assert not reads and not writes, "an SM without a task touched a buffer"


def _assert_cache(rig, schedule, forest, log):
    """An entry is one head's key or value for one token. Any other access to the pool is a stray.

    A unit reads an entry once for each run of neighbouring rows that have it from one sequence.
    """
    real, claimed = defaultdict(Counter), defaultdict(Counter)
    outside = np.zeros(len(log), bool)
    for tensor in rig.kernel.exposed:
        outside |= (tensor.data_ptr() <= log[:, 0]) & (log[:, 0] < tensor.data_ptr() + tensor.nbytes)
    for address, sm, _, is_write in log[~outside].tolist():
        real[sm, bool(is_write)][address] += 1

    def entry(layer, kv_head, root, position):
        page, slot = divmod(position, rig.cache.page_tokens)
        for pools in (rig.cache.keys, rig.cache.values):
            head = pools[rig.graph.cache_part(layer)][rig.tables[root, page], kv_head, slot]
            yield from range(head.data_ptr(), head.data_ptr() + head.nbytes, 2)

    def needs(unit, row, window):
        if row not in forest.live or row not in unit.rows:
            return set()
        tiles = unit.tiles(forest.lengths[row], window, len(forest.paths[row]) - 1)
        return {(forest.roots[row], at) for at in range(forest.cached[row]) if at // TILE_TOKENS in tiles}

    for index, layer in schedule.unrolled(schedule.layer_blocks):
        if isinstance(phase := schedule.phases[index], AttendPhase):
            window = phase.stage.windows[layer]
            for sm, span in enumerate(pairwise(phase.bounds)):
                for unit in (Unit.of(phase, number, rig.batch) for number in range(*span)):
                    for row in set(unit.rows) & set(forest.live):
                        for root, position in needs(unit, row, window) - needs(unit, row - 1, window):
                            claimed[sm, False].update(entry(layer, unit.kv_head, root, position))
                        if unit.writes:
                            claimed[sm, True].update(entry(layer, unit.kv_head, forest.roots[row], forest.slots[row]))
    assert [key for key in {*real, *claimed} if real[key] != claimed[key]] == [], "the cache, by SM and by writing"
