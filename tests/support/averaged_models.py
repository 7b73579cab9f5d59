"""Small models, and float64 means of their weights to compare with."""

import pytest
import torch
from torch import nn

from robustops.averaging import SWAD, WeightAverage


class SteadySWAD(SWAD):
    """Sees the same loss after every other update, and so gives the mean of them all."""

    def __init__(self, model):
        super().__init__(model, n_converge=1)

    def update(self):
        super().update()
        if self.num_updates % 2:
            self.observe(1.0)


each_averager = pytest.mark.parametrize("kind", [WeightAverage, SteadySWAD])


def small_model(dtype=torch.float32, device="cpu"):
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 5)
    return nn.Sequential(*layers).to(device, dtype)


class Merging(nn.Linear):
    """Folds a low-rank adapter into its frozen weight for evaluation, as loralib's layers do."""

    def __init__(self, size=8):
        super().__init__(size, size, bias=False)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, size)), nn.Parameter(torch.randn(size, 2))
        self.is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, input):
        output = super().forward(input)
        return output if self.is_merged else output + input @ (self.up @ self.down).T


def holding(value, *, buffer=False):
    """A module whose one tensor is `weight`."""
    module = nn.Module()
    if buffer:
        module.register_buffer("weight", value)
    else:
        module.weight = nn.Parameter(value)
    return module


@torch.no_grad()
def perturb(model):
    """Stand in for a training step, and return the new weights."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.add_(torch.rand_like(tensor))
        else:
            tensor.add_(1)
    return weights(model)


def step(model, averager):
    iterate = perturb(model)
    averager.update()
    return iterate


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def averaged(averager):
    with averager.applied() as model:
        return weights(model)


def mean_of(iterates):
    def mean(name, last):
        if not (last.is_floating_point() or last.is_complex()):
            return last
        wide = torch.promote_types(last.dtype, torch.float64)
        tensors = [iterate[name].to(last.device, wide) for iterate in iterates]
        return torch.stack(tensors).mean(0).to(last.dtype)

    return {name: mean(name, last) for name, last in iterates[-1].items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def reloaded(state, folder):
    torch.save(state, folder / "state.pt")
    return torch.load(folder / "state.pt", weights_only=True)
