"""Draws the README's chart from the first table in docs/benchmarks.md: python scripts/chart.py > docs/speed.svg"""

from itertools import takewhile
from pathlib import Path
from xml.sax.saxutils import escape

TABLE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
LEFT, SPAN, TOP, ROW, BAR = 250, 400, 64, 30, 11
SERIES = (("adamk", "Step ms", "#1f6feb"), ("PyTorch, compiled, in a CUDA graph", "PyTorch ms", "#9aa4b0"))


def rows_of(page: str) -> list[dict[str, str]]:
    lines = takewhile(lambda line: line.startswith("|"), page[page.index("| Model |") :].splitlines())
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(heading, row, strict=True)) for row in rows]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{attributes}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{BAR}" fill="{colour}"/>'


def chart(rows: list[dict[str, str]]) -> str:
    width, height = LEFT + SPAN + 50, TOP + ROW * len(rows) + 8
    title = "Decode speed as a share of the memory limit, measured on an H100"
    parts = [f"<title>{title}</title>", f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts.append(text(12, 22, title, ' font-size="15" font-weight="bold"'))
    for index, (name, column, colour) in enumerate(SERIES):
        parts += [bar(LEFT + 80 * index, 36, BAR, colour), text(LEFT + 80 * index + 16, 46, name)]
        for place, row in enumerate(rows):
            share, y = float(row["Limit ms"]) / float(row[column]), TOP + ROW * place + (BAR + 1) * index
            end = round(share * SPAN)
            parts += [bar(LEFT, y, end, colour), text(LEFT + end + 4, y + 10, f"{share:.0%}", ' font-size="11"')]
    for place, row in enumerate(rows):
        label = row["Model"] + (f", batch {row['Batch']}" if row["Batch"] != "1" else "")
        parts.append(text(LEFT - 8, TOP + ROW * place + 16, label, ' text-anchor="end"'))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([opening + ' font-size="13" fill="#1f2328">', *parts, "</svg>", ""])


if __name__ == "__main__":
    print(chart(rows_of(TABLE.read_text(encoding="utf-8"))), end="")
