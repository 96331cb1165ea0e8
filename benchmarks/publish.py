"""Put a benchmark's figures in the manual."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def publish(name, lines, page="performance.md"):
    """Replace what is between the two marks with that name."""
    page, mark = DOCS / page, f"<!-- benchmarks/{name}.py -->\n"
    before, _, after = page.read_text("utf-8").split(mark)
    page.write_text(mark.join([before, "\n".join(["", *lines, "", ""]), after]), "utf-8")


def ratio_chart(name, leads):
    """`leads` holds, by thread count and label, the fastest peer's time divided by ours."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9})
    labels, height = list(next(iter(leads.values()))), 0.8 / len(leads)
    figure, axes = plt.subplots(figsize=(7.5, 1 + 0.27 * len(labels)), layout="constrained")
    for i, (threads, ratios) in enumerate(leads.items()):
        rows = [row - 0.4 + (i + 0.5) * height for row in range(len(labels))]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(rows, list(ratios.values()), height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Times as fast as the fastest peer", ylim=(len(labels) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(leads), frameon=False)
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})
