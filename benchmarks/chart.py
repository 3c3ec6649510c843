"""Draws canter's lead in training from a file of results."""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import SUBJECT
from benchmarks.report import UNITS, number
from benchmarks.scores import Record

BAR, INK, MUTED = "#2b6cb0", "#1a202c", "#667085"


def comparison(row: Record, unit: str) -> str:
    peer = row["fastest_peer"]
    own, other = (number(row["best"][name]["value"] / UNITS[unit]) for name in (SUBJECT, peer))
    return f"{SUBJECT} {own} {unit}, {peer} {other} {unit}"


def draw_bars(axes: Axes, rows: list[Record], unit: str) -> None:
    ratios = [row["ratio"] for row in rows]
    bars = axes.barh([row["name"] for row in rows], ratios, height=0.62, color=BAR)
    axes.bar_label(bars, fmt="{:.1f}×", padding=5, color=INK, weight="bold")
    beside = {"transform": axes.get_yaxis_transform(), "va": "center", "color": MUTED, "size": 9}
    for position, row in enumerate(rows):
        axes.text(1.01, position, comparison(row, unit), **beside)
    axes.axvline(1, color=MUTED, linewidth=1, linestyle="--", zorder=0)
    axes.set_xticks([1], ["fastest peer"], color=MUTED)
    axes.set_xlim(0, 1.12 * max(*ratios, 1))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(section: Record, rows: list[Record]) -> Figure:
    table = section["tables"][0]
    figure = Figure(figsize=(8.5, 1.2 + 0.38 * len(rows)), layout="constrained")
    axes = figure.subplots()
    draw_bars(axes, rows, table["unit"])
    title = f"canter's speed against the fastest peer: {table['mean']:.1f}× in the geometric mean"
    axes.set_title(title, loc="left", color=INK, weight="bold")
    figure.supxlabel(f"{table['title']}. {section['hardware']}.", color=MUTED, size=8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="written by python -m benchmarks train --json")
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf file")
    arguments = parser.parse_args()
    section = json.loads(arguments.results.read_text()).get("train")
    rows = [row for row in section["tables"][0]["rows"] if row["ratio"]] if section else []
    if not rows:
        parser.error(f"{arguments.results} has no training times of both canter and a peer")
    draw(section, rows).savefig(arguments.picture, dpi=150)


if __name__ == "__main__":
    main()
