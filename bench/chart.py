"""Draws the README's chart."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"prefill": "#1f6fb2", "decode": "#e08a1e"}


def draw(rows: dict[str, dict[str, float]], title: str, path: Path) -> None:
    """`rows` has, for each label, our speed over the peer's in prefill and in decode."""
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardfit"})
    figure = Figure(figsize=(7.5, 1 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, (phase, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        places = [row + shift for row in range(len(rows))]
        bars = axes.barh(places, [row[phase] for row in rows.values()], 0.38, color=colour)
        bars.set_label(phase)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(COLOURS))
    unfinished = path.with_suffix(".part")
    figure.savefig(unfinished, format="svg", metadata={"Date": None, "Creator": None})
    unfinished.rename(path)
