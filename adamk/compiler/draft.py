"""A draft model as a deployment of its own, made to suit its target. Its artifact lies inside the target's."""

from dataclasses import dataclass, replace
from math import prod

from adamk.artifact.record import WeightFile
from adamk.checkpoint import Checkpoint, open_checkpoint
from adamk.checkpoint.bundling import with_weights
from adamk.checkpoint.config import NOT_A_DRAFT
from adamk.checkpoint.heads import has_mtp, match_head, mtp_config
from adamk.compiler.target import resolve_target
from adamk.config import load_deployment, model_presets
from adamk.errors import InputError
from adamk.graph import Graph, cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.ops import Collective, Given, Norm
from adamk.spec import DRAFT_FOLDER, BatchSpec, Deployment, ModelSpec, SpeculationSpec, Target

_TOKENIZER = "tokenizer.json"
_OTHER_KIND = "adamk does not run that kind. Use an EAGLE-3 or DFlash draft, a whole smaller model, or lookup."
_PADDING_SHARE = 0.01
"""Models with one tokenizer pad their vocabularies to different sizes."""


@dataclass(frozen=True)
class Draft:
    deployment: Deployment
    checkpoint: Checkpoint
    target: Target
    settled: SpeculationSpec
    """As its target's artifact records it."""


def open_draft(deployment: Deployment, checkpoint: Checkpoint, target: Target) -> Draft | None:
    """The arguments are the target model's. Reads no weights."""
    speculation = deployment.speculation
    if not speculation.has_model:
        return None
    is_preset = speculation.draft in model_presets()
    model = ModelSpec("draft", speculation.draft)
    if is_preset:
        model = load_deployment([f"model={speculation.draft}"], default_gpu=deployment.gpu).model
    try:
        if speculation.has_checkpoint:
            own = open_checkpoint(model := replace(model, revision=speculation.revision), checkpoint)
            _require_match(own, checkpoint, target)
        else:
            model = (own := _mtp_head(checkpoint)).asked
        # Hosts have no way to name a draft's folder, so its weights always travel with the artifact.
        bundled = speculation.has_checkpoint and (deployment.bundle_weights or bool(own.folder and own.tensors))
        own = with_weights(own) if bundled else own
    except InputError as error:
        reason = str(error).replace(NOT_A_DRAFT, _OTHER_KIND)
        raise InputError(f"speculation.draft: {reason.removeprefix('model.source: ')}") from None
    # Each sequence that has a draft takes two rows of its target's step or more, and its draft begins with up to two.
    sizes = tuple(sorted({min(size, deployment.tree_rows[-1] // 2) for size in deployment.batch.sizes}))
    head = own.head
    in_blocks = deployment.tree_rows if head and head.block else ()
    built = Deployment(
        name=model.name,
        version="0",
        model=model,
        gpu=replace(deployment.gpu, count=1),
        batch=BatchSpec(in_blocks or sizes, target.max_context, target.page_tokens, cache_tokens=target.max_context),
        pipeline=deployment.pipeline,
        bundle_weights=bundled,
        speculation=SpeculationSpec() if head else SpeculationSpec("lookup", tokens=1),
    )
    name = speculation.draft if is_preset or not speculation.has_checkpoint else own.hub_id or DRAFT_FOLDER
    resolved = replace(resolve_target(built, own), chains="never")
    resolved = replace(resolved, packing=target.packing if own.dtype == "bf16" else "none")
    resolved = replace(resolved, tree_rows=in_blocks, taps=head.own_taps) if head else resolved
    return Draft(built, own, resolved, replace(speculation, draft=name, revision=own.revision))


def _mtp_head(model: Checkpoint) -> Checkpoint:
    """Like a preset without a source: the artifact's draft has no weights, as they are among the model's."""
    if model.source and model.tensors and not has_mtp(model.tensors):
        raise InputError(
            f"{model.source.label} holds no MTP head. transformers leaves it out when it saves a model. "
            "Choose another draft, or lookup."
        )
    config = mtp_config(model.architecture)
    return Checkpoint(config, model.dtype, asked=ModelSpec("mtp", architecture=config))


def account_for_mtp(draft: Draft, step: Graph, model: Checkpoint) -> None:
    """As `Checkpoint.account_for`. Other drafts have checkpoints of their own."""
    if (head := draft.checkpoint.head) and head.kind == "mtp" and model.source and model.tensors:
        match_head(head, step, model.tensors, model.source.label)


def with_lm_head(draft: Draft, graph: Graph) -> Draft:
    """For a draft head that has none of its own. `graph` is its model's, or one rank's."""
    norm, *ops = graph.epilogue
    if not norm.is_a(Norm) or any(op.is_a(Collective) for op in ops):
        cause = "is divided among the cards" if norm.is_a(Norm) else "is quantised in activation order"
        raise InputError(
            f"speculation.draft: The draft uses the model's output matrix, and cannot where that {cause}. "
            "Choose a draft that has its own, as EAGLE-3's do."
        )
    return replace(draft, checkpoint=replace(draft.checkpoint, lm_head=tuple(ops)))


def with_room_for(target: Target, draft: Draft, graph: Graph, packed_bytes: int = 0) -> Target:
    """The model's, with what its draft needs of it. `graph` and the packed copies are the draft's."""
    if graph.recurrences:
        raise InputError("A draft model cannot have recurrent layers. Choose one with attention only, or lookup.")
    token_bytes = cost.token_bytes(graph)
    if not (head := draft.checkpoint.head):
        return replace(target, draft_bytes=(cost.weight_bytes(graph) + packed_bytes, token_bytes))
    shapes = head.tensors(graph)
    # The runtime holds the layers' matrices for keys and values a second time, end to end.
    copied = (shape for name, shape in shapes.items() if ".k_proj." in name or ".v_proj." in name)
    inputs = (op.weights[0].shape for op, _ in graph.unrolled() if op.is_a(Given))
    rope_table = target.max_context, 2 * graph.cache_shape[2]
    weight_bytes = sum(map(prod, (*shapes.values(), *copied, *inputs, rope_table))) * ELEMENT_BYTES
    token_bytes += len(head.taps + head.own_taps) * graph.prologue[-1].width * ELEMENT_BYTES
    return replace(target, draft_bytes=(weight_bytes + packed_bytes, token_bytes), taps=head.taps)


def _require_match(draft: Checkpoint, model: Checkpoint, target: Target) -> None:
    if draft.max_positions < target.max_context:
        raise InputError(
            f"The draft has only {draft.max_positions} positions, and batch.max_context is {target.max_context}. "
            f"Set batch.max_context={draft.max_positions} or less, or choose another draft."
        )
    remedy = "A draft must have its model's tokenizer: choose a smaller model of the same family, or lookup."
    ours, theirs = ({}, {}) if _tokenizer_file(draft) == _tokenizer_file(model) else map(_tokens, (draft, model))
    if differing := sorted(number for number in ours.keys() & theirs.keys() if ours[number] != theirs[number]):
        number = differing[0]
        raise InputError(
            f"Token {number} is {ours[number]!r} in the draft and {theirs[number]!r} in the model. {remedy}"
        )
    if draft.head:  # Its sizes have been matched already.
        return
    own, wanted = draft.config.get("vocab_size"), model.config.get("vocab_size")
    if own and wanted and abs(own - wanted) > _PADDING_SHARE * wanted:
        raise InputError(f"The draft has a vocabulary of {own:,} tokens, and the model one of {wanted:,}. {remedy}")


def _tokenizer_file(checkpoint: Checkpoint) -> WeightFile | None:
    files = checkpoint.source
    return files.hashes([_TOKENIZER])[_TOKENIZER] if files and _TOKENIZER in files.names else None


def _tokens(checkpoint: Checkpoint) -> dict[int, str]:
    """By id, where the checkpoint has a tokenizer.json. Added tokens are left out: fine-tunes rename the spare ones."""
    if not checkpoint.source or not _tokenizer_file(checkpoint):
        return {}
    from adamk.checkpoint.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.source.download([_TOKENIZER]), checkpoint.config, checkpoint.hub_id)
    return {number: text for text, number in tokenizer.backend.get_vocab().items() if number not in tokenizer.added}
