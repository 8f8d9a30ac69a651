"""`adamk verify --weights random` can find a fault only in what its weights make matter."""

import pytest
import torch

from adamk.graph.ops import Norm
from adamk.measure.reference import distance
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import random_weights
from adamk.scheduling.rows import Row
from adamk.verify.logits import MAX_RATIO
from tests.capture.harness import capture_config
from tests.models import GEMMA_MOE, GLM_FLASH, GPT_OSS, HYBRIDS

CONFIGS = HYBRIDS | {"gpt-oss": GPT_OSS, "gemma4-moe": GEMMA_MOE, "glm4-latent": GLM_FLASH}


@pytest.mark.parametrize("family", CONFIGS)
def test_leaving_out_a_gate_a_bias_or_a_sink_shows_above_rounding(family):
    graph = capture_config(CONFIGS[family]).graph
    weights = random_weights(graph, "cpu")
    tokens = torch.randint(graph.vocabulary, (8, 16), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [Row(own, 0, [page]) for page, own in enumerate(tokens)]

    def interpreter(tensors, dtype):
        return Interpreter(graph, tensors, PagedCache(graph, len(rows), 16, "cpu", dtype, seats=len(rows)))

    wide, narrow = {name: tensor.float() for name, tensor in weights.items()}, interpreter(weights, None)
    rounded, choices = narrow.forward(rows), narrow.expert_choices() if graph.route else None
    allowed = MAX_RATIO * distance(rounded, interpreter(wide, torch.float32).forward(rows, choices))
    exact = interpreter(wide, torch.float32).forward(rows)
    small = [(op, it) for op in graph.body if not op.is_a(Norm) for it in op.weights]
    small = [(op, it) for op, it in small if it.name.endswith("bias") or it.shape[0] == 1 or not it.shape[1:]]
    assert small
    for op, weight in small:
        names = {weight.in_layer(layer) for layer in range(graph.layers)} & wide.keys()
        neutral = float(op.kind == "learned_scale" or "gains" in op.attrs)
        without = wide | {name: torch.full_like(wide[name], neutral) for name in names}
        assert distance(interpreter(without, torch.float32).forward(rows), exact) > allowed, weight.name
