"""Train any module in a random subspace of its parameters."""

import copy
import operator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robustops.diagnostics.fastfood import Fastfood
from robustops.diagnostics.helpers.seeds import make_generator
from robustops.diagnostics.helpers.weights import assign, slots, trainable_size, unflatten
from robustops.support.modes import acts_on_mode, modes_of, set_modes

type Projection = Literal["fastfood", "dense"]


class _Dense(nn.Module):
    matrix: Tensor

    def __init__(self, rows: int, columns: int, generator: torch.Generator) -> None:
        super().__init__()
        matrix = torch.empty(rows, columns).normal_(std=columns**-0.5, generator=generator)
        self.register_buffer("matrix", matrix)

    def forward(self, vector: Tensor) -> Tensor:
        return self.matrix @ vector


def _check_moved(name: str, module: nn.Module, inputs: object) -> None:
    if isinstance(getattr(module, name), nn.Parameter):
        raise RuntimeError(
            "a layer inside a RandomSubspace ran on its own, so with its initial weights. "
            "Call the wrapper or its merged() copy, and turn activation checkpointing off."
        )


class RandomSubspace(nn.Module):
    """A copy of `model` with the weights w0 + P x, where only x, of size `dimension`, trains.

    x (`coordinates`) starts at 0, and P is a frozen random `(D, dimension)` matrix. Its entries
    have variance 1 / dimension, so that P P^T is the identity on average and the learning rate that
    suits the model also suits the subspace.

    Args:
        model: its D trainable parameters, as they are now, are w0.
        dimension: from 1 to D.
        projection: `"fastfood"` holds P in 2D numbers, and `"dense"` holds all of it.
        seed: decides P.

    >>> wrapped = RandomSubspace(torch.nn.Linear(100, 10), 20)
    >>> wrapped(torch.ones(100)).sum().backward()
    >>> wrapped.coordinates.grad.shape
    torch.Size([20])

    Li et al., "Measuring the Intrinsic Dimension of Objective Landscapes", 2018, arXiv 1804.08838.
    """

    def __init__(
        self,
        model: nn.Module,
        dimension: int,
        *,
        projection: Projection = "fastfood",
        seed: int = 0,
    ) -> None:
        super().__init__()
        size, dimension = trainable_size(model), operator.index(dimension)
        if not 1 <= dimension <= size:
            raise ValueError(
                f"dimension must be from 1 to the model's {size} trainable parameters, "
                f"not {dimension}"
            )
        kinds = {"fastfood": Fastfood, "dense": _Dense}
        if projection not in kinds:
            raise ValueError(f"projection must be one of {list(kinds)}, not {projection!r}")
        names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        places = [(path, name, names[w]) for path, name, w in slots(model) if w in names]
        self._names = list(names.values())
        self._sources = {f"{path}.{name}".lstrip("."): source for path, name, source in places}
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.training = model.training
        self._guards = [
            self.model.get_submodule(path).register_forward_pre_hook(partial(_check_moved, name))
            for path, name, _ in places
        ]
        first = model.get_parameter(self._names[0])
        dtype = torch.promote_types(first.dtype, torch.float32)
        self.coordinates = nn.Parameter(first.new_zeros(dimension, dtype=dtype))
        self.projection = kinds[projection](size, dimension, make_generator(seed, "projection"))
        self.projection.to(first.device, dtype).train(model.training)

    def weights(self) -> dict[str, Tensor]:
        """Return w0 + P x by parameter name."""
        return self._moved(self.model)

    def _moved(self, model: nn.Module) -> dict[str, Tensor]:
        initial: list[Tensor] = [model.get_parameter(name) for name in self._names]
        with torch.autocast(self.coordinates.device.type, enabled=False):
            offsets = unflatten(self.projection(self.coordinates), initial)
        return {
            name: (start.detach() + offset).to(start.dtype)
            for name, start, offset in zip(self._names, initial, offsets, strict=True)
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, with whatever arguments it takes, at the weights w0 + P x."""
        if not torch.is_grad_enabled() and any(
            acts_on_mode(module) and not module.training for module in self.model.modules()
        ):
            # Such a layer may have merged or cached the initial weights, and read no others.
            return self.merged()(*args, **kwargs)
        # torch's own tying swaps a layer that is used twice two times, and then fails to undo it.
        weights = self.weights()
        placed = {place: weights[source] for place, source in self._sources.items()}
        return torch.func.functional_call(self.model, placed, args, kwargs, tie_weights=False)

    @torch.no_grad()
    def merged(self) -> nn.Module:
        """Return an ordinary copy of the model that holds the current weights."""
        model, guards = copy.deepcopy((self.model, self._guards))
        for guard in guards:
            guard.remove()
        parameters = [model.get_parameter(name).requires_grad_() for name in self._names]
        modes = modes_of(model)
        model.train()  # Unmerges any adapter, and drops any cache of the initial weights.
        assign(parameters, self._moved(model).values())
        set_modes(modes)
        return model
