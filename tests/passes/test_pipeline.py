import sys
from dataclasses import dataclass
from types import ModuleType

import pytest

from adamk.errors import InputError
from adamk.passes.pipeline import load_passes, outside_versions, run_pass


class Printable:
    def summary(self):
        return ""

    def files(self):
        return {}


Source, Tree, Study, Code, Box = (type(name, (Printable,), {}) for name in ("Source", "Tree", "Study", "Code", "Box"))


def simple(name, needs, gives):
    return type(name, (), {"name": name, "needs": needs, "gives": gives, "run": lambda self, *values: Tree()})


@dataclass(frozen=True)
class Scale:
    factor: float
    label: "str" = ""

    name = "scale"
    needs = (Tree,)
    gives = Tree

    def __post_init__(self):
        if self.factor < 0:
            raise ValueError("factor cannot be negative")

    def run(self, tree):
        return tree


@pytest.fixture(autouse=True)
def _module(monkeypatch):
    module = ModuleType("acme")
    vars(module).update(
        Scale=Scale,
        parse=simple("parse", (Source,), Tree),
        study=simple("study", (Tree,), Study),
        rewrite=simple("rewrite", (Tree,), Tree),
        guided=simple("guided", (Tree, Study), Tree),
        report=simple("report", (Tree, Study), Box),
        emit=simple("emit", (Tree,), Code),
        pack=simple("pack", (Tree, Code), Box),
        escape=simple("../x", (), Tree),
        untupled=simple("untupled", Tree, Tree),
        plain=simple("plain", (), int),
    )
    monkeypatch.setitem(sys.modules, "acme", module)


def load(names):
    return load_passes([{"_target_": f"acme.{name}"} for name in names.split()], [Source], [Box])


@pytest.mark.parametrize(
    "names",
    [
        "parse emit pack",
        "parse rewrite rewrite emit pack",
        "parse emit rewrite emit pack",
        "parse study guided report",
    ],
)
def test_a_sound_order_loads(names):
    assert [step.name for step in load(names)] == names.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("emit parse pack", "emit needs Tree, which no earlier pass gives. Move it after parse"),
        ("parse pack", "pack needs Code, which no earlier pass gives. Add a pass"),
        ("parse emit", "the build needs Box"),
        ("", "the build needs Box"),
        ("parse emit rewrite pack", "pack needs Code, which was made before rewrite rewrote Tree"),
        ("parse emit pack rewrite", "the build needs Box, which was made before rewrite rewrote Tree"),
    ],
)
def test_an_order_that_cannot_work_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        load(names)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"factor": 1}, "needs a _target_"),
        ({"_target_": "Scale"}, "needs a _target_"),
        ({"_target_": ".acme.Scale"}, "needs a _target_"),
        ({"_target_": "acme_missing.Scale"}, "cannot import acme_missing.Scale"),
        ({"_target_": "acme.Scael"}, "acme has no Scael. Did you mean Scale"),
        ({"_target_": "os.getcwd"}, "not a class"),
        ({"_target_": "fractions.Fraction"}, "it has no name, needs, gives, run"),
        ({"_target_": "acme.escape"}, "its name must be a word"),
        ({"_target_": "acme.untupled"}, "tuple of classes"),
        ({"_target_": "acme.plain"}, r"summary\(\) and files\(\)"),
        ({"_target_": "acme.Scale"}, "missing a required argument: 'factor'"),
        ({"_target_": "acme.Scale", "factr": 1}, r"no option 'factr' \(options: factor, label\)"),
        ({"_target_": "acme.Scale", "factor": "big"}, "factor must be of type float, not 'big'"),
        ({"_target_": "acme.Scale", "factor": True}, "factor must be of type float"),
        ({"_target_": "acme.Scale", "factor": 1, "label": 1.1}, "label must be of type str"),
        ({"_target_": "acme.Scale", "factor": -1}, "bad options for acme.Scale: factor cannot be negative"),
    ],
)
def test_a_bad_entry_is_named(entry, message):
    with pytest.raises(InputError, match=message):
        load_passes([entry], [Tree], [])


def test_options_reach_the_pass():
    assert load_passes([{"_target_": "acme.Scale", "factor": 2, "label": "x"}], [Tree], []) == [Scale(2.0, "x")]


def test_a_pass_must_return_what_it_declares():
    _, emit, _ = load("parse emit pack")
    with pytest.raises(InputError, match=r"emit declares that it gives Code, but its run\(\) returned Tree"):
        run_pass(emit, {Tree: Tree()})


def test_outside_passes_are_versioned_by_their_distribution(tmp_path, monkeypatch):
    info = tmp_path / "acme_passes-1.10.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme-passes\nVersion: 1.10\n")
    (info / "top_level.txt").write_text("acme\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    pipeline = [{"_target_": target} for target in ("adamk.passes.package.Package", "acme.Scale", "loose.Pass")]
    assert outside_versions(pipeline) == {"acme.Scale": "1.10", "loose.Pass": None}
