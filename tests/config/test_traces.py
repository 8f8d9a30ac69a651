import json
from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from random import Random

import pytest

from adamk.config import load_deployment
from adamk.config.traces import MOST_REQUESTS, read_traffic
from adamk.errors import InputError

ROWS = [(10, 300, 20), (10.5, 7, 1), (14, 1200, 90)]
CLEAN = "time,prompt_tokens,output_tokens\n" + "".join(f"{a},{b},{c}\n" for a, b, c in ROWS)
EXPECTED = ((0, 300, 20), (0.25, 7, 1), (2, 1200, 90))


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trace").write_bytes(text.encode(encoding))
    return read_traffic(tmp_path / "trace").arrivals


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip().replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ",") + ";;\n",
        '"Output tokens",model,"Timestamp",Prompt-Tokens\n'
        + "".join(f'"{c}","a, b",{a},{b}.0\n' for a, b, c in ROWS[::-1]),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        + "".join(f"{datetime(2026, 3, 1) + timedelta(seconds=a)},{b},{c}\n" for a, b, c in ROWS),
        "".join(json.dumps({"timestamp": a * 1000, "input_length": b, "output_length": c}) + "\n" for a, b, c in ROWS),
        CLEAN + "20,55,0\n",
    ],
    ids=range(8),
)
def test_every_way_to_save_a_trace_gives_the_same_requests(tmp_path, text, ending, encoding):
    assert read(tmp_path, text.replace("\n", ending), encoding) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "two different times"),
        ("time,prompt_tokens,output_tokens\n1,2,3\n1,2,3\n", "two different times"),
        ("time,tokens\n1,2\n", "line 1: there is no prompt_tokens, only time, tokens"),
        ("Monday's requests\n" + CLEAN, "line 1: there is no time, only Monday's requests"),
        (CLEAN + "15,-4,2\n", "line 5: prompt_tokens is '-4'"),
        (CLEAN + "15,4\n", "line 5: output_tokens is ''"),
        (CLEAN + "15,1,200,4\n", "line 5: the row has 4 values"),
        (CLEAN + "nan,4,2\n", "line 5: the time is 'nan'"),
        ('{"time": 1,\n', "line 1: expected one JSON object a line"),
        ("[1, 2]\n", "line 1: expected one JSON object a line"),
    ],
)
def test_a_bad_trace_is_refused_by_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_trace_in_another_encoding_is_refused_with_the_mend(tmp_path):
    with pytest.raises(InputError, match="Save it as CSV or JSON Lines, in UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


@pytest.mark.parametrize("seed", range(5))
def test_a_long_trace_with_a_coarse_clock_is_sampled_to_distinct_times_with_a_mean_gap_of_one(tmp_path, seed):
    random = Random(seed)
    times = accumulate(random.expovariate(20) for _ in range(random.randint(1001, 3000)))
    lines = (f"{1_800_000_000 + int(time)},{random.randint(1, 99)},5\n" for time in times)
    arrivals = read(tmp_path, "time,prompt_tokens,output_tokens\n" + "".join(lines))
    assert (len(arrivals), arrivals[0].time, arrivals[-1].time) == (MOST_REQUESTS, 0, MOST_REQUESTS - 1)
    assert all(earlier.time < later.time for earlier, later in pairwise(arrivals))


def test_a_trace_lies_beside_its_deployment_file_and_needs_a_rate(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "monday.csv").write_text(CLEAN)
    (file := folder / "app.yaml").write_text("model: llama7b\ngpu: l20\nslo: {trace: monday.csv}\n")
    assert load_deployment(["slo.requests_per_s=2.5"], file).slo.trace.arrivals == EXPECTED
    with pytest.raises(InputError, match=r"Add slo\.requests_per_s"):
        load_deployment([], file)
    with pytest.raises(InputError, match=r"cannot read .*tuesday"):
        load_deployment(["slo.requests_per_s=1", "slo.trace=tuesday.csv"], file)
