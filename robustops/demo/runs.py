"""The demo's three comparisons. Within one, the methods share a network, a seed and settings."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import robustops
from robustops.demo import digits
from robustops.demo.digits import Digits

# For each method, its accuracy in each column.
type Table = dict[str, dict[str, float]]

STEPS = 1000
_ANGLES, _UNSEEN_ANGLE = (0, 15, 30, 45), 60


def shortcut(training: Digits, test: Digits) -> Table:
    data, unbiased = digits.coloured(training, 0.95), [digits.coloured(test, 0.5)]
    colour_only = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(2, 2))
    methods: dict[str, tuple[nn.Module, list[nn.Module]]] = {
        "ERM": (robustops.CrossEntropyLoss(), []),
        "Group DRO": (robustops.GroupDROLoss(num_groups=4), []),
        "GGD": (robustops.GGDLoss(STEPS, start=0.5), [colour_only]),
    }
    table = {}
    for name, (criterion, biased_models) in methods.items():
        model = _network(data[0], classes=2)
        _train(name, model, criterion, data, biased_models=biased_models, weight_decay=0.004)
        result = robustops.evaluate(model, unbiased, len(digits.GROUP_NAMES))
        table[name] = {
            **dict(zip(digits.GROUP_NAMES, result.group_accuracy.tolist(), strict=True)),
            "average": result.accuracy,
            "worst group": result.worst_group_accuracy,
        }
    return table


def long_tail(training: Digits, test: Digits) -> Table:
    data = digits.long_tailed(training, imbalance=50)
    counts = data.labels.bincount()
    methods = {
        "ERM": robustops.CrossEntropyLoss(),
        "Logit adjustment": robustops.LogitAdjustedLoss(counts),
    }
    table = {}
    for name, criterion in methods.items():
        model = _network(data.images, classes=10)
        _train(name, model, criterion, data, weight_decay=0.01)
        result = robustops.evaluate(model, [tuple(test)])
        table[name] = {
            "common, 0-4": result.class_accuracy[:5].mean().item(),
            "rare, 5-9": result.class_accuracy[5:].mean().item(),
            "balanced": result.balanced_accuracy,
        }
    return table


def new_domain(training: Digits, test: Digits) -> Table:
    images, labels = digits.rotated(training, _ANGLES)
    data, validation = (images[500:], labels[500:]), [(images[:500], labels[:500])]
    tests = {
        "seen angles": digits.rotated(test, _ANGLES),
        "unseen angle": digits.rotated(test, (_UNSEEN_ANGLE,)),
    }
    table = {}
    for name in ("ERM", "SWAD"):
        model = _network(images, classes=10)
        averager = robustops.SWAD(model) if name == "SWAD" else None
        _train(
            name,
            model,
            robustops.CrossEntropyLoss(),
            data,
            validation,
            weight_decay=0.001,
            learning_rate=0.02,
            averager=averager,
        )
        table[name] = {
            column: robustops.evaluate(model, [tuple(rows)]).accuracy
            for column, rows in tests.items()
        }
    return table


def _network(images: Tensor, classes: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(images[0].numel(), 128), nn.ReLU(), nn.Linear(128, classes)
    )


def _train(
    name: str,
    model: nn.Module,
    criterion: nn.Module,
    data: Sequence[Tensor],
    validation: Sequence[tuple[Tensor, Tensor]] | None = None,
    *,
    weight_decay: float,
    learning_rate: float = 0.003,
    biased_models: Sequence[nn.Module] = (),
    averager: robustops.SWAD | None = None,
) -> None:
    print(f"Training with {name}", file=sys.stderr)
    rows = TensorDataset(*data)
    loader = DataLoader(rows, None, sampler=BatchSampler(RandomSampler(rows), 256, drop_last=True))
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, weight_decay=weight_decay)
    for biased in biased_models:
        # A biased model should find its shortcut quickly, and nothing should hold it back.
        optimizer.add_param_group({"params": biased.parameters(), "lr": 0.05, "weight_decay": 0})
    trainer = robustops.Trainer(
        model, optimizer, criterion, biased_models=biased_models, averager=averager, val_every=25
    )
    trainer.fit(loader, validation, steps=STEPS)
