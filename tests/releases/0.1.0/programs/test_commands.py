"""The commands of cli.md and the pages that it links to: their flags, exit codes and JSON."""

import json
import re
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
import yaml

NUMBER = int | float
TIME = {"limit_ms": NUMBER, "predicted_ms": NUMBER, "slo_ms": NUMBER | None}
PLAN = {
    "model": {"name": str, "parameters": int, "dtype": str, "formats": dict, "active_parameters": int | None},
    "gpu": str,
    "gpus": int,
    "memory": {
        **dict.fromkeys(("available_bytes", "needed_bytes", "weight_bytes", "cache_bytes", "working_bytes"), int),
        **dict.fromkeys(("active_bytes", "plugin_bytes"), int | None),
    },
    "variants": [
        {
            **dict.fromkeys(("batch", "context", "smem_bytes", "candidates_scored"), int),
            **dict.fromkeys(("limit_ms", "predicted_ms"), NUMBER),
            "smem_peaks": dict.fromkeys(("with_both", "without_reuse", "without_k_split", "without_either"), int),
            "choices": {"page_bytes": int, "pages": int},
            "runners_up": list,
        }
    ],
    "latency": {
        **dict.fromkeys(("batch", "context", "prompt_tokens", "output_tokens"), int),
        **dict.fromkeys(("tpot", "ttft", "request"), TIME),
        "margin": NUMBER,
    },
    "calibrated": bool,
    "verdict": str,
    "reasons": list,
    "advice": list,
}
SERVE_COMMANDS = {"trtllm": str, "vllm": str}
UNUSED_KEY = """\
-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEnvdnLCq997Lfl6O2lMXMlf1sbTmf
/r2QKRUHtyUNkoqszR+fA/aeyzqqBb1kYlQS3DFcrQ3ywYipAsYJ0OEj3g==
-----END PUBLIC KEY-----
"""
ACCESS = "--key cosign.pub --ca-file ca.crt --plain-http"
ONLY_PARSED = [
    "adamk plan -f FILE --dump DIR",
    "adamk deploy --file FILE --out DIR --dump DIR --allow-miss --push REF --move-tag --chunk-size 64MiB",
    "adamk deploy -f FILE --push REF --ca-file ca.crt --plain-http",
    f"adamk push ARTIFACT REF --move-tag --chunk-size 64MiB {ACCESS}",
    f"adamk pull REF --out DIR {ACCESS}",
    f"adamk run ARTIFACT --prompt TEXT --device cuda:1 {ACCESS}",
    f"adamk render FILE --image adamk:0.1.0 --store-host-path /var/adamk {ACCESS}",
    f"adamk serve ARTIFACT --host 0.0.0.0 --port 0 --api-key KEY --no-prefix-reuse --no-request-log {ACCESS}",
    "adamk serve ARTIFACT --engine trtllm --engine-arg=--config=FILE --engine-arg=WORD --device cuda:4",
    "adamk serve ARTIFACT --engine vllm --weights DIR",
    "adamk verify ARTIFACT --engine trtllm",
    "adamk verify ARTIFACT --engine vllm",
    "adamk verify ARTIFACT --original DIR --text FILE --weights DIR",
    "adamk trace ARTIFACT --out trace.json --batch 1 --context 512 --weights random --device cuda:1",
    "adamk tune -f FILE gpu=h100 --out FILE --budget 500 --no-calibrate --device cuda:1",
    "adamk tune --calibrate-only --measurements times.json",
    "adamk bench --suite --rows '*w4a16*' --no-baseline",
    "adamk bench ARTIFACT --context 512 --weights random",
    "adamk bench --ablation +model=qwen3-1.7b batch=8",
    "adamk bench --serve --suite --rows llama7b --context 512 --streams 16 --seconds 1",
    "adamk bench --paper",
    "adamk bench --plugins --suite",
    "adamk bench --registry --gigabytes 4 --tls",
]
"""Flags that the tests below do not run, since they need a GPU, another engine, certificates or minutes."""


def unknown_words(shell, capsys, line):
    """A last flag that no command has stops it after parsing, and the error lists all that was not understood."""
    shell(f"{line} --no-such-flag", code=2)
    message = capsys.readouterr().err
    found = re.search(r"unrecognized arguments: (.*?) ?--no-such-flag", message)
    return found[1] if found else message


@pytest.mark.parametrize("line", ONLY_PARSED)
def test_a_command_line_is_understood(shell, capsys, line):
    assert unknown_words(shell, capsys, line) == ""


def test_an_unknown_flag_would_show(shell, capsys):
    assert unknown_words(shell, capsys, "adamk trace ARTIFACT --gone --out FILE") == "--gone"


def test_the_installed_command(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["adamk", "deploy", "--help"])
    assert not entry_points(group="console_scripts")["adamk"].load()()
    assert "--allow-miss" in capsys.readouterr().out


