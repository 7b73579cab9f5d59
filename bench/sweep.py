"""Times the Triton kernels under each launch setting, and prints the best as source code.

python -m bench.sweep
"""

import itertools
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch

from robustops.kernels.interface import Keep, Rows, Total
from robustops.kernels.triton import average, steps, tiling
from robustops.ops.average_plan import NO_DITHER, Plan

# A tile's elements and warps: from 8 to 32 elements a thread.
SETTINGS = [(32 * warps * each, warps) for warps in (2, 4, 8, 16) for each in (8, 16, 32)]
# For each line of TILES, class counts that it serves, with aligned and with odd rows.
CLASSES = {
    8: (2, 7),
    128: (10, 128),
    2048: (345, 1000),
    16384: (3129, 8192),
    math.inf: (50257, 131072),
}
DTYPES = (torch.bfloat16, torch.float32)
Timer = Callable[[Callable[[], object]], float]


class Trial(NamedTuple):
    """`classes` is None for the weight average."""

    classes: int | None
    dtype: torch.dtype
    setting: tuple[int, int]


def run_trial(trial: Trial, elements: int, device: str, timer: Timer) -> float:
    if trial.classes is None:
        averages = [torch.zeros(elements, device=device)]
        values = [torch.ones(elements, dtype=trial.dtype, device=device)]
        with mock.patch.object(average, "TILE", trial.setting):
            plan = Plan(averages, values)
            return timer(lambda: plan.run(averages, values, 0.5, NO_DITHER))

    # A multiple of 16, and too many rows to split, so that any size compiles the same kernels.
    shape = (max(elements // trial.classes // 16, 32) * 16, trial.classes)
    logits = torch.randn(shape, dtype=trial.dtype, device=device)
    rows = Rows(logits, torch.randint(trial.classes, shape[:1], device=device), num_groups=1)
    step = steps.plan(rows)

    def both_passes() -> None:
        loss, saved, coefficient, _ = step.forward(rows, Total(is_mean=True), Keep.STATISTICS)
        step.backward(rows, saved, loss, coefficient)

    with mock.patch.object(tiling, "TILES", ((math.inf, *trial.setting),)):
        return timer(both_passes)


def report(seconds: dict[Trial, float]) -> Iterator[str]:
    """The setting with the lowest geometric mean time wins each line."""

    def best(counts: tuple[int | None, ...], current: tuple[float, ...]) -> tuple[str, str]:
        means = {
            setting: statistics.geometric_mean(
                seconds[Trial(count, dtype, setting)] for count in counts for dtype in DTYPES
            )
            for setting in SETTINGS
        }
        winner = min(SETTINGS, key=means.__getitem__)
        gain = means[int(current[-2]), int(current[-1])] / means[winner]
        return f"{winner[0]}, {winner[1]}", f"  # {gain:.2f}x the present setting"

    yield f"# {tiling.__name__}\nTILES = ("
    for tile in tiling.TILES:
        setting, comment = best(CLASSES[tile[0]], tile)
        yield f"    ({'math.inf' if tile[0] == math.inf else tile[0]}, {setting}),{comment}"
    setting, comment = best((None,), average.TILE)
    yield f")\n# {average.__name__}\nTILE = ({setting}){comment}"


def trials() -> list[Trial]:
    counts = [*itertools.chain(*CLASSES.values()), None]
    return list(itertools.starmap(Trial, itertools.product(counts, DTYPES, SETTINGS)))


def _compile(trial: Trial) -> None:
    run_trial(trial, 2**20, "cuda", lambda step: bool(step()))


def main() -> None:
    from triton.testing import do_bench

    # Compiling takes far longer than timing, so other processes fill Triton's cache first.
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 12)) as pool:
        pool.map(_compile, trials(), chunksize=1)

    def timer(step: Callable[[], object]) -> float:
        return do_bench(step, warmup=5, rep=25, return_mode="median") / 1000

    seconds = {trial: run_trial(trial, 2**28, "cuda", timer) for trial in trials()}
    print(f"# {torch.cuda.get_device_name()}", *report(seconds), sep="\n")


if __name__ == "__main__":
    main()
