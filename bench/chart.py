"""Draws each cell's speed-up over its fastest peer, one line of dots per table."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.tables import AIMED_SPEEDUP, Timing, by_table, misses_aim, ratio

_STYLES = {
    False: ("#1f6fb2", "o", "2x or more, or near the floor"),
    True: ("#d1495b", "X", "neither"),
}


def draw(timings: list[Timing], path: Path) -> None:
    """Only the tables that have both peers and a floor are drawn."""
    tables = {
        title: rows
        for title, rows in by_table(timings).items()
        if {"peer", "floor"} <= {timing.role for timing in rows[0]}
    }
    figure = Figure(figsize=(8, 1.2 + 0.42 * len(tables)), layout="constrained")
    axes = figure.subplots()
    for is_miss, (color, marker, label) in _STYLES.items():
        dots = [
            (ratio(row, "peer", "ours"), line + 0.5 * (place / len(rows) - 0.5))
            for line, rows in enumerate(tables.values())
            for place, row in enumerate(rows)
            if misses_aim(row) == is_miss
        ]
        speedups, heights = [dot[0] for dot in dots], [dot[1] for dot in dots]
        axes.scatter(speedups, heights, s=22, color=color, marker=marker, label=label, lw=0)
    axes.axvline(1, color="black", lw=0.8)
    axes.axvline(AIMED_SPEEDUP, color="grey", lw=0.8, ls="--")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed against the fastest peer; each dot is a cell")
    axes.set_yticks(range(len(tables)), list(tables))
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