@pytest.fixture(scope="module")
def deployed(shell, workplace):
    settings = "name=ranker version=1 model.source=model gpu=l20 'batch.sizes=[1]' batch.max_context=64"
    pins = "search.pin.page_bytes=8192 search.pin.pages=4"  # They only shorten the search.
    shell(f"adamk init ranker.yaml {settings} slo.tpot_ms=2 bundle_weights=true {pins}")
    return shell("adamk deploy -f ranker.yaml --json")


def test_deploy_writes_an_artifact_and_a_lock(shell, unlike, deployed):
    lock = Path("ranker.lock").absolute()
    keys = {"digest": str, "kernel_digest": str, "cached": False, "lock": str(lock), "reference": None}
    assert unlike(deployed, keys | {"plan": PLAN, "serve_commands": SERVE_COMMANDS}) == []
    runner_up = {"choices": dict, "predicted_ms": NUMBER, "lost_on": object}
    assert unlike(deployed["plan"], {"verdict": "meets", "variants": [{"runners_up": [runner_up]}]}) == []

    folder = Path(deployed["path"])
    assert folder == Path("artifacts", f"ranker-1-l20-{deployed['digest'].removeprefix('sha256:')[:12]}").absolute()
    files = "manifest.json modelpack.json adamk.json plan.json graph.mlir graph.json schedule/batch1-context64.json"
    files += " kernels source helpers trtllm/options.yaml model/config.json model/weights.json weights/tokenizer.json"
    assert [name for name in files.split() if not (folder / name).exists()] == []
    assert json.loads((folder / "plan.json").read_text()) == shell("adamk plan -f ranker.yaml --json")

    keys = {"adamk_lock": int, "digest": deployed["digest"], "kernel_digest": deployed["kernel_digest"]}
    sections = {"tools": dict, "checkpoint": dict, "config": dict, "follows": None, "overridden": False}
    assert unlike(yaml.safe_load(lock.read_text()), keys | sections) == []
    for flag in ("--locked", "--update"):
        again = shell(f"adamk deploy -f ranker.yaml {flag} --json")
        assert (again["digest"], again["cached"]) == (deployed["digest"], True)


def test_a_stale_lock_exits_4(shell, deployed):
    failure = shell("adamk deploy -f ranker.yaml version=2 --locked --json", code=4)
    assert (failure["stale"], failure["error"]["exit_code"]) == (["version"], 4)


def test_a_failing_plan_exits_3_and_is_still_given(shell, unlike):
    plan = shell("adamk plan -f sample.yaml slo.tpot_ms=0.00001 --json", code=3)
    assert unlike(plan, PLAN | {"verdict": "impossible", "calibrated": True, "error": {"exit_code": 3}}) == []


def test_diff(shell, unlike, deployed):
    diff = shell("adamk diff artifact ranker.lock --json")
    assert json.loads(shell("adamk diff artifact ranker.lock --format json")) == diff
    side = {"label": str, "digest": str, "kernel_digest": str, "stale_lock": object, "plan": PLAN}
    change = {"old": NUMBER, "new": NUMBER}
    keys = {
        "changed": True,
        "config": [{"key": str, "old": object, "new": object}],
        "memory": {"needed_bytes": change},
        "latency": {"tpot_ms": change},
        "variants": [{"batch": int, "context": int, "old_ms": NUMBER | None, "new_ms": NUMBER | None}],
        "verdict": {"old": "meets", "new": "meets"},
        "rebuild": {"artifact": True, "kernels": [1], "weights": bool, "certain": True},
    }
    assert unlike(diff, keys | {"old": side, "new": side}) == []
    assert "slo.tpot_ms" in shell("adamk diff ranker.lock ranker.yaml slo.tpot_ms=3 --format markdown")
    assert shell("adamk diff ranker.lock ranker.yaml --format text")


def test_render(shell, digest):
    line = "adamk render sample.yaml --repository registry.example.com/models/ranker --image adamk:0.1.0"
    plain = shell(f"{line} --json")
    assert (plain["digest"], plain["reference"]) == (digest, f"registry.example.com/models/ranker@{digest}")
    assert [item["kind"] for item in plain["items"]] == ["Deployment", "Service", "NetworkPolicy"]
    assert plain["items"][0]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 60 + 15

    Path("cosign.pub").write_text(UNUSED_KEY)
    values = {
        "--name": "my-name", "--namespace": "my-space", "--cpu": "7", "--memory": "9Gi", "--gpu-product": "My-Card",
        "--runtime-class": "my-runtime", "--pull-secret": "my-login", "--api-key-secret": "my-key",
        "--hub-token-secret": "my-token", "--weights-claim": "my-weights", "--store-claim": "my-store",
        "--serve-arg": "--no-request-log",
    }  # fmt: skip
    flags = " ".join(f"{flag}={value}" for flag, value in values.items())
    flags += " --replicas 3 --no-surge --drain-seconds 5 --startup-seconds 60 --pod-monitor --key cosign.pub"
    full = shell(f"{line} {flags} --out cluster/ranker.yaml --json")
    assert list(yaml.safe_load_all(Path(full["path"]).read_text())) == full["items"]
    assert {"PodDisruptionBudget", "PodMonitor"} <= {item["kind"] for item in full["items"]}
    assert [value for value in values.values() if f'"{value}"' not in json.dumps(full["items"])] == []


