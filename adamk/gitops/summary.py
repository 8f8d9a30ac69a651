"""A diff in words and tables, for the terminal and as Markdown for a pull request."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from textwrap import wrap

from adamk.artifact.manifest import is_digest
from adamk.artifact.record import SHORT_DIGEST
from adamk.gitops.diff import Diff, Pair
from adamk.view import wording
from adamk.view.wording import milliseconds, size

_MEMORY = {
    "weight_bytes": "weights",
    "active_bytes": "of them read for a token",
    "cache_bytes": "KV cache",
    "state_bytes": "recurrent state",
    "working_bytes": "working",
    "packed_bytes": "packed copies",
    "draft_bytes": "draft",
    "needed_bytes": "needed",
    "available_bytes": "on the card",
    "unpacked_bytes": "prefill's unpacked copies",
    "plugin_bytes": "a plugin's own copy",
}
_ABSENT = "-"
STALE_LOCK = "The new side's lock is stale. Deploy its file, and commit the lock with the change."


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    verbatim: bool = False
    """Whether the cells hold the operator's own text."""


def verdict(diff: Diff) -> str:
    old, new = diff.old.plan.verdict, diff.new.plan.verdict
    return f"{new}, as before" if old == new else f"{new} (was {old})"


def objections(diff: Diff) -> list[str]:
    """Why the new side would be refused, and what would pass."""
    plan = diff.new.plan
    return [*plan.reasons, *plan.advice] if plan.verdict in ("misses", "impossible") else []


def rebuild(diff: Diff) -> str:
    needs = diff.rebuild
    if not needs.artifact:
        return "Nothing: both are the same artifact."
    sizes = ", ".join(map(str, needs.kernels))
    kernels = f"{'new kernels' if len(needs.kernels) > 1 else 'a new kernel'} for batch {sizes}"
    weights = "Hosts need other weights." if needs.weights else "The weights stay."
    basis = "" if needs.certain else " This follows from the changed keys; nothing was compiled."
    return f"A new artifact, with {kernels if sizes else 'no new kernel'}. {weights}{basis}"


def tables(diff: Diff) -> list[Table]:
    """Those that show a change."""
    config = [(change.key, *map(_shortened, change.texts())) for change in diff.config]
    memory = {_MEMORY.get(name, name): pair for name, pair in diff.memory.items()}
    times = {_time_name(diff, name): pair for name, pair in diff.latency.items()}
    steps = {f"batch {batch}, context up to {context}": pair for (batch, context), pair in diff.variants.items()}
    found = [
        Table(("config", "old", "new"), config, verbatim=True),
        _figures("memory", memory, size),
        _figures("predicted time for", times, milliseconds),
        _figures("a token, predicted", steps, milliseconds),
    ]
    return [table for table in found if table.rows]


def steady(diff: Diff) -> str:
    """A sentence on what `tables` leaves out, or nothing."""
    pairs = {"memory": [*diff.memory.values()], "predicted latency": [*diff.latency.values(), *diff.variants.values()]}
    same = [name for name, figures in pairs.items() if all(old == new for old, new in figures)]
    return f"No change in {' or '.join(same)}." if same and diff.rebuild.artifact else ""


def _shortened(text: str) -> str:
    return text[: len("sha256:") + SHORT_DIGEST] if is_digest(text) else text


def _time_name(diff: Diff, key: str) -> str:
    judged = (plan.latency for plan in (diff.old.plan, diff.new.plan))
    conditions = dict.fromkeys(wording.conditions(latency, key) for latency in judged if latency)
    return f"{wording.TIMES[key]} ({'; now '.join(conditions)})"


def _figures(title: str, pairs: Mapping[str, Pair], unit: Callable[[float], str]) -> Table:
    def cells(name: str, old: float | None, new: float | None) -> tuple[str, ...]:
        change = f"{new / old - 1:+.1%}" if old and new is not None and old != new else ""
        return name, _ABSENT if old is None else unit(old), _ABSENT if new is None else unit(new), change

    changed = any(old != new for old, new in pairs.values())
    return Table((title, "old", "new", "change"), [cells(name, *pair) for name, pair in pairs.items() if changed])


def markdown(diff: Diff) -> str:
    old, new = diff.old, diff.new
    blocks = [
        f"### {_code(old.label)} &rarr; {_code(new.label)}",
        f"- **Verdict:** {verdict(diff)}\n- **To rebuild:** {rebuild(diff)}",
    ]
    if diff.rebuild.certain and diff.rebuild.artifact:
        blocks[-1] += f"\n- **Digest:** {_code(str(new.digest))} (was {_code(str(old.digest))})"
    if new.stale_lock:
        blocks[-1] += f"\n- **Lock:** {STALE_LOCK}"
    if against := objections(diff):
        blocks.append(_fenced(line for text in against for line in wrap(text, 100, break_on_hyphens=False)))
    for table in tables(diff):
        rows = [[_code(cell) for cell in row] for row in table.rows] if table.verbatim else table.rows
        rules = ["---", *["---" if table.verbatim else "---:"] * (len(table.columns) - 1)]
        blocks.append("\n".join(map(_row, (table.columns, rules, *rows))))
    return "\n\n".join(filter(None, [*blocks, steady(diff)])) + "\n"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    text = _visible(text)
    if text and text == text.strip() and not re.search(r"[`|]", text):
        return f"`{text}`"
    # Renderers differ on a bar or a backtick in a table's code span, but not on a character reference.
    return "<code>" + re.sub(r"[^\w /=,-]|_", lambda found: f"&#{ord(found[0])};", text) + "</code>"


def _fenced(lines: Iterable[str]) -> str:
    text = "\n".join(map(_visible, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _visible(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
