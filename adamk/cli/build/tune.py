"""`adamk tune`: measures on the target card, and writes a record that builds can name."""

from __future__ import annotations

import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adamk.cli.options import Once, path, whole_number
from adamk.cli.terminal import report
from adamk.cli.terminal.output import Destination, print_json, print_note, printable, stdout
from adamk.errors import InputError, UnavailableError
from adamk.graph.sharding import require_one_card
from adamk.spec import GpuSpec
from adamk.store.writing import cannot_write, require_writable

if TYPE_CHECKING:
    from adamk.compiler import Progress
    from adamk.tune.fit import Calibration
    from adamk.tune.lab import Card, Lab
    from adamk.tune.measurements import Survey
    from adamk.tune.refine import Outcome

DEFAULT_BUDGET, LARGEST_BUDGET = 20, 500


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for deploy; the GPU defaults to this one")
    parser.add_argument("-f", "--file", type=path, action=Once, help="a deployment file; overrides apply on top")
    parser.add_argument(
        "--budget",
        type=whole_number(1, LARGEST_BUDGET),
        metavar="N",
        help=f"candidates to measure for each variant (default: {DEFAULT_BUDGET})",
    )
    parser.add_argument("--out", type=path, metavar="FILE", help="the record (default: NAME-GPU.tuning.yaml)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--no-calibrate", action="store_true", help="use the card's shipped calibration")
    mode.add_argument("--calibrate-only", action="store_true", help="write only a calibration; needs no model")
    parser.add_argument("--measurements", type=path, metavar="FILE", help="also save the calibration's raw times")
    parser.add_argument("--device", default="cuda", metavar="cuda[:N]", help="the card to measure (default: cuda)")


def execute(args: Namespace) -> None:
    _check_arguments(args)
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.tune.lab import Lab, workers

    gpu, card = _open_card(args.device, args.overrides, args.file)
    require_one_card(gpu, "adamk tune")
    with workers() as pool, ProgressDisplay() as progress:
        lab = Lab(card, pool)
        try:
            if args.calibrate_only:
                _write_calibration(args, lab, gpu, progress)
            else:
                _write_record(args, lab, gpu, progress)
        finally:
            for discard in lab.discards:
                choices = report.settings(discard.choices)
                print_note(f"Discarded at batch {discard.batch}, context {discard.context}: {discard.reason} {choices}")
            if args.json:
                print_json({"gpu": gpu.name, "discarded": [asdict(discard) for discard in lab.discards]})


def _check_arguments(args: Namespace) -> None:
    if args.device == "cpu":
        raise InputError("Tuning measures the megakernel, which needs a GPU. Leave out --device cpu.")
    if args.no_calibrate and args.measurements:
        raise InputError("--measurements saves a calibration's times, and --no-calibrate takes none. Drop one.")
    if args.calibrate_only and args.budget:
        raise InputError("--budget counts a model's candidates, and --calibrate-only measures none. Drop one.")
    if not (find_spec("scipy") and find_spec("sklearn")):
        raise UnavailableError("Tuning needs SciPy and scikit-learn. Install them: pip install scipy scikit-learn")


def _open_card(name: str, overrides: Sequence[str], file: Path | None) -> tuple[GpuSpec, Card]:
    import torch

    from adamk.config import load_gpu
    from adamk.measure.local import spec_of
    from adamk.runtime.device.host import describe, select_device
    from adamk.tune.gpu import LocalCard, check_is_target

    if not torch.cuda.is_available():
        raise UnavailableError(
            "PyTorch finds no CUDA GPU. Run `adamk tune` on the target card: builds that name its record need none."
        )
    device = select_device(name)
    gpu = load_gpu(overrides, file, spec_of(describe(device)))
    check_is_target(gpu, describe(device))
    return gpu, LocalCard(device)


def _write_calibration(args: Namespace, lab: Lab, gpu: GpuSpec, progress: Progress) -> None:
    from adamk.tune.prefill import PROBE_CONTEXT, probes
    from adamk.tune.session import calibrate_prefill

    out = args.out or Path(f"{_file_safe(gpu.name)}.calibration.yaml")
    _check_outputs(out, "median_error", args.measurements)
    calibration = _calibrate(args, lab, gpu, progress)
    Destination(out, "--out").write(calibration.text().encode())  # It is kept even if the probes below do not fit.
    calibration = replace(calibration, prefill=calibrate_prefill(lab, probes(gpu), PROBE_CONTEXT, progress))
    Destination(out, "--out").write(calibration.text().encode())
    if args.json:
        print_json({"path": str(out), "calibration": asdict(calibration)})
    else:
        stdout.print(f"Wrote {printable(str(out))}, in the format of conf/calibration/.", soft_wrap=True)


