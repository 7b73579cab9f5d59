"""Runs that can be interrupted and resumed, and what they left."""

import dataclasses
import itertools
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops.averaging import SWAD
from robustops.checkpoint import load_checkpoint
from robustops.data import BalancedSampler
from robustops.losses import GGDLoss, GroupDROLoss
from robustops.training import Trainer
from tests.support.problems import GROUPS, make_data, make_model, parameters_of, whole

DATA = make_data(40)


class Augmented(TensorDataset):
    def __getitem__(self, row):
        input, *labels = super().__getitem__(row)
        return input + 0.1 * (torch.randn(()) + random.gauss() + np.random.randn()), *labels


LOADERS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "balanced": lambda: {"sampler": BalancedSampler(DATA[2])},
    "workers": lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True},
}


class Interrupted(Exception):
    pass


def train(
    checkpoint,
    interrupt_at=None,
    *,
    loader="shuffled",
    averager=SWAD,
    wrap=lambda model: model,
    epochs=3,
    batch_size=8,
    max_lr=0.1,
    total_steps=20,
    weight_decay=0.0,
    val_rows=30,
    device="cpu",
    **options,
):
    """Three steps an epoch, the last one short, with every kind of state and of randomness."""
    model = wrap(make_model(nn.BatchNorm1d(7), nn.Dropout(0.2)))
    biased = wrap(make_model(seed=1))
    # A resumed run must owe nothing to the seed.
    seed = 1 if checkpoint.exists() else 0
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed + 2 * rank)
    optimizer = torch.optim.Adam(parameters_of(model, biased), weight_decay=weight_decay)

    steps = itertools.count(1)

    def interrupt(*_):
        if next(steps) == interrupt_at:
            raise Interrupted

    optimizer.register_step_post_hook(interrupt)
    trainer = Trainer(
        model,
        optimizer,
        GGDLoss(9, base=GroupDROLoss(GROUPS, step_size=0.5)),
        biased_models=biased,
        averager=averager and averager(model),
        scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr, total_steps),
        checkpoint=checkpoint,
        **{"accumulation_steps": 2, "checkpoint_every": 1, "val_every": 2, "log_every": 1}
        | options,
        device=device,
        progress=False,
    )
    train_loader = DataLoader(Augmented(*DATA), batch_size, **LOADERS[loader]())
    val_loader = DataLoader(TensorDataset(*make_data(val_rows, seed=1)), 16)
    history = trainer.fit(train_loader, val_loader, epochs=epochs)
    tensors = [*model.state_dict().values(), *biased.parameters()]
    return list(map(whole, tensors)), dataclasses.asdict(history)


def assert_identical(run, expected):
    assert_close(run[0], expected[0], rtol=0, atol=0)
    np.testing.assert_equal(run[1], expected[1])  # a figure that does not exist is NaN


def saved_model(path):
    model = make_model(nn.BatchNorm1d(7), nn.Dropout(0.2), seed=2)
    load_checkpoint(path, model=model)
    return list(model.state_dict().values())


def plain_trainer(path, criterion=None):
    model = make_model()
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.1), criterion or GGDLoss()
    return Trainer(model, optimizer, criterion, checkpoint=path, device="cpu", progress=False)