def test_a_release_reaches_a_host_through_a_registry(shell, unlike, deployed, repository, digest, monkeypatch):
    pinned = f"{repository}@{deployed['digest']}"
    assert shell(f"adamk deploy -f ranker.yaml --locked --push {repository} --json")["reference"] == pinned
    shell(f"adamk push artifact {repository}:1", code=4)
    pushed = shell(f"adamk push artifact {repository}:1 --move-tag --chunk-size 64MiB --plain-http --json")
    sizes = {"transferred_bytes": int, "total_bytes": int}
    assert unlike(pushed, {"digest": digest, "reference": f"{repository}@{digest}", "tag": "1"} | sizes) == []

    monkeypatch.setenv("ADAMK_CACHE", str(Path("host").absolute()))
    Path("cosign.pub").write_text(UNUSED_KEY)
    shell(f"adamk pull {pinned} --key cosign.pub", code=4)
    pulled = shell(f"adamk pull {pinned} --json")
    assert unlike(pulled, {"digest": deployed["digest"], "transferred_bytes": int, "signature_checked": False}) == []
    assert Path(pulled["path"]).is_relative_to(Path("host/store").absolute())
    assert shell(f"adamk inspect http://{repository}:1 --json")["digest"] == digest


def test_export_and_prune(shell, unlike, digest, monkeypatch):
    exported = shell("adamk export artifact --out ranker.tar --json")
    file = Path("ranker.tar").absolute()
    assert unlike(exported, {"digest": digest, "path": str(file), "bytes": file.stat().st_size, "signatures": 0}) == []
    monkeypatch.delenv("ADAMK_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("site").absolute()))
    assert Path(shell("adamk pull ranker.tar --json")["path"]).is_relative_to(Path("site/adamk/store").absolute())
    pruned = shell("adamk prune --keep 1 --dry-run --json")
    assert unlike(pruned, {"kept": [{"digest": digest}], "removed": list, "freed_bytes": 0, "dry_run": True}) == []


def test_inspect(shell, unlike, digest):
    found = shell("adamk inspect artifact --html page.html --trace trace.json --json")
    record = {
        "deployment": {"name": "sample", "model": {"source": None}},
        "model_origin": "folder",
        "end_tokens": [2],
        "tools": {"adamk": "0.1.0"},
        "host": {
            "arch": "sm_90",
            **dict.fromkeys(("sms", "smem_bytes", "memory_bytes", "gpus", "cuda", "driver"), int),
        },
        "kernels": [dict],
        "kernel_digest": str,
    }
    keys = {"digest": digest, "path": str, "format_version": 1, "plan": PLAN, "files": dict, "weight_files": dict}
    assert unlike(found, record | keys | {"serve_commands": SERVE_COMMANDS}) == []
    shell("adamk inspect artifact --html untraced.html")
    assert Path(found["html"]).stat().st_size > Path("untraced.html").stat().st_size
    for start in (digest[:9], digest[7:13]):
        assert shell(f"adamk inspect {start} --json")["digest"] == digest


@pytest.mark.parametrize("prompt", ["--prompt 'What is a GPU?' --chat", "--token-ids 1,2,3 --weights model"])
def test_run(shell, unlike, prompt):
    line = f"adamk run artifact {prompt} --max-tokens 3 --ignore-eos --device cpu"
    answer = shell(f"{line} --json")
    assert unlike(answer, {"token_ids": [int], "text": str, "finish_reason": "length"}) == []
    assert len(answer["token_ids"]) == 3 and answer["text"] in shell(line)


def test_verify(shell, unlike, digest):
    Path("text.txt").write_text("A kernel reads every weight once. " * 2)
    report = shell("adamk verify artifact --device cpu --text text.txt --json")
    assert unlike(report, {"digest": digest, "gpu": object, "logits": dict, "quantization": dict}) == []


def test_bench(shell, unlike):
    """Only `--help` shows `--device` for this command, but nothing else gives the page's keys without a GPU."""
    row = {
        **dict.fromkeys(("model", "format", "code_path"), str),
        **dict.fromkeys(("step_ms", "limit_ms", "error", "share_of_limit"), NUMBER),
        **dict.fromkeys(("predicted_ms", "baseline_ms", "must", "aim", "met"), object),
        **dict.fromkeys(("baselines", "baseline_failures"), list),
        **{"batch": 2, "context": 16, "smem_bytes": int},
    }
    assert unlike(shell("adamk bench artifact --context 16 --no-baseline --device cpu --json"), {"rows": [row]}) == []


def test_a_damaged_artifact_exits_4(shell):
    shutil.copytree("artifact", "damaged", copy_function=shutil.copyfile)
    Path("damaged/graph.json").write_text("{}")
    assert shell("adamk run damaged --prompt a --device cpu --json", code=4)["error"]["exit_code"] == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_run_never_falls_back_to_the_cpu(shell):
    assert shell("adamk run artifact --prompt a --json", code=5)["error"]["exit_code"] == 5
