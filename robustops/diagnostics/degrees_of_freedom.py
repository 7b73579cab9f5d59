"""How closely a training procedure's fit follows its targets."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from matplotlib.axes import Axes

from robustops.data.batches import predict
from robustops.diagnostics.helpers.data import Data, as_dataset, batches, targets_of, with_targets
from robustops.diagnostics.helpers.display import axes, progress_bar
from robustops.diagnostics.helpers.estimates import mean_and_error
from robustops.diagnostics.helpers.runs import Train, borrowed, fit_copy
from robustops.diagnostics.helpers.seeds import make_generator, seeded
from robustops.diagnostics.helpers.weights import trainable_size
from robustops.losses.row_functions import is_elementwise
from robustops.support.parallel import device_of

type Activation = Literal["identity", "softmax", "sigmoid"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda output: output,
    "softmax": lambda output: output.softmax(1),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True, eq=False, repr=False)
class DegreesOfFreedom:
    """The `mean` of the `estimates`, one for each perturbation, and its `standard_error`."""

    mean: float
    standard_error: float
    estimates: Tensor
    parameters: int

    def __repr__(self) -> str:
        return (
            f"Degrees of freedom: {self.mean:.1f} (standard error {self.standard_error:.1f}, "
            f"{len(self.estimates)} samples) for {self.parameters} trainable parameters"
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each estimate, and their mean with its standard error, on `ax` or a new figure."""
        title = f"Degrees of freedom ({self.parameters:,} parameters)"
        ax = axes(ax, title, "perturbation", "estimate")
        ax.plot(range(1, len(self.estimates) + 1), self.estimates, "o")
        ax.axhline(self.mean, color="grey", label=f"mean: {self.mean:.1f}")
        low, high = self.mean - self.standard_error, self.mean + self.standard_error
        ax.axhspan(low, high, color="grey", alpha=0.2, label="standard error")
        ax.locator_params("x", integer=True)
        ax.legend()
        return ax


def degrees_of_freedom(
    model: nn.Module,
    train: Train,
    data: Data,
    *,
    samples: int = 10,
    epsilon: float = 0.01,
    activation: Activation | None = None,
    seed: int = 0,
    progress: bool = True,
) -> DegreesOfFreedom:
    """Estimate the sum over targets of d fit / d target: for a linear smoother, its trace.

    Each sample retrains a copy of `model`, from one seed, on Y + eps R with R standard normal, and
    gives <R, change in fit> / eps.

    Args:
        model: holds the initial weights. Only copies of it are trained.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        data: a dataset of `(input, target[, group])`, or a tuple of such columns.
        samples: the number of perturbations.
        epsilon: eps; under `"identity"`, in standard deviations of the targets.
        activation: turns the output on the training inputs into the fit. Class indices mean
            `"softmax"`: `train` then gets `(N, C)` soft targets, whose rows still sum to 1. Integer
            0 and 1 for one logit or several labels mean `"sigmoid"`, and floating targets
            `"identity"`.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        The `(samples,)` estimates, their mean and its standard error.

    >>> def train(model, data):
    ...     model.weight.data = torch.linalg.lstsq(*data[:]).solution.T
    >>> data = torch.randn(50, 5), torch.randn(50, 1)
    >>> round(degrees_of_freedom(torch.nn.Linear(5, 1), train, data, samples=500).mean)
    5

    Gao and Jojic, "Degrees of Freedom in Deep Neural Networks", 2016, arXiv 1603.09260.
    """
    if samples < 1 or not 0 < epsilon < math.inf:
        raise ValueError(f"need samples >= 1 and a finite epsilon > 0, not {samples} and {epsilon}")
    dataset = as_dataset(data)
    with borrowed(model, seed):
        targets = targets_of(dataset)
        untrained = _outputs(copy.deepcopy(model), dataset, seed)
        activation = _choose_activation(activation, targets, untrained)
        targets = _as_real(targets, untrained, activation)
        if activation == "identity":
            epsilon *= float(targets.std(correction=0)) or 1.0

        def fitted(values: Tensor) -> Tensor:
            trained = fit_copy(model, train, with_targets(dataset, values), seed)
            output = _outputs(trained, dataset, seed).cpu().double()
            return _ACTIVATIONS[activation](output).view(targets.shape)

        bar = progress_bar("degrees of freedom", progress, range(samples))
        unperturbed = fitted(targets)
        generator = make_generator(seed, "perturbations")
        estimates = torch.zeros(samples, dtype=torch.float64)
        for sample in bar:
            noise = torch.randn(targets.shape, generator=generator, dtype=torch.float64)
            if activation == "softmax":
                noise -= noise.mean(1, keepdim=True)
            change = fitted(targets + (epsilon * noise).to(targets)) - unperturbed
            estimates[sample] = (noise * change).sum() / epsilon
    mean, error = mean_and_error(estimates)
    return DegreesOfFreedom(float(mean), float(error), estimates, trainable_size(model))


def _choose_activation(
    activation: Activation | None, targets: Tensor, output: Tensor
) -> Activation:
    if activation in _ACTIVATIONS:
        return activation
    if activation is not None:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
    if not targets.is_floating_point():
        if not is_elementwise(output, targets):
            return "softmax"
        if ((targets != 0) & (targets != 1)).any():
            raise ValueError(
                "targets with the output's shape must be 0 or 1; "
                'for a regression on integers pass activation="identity"'
            )
        is_one_hot = output.ndim > 1 and output.shape[1] > 1 and (targets.sum(1) == 1).all()
        return "softmax" if is_one_hot else "sigmoid"
    if targets.min() >= 0 and targets.max() <= 1:
        raise ValueError(
            "targets from 0 to 1 may be values or probabilities; say how the model's output "
            f"predicts them, with activation= one of {list(_ACTIVATIONS)}"
        )
    return "identity"


@torch.no_grad()
def _outputs(model: nn.Module, dataset: Any, seed: int) -> Tensor:
    model.eval()
    with seeded(seed, "outputs"):  # Augmented inputs must be the same for every fit.
        return torch.cat([predict(model, batch[0], device_of(model)) for batch in batches(dataset)])


def _as_real(targets: Tensor, output: Tensor, activation: Activation) -> Tensor:
    """Return the targets as numbers that can be perturbed, one for each output."""
    if activation == "softmax":
        num_classes = output.shape[1] if output.ndim > 1 else 1
        if num_classes == 1:
            raise ValueError('the model has one output; pass activation="sigmoid" or "identity"')
        if targets.shape != output.shape and not targets.is_floating_point():
            low, high = map(int, targets.long().aminmax())
            if low < 0 or high >= num_classes:
                raise ValueError(
                    f"targets must be classes from 0 to {num_classes - 1}, with no ignored rows, "
                    f"but range from {low} to {high}"
                )
            targets = F.one_hot(targets.long(), num_classes).movedim(-1, 1)
    if activation == "sigmoid" and ((targets < 0) | (targets > 1)).any():
        raise ValueError('under "sigmoid" the targets must lie in [0, 1], with no ignored rows')
    if targets.squeeze().shape != output.squeeze().shape:
        raise ValueError(
            f"targets of shape {tuple(targets.shape)} do not match the model's output, "
            f"{tuple(output.shape)}"
        )
    dtype = torch.promote_types(targets.dtype, output.dtype)
    return targets.to(torch.promote_types(dtype, torch.float32))
