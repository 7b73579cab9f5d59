"""Small trainers, and batches to train them on."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustops import GGDLoss, GroupDROLoss, Trainer, WeightAverage
from tests.support.problems import GROUPS, make_data, make_model, parameters_of, split

BATCHES = split(make_data(64), 16)
VALIDATION = split(make_data(90, seed=1), 32)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def build(model=None, criterion=F.cross_entropy, lr=0.1, **options):
    model = model or make_model()
    parameters = parameters_of(model, *options.get("biased_models", ()))
    options = {"progress": False, "device": "cpu"} | options
    return Trainer(model, torch.optim.SGD(parameters, lr), criterion, **options)


def weights_of(trainer):
    return nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def spoilt(batch, value=math.nan):
    input = batch[0].clone()
    input[3, 1] = value
    return input, *batch[1:]


class Centring(nn.Module):
    """Rebinds its running mean, and holds a mask that is infinite on purpose."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, input):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * input.detach().mean(0)
        return input - self.mean


def stateful_trainer(**options):
    model, biased = make_model(nn.BatchNorm1d(7), Centring()), make_model(nn.BatchNorm1d(7), seed=1)
    optimizer = torch.optim.Adam(parameters_of(model, biased), 0.05)
    trainer = Trainer(
        model,
        optimizer,
        GGDLoss(20, base=GroupDROLoss(GROUPS, step_size=0.5)),
        biased_models=biased,
        averager=WeightAverage(model),
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        progress=False,
        **{"device": "cpu", "batch_norm_batches": 0} | options,
    )
    trainer.scaler = torch.GradScaler(trainer.device.type, 16, enabled=trainer.scaler.is_enabled())
    return trainer


def state_of(trainer):
    modules = [*trainer.models, trainer.criterion]
    return [
        [module.state_dict() for module in modules],
        trainer.optimizer.state_dict()["state"],
        trainer.scheduler.get_last_lr(),
        trainer.scaler.state_dict(),
        trainer.averager.num_updates,
    ]
