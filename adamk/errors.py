"""Every failure that is not a bug, each with its exit code. A message names the cause and what to do."""

from collections.abc import Sequence


class AdamkError(Exception):
    """Shown to the user without a traceback."""

    exit_code = 1


class InputError(AdamkError):
    """Bad or unsupported input."""

    exit_code = 2


class DoesNotFitError(AdamkError):
    """The deployment does not fit the card, or misses its SLO."""

    exit_code = 3


class CheckError(AdamkError):
    """A check failed: a digest, the host's GPU, a schedule's proof, the logits."""

    exit_code = 4


class UnavailableError(AdamkError):
    """Something needed is out of reach: weights, the model hub, a GPU."""

    exit_code = 5


def listed(obstacles: Sequence[str]) -> str:
    """For the end of a message: one clause, or several as a list."""
    if len(obstacles) == 1:
        return obstacles[0]
    return f"there are {len(obstacles)} obstacles." + "".join("\n- " + it for it in obstacles)
