"""Turns timings into Markdown tables of ratios."""

import statistics
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import cpuinfo
import torch

# Each cell has one "ours". It is compared with the fastest "peer", with the highest "floor", and
# with the "base" that is a tenth of its size. A "context" column is only shown.
Role = Literal["ours", "peer", "floor", "base", "context"]
Step = Callable[[], object]
Contenders = list[tuple[str, Role, Step]]
Compare = Callable[[str, str, Contenders], None]

AIMED_SPEEDUP, NEAR_FLOOR = 2, 1.25
_RATIOS: dict[str, tuple[Role, Role]] = {
    "Peer / ours": ("peer", "ours"),
    "Ours / floor": ("ours", "floor"),
    "Growth": ("ours", "base"),
}


class Timing(NamedTuple):
    table: str
    cell: str
    contender: str
    role: Role
    seconds: float
    peak_bytes: int | None


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        name = cpuinfo.get_cpu_info()["brand_raw"]
        hardware = f"{name}, {torch.get_num_threads()} threads, {capability}"
    return f"{hardware}, torch {torch.__version__}. Median times in microseconds."


def by_table(timings: list[Timing]) -> dict[str, list[list[Timing]]]:
    """Each table's rows, where a row is the timings of one cell."""
    tables: dict[str, dict[str, list[Timing]]] = {}
    for timing in timings:
        tables.setdefault(timing.table, {}).setdefault(timing.cell, []).append(timing)
    return {title: list(cells.values()) for title, cells in tables.items()}


def ratio(row: list[Timing], above: Role, below: Role) -> float | None:
    top, bottom = (
        (max if role == "floor" else min)(
            (timing.seconds for timing in row if timing.role == role), default=None
        )
        for role in (above, below)
    )
    return top / bottom if top and bottom else None


def misses_aim(row: list[Timing]) -> bool:
    speedup, over_floor = ratio(row, "peer", "ours"), ratio(row, "ours", "floor")
    return (speedup or AIMED_SPEEDUP) < AIMED_SPEEDUP and (over_floor or 0) > NEAR_FLOOR


def render(timings: list[Timing]) -> str:
    return "\n".join(_render_table(title, rows) for title, rows in by_table(timings).items())


def _render_table(title: str, rows: list[list[Timing]]) -> str:
    entries = [_entries(row) for row in rows]
    contenders = dict.fromkeys(timing.contender for row in rows for timing in row)
    header = list({"Cell": None} | contenders | {name: None for row in entries for name in row})
    lines = [f"### {title}", "", _line(header), _line(["---"] + ["--:"] * (len(header) - 1))]
    lines += [_line(row.get(name, "") for name in header) for row in entries]
    if speedups := [speedup for row in rows if (speedup := ratio(row, "peer", "ours"))]:
        mean = statistics.geometric_mean(speedups)
        lines += ["", f"Geometric mean {mean:.2f}x the fastest peer, lowest {min(speedups):.2f}x."]
    return "\n".join(lines) + "\n"


def _entries(row: list[Timing]) -> dict[str, str]:
    entries = {"Cell": row[0].cell} | {t.contender: _microseconds(t.seconds) for t in row}
    for name, roles in _RATIOS.items():
        if value := ratio(row, *roles):
            entries[name] = f"{value:.2f}"
    if misses_aim(row):
        entries["Peer / ours"] = f"**{entries['Peer / ours']}**"
    for timing in row:
        if timing.peak_bytes is not None:
            entries[f"MB, {timing.contender}"] = f"{timing.peak_bytes / 1e6:,.0f}"
    return entries


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
