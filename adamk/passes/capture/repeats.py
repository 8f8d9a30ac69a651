"""Some models repeat each KV head for its group before the cache. The graph keeps one of each."""

from dataclasses import replace

from adamk.artifact.graph import Op
from adamk.passes.capture.model import Unsupported


def without_repeats(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    repeats: dict[str, int] = {}

    def narrowed(op: Op) -> Op:
        counts = [repeats.get(name, 1) for name in op.inputs]
        match op.kind, counts:
            case "slice", [1] if "repeats" in op.attrs:
                attrs = dict(op.attrs)
                repeats[op.output] = attrs.pop("repeats")
                return replace(op, width=op.width // repeats[op.output], attrs=attrs)
            case "rope", [count]:
                repeats[op.output] = count
                return replace(op, width=op.width // count)
            case "attention", [1, count, same] if count == same:
                return replace(op, attrs={**op.attrs, "kv_heads": op.attrs["kv_heads"] // count})
        if any(count > 1 for count in counts):
            raise Unsupported(f"the {op.kind} op that gives {op.output} reads repeated columns")
        return op

    return tuple(map(narrowed, ops))
