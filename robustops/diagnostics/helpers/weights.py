"""A model's parameters as one vector, and fresh draws of them."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robustops.diagnostics.helpers.seeds import seeded
from robustops.support.backups import write

type ModelLoss = Callable[[Any], Tensor | float]
type Initialize = Callable[[Any], object]


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Join tensors of any strides and types into one detached vector of float32 or better."""
    pieces = [tensor.detach().flatten() for tensor in tensors]
    if not pieces:
        raise ValueError("the model has no parameters to work on")
    dtype = functools.reduce(torch.promote_types, (piece.dtype for piece in pieces), torch.float32)
    return torch.cat([piece.to(pieces[0].device, dtype) for piece in pieces])


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Cut a vector into pieces with the shapes and devices of `like`."""
    pieces = vector.split([tensor.numel() for tensor in like])
    return [
        piece.view(tensor.shape).to(tensor.device)
        for piece, tensor in zip(pieces, like, strict=True)
    ]


def trainable_size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def slots(model: nn.Module) -> list[tuple[str, str, nn.Parameter]]:
    """List each place that holds a parameter, once: the module's path, the name and the tensor."""
    return [
        (path, name, weight)
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def assign(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        write(tensor, value)


def length(vector: Tensor) -> float:
    # sum() adds in a cascade; norm() loses digits over millions of float32 numbers.
    return float(vector.square().sum().sqrt())


@torch.no_grad()
def loss_at(model: nn.Module, loss_fn: ModelLoss, weights: Tensor, seed: int) -> float:
    """Move the model to `weights` and return its loss, on the same random draws each time.

    The model is in train mode before and after, as `movable` lends it.
    """
    parameters = list(model.parameters())
    assign(parameters, unflatten(weights, parameters))
    with seeded(seed, "loss"):
        model.eval()
        loss = loss_fn(model)
        model.train()
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(f"loss_fn must return a scalar, but returned shape {tuple(loss.shape)}")
    if isinstance(loss, Tensor) and loss.dtype in (torch.float16, torch.bfloat16):
        raise ValueError(
            f"loss_fn returned {loss.dtype}, whose rounding hides small changes of the loss; "
            "compute it from model(inputs).float()"
        )
    return float(loss)


def redrawn(model: nn.Module, initialize: Initialize | None, seed: int, purpose: str) -> nn.Module:
    """Return a copy of an untrained model with a fresh draw of its initial weights.

    Without `initialize`, each parameter's entries are shuffled. That is a draw from whichever
    independent initialiser made them, where `reset_parameters` would give torch's default scale.
    Zeros stay in place: an embedding's padding row gets no gradient that could repair it.
    """
    fresh = copy.deepcopy(model)
    with seeded(seed, purpose), torch.no_grad():
        if initialize is not None:
            initialize(fresh)
            return fresh
        for parameter in fresh.parameters():
            order = torch.randperm(parameter.numel(), device=parameter.device)
            shuffled = parameter.flatten()[order]
            parameter[parameter != 0] = shuffled[shuffled != 0]
    return fresh
