"""A card whose times come from the simulator, under timings that the code being tested is not told."""

from concurrent.futures import Executor, Future
from dataclasses import asdict, replace
from math import exp
from random import Random

from adamk.config import gpu_presets
from adamk.passes.fuse import fuse
from adamk.passes.search.costs import Costs, Timings
from adamk.passes.search.simulate import Simulation
from adamk.passes.smem import solve
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import PrefillCost
from adamk.spec import PrefillRates, Target
from adamk.tune.measurements import Shape
from adamk.tune.prefill import TimedPass, spans_up_to
from adamk.tune.workers import Space

H100 = gpu_presets()["h100"]
SMALL = Shape(1024, 3072, 16, 4, 64, 16, 32000)
HIDDEN_RATES = PrefillRates(op_us=3, tensor_share=0.4, attention_share=0.3, stream_share=0.7, cudnn_share=0.5)


def passes_of(work, context, rates=HIDDEN_RATES):
    true = PrefillCost(work, rates, min(context, 4096))
    served = TimedPass(work, (0, 16), true.first_token_ms(16), served=True)
    return [served, *(TimedPass(work, span, true.pass_ms([span])) for span in spans_up_to(context))]


def hidden_timings(seed=0):
    """Every timing some tens of percent from its default, and a stream that is 20% slower."""
    random = Random(seed)
    moved = {name: value * exp(random.gauss(0.4, 0.3)) for name, value in asdict(Timings()).items()}
    return replace(Timings(**moved), stream_share=0.8 * Timings().stream_share)


def no_kernel(trial):
    return None


class SyntheticCard:
    """`quirk` gives a factor on a schedule's time, which no timings can explain. It may raise instead."""

    compiler = staticmethod(no_kernel)

    def __init__(self, timings=None, noise=0.002, quirk=lambda choices: 1):
        self.timings, self.noise, self.quirk = timings or Timings(), noise, quirk
        self.seen, self._random = [], Random(0)

    def true_ms(self, schedule, gpu, length):
        simulation = Simulation(schedule, length, gpu.code_path == "bulk")
        return simulation.predict_ms(Costs(gpu, self.timings)) * self.quirk(schedule.choices)

    def measure(self, trial, kernel, length):
        self.seen.append(trial.schedule)
        return self.true_ms(trial.schedule, trial.target.gpu, length) * exp(self._random.gauss(0, self.noise))

    def time_prefill(self, deployment, context):
        work = PrefillWork(SMALL.graph(), deployment.gpu)
        return passes_of(work, context)

    def read_gb_s(self):
        return 3000.0


class Inline(Executor):
    """Runs each job as it is submitted."""

    def submit(self, function, /, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def space_of(shape=SMALL, batch=1, context=200, timings=None, gpu=H100, **pin):
    target = Target(gpu, shape.dtype, (batch,), context, pin=pin)
    return Space(solve(fuse(shape.graph()), target), target, Costs(gpu, timings or Timings()), 2)
