"""Times the contenders side by side under pytest-benchmark, and prints the tables of ratios."""

import math
import statistics
import time
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.chart import draw
from bench.memory import peak_bytes
from bench.tables import Compare, Contenders, Step, Timing, describe_machine, render

_TIMINGS = pytest.StashKey[list[Timing]]()
_WARM_UP_STEPS, _WARM_UP_SECONDS = 20, 0.5
_TURN_SECONDS = 0.02
# A cell with long steps gets fewer rounds, down to three.
_CELL_SECONDS = 6


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", help="the device to time on")
    parser.addoption("--rounds", type=int, default=15, help="the turns that each contender gets")
    parser.addoption("--tables", type=Path, help="a folder to write the tables to")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_TIMINGS] = []
    config.option.benchmark_quiet = True


@pytest.fixture
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def timings(request: pytest.FixtureRequest) -> list[Timing]:
    return request.config.stash[_TIMINGS]


@pytest.fixture
def compare(
    benchmark: Any, request: pytest.FixtureRequest, device: torch.device, timings: list[Timing]
) -> Compare:
    """Time a cell's contenders in turn, round after round, so that they meet the same machine."""

    def seconds_per_step(step: Step, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        # Only at the end, because a training loop also queues its steps.
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / steps

    def warm_up(step: Step) -> float:
        """Compile, let the allocator settle, and return the time of a step."""
        seconds_per_step(step, 1)
        times: list[float] = []
        while len(times) < _WARM_UP_STEPS and sum(times) < _WARM_UP_SECONDS:
            times.append(seconds_per_step(step, 1))
        return min(times)

    def run(table: str, cell: str, contenders: Contenders) -> None:
        estimates = [(step, warm_up(step)) for _, _, step in contenders]
        turns = [(step, math.ceil(_TURN_SECONDS / seconds)) for step, seconds in estimates]
        affordable = max(int(_CELL_SECONDS / sum(seconds for _, seconds in estimates)), 3)
        rounds: list[list[float]] = []

        def one_round() -> None:
            rounds.append([])
            for step, steps in turns:
                if steps > 1:  # Win the caches back from the contender before.
                    seconds_per_step(step, 1)
                rounds[-1].append(seconds_per_step(step, steps))

        benchmark.pedantic(one_round, rounds=min(request.config.getoption("--rounds"), affordable))
        for place, (name, role, step) in enumerate(contenders):
            seconds = statistics.median(times[place] for times in rounds)
            # Ours, and the contender after it.
            peak = peak_bytes(step, device) if place < 2 else None
            timings.append(Timing(table, cell, name, role, seconds, peak))

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    device = torch.device(config.getoption("--device"))
    report = f"{describe_machine(device)}\n\n{render(config.stash[_TIMINGS])}"
    terminalreporter.write_line(f"\n{report}")
    if folder := config.getoption("--tables"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{device.type}.md").write_text(report, encoding="utf-8")
        draw(config.stash[_TIMINGS], folder / f"{device.type}.png")
