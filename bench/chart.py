"""Draws the README's chart."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"prefill": "#1f6fb2", "decode": "#e08a1e"}

# For each phase: our speed over the fastest peer's, and that peer's name.
Leads = dict[str, tuple[float, str]]


def draw(rows: dict[str, Leads], title: str, path: Path) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardfit"})
    figure = Figure(figsize=(9, 1 + 0.65 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (phase, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        leads = [row[phase] for row in rows.values()]
        places = [row + shift for row in range(len(rows))]
        bars = axes.barh(places, [ratio for ratio, _ in leads], 0.38, color=colour, label=phase)
        axes.bar_label(bars, [f"{ratio:.2f}x {peer}" for ratio, peer in leads], padding=3)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(COLOURS))
    unfinished = path.with_suffix(".part")
    figure.savefig(unfinished, format="svg", metadata={"Date": None, "Creator": None})
    unfinished.rename(path)
