"""Whether the artifact gives its model's logits, in each of its kernels."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from adamk.cli.host.verify.findings import show
from adamk.errors import CheckError

if TYPE_CHECKING:
    from adamk.runtime import Engine
    from adamk.verify.logits import LogitsCheck


def verify_logits(args: Namespace, engine: Engine) -> None:
    from adamk.verify.logits import check_logits

    check, weights = check_logits(engine), " on the dequantised weights" * bool(engine.graph.formats())
    text = (
        f"{check.distance:.3g} from float32 transformers{weights} over {check.steps} steps; transformers in "
        f"{engine.graph.dtype} is {check.transformers_distance:.3g} from it, which allows {check.allowed:.3g}; "
        f"a repeat {'is bit-identical' if check.repeatable else 'differs'}"
    )
    show(args, "logits", text, {"logits": _check_json(check)})
    if check.faults:
        raise CheckError(" ".join([*check.faults, "Do not serve this artifact."]))


def verify_variants(args: Namespace, engine: Engine) -> None:
    from adamk.verify.variants import check_variants

    found, faults = [], []
    for case, check in check_variants(engine):
        name = f"{f'a chain of {case.batch} rows' if case.chained else f'batch {case.batch}'}, context {case.context}"
        found.append({"batch": case.batch, "context": case.context, "chained": case.chained} | _check_json(check))
        text = (
            f"{name}: {check.distance:.3g} of the {check.allowed:.3g} allowed, with rows of up to {case.longest} "
            f"tokens; a repeat {'is bit-identical' if check.repeatable else 'differs'}"
        )
        show(args, "variant", text, {"variants": found})
        faults += [f"At {name}: {fault}" for fault in check.faults]
    if faults:
        raise CheckError("\n".join([*faults, "Do not serve this artifact."]))


def _check_json(check: LogitsCheck) -> dict[str, Any]:
    from adamk.bench.results import as_json, json_number

    return as_json(check) | {"allowed": json_number(check.allowed), "passed": not check.faults}
