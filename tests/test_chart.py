"""The README's figures are those of docs/benchmarks.md."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_chart_is_drawn_from_the_published_table():
    drawn = subprocess.run([sys.executable, ROOT / "scripts" / "chart.py"], capture_output=True, text=True, check=True)
    assert drawn.stdout == (ROOT / "docs" / "speed.svg").read_text(), "run: python scripts/chart.py > docs/speed.svg"


def test_each_headline_share_and_speed_up_is_a_published_row():
    headlines = re.findall(r" ms \| ([\d.]+%) \| ([\d.]+)", (ROOT / "README.md").read_text())
    published = re.findall(r"(?m)\| ([\d.]+%) \|.* ([\d.]+) \|$", (ROOT / "docs" / "benchmarks.md").read_text())
    assert headlines
    assert set(headlines) <= set(published)
