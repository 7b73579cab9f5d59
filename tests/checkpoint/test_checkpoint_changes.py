"""A setting that changes between two runs on one file applies, or is refused by name."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from robustops.averaging import WeightAverage
from robustops.checkpoint import CheckpointError
from robustops.losses import CrossEntropyLoss, GGDLoss, GroupDROLoss, LogitAdjustedLoss
from robustops.training import Trainer
from tests.support.problems import GROUPS, make_data, make_model, split

BATCHES = split(make_data(16), 8)


def build(path, criterion=None, options=None, schedule=None, layer=None, decay=None, **settings):
    model = make_model(layer or nn.Identity())
    groups = [{"params": model[0].parameters()}, {"params": model[-1].parameters()}]
    optimizer = torch.optim.SGD([groups[0], groups[1] | (options or {})], 0.1)
    return Trainer(
        model,
        optimizer,
        criterion or nn.CrossEntropyLoss(),
        scheduler=schedule and schedule(optimizer),
        averager=decay and WeightAverage(model, decay),
        checkpoint=path,
        device="cpu",
        progress=False,
        **settings,
    )


class Focal(nn.Module):
    def __init__(self, alpha=1.0, gamma=2.0):
        super().__init__()
        self.alpha, self.gamma = nn.Buffer(torch.tensor([1.0, 1.0, alpha])), gamma
        self.calls = nn.Buffer(torch.tensor(0))

    def forward(self, input, target):
        self.calls += 1
        losses = F.cross_entropy(input, target, self.alpha, reduction="none")
        return ((1 - (-losses).exp()) ** self.gamma * losses).mean()


class Warmup(lr_scheduler.LRScheduler):
    """Moves the weight decay too, and counts down in one of its arguments."""

    def __init__(self, optimizer, length, left=100):
        self.length, self.left = length, left
        super().__init__(optimizer)

    def get_lr(self):
        self.left -= 1
        self.optimizer.param_groups[0]["weight_decay"] = self.last_epoch / 100
        return [rate * min(1, (self.last_epoch + 1) / self.length) for rate in self.base_lrs]


def weights(n):
    return torch.tensor([1.0, 1.0, n])


def two_phases(optimizer, n):
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 50)]
    return lr_scheduler.SequentialLR(optimizer, phases, [n])


# By the name in the error, the settings of run n.
FIXED = {
    "optimizer.1.momentum 0.1, not 0.2": lambda n: {"options": {"momentum": n / 10}},
    "nesterov": lambda n: {"options": {"momentum": 0.9, "nesterov": n == 1}},
    r"milestones \[1, 9\], not \[2, 9\]": lambda n: {
        "schedule": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [n, 9])
    },
    "_milestones": lambda n: {"schedule": functools.partial(two_phases, n=n)},
    "end_step": lambda n: {
        "schedule": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 50, pct_start=n / 4)
    },
    "scheduler.length 3, not 6": lambda n: {"schedule": lambda optimizer: Warmup(optimizer, 3 * n)},
    "criterion.weight": lambda n: {"criterion": nn.CrossEntropyLoss(weights(n))},
    r"weight \[1.0, 1.0, 1.0\]": lambda n: {"criterion": CrossEntropyLoss(weights(n))},
    "base.weight": lambda n: {"criterion": GGDLoss(base=CrossEntropyLoss(weights(n)))},
    "criterion.alpha": lambda n: {"criterion": Focal(alpha=n)},
    "averager.decay": lambda n: {"decay": n / 4},
}
ADJUSTABLE = {
    "step_size 0.1, not 0.2": lambda n: {"criterion": GroupDROLoss(GROUPS, step_size=n / 10)},
    "criterion.loss": lambda n: {
        "criterion": GroupDROLoss(GROUPS, loss=nn.MultiMarginLoss(margin=n, reduction="none"))
    },
    "criterion.tau": lambda n: {"criterion": LogitAdjustedLoss([9, 3, 1], tau=n)},
    "label_smoothing": lambda n: {"criterion": nn.CrossEntropyLoss(label_smoothing=n / 10)},
    "criterion.gamma": lambda n: {"criterion": Focal(gamma=n)},
    "weight": lambda n: {"criterion": functools.partial(F.cross_entropy, weight=weights(n))},
    "max_grad_norm": lambda n: {"max_grad_norm": n / 100},
    "dropout": lambda n: {"layer": nn.Dropout(n / 10)},
    "layers": lambda n: {"layer": nn.ReLU() if n == 1 else nn.GELU()},
    "lr_lambdas": lambda n: {
        "schedule": lambda optimizer: lr_scheduler.LambdaLR(
            optimizer, (lambda step: 0.9**step) if n == 1 else (lambda step: 0.5**step)
        )
    },
}


@pytest.mark.parametrize("name", FIXED)
def test_a_setting_that_loading_would_undo_is_refused(tmp_path, name):
    path, run = tmp_path / "run.pt", FIXED[name]
    first = build(path, **run(1))
    first.fit(BATCHES, epochs=1)
    with pytest.raises(CheckpointError, match=name):
        build(path, **run(2)).fit(BATCHES, epochs=2)
    assert first.fit(BATCHES, epochs=2).epochs == 2
    assert build(path, **run(1)).fit(BATCHES, epochs=3).epochs == 3


@pytest.mark.parametrize("name", ADJUSTABLE)
def test_any_other_applies_to_the_steps_left_and_is_refused_if_there_are_none(tmp_path, name):
    def fit(n, epochs, file="run.pt"):
        trainer = build(tmp_path / file, **ADJUSTABLE[name](n))
        trainer.fit(BATCHES, epochs=epochs)
        return trainer.model[0].weight

    fit(1, epochs=1)
    second = build(tmp_path / "run.pt", **ADJUSTABLE[name](2))
    with pytest.raises(CheckpointError, match=f"its run has ended.*{name}"):
        second.fit(BATCHES, epochs=1)
    assert_close(second.model[0].weight, make_model()[0].weight, rtol=0, atol=0)
    changed = fit(2, epochs=2)
    assert not torch.equal(changed, fit(1, epochs=2, file="unchanged.pt"))
    for stage in (1, 2):  # a script of these two stages can be run again
        assert torch.equal(fit(stage, epochs=stage), changed)
