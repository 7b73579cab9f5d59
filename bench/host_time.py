"""The host's share of a GPU step, on a machine without a GPU: no kernel runs.

    python -m bench.host_time [ROUNDS]

Prints one JSON record for each cell. `pytest bench/test_host_time.py` makes a table of them.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import robustops
from bench import idle_driver
from bench.losses import Cell
from bench.methods import METHODS
from bench.problems import Problem
from bench.tables import Step

SHAPE, GROUPS = (128, 2), 4
OURS, TORCH, LIGER = "robustops", "F.cross_entropy on the CPU", "Liger"
_STEPS = 200
# More than the plans that are remembered, so that no length is ever known.
_LENGTHS = range(130, 2400)


def _cell(method: str, variant: str = "") -> Cell:
    return Cell(Problem(method, SHAPE, GROUPS, variant), torch.device("cpu"))


def _our_steps() -> Iterator[tuple[str, Step]]:
    for method in METHODS:
        if method not in ("group_cross_entropy", "group_reduce"):
            yield method, _cell(method, "no_grad" if method == "pseudo_labels" else "").ours()
    cell = _cell("cross_entropy")
    logits, target, group = cell.data.leaf, cell.data.target, cell.data.group
    losses, upstream = torch.rand(SHAPE[0], requires_grad=True), torch.ones(GROUPS)

    # A further op on the groups' means would run on the CPU here, and so is left out.
    def of_groups(means: Tensor) -> None:
        means.backward(upstream)
        logits.grad = losses.grad = None

    yield (
        "group_cross_entropy",
        lambda: of_groups(robustops.group_cross_entropy(logits, target, group, GROUPS).mean),
    )
    yield "group_reduce", lambda: of_groups(robustops.group_reduce(losses, group, GROUPS).mean)

    batches = itertools.cycle(
        (torch.zeros(rows, 2, requires_grad=True), torch.zeros(rows).long()) for rows in _LENGTHS
    )

    def new_length() -> None:
        leaf, labels = next(batches)
        robustops.cross_entropy(leaf, labels).backward()
        leaf.grad = None

    for _ in _LENGTHS:
        new_length()
    yield "cross_entropy, a new length at each step", new_length
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))
    yield "WeightAverage.update, 10 tensors", robustops.WeightAverage(model).update


def _peers() -> dict[str, Step]:
    cell = _cell("cross_entropy")
    target = cell.data.target
    peers = {TORCH: cell.step(lambda logits: F.cross_entropy(logits, target))}
    if find_spec("liger_kernel"):
        from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

        own = _cell("cross_entropy")
        peers[LIGER] = own.step(lambda z: LigerCrossEntropyFunction.apply(z, target, None)[0])
    return peers


def _seconds(step: Step) -> float:
    start = time.process_time()
    for _ in range(_STEPS):
        step()
    return (time.process_time() - start) / _STEPS


def main(rounds: int = 15) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, robustops.use_backend("triton"):
        launches, peers = idle_driver.install(Path(folder)), _peers()
        for name, ours in _our_steps():
            steps, counts = {OURS: ours, **peers}, {}
            for contender, step in steps.items():
                _seconds(step)
                before = launches.value
                step()
                counts[contender] = launches.value - before
            times = [[_seconds(step) for step in steps.values()] for _ in range(rounds)]
            seconds = dict(
                zip(steps, map(statistics.median, zip(*times, strict=True)), strict=True)
            )
            print(json.dumps({"cell": name, "seconds": seconds, "launches": counts}), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
