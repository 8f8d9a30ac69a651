"""Finds the timings under which the simulator best explains a survey."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate, combinations, groupby
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray
from scipy.optimize import least_squares

from adamk.passes.search.costs import Timings
from adamk.spec import PrefillRates
from adamk.tune.lab import workers
from adamk.tune.measurements import Survey
from adamk.tune.workers import log_predictions, lower

Vector = NDArray[np.float64]

_OUTLIER = 0.03
"""An error in log time beyond this counts by its size, not by its square."""
_STRAY = 0.5
"""One beyond this counts less and less: the card was disturbed, and no timing should bend to it."""
_CONTRAST = 2.0
"""The added weight of errors between the schedules of one workload: only those can mislead the search."""
_PULL = 0.012
"""Moving a timing by a factor of e costs as much as this error in every measurement, however many there are."""
_FIRMNESS = {"launch": 3, "stream_share": 30, "scan_page": 3, "queue_share": 3, "free_queue": 5, "longest_queue": 5}
"""Multiplies the pull. Left loose, these trade against others, and mislead for other depths and larger frames."""
_REACH = 3.0
"""In log units, how far a timing may move."""
_NUDGE = 0.02
"""For derivatives. The simulator is piecewise linear, so a tiny step would see only the piece that it stands on."""
_EVALUATIONS = 16

_HEADER = """\
# Written by `adamk tune --calibrate-only`. The errors are those of the fitted model's
# times against the measured ones, as shares: their median, and the largest.
"""


@dataclass(frozen=True)
class Calibration:
    card: str
    product: str
    compute_capability: str
    sms: int
    bandwidth_gb_s: float
    read_gb_s: float
    measurements: int
    median_error: float
    worst_error: float
    timings: Mapping[str, float]
    prefill: PrefillRates | None = None

    def text(self) -> str:
        """As a file of conf/calibration/."""
        return _HEADER + yaml.safe_dump(asdict(self), sort_keys=False)


def refit(path: str | Path) -> Calibration:
    """From a file that `adamk tune --measurements` wrote. It needs no GPU."""
    survey = Survey.read(Path(path))
    with workers() as pool:
        return fit(survey, pool)


def fit(survey: Survey, pool: Executor) -> Calibration:
    """Robust least squares on log time, over the logs of the timings. One that defaults to 0 stays there."""
    defaults = asdict(Timings())
    names = [name for name, value in defaults.items() if value > 0]
    groups = [list(run) for _, run in groupby(survey.measurements, lambda each: (each.shape, each.target, each.length))]
    replays = list(pool.map(lower, groups))
    measured = np.log([each.ms for each in survey.measurements])
    weighting = _weighting([len(group) for group in groups])

    def timings_at(point: Vector) -> dict[str, float]:
        return defaults | {name: defaults[name] * float(np.exp(log)) for name, log in zip(names, point, strict=True)}

    def errors(settings: Sequence[Mapping[str, float]]) -> Vector:
        """[measurements, settings]"""
        job = partial(log_predictions, [Timings(**setting) for setting in settings])
        return np.asarray(np.vstack(list(pool.map(job, replays))) - measured[:, None], np.float64)

    def solve(start: Vector, strength: float, evaluations: int) -> Vector:
        pull = strength * len(measured) ** 0.5 * np.array([_FIRMNESS.get(name, 1) for name in names])

        def residuals(point: Vector) -> Vector:
            return np.concatenate([weighting @ errors([timings_at(point)])[:, 0], pull * point])

        def jacobian(point: Vector) -> Vector:
            table = errors([timings_at(each) for each in (point, *(point + _NUDGE * np.eye(len(point))))])
            return np.vstack([weighting @ (table[:, 1:] - table[:, :1]) / _NUDGE, np.diag(pull)])

        solution = least_squares(
            residuals,
            start,
            jacobian,
            bounds=(-_REACH, _REACH),
            loss=_loss,  # type: ignore[arg-type, unused-ignore]
            f_scale=_OUTLIER,
            ftol=5e-3,
            max_nfev=evaluations,
        )
        return np.asarray(solution.x, np.float64)

    # Above the prefetcher's pace the stream's share has little slope, and a fit that starts there can stay there.
    start, read_share = np.zeros(len(names)), survey.read_gb_s / survey.gpu.bandwidth_gb_s
    start[names.index("stream_share")] = np.log(np.clip(read_share / defaults["stream_share"], 0.5, 1))
    point, strength = solve(start, _PULL, _EVALUATIONS), _PULL
    # The pull keeps the timings from bending to what the simulator lacks. Where it lacks less, less is needed.
    for _ in range(2):
        if (misfit := float(np.median(np.abs(errors([timings_at(point)]))))) >= strength:
            break
        point, strength = solve(point, misfit, _EVALUATIONS // 4), misfit
    # Rounded here, so that every prediction is made with the figures that a file will hold.
    timings = {name: float(f"{value:.4g}") for name, value in timings_at(point).items()}
    left = np.abs(np.expm1(errors([timings])))
    median, worst = round(float(np.median(left)), 4), round(float(left.max()), 4)
    gpu = survey.gpu
    card = gpu.name, gpu.product, gpu.compute_capability, gpu.sms, gpu.bandwidth_gb_s
    return Calibration(*card, survey.read_gb_s, len(measured), median, worst, timings)


def _loss(squares: Vector) -> Vector:
    """A soft L1 that levels off, and its derivatives. The second is given as 0, so each step is plain reweighting.

    With the true one, large errors lose nearly all their curvature, and steps from a distant start overshoot.
    """
    roots, knee = np.sqrt(1 + squares), _STRAY / _OUTLIER
    loss = 2 * knee * (np.arctan(roots / knee) - np.arctan(1 / knee))
    return np.array([loss, 1 / (roots * (1 + (roots / knee) ** 2)), np.zeros_like(roots)])


def _weighting(sizes: Sequence[int]) -> Vector:
    """A row for each measurement, and for each pair in a group. A group's mean would spread one stray time to all."""
    single = np.eye(sum(sizes))
    pairs = [
        _CONTRAST / size**0.5 * (single[one] - single[other])
        for size, end in zip(sizes, accumulate(sizes), strict=True)
        for one, other in combinations(range(end - size, end), 2)
    ]
    return np.vstack([single, *pairs])