def _write_record(args: Namespace, lab: Lab, gpu: GpuSpec, progress: Progress) -> None:
    from adamk.config import load_deployment
    from adamk.config.tuning import FORMAT_KEY, tuning_text
    from adamk.tune.session import calibrate_prefill, open_subject, tune

    deployment = load_deployment(args.overrides, args.file, default_gpu=gpu, with_record=False)
    out = args.out or Path(f"{_file_safe(deployment.name)}-{_file_safe(gpu.name)}.tuning.yaml")
    _check_outputs(out, FORMAT_KEY, args.measurements)
    subject = open_subject(deployment, progress)
    prefill = calibrate_prefill(lab, [deployment], subject.target.max_context, progress)
    timings = None if args.no_calibrate else _calibrate(args, lab, gpu, progress).timings
    record, outcomes = tune(lab, subject, timings, args.budget or DEFAULT_BUDGET, progress)
    Destination(out, "--out").write(tuning_text(replace(record, prefill=prefill)).encode())

    words = ["-f", str(args.file)] if args.file else []
    words += [word for word in args.overrides if not re.match(r"[+~]*search\.record(=|$)", word)]
    try:
        load_deployment(args.overrides, args.file, with_record=False)
    except InputError:  # Tuning defaults to the card at hand, but a build must be told.
        words.append(f"gpu={'YOUR_GPU_FILE' if gpu.name == 'local' else gpu.name}")
    command = shlex.join(["adamk", "deploy", *words, f"search.record={out}"])
    if args.json:
        variants = [_evidence(outcome) for outcome in outcomes]
        print_json({"path": str(out), "budget": record.budget, "variants": variants, "command": command})
        print_json({"prefill": asdict(prefill)})
    else:
        _print_table(gpu.product, outcomes)
        stdout.print(f"\nWrote {printable(str(out))}. Commit it, and build with it anywhere:", soft_wrap=True)
        stdout.print(printable(command), soft_wrap=True)


def _calibrate(args: Namespace, lab: Lab, gpu: GpuSpec, progress: Progress) -> Calibration:
    from adamk.tune.session import calibrate

    def keep(survey: Survey) -> None:
        if args.measurements:
            Destination(args.measurements, "--measurements").write(survey.to_bytes())

    calibration = calibrate(lab, gpu, progress, keep)
    if args.json:
        print_json({"calibration": asdict(calibration)})
    return calibration


def _evidence(outcome: Outcome) -> dict[str, Any]:
    return {
        "batch": outcome.batch,
        "context": outcome.context,
        "predicted_ms": outcome.pick.predicted_ms,
        "pick_ms": outcome.pick.measured_ms,
        "best_ms": outcome.best.measured_ms,
        "measured": len(outcome.candidates),
        "choices": outcome.best.choices,
        "candidates": [asdict(candidate) for candidate in outcome.candidates],
    }


def _print_table(product: str, outcomes: Sequence[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        predicted, pick, best = outcome.pick.predicted_ms, outcome.pick.measured_ms, outcome.best.measured_ms
        if pick and best:
            cells = f"{pick:.3f}", f"{predicted / pick - 1:+.1%}", f"{best:.3f}", f"{pick / best - 1:.1%}"
        else:
            cells = "failed", "", f"{best:.3f}", ""
        rows.append(
            (str(outcome.batch), str(outcome.context), f"{predicted:.3f}", *cells, str(len(outcome.candidates)))
        )
    report.section(f"Measured on {product}; `pick` is the search's own choice")
    report.table(("batch", "context", "predicted ms", "pick ms", "error", "best ms", "pick behind", "measured"), rows)


def _check_outputs(out: Path, key: str, measurements: Path | None) -> None:
    """Before anything is measured. A file is replaced only by another of its kind, which `key` tells."""
    if measurements and out.resolve() == measurements.resolve():
        raise InputError(f"--out and --measurements are both {out}. Give each a file of its own.")
    for file, option, mark in ((out, "--out", f"\n{key}:"), (measurements, "--measurements", '\n  "measurements": [')):
        if file is None:
            continue
        try:
            if file.exists() and (not file.is_file() or (file.stat().st_size and not _holds(file, mark))):
                raise InputError(f"{file} exists, and is not an earlier result of this kind. Change {option}.")
            require_writable(file.absolute().parent)
        except OSError as error:
            raise cannot_write(file, option, error, "file") from None


def _holds(file: Path, mark: str) -> bool:
    with file.open("rb") as stream:
        return mark.encode() in b"\n" + stream.read(4096).replace(b"\0", b"")  # as UTF-16 pads ASCII


def _file_safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)[:48].strip("._-") or "_"
