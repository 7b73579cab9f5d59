"""Train copies of a user's model, repeatably, and leave the model itself as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from robustops.averaging.model_tensors import ModelTensors
from robustops.diagnostics.helpers.seeds import seeded
from robustops.support.backups import Backup, holds
from robustops.support.modes import preserved_modes

type Train = Callable[[Any, Any], object]
"""`train(model, data)` builds its own optimiser and trains `model` in place."""


def back_up(model: nn.Module) -> Backup:
    return Backup(places=ModelTensors(model).slots.values())


@contextmanager
def borrowed(model: nn.Module, seed: int) -> Iterator[None]:
    """Run a whole diagnostic: whatever happens, the model and the random state are put back."""
    backup = back_up(model)
    try:
        with preserved_modes(model), seeded(seed, "diagnostic"):
            yield
    finally:
        backup.restore(only_changed=True)


@contextmanager
def movable(model: nn.Module, seed: int) -> Iterator[None]:
    """As `borrowed`, for a tool that writes to the weights, which it does in train mode.

    In eval mode a layer may hold an adapter merged into its weights, or a cache made from them.
    """
    with borrowed(model, seed):
        model.train()
        unmoved = back_up(model)
        try:
            yield
        finally:
            model.train()
            unmoved.restore(only_changed=True)


def start_training(model: nn.Module) -> None:
    """Beside a layer in train mode, one in eval mode is taken to be frozen on purpose."""
    if not any(module.training for module in model.modules()):
        model.train()


def fit(model: nn.Module, train: Train, data: object, seed: int) -> nn.Module:
    """Train `model` in place. Runs with one seed see the same batches and dropout masks."""
    start_training(model)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    with seeded(seed, "training"), torch.enable_grad():
        train(model, data)
    if any(weight.requires_grad and weight.isnan().any() for weight in model.parameters()):
        raise RuntimeError(
            "train(model, data) diverged and left NaN in the parameters, so any score would "
            "mislead. Lower its learning rate, or clip its gradients."
        )
    if before and all(map(holds, model.parameters(), before, strict=False)):
        raise RuntimeError(
            "train(model, data) left the parameters unchanged. It must take a step on the "
            "model that it is given, with an optimiser built from that model's parameters."
        )
    return model


def fit_copy(model: nn.Module, train: Train, data: object, seed: int) -> nn.Module:
    return fit(copy.deepcopy(model), train, data, seed)
