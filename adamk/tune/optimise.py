"""Bayesian optimisation over a finite set of candidates: which to measure next.

The Gaussian process models the simulator's error, log(measured / predicted), and not the time itself. So it starts
with all that the simulator knows, which a few measurements could never teach it.
"""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Kernel

Array = NDArray[np.float64]

# Prior deviations of the error, in log time.
_OFFSET = 0.3
"""Shared by all candidates."""
_CHANGE, _CHANGE_RANGE = 0.015, (0.012, 0.05)
"""For one step of one choice. It is fitted within this range."""
_INTERPLAY = 0.005
"""Between choices."""
_NOISE = 0.003

_MARGIN = 0.01
"""Only what a candidate may gain beyond this share counts, or the last rounds would polish a tie."""

_STAGE_WEIGHT = 0.5
"""One stage's choice moves only that stage's share of the time."""
_SLOPE = 0.3
"""The share by which all predicted differences may be off together."""
_DOUBT, _LARGEST_DOUBT = 0.8, 0.08
"""The share by which one may be off alone, and a bound on that. Without it, the budget would go to near ties."""


def suggest(
    choices: Sequence[Mapping[str, int]], predicted_ms: Sequence[float], tried: Mapping[int, float | None], count: int
) -> list[int]:
    """Up to `count` untried candidates, by index. The first candidate is the search's pick, and is always tried first.

    `tried` has the measured times, and None for a candidate that failed.
    """
    prior = np.log(predicted_ms)
    features = _features(choices, prior)
    errors = {index: np.log(ms) - prior[index] for index, ms in tried.items() if ms is not None}
    picks = [] if 0 in tried else [0]
    errors = errors or {0: 0.0}
    kernel = _process(_prior_kernel(), features, errors, adapt=len(errors) > 1).kernel_
    parts = _parts_of_the_leader(choices, prior, tried)[: count // 2]
    while len(picks) < min(count, len(choices) - len(tried)):
        error, deviation = _process(kernel, features, errors, adapt=False).predict(features, return_std=True)
        mean = prior + error
        gain = _expected_improvement(mean[list(errors)].min() - _MARGIN - mean, np.maximum(deviation, 1e-9))
        gain[[*tried, *picks]] = -np.inf
        picks.append(parts.pop(0) if parts else int(gain.argmax()))
        # Taking its mean as measured steers the rest of the round elsewhere.
        errors[picks[-1]] = error[picks[-1]]
    return picks


def _parts_of_the_leader(
    choices: Sequence[Mapping[str, int]], prior: Array, tried: Mapping[int, float | None]
) -> list[int]:
    """Where several changes together beat the pick, one may be the cause and the rest a cost: these try each alone."""
    times = {index: ms for index, ms in tried.items() if ms is not None}
    leader = min(times, key=times.__getitem__, default=0)
    # A leader that only ties is a surprise too, if it was predicted to lose.
    if 0 not in times or times[leader] > (1 - _MARGIN) * times[0] * np.exp(max(prior[leader] - prior[0], 0)):
        return []
    changes = [{item for item in each.items() if item not in choices[0].items()} for each in choices]
    nearest_first = sorted(range(len(choices)), key=lambda index: (len(changes[index]), prior[index]))
    whole_kernel = (change for change in changes[leader] if "." not in change[0])
    parts = {next(index for index in nearest_first if change in changes[index]) for change in whole_kernel}
    # Those that the simulator least expects to gain are the likeliest to explain its surprise.
    untried = (index for index in parts - tried.keys() if prior[index] < prior[leader])
    return sorted(untried, key=lambda index: (-prior[index], index))


def _expected_improvement(lead: Array, deviation: Array) -> Array:
    return lead * norm.cdf(lead / deviation) + deviation * norm.pdf(lead / deviation)


def _prior_kernel() -> Kernel:
    additive = ConstantKernel(_CHANGE**2, [bound**2 for bound in _CHANGE_RANGE]) * DotProduct(0, "fixed")
    return ConstantKernel(_OFFSET**2, "fixed") + additive + ConstantKernel(_INTERPLAY**2, "fixed") * RBF(1, "fixed")


def _process(kernel: Kernel, features: Array, errors: Mapping[int, float], adapt: bool) -> GaussianProcessRegressor:
    process = GaussianProcessRegressor(kernel, alpha=_NOISE**2, optimizer="fmin_l_bfgs_b" if adapt else None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it warns on reaching an end of the range
        return process.fit(features[list(errors)], list(errors.values()))


def _features(choices: Sequence[Mapping[str, int]], prior: Array) -> Array:
    """A column for each step between two values of a choice, so that near values share most of their error."""
    columns = [np.zeros(len(prior))]
    for name in sorted({name for each in choices for name in each}):
        values = np.array([each.get(name, 0) for each in choices])
        steps = np.unique(values)[1:]
        # Having many values does not make a choice matter more.
        weight = (_STAGE_WEIGHT if "." in name else 1) * min(1, (3 / max(len(steps), 1)) ** 0.5)
        columns += [weight * (values >= step) for step in steps]
    table = np.column_stack(columns)
    changes, gaps = table - table[0], (prior - prior[0])[:, None]
    directions = changes / np.maximum(np.linalg.norm(changes, axis=1, keepdims=True), 1e-9)
    doubts = np.minimum(_DOUBT * np.abs(gaps), _LARGEST_DOUBT)
    return np.hstack([changes, directions * doubts / _CHANGE, gaps * _SLOPE / _CHANGE])
