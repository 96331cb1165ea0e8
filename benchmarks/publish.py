"""Put a benchmark's figures in the manual, and read them back."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
Row = dict[str, str]
"""Cells, by their columns' headings."""
Leads = Mapping[int, Mapping[str, float]]
"""By thread count and label, the fastest peer's time divided by ours."""
_AXIS = "Times as fast as the fastest peer"


def _mark(name: str, part: str) -> str:
    return f"<!-- benchmarks/{name}.py{part and f': {part}'} -->\n"


def publish(name: str, lines: Sequence[str], page: str = "performance.md", part: str = "") -> None:
    """Replace what is between the two marks with that name. A benchmark may have several parts."""
    path, mark = DOCS / page, _mark(name, part)
    before, _, after = path.read_text("utf-8").split(mark)
    path.write_text(mark.join([before, "\n".join(["", *lines, "", ""]), after]), "utf-8")


def published(name: str, part: str = "", page: str = "performance.md") -> list[str]:
    """The lines between the two marks."""
    _, text, _ = (DOCS / page).read_text("utf-8").split(_mark(name, part))
    return text.strip().splitlines()


def markdown(rows: Sequence[Row]) -> list[str]:
    """A table whose columns, after the first, hold numbers."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    first, *rest = (f"| {' | '.join(each)} |" for each in cells)
    return [first, "|---" + "|--:" * (len(headings) - 1) + "|", *rest]


def rows_of(lines: Sequence[str]) -> list[Row]:
    """Of the table among `lines`, if there is one."""
    cells = [[x.strip() for x in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    return [dict(zip(cells[0], each, strict=True)) for each in cells[2:]]


def _figure(name: str, rows: int, panels: int = 1) -> tuple[Any, Any]:
    import matplotlib.pyplot as plt

    plt.close("all")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9})
    options = {"sharex": True, "sharey": True, "squeeze": False, "layout": "constrained"}
    figure, (axes,) = plt.subplots(1, panels, figsize=(7.5, 1 + 0.27 * rows), **options)
    return figure, axes


def _bars(axes: Any, leads: Leads, rows: Mapping[str, int], counts: Sequence[int]) -> None:
    """In each label's row, a bar for each of the thread `counts` that it has a figure for."""
    height = 0.8 / len(counts)
    for i, threads in enumerate(counts):
        if ratios := leads.get(threads):
            places = [rows[label] - 0.4 + (i + 0.5) * height for label in ratios]
            label = f"{threads} thread{'s' * (threads > 1)}"
            bars = axes.barh(places, list(ratios.values()), height, label=label, color=f"C{i}")
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)


def _save(name: str, figure: Any, labels: Sequence[str]) -> None:
    legend = {}
    for axes in figure.axes:
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel=_AXIS, ylim=(len(labels) - 0.4, -0.6))
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {bars.get_label(): bars for bars in axes.containers}
    options = {"loc": "outside upper center", "ncols": len(legend), "frameon": False}
    figure.legend(legend.values(), legend.keys(), **options)
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})


def ratio_chart(name: str, leads: Leads) -> None:
    labels = list(next(iter(leads.values())))
    figure, (axes,) = _figure(name, len(labels))
    _bars(axes, leads, {label: row for row, label in enumerate(labels)}, list(leads))
    _save(name, figure, labels)


def panel_chart(name: str, panels: Mapping[str, Mapping[str, Leads]]) -> None:
    """Panels side by side, by their titles. Each has groups of labels, by their headings."""
    panels = {title: groups for title, groups in panels.items() if any(groups.values())}
    members: dict[str, dict[str, float]] = {}
    for groups in panels.values():
        for heading, leads in groups.items():
            for ratios in leads.values():
                members.setdefault(heading, {}).update(ratios)
    rows = [(heading, label) for heading, each in members.items() for label in ("", *each)]
    counts = sorted({n for groups in panels.values() for leads in groups.values() for n in leads})
    figure, all_axes = _figure(name, len(rows), len(panels))
    for axes, (title, groups) in zip(all_axes, panels.items(), strict=True):
        axes.set_title(title, fontweight="bold")
        axes.tick_params(axis="y", length=0)
        for heading, leads in groups.items():
            own = {label: row for row, (group, label) in enumerate(rows) if group == heading}
            _bars(axes, leads, own, counts)
    all_axes[0].set_yticks(range(len(rows)))
    for text, (_, label) in zip(all_axes[0].get_yticklabels(), rows, strict=True):
        text.set_fontweight("normal" if label else "bold")
    _save(name, figure, [label or heading for heading, label in rows])
