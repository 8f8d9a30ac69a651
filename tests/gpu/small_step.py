"""A few steps of a small model in which nothing divides evenly, for compute-sanitizer to watch."""

import sys

from tests.graphs import decoder, packed
from tests.kernels.rig import Rig

if __name__ == "__main__":
    graph = decoder(584, 1096, 9, 3, 48, vocabulary=1001, bias=True, head_norm=True)
    rig = Rig(
        packed(graph, None, ordered=True, down_proj=[None, "int4/g32/asym/fp16"], logits="fp8/row/sym/fp32"),
        "cuda",
        batch=2,
        code_path=sys.argv[1],
        attention_splits=3,
        counted=0,
        prefetch_pages=4,
        shorter=[(64, {"counted": 1})],
    )
    rig.kernel.timeout_us = 100_000_000
    rig.assert_matches([160, 1])
    rig.assert_matches([33])
    graph = packed(decoder(576, 1088, 3, 1, 64, layers=1, vocabulary=1001), None, down_proj="int4/g128/sym/fp16")
    rig = Rig(graph, "cuda", batch=5, code_path=sys.argv[1], counted=0, direct=1)
    rig.kernel.timeout_us = 100_000_000
    rig.assert_matches([160, 1, 0, 33, 2])
    print("matched")
