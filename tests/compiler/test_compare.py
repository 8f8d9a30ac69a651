"""`adamk compare`, on a small model, against the plans of what it offers."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from adamk.cli.main import main
from tests.bench.samples import CONFIG

WORKLOAD = (
    "model.source=./tiny", "model.dtype=bf16", "batch.max_context=128", "search.pin.page_bytes=16384",
    "search.pin.consumer_warps=8", "slo.prompt_tokens=8", "slo.output_tokens=120", "slo.percentile=90",
)  # fmt: skip
RATE = ("slo.requests_per_s=100000", "slo.ttft_ms=6")


@pytest.fixture
def adamk(tmp_path, monkeypatch, capsys):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        assert main(words) == code
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def test_offers_come_cheapest_first_and_their_plans_bear_them_out(adamk, tmp_path):
    choice = ("--gpus", "h100=$900, l4=0.5", "--counts", "1", "--batches", "2,8", "--formats", "none")
    offers = adamk("compare", *WORKLOAD, *RATE, *choice, "--json", "--html", "cards.html")["options"]
    assert [(it["gpu"], it["batch"]) for it in offers] == [("l4", 8), ("l4", 2), ("h100", 8), ("h100", 2)]
    assert [it["cost"] / it["cards"] for it in offers] == [0.5, 0.5, 900, 900]
    plan = adamk("plan", *WORKLOAD, *RATE, *offers[0]["overrides"], "--json")
    assert plan["verdict"] == "meets" and offers[0]["replicas"] == pytest.approx(plan["capacity"]["replicas"], rel=0.15)

    page = (tmp_path / "cards.html").read_text()
    for plot in map(ElementTree.fromstring, plots := re.findall("<svg.*?</svg>", page, re.DOTALL)):
        dots = [path for path in plot.iter("path") if "box" in path.get("class")]
        across = [float(dot.get("d")[1:].split()[0]) for dot in dots]
        assert [across.index(x) for x in sorted(across)] == sorted(
            range(4), key=lambda at: offers[at]["requests_per_s"]
        )
    assert len(plots) == 2 and "SLO: 6 ms" in page and " ".join(offers[-1]["overrides"]) in page


def test_without_a_rate_the_largest_batch_that_passes_leads(adamk):
    choice = ("--gpus", "l4", "--formats", "none")
    goal_ms = adamk("plan", *WORKLOAD, "gpu=l4", "batch=4", "slo.tpot_ms=9", "--json")["latency"]["tpot"]["served_ms"]
    text = adamk("compare", *WORKLOAD, "+gpu=h100", "batch=1", f"slo.tpot_ms={goal_ms * 1.1}", *choice)
    command = shlex.split(text.splitlines()[-1])[2:]
    batch = int(re.search(r"no price .*batch.sizes=\[(\d+)\]", text)[1])
    assert batch >= 4 and adamk(*command, "--json")["verdict"] == "meets"
    assert adamk("compare", *WORKLOAD, "slo.tpot_ms=1us", *choice, "--json", code=3)["options"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpus", "l4"], "no workload"),
        ([*RATE, "--gpus", "h100=2,99"], "with a decimal point"),
        ([*RATE, "--gpus", "h100=-1"], "with a decimal point"),
        ([*RATE, "--gpus", "l4=1,l4=2"], "twice"),
        ([*RATE, "--gpus", "h1000"], "h100"),
        ([*RATE, "--counts", "3"], "not 1, 2, 4 or 8"),
        ([*RATE, "--gpus", "l4", "--formats", "int3"], "w4a16"),
    ],
    ids=str,
)
def test_bad_questions_are_refused(adamk, words, message):
    assert message in adamk("compare", *WORKLOAD, *words, "--json", code=2)["error"]["message"]
