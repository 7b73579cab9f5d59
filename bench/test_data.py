"""Evaluation, sampling and grouping at ten million rows, and the import."""

import collections
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import WeightedRandomSampler

import robustops
from bench.tables import Compare, Contenders, Timing

ROWS = 10_000_000
TABLE = "Ten million rows"


@pytest.mark.parametrize(("classes", "batch_size"), [(2, 2000), (10, 100_000)])
def test_evaluate(compare: Compare, device: torch.device, classes: int, batch_size: int) -> None:
    """The peer gathers the same sums: loss, hits and count, by class and by group."""
    groups = 16
    with device:
        batch = (
            torch.randn(batch_size, classes),
            *(torch.randint(size, (batch_size,)) for size in (classes, groups)),
        )
    batches = [batch] * (ROWS // batch_size)
    model = torch.nn.Identity()
    model.register_buffer("on_device", torch.empty(0, device=device))

    def plain() -> None:
        tallies = [torch.zeros(3, size, device=device).double() for size in (classes, groups)]
        for logits, target, group in batches:
            losses = F.cross_entropy(logits, target, reduction="none")
            rows = torch.stack([losses, logits.argmax(1) == target, torch.ones_like(losses)])
            for tally, ids in zip(tallies, (target, group), strict=True):
                tally.index_add_(1, ids, rows.double())

    contenders: Contenders = [
        ("robustops", "ours", lambda: robustops.evaluate(model, batches, groups)),
        ("PyTorch", "peer", plain),
    ]
    compare(TABLE, f"evaluate, {classes} classes, batches of {batch_size}", contenders)


@pytest.mark.parametrize("groups", [4, 100_000])
def test_sampler(compare: Compare, groups: int) -> None:
    """Building the sampler, and drawing one epoch."""
    ids = (torch.rand(ROWS) ** 3 * groups).long()

    def plain() -> WeightedRandomSampler:
        return WeightedRandomSampler(1 / ids.bincount()[ids], ROWS)

    contenders: Contenders = [
        ("robustops", "ours", lambda: collections.deque(robustops.BalancedSampler(ids), 0)),
        ("PyTorch", "peer", lambda: collections.deque(plain(), 0)),
    ]
    compare(TABLE, f"BalancedSampler, {groups} groups", contenders)


def test_make_groups(compare: Compare) -> None:
    label, place = torch.randint(10, (2, ROWS))

    def plain() -> torch.Tensor:
        (_, first), (places, second) = (x.unique(return_inverse=True) for x in (label, place))
        return (first * len(places) + second).bincount()

    contenders: Contenders = [
        ("robustops", "ours", lambda: robustops.make_groups(label, place)),
        ("PyTorch", "peer", plain),
    ]
    compare(TABLE, "make_groups, two columns", contenders)


def test_import(timings: list[Timing], tmp_path: Path) -> None:
    """With compiled bytecode, as after an install."""
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}
    code = "import time, torch; t = time.time(); import robustops; print(time.time() - t)"
    seconds = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(5)
    )
    timings.append(
        Timing("Import", "import robustops, after torch", "robustops", "ours", seconds, None)
    )
