"""What holds for a trace, from the emulator or from a GPU."""

from collections import defaultdict
from itertools import pairwise


def assert_whole(document, schedule):
    """Gives the start of each part on each SM, by name."""
    events = document["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [int(name.removeprefix("SM ")) for name in names.values()] == list(range(schedule.sms))
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append(event)
    assert tracks.keys() == names.keys()
    expected = [run.label(part) for run in schedule.runs() for part in ("wait", "work", "finish")]
    starts = []
    for track in tracks.values():
        found = {event["name"]: event["ts"] for event in track}
        # A part that took no time has no slice.
        assert [event["name"] for event in track] == [name for name in expected if name in found]
        assert len(track) >= len(expected) / 3
        assert all(event["dur"] > 0 and event["ts"] >= 0 for event in track)
        assert all(abs(a["ts"] + a["dur"] - b["ts"]) < 1e-6 for a, b in pairwise(track))
        now = track[-1]["ts"] + track[-1]["dur"]
        starts.append({name: (now := found.get(name, now)) for name in reversed(expected)})
    return starts


def assert_causal(tracks, schedule, slack_us=0.0):
    """The head needs all of the last layer's output, so no SM has its sums before every SM has that layer's."""
    *_, last, head = schedule.runs()

    def sums(run):
        shares = schedule.phases[run.index].shares
        return [track[run.label("finish")] for track, share in zip(tracks, shares, strict=True) if share]

    assert 0 < max(sums(last)) <= min(sums(head)) + slack_us
