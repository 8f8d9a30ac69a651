"""How a reference follows the choices of experts of the code that it judges.

Rounding settles a near-tie either way, and the logits then differ by far more than rounding. So a reference takes the
other side's choices, once it has made sure that they are its own or nearly tie with them.
"""

import torch
from torch import Tensor

from adamk.errors import CheckError
from adamk.graph.ops.expert_products import highest, merits

NEAR_TIE = 0.2
"""In standard deviations of the scores. A 16-bit model's hidden values are up to 3% off, so the gap between two scores
is 4% off, and this is five times that. An expert that is chosen at random lies about 1.5 below."""
_TWO_ROUNDINGS = 2**-7
"""Of bf16 scores, relative to their size."""
_KEY_STEPS = 2**-14
"""The kernel compares the first 24 bits of a float32."""


def followed(
    given: Tensor,
    x: Tensor,
    router: Tensor,
    scores: Tensor,
    layer: int,
    bias: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """`given` is `[tokens, top]`, and `scores` are x times the router. Raises CheckError unless it is a near-tie.

    `bias` is a sigmoid router's. `noise` is a gap that rounding is known to explain, for each token.
    """
    chosen, scores = given.to(scores.device, torch.long), scores.float()
    ascending = chosen.sort(-1).values
    valid = (ascending[:, 0] >= 0) & (ascending[:, -1] < len(router)) & (ascending.diff() > 0).all(-1)
    if not valid.all():
        token = int(valid.int().argmin())
        raise CheckError(
            f"In layer {layer}, token {token} went to the experts {chosen[token].tolist()}, which are not "
            f"{chosen.shape[1]} different ones of {len(router)}."
        )
    # A few scores can lie close together by chance, so they count as no closer than unrelated directions would give.
    unrelated = x.float().norm(dim=-1) * router.float().square().mean().sqrt()
    spread = torch.maximum(scores.std(-1, correction=0), unrelated)
    lowest, passed_over = scores.gather(1, chosen).amin(-1), scores.scatter(1, chosen, -torch.inf).amax(-1)
    allowed = NEAR_TIE * spread + _TWO_ROUNDINGS * lowest.abs()
    gaps, allowed = passed_over - lowest, allowed if noise is None else torch.maximum(allowed, noise)
    if bias is not None:
        # Each score may move by half of that, and what the move is worth depends on where it lies on the sigmoid.
        def gap(move: Tensor) -> Tensor:
            lowered, raised = merits(scores - move[:, None], bias), merits(scores + move[:, None], bias)
            return lowered.scatter(1, chosen, -torch.inf).amax(-1) - raised.gather(1, chosen).amin(-1)

        gaps = gap(torch.zeros_like(allowed))
        allowed = gaps - gap(allowed / 2) + _KEY_STEPS * (1 + bias.max() - bias.min())
    if (wrong := gaps > allowed).any():
        token = int(wrong.int().argmax())
        raise CheckError(
            f"In layer {layer}, token {token} went to the experts {chosen[token].tolist()}, but the reference chooses "
            f"{highest(merits(scores, bias), chosen.shape[1])[token].tolist()}. That is no near-tie: the scores are "
            f"{gaps[token]:.3g} apart, and rounding explains {allowed[token]:.3g}."
        )
    return chosen
