"""`adamk trace` on the card at hand."""

import json
from dataclasses import asdict

import pytest

import adamk
from adamk.cli.main import main
from adamk.graph.cost import step_bytes
from adamk.graph.quantised import linears
from adamk.view.schedules import read_schedules
from tests.kernels.rig import card
from tests.view.checks import assert_causal, assert_whole

pytestmark = pytest.mark.gpu


def test_a_traced_step_is_whole_causal_and_between_the_limit_and_cudas_time(tmp_path, capsys):
    from adamk.measure.timing import median_ms
    from adamk.measure.workload import bind_step, random_workload

    gpu = [f"gpu.{key}={value}" for key, value in asdict(card("cuda")).items()]
    artifact = adamk.build("+model=qwen3-0.6b", *gpu, "+pipeline=traced", "batch.chains=never", out=tmp_path).artifact
    engine = adamk.load(artifact, "random", "cuda")
    copies = artifact.kernels[0].packed
    for context in (100, artifact.max_context):
        file = tmp_path / f"{context}.json"
        capsys.readouterr()
        assert main(["trace", str(artifact.path), "--out", str(file), "--context", str(context), "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        schedule = next(s for s in read_schedules(artifact).values() if s.context >= context)
        assert result["variant"] == {"batch": 1, "context": schedule.context}
        # Two ticks of the coarsest timer.
        assert_causal(assert_whole(json.loads(file.read_bytes()), schedule), schedule, slack_us=2.1)

        workload = random_workload(artifact.graph, engine.runner.cache, 1, context, artifact.max_context)
        step = bind_step(artifact, artifact.kernels[0], engine.weights, workload)
        # The quickest sample, as another process may share the card. CUDA's events also count the launch.
        packed = {it.name for _, it, layer in linears(artifact.graph) if it.in_layer(layer or 0) in copies}
        limit_ms = step_bytes(artifact.graph, 1, context, packed=packed) / artifact.gpu.bandwidth_gb_s / 1e6
        assert limit_ms < min(result["samples_ms"]) < 1.1 * median_ms(step.launch, engine.runner.cache.device)
        assert main(["inspect", str(artifact.path), "--html", str(tmp_path / "page.html"), "--trace", str(file)]) == 0
