"""Whole runs through `Trainer`, against the loops that one would write by hand.

Depending on the heap's layout, glibc hands freed gradients back to the system at each step, which
slows any contender by a tenth or more. For steady CPU times set MALLOC_TRIM_THRESHOLD_=4000000000
and MALLOC_MMAP_THRESHOLD_=1000000000.
"""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn

import robustops
from bench.tables import Compare, Contenders
from robustops import SWAD, GroupDROLoss, Trainer

CLASSES, GROUPS = 10, 16
Batches = list[tuple[Tensor, Tensor, Tensor]]


def mlp(*widths: int) -> nn.Module:
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES))


# A model, the shape of a batch, and the steps in a run.
RUNS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "MLP 784-512-512, 50 steps of 224": (lambda: mlp(784, 512, 512), (224, 784), 50),
    "MLP 64-128-128, 16 steps of 16,384": (lambda: mlp(64, 128, 128), (16384, 64), 16),
    "ResNet-18, 16 steps of 16 at 32 px": (
        lambda: torchvision.models.resnet18(num_classes=CLASSES),
        (16, 3, 32, 32),
        16,
    ),
}
SHORT_STEP, *LONG_STEPS = RUNS


def build(cell: str, device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer, Batches]:
    make_model, shape, steps = RUNS[cell]
    torch.manual_seed(0)
    model = make_model().to(device)
    target, group = (torch.randint(size, shape[:1], device=device) for size in (CLASSES, GROUPS))
    batches = [(torch.randn(shape, device=device), target, group)] * steps
    # A rate this small keeps every round's numbers, and so its time, alike.
    return model, torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9), batches


def bare_loop(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Batches,
    averaged: AveragedModel | None = None,
) -> None:
    for input, target, _ in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(input), target).backward()
        optimizer.step()
        if averaged is not None:
            averaged.update_parameters(model)


COUNTS = range(1, CLASSES + 1)
# A criterion, and the trainer's options.
METHODS: dict[str, Callable[[nn.Module], tuple[Any, dict[str, Any]]]] = {
    "F.cross_entropy": lambda model: (F.cross_entropy, {}),
    "GroupDROLoss": lambda model: (GroupDROLoss(GROUPS), {}),
    "GroupDROLoss, 2 micro-batches": lambda model: (
        GroupDROLoss(GROUPS),
        {"accumulation_steps": 2},
    ),
    "GroupCVaRLoss": lambda model: (robustops.GroupCVaRLoss([1] * GROUPS), {}),
    "ImportanceWeightedLoss": lambda model: (robustops.ImportanceWeightedLoss([1] * GROUPS), {}),
    "LogitAdjustedLoss": lambda model: (robustops.LogitAdjustedLoss(COUNTS), {}),
    "PairwiseMarginLoss": lambda model: (robustops.PairwiseMarginLoss.adaptive(COUNTS), {}),
    "GGDLoss, a frozen biased model": lambda model: (
        robustops.GGDLoss(10**9),
        {"biased_models": nn.AdaptiveAvgPool1d(CLASSES)},
    ),
    "WeightAverage": lambda model: (F.cross_entropy, {"averager": robustops.WeightAverage(model)}),
    "SWAD": lambda model: (F.cross_entropy, {"averager": SWAD(model, n_converge=1)}),
}


@pytest.mark.parametrize("method", METHODS)
def test_overhead(compare: Compare, device: torch.device, method: str) -> None:
    """Against plain training in a bare loop. The trainer shows its progress bar."""
    model, optimizer, batches = build(SHORT_STEP, device)

    def through_trainer() -> None:
        criterion, options = METHODS[method](model)
        validation = batches[:1] if method == "SWAD" else None
        trainer = Trainer(model, optimizer, criterion, device=device, **options)
        trainer.fit(batches, validation, epochs=1)

    contenders: Contenders = [
        ("Trainer", "ours", through_trainer),
        ("bare loop", "floor", lambda: bare_loop(model, optimizer, batches)),
    ]
    compare(f"Trainer, {SHORT_STEP}", method, contenders)


@pytest.mark.parametrize("cell", LONG_STEPS)
def test_group_dro_with_swad(compare: Compare, device: torch.device, cell: str) -> None:
    """Each run ends with one validation batch. None re-estimates BatchNorm."""
    model, optimizer, batches = build(cell, device)
    default = AveragedModel(model)
    foreach = AveragedModel(model, multi_avg_fn=get_swa_multi_avg_fn())
    trainer = Trainer(
        model,
        optimizer,
        GroupDROLoss(GROUPS),
        averager=SWAD(model, n_converge=1, tolerance_ratio=1e9),
        batch_norm_batches=0,
        device=device,
    )

    def erm(averaged: AveragedModel) -> None:
        bare_loop(model.train(), optimizer, batches, averaged)
        with torch.no_grad():
            F.cross_entropy(model.eval()(batches[0][0]), batches[0][1]).item()

    contenders: Contenders = [
        ("Trainer, Group DRO, SWAD", "ours", lambda: trainer.fit(batches, batches[:1], epochs=1)),
        ("ERM, AveragedModel", "peer", lambda: erm(default)),
        ("ERM, AveragedModel foreach", "peer", lambda: erm(foreach)),
    ]
    compare("Group DRO with SWAD against ERM with an average", cell, contenders)
