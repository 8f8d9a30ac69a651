"""Settles the defaults that depend on the checkpoint, and checks that a tuning record holds for them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from math import isclose

from adamk.artifact.encoding import lasting_digest
from adamk.checkpoint import Checkpoint
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.sharding import require_one_card
from adamk.spec import Deployment, PrefillRates, Target, Tuning

_DEFAULT_CONTEXT = 2048
_MAY_BE_ZERO = frozenset({"prefetch_waste_share"})
"""As it is in the H100's shipped calibration, which `adamk tune --no-calibrate` copies."""
_REMEDY = "run `adamk tune` for this deployment, or build without the record: search.record=null."
# A driver and a datasheet differ by less than this; two cards with one chip, by more.
_BANDWIDTH_TOLERANCE = 0.03


def resolve_target(deployment: Deployment, checkpoint: Checkpoint) -> Target:
    batch, limit = deployment.batch, checkpoint.max_positions
    max_context = min(_DEFAULT_CONTEXT, limit) if batch.max_context is None else batch.max_context
    if max_context > limit:
        raise InputError(
            f"batch.max_context is {max_context}, but {deployment.model.name} has only {limit} positions. "
            f"Set batch.max_context={limit} or less."
        )
    if batch.cache_tokens is not None and batch.cache_tokens < max_context:
        raise InputError(
            f"batch.cache_tokens is {batch.cache_tokens}, which cannot hold one sequence of batch.max_context="
            f"{max_context}. Raise the one, or lower the other."
        )
    beam_pages = replace(deployment, batch=replace(batch, max_context=max_context)).beam_pages
    if beam_pages and batch.cache_tokens is not None:
        slo, page_tokens = deployment.slo, batch.page_tokens
        needed = (min(slo.prompt_tokens, max_context) // page_tokens + beam_pages) * page_tokens
        if batch.cache_tokens < needed:
            raise InputError(
                f"batch.cache_tokens is {batch.cache_tokens}, and a beam of {deployment.beam.width} over "
                f"slo.output_tokens={slo.output_tokens} takes {needed} with its prompt. Raise the one, or lower "
                "beam.width or slo.output_tokens."
            )
    record = deployment.search.record
    # Sorted, so that the order in which the operator wrote the pins cannot reach the artifact.
    pin = dict(sorted({**(record.pin if record else {}), **deployment.search.pin}.items()))
    target = Target(
        deployment.gpu,
        checkpoint.dtype,
        batch.sizes,
        max_context,
        batch.page_tokens,
        pin,
        record,
        deployment.tree_rows,
        batch.cache_tokens,
        beam_width=deployment.beam.width,
        beam_pages=beam_pages,
        packing=deployment.model.packing,
        chain_rows=deployment.chain_rows,
        chains=batch.chains,
    )
    if record:
        _check_target(record, target)
    return target


def graph_digest(graph: Graph) -> str:
    return lasting_digest(graph, always=("weights", "attrs", "formats"))


def record_digest(record: Tuning) -> str:
    return lasting_digest(record, always=("pin", *vars(PrefillRates())))


def _check_target(record: Tuning, target: Target) -> None:
    require_one_card(target.gpu, "A tuning record (search.record)")
    if differences := list(_card_differences(record, target)):
        raise InputError(
            f"search.record was tuned for another card, {record.gpu} with {'; '.join(differences)}. "
            f"Build for that card, or {_REMEDY}"
        )
    settings = [
        ("model.dtype", record.dtype, target.dtype),
        ("batch.sizes", _list(record.batch_sizes), _list(target.batch_sizes)),
        ("batch.max_context", record.max_context, target.max_context),
        ("batch.page_tokens", record.page_tokens, target.page_tokens),
    ]
    if differences := [f"{key}={tuned}, not {wanted}" for key, tuned, wanted in settings if tuned != wanted]:
        raise InputError(
            f"search.record was tuned for another workload: {'; '.join(differences)}. Set what it has, or {_REMEDY}"
        )
    for name, value in target.pin.items():
        if others := _chosen(record, name) - {value}:
            raise InputError(
                f"search.pin.{name} is {value}, but search.record has {min(others)}. Drop the pin, or {_REMEDY}"
            )


def check_graph(record: Tuning, graph: Graph, model: str) -> None:
    if (digest := graph_digest(graph)) != record.graph:
        raise InputError(
            f"search.record was tuned for another model: its graph is {record.graph[:19]}, and that of {model} is "
            f"{digest[:19]}. Choose the model and the pipeline that it was tuned with, or {_REMEDY}"
        )


def check_timings(record: Tuning) -> list[str]:
    """Gives notes. A record from an earlier release lacks the timings that came later."""
    from adamk.passes.search.costs import Timings  # a build with nothing to do imports no pass

    defaults = asdict(Timings())
    if unknown := sorted(record.timings.keys() - defaults.keys()):
        raise InputError(f"search.record has an unknown key, timings.{unknown[0]}. Upgrade adamk, or {_REMEDY}")
    if zeros := [name for name, value in record.timings.items() if not value and name not in _MAY_BE_ZERO]:
        raise InputError(f"search.record has timings.{zeros[0]}=0, which no fit gives. Restore the file, or {_REMEDY}")
    if record.timings and (later := ", ".join(f"timings.{name}" for name in defaults if name not in record.timings)):
        return [f"search.record lacks {later}, so predictions use the default. `adamk tune` fits every timing."]
    return []


def explain_refusal(record: Tuning, target: Target, error: InputError) -> InputError:
    """For a variant that the search cannot rebuild: a pin that no choice names may rule it out, or it was edited."""
    if added := [f"search.pin.{name}={value}" for name, value in target.pin.items() if name not in record.pin]:
        return InputError(f"search.record does not go with {' '.join(added)}. {error} Drop the pin, or {_REMEDY}")
    return InputError(f"search.record has a variant that cannot be built. {error} Restore the file, or {_REMEDY}")


def _card_differences(record: Tuning, target: Target) -> Iterator[str]:
    """By figures and not by name, which is the operator's to choose."""
    gpu = target.gpu
    for name in ("compute_capability", "sms", "smem_bytes", "code_path"):
        if getattr(record, name) != getattr(gpu, name):
            yield f"gpu.{name}={getattr(record, name)}, not {getattr(gpu, name)}"
    if not isclose(record.bandwidth_gb_s, gpu.bandwidth_gb_s, rel_tol=_BANDWIDTH_TOLERANCE):
        yield f"gpu.bandwidth_gb_s={record.bandwidth_gb_s:g}, not {gpu.bandwidth_gb_s:g}"


def _chosen(record: Tuning, pin: str) -> set[int]:
    """A pin such as `tile_rows` stands for that choice of every stage."""
    if pin in record.pin:
        return {record.pin[pin]}
    choices = (item for variant in record.variants for item in variant.choices.items())
    return {value for name, value in choices if pin in (name, name.rpartition(".")[2])}


def _list(sizes: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, sizes))}]"
