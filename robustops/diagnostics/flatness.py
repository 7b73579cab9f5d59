"""How fast the loss rises around a model's weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.display import axes, plain, progress_bar, table
from robustops.diagnostics.helpers.estimates import mean_and_error
from robustops.diagnostics.helpers.runs import movable
from robustops.diagnostics.helpers.seeds import make_generator
from robustops.diagnostics.helpers.weights import ModelLoss, flatten, length, loss_at


@dataclass(frozen=True, eq=False, repr=False)
class Flatness:
    """The `mean` rise above `loss` at each of the `radii`, with its `standard_error`."""

    loss: float
    radii: Tensor
    mean: Tensor
    standard_error: Tensor

    def __repr__(self) -> str:
        rows = zip(self.radii, self.mean, self.standard_error, strict=True)
        return table(
            f"Flatness around a loss of {self.loss:.4g}",
            ("radius", "mean rise", "standard error"),
            ((f"{radius:g}", f"{rise:.4g}", f"{error:.2g}") for radius, rise, error in rows),
        )

    def plot(self, ax: Axes | None = None, label: str | None = None) -> Axes:
        """Draw the rise against the radius. Give one `ax` and a `label` each to compare models."""
        ax = axes(ax, "Flatness", "radius", "mean rise in loss")
        curve = ax.errorbar(self.radii, self.mean, self.standard_error, marker="o", capsize=3)
        if label is not None:
            curve.set_label(plain(label))
            ax.legend()
        return ax


def flatness(
    model: nn.Module,
    loss_fn: ModelLoss,
    radii: Iterable[float],
    *,
    samples: int = 100,
    seed: int = 0,
    progress: bool = True,
) -> Flatness:
    """For each radius r, estimate the mean of loss(w + r d) - loss(w) over unit vectors d.

    At the minimum of a quadratic with Hessian H and D parameters this is r^2 tr(H) / 2D.
    The directions come in opposite pairs, which cancels the gradient's term and most of the noise
    with it. All radii, and all models of one size measured with one seed, share the directions.

    Args:
        model: holds the weights w.
        loss_fn: `loss_fn(model)` returns a scalar. It runs in eval mode, without gradients.
        radii: R distances from w.
        samples: the number of directions.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        The `(R,)` mean rises and their standard errors.

    >>> model = torch.nn.Linear(4, 1, bias=False)
    >>> flatness(model, lambda m: m.weight.square().sum(), [1, 2]).mean.round(decimals=3).tolist()
    [1.0, 4.0]

    Cha et al., "SWAD: Domain Generalization by Seeking Flat Minima", 2021, arXiv 2102.08604.
    """
    distances = [float(radius) for radius in radii]
    if not distances or not all(0 <= radius < math.inf for radius in distances):
        raise ValueError(f"radii must be one or more finite numbers >= 0, not {distances}")
    if samples < 1:
        raise ValueError(f"samples must be at least 1, not {samples}")
    rises = torch.zeros(math.ceil(samples / 2), len(distances), dtype=torch.float64)
    with movable(model, seed):
        centre = flatten(model.parameters())
        generator = make_generator(seed, "directions", centre.device)
        loss = loss_at(model, loss_fn, centre, seed)
        for pair in progress_bar("flatness", progress, range(len(rises))):
            direction = torch.empty_like(centre).normal_(generator=generator)
            direction /= length(direction)
            for column, radius in enumerate(distances):
                for step in (radius, -radius):
                    moved = centre.add(direction, alpha=step)
                    rises[pair, column] += (loss_at(model, loss_fn, moved, seed) - loss) / 2
                if pair == 0:
                    _check_precision(flatten(model.parameters()) - centre, -radius * direction)
    return Flatness(loss, torch.tensor(distances, dtype=torch.float64), *mean_and_error(rises))


def _check_precision(step: Tensor, wanted: Tensor) -> None:
    # Rounding is a second random step: a tenth of the radius adds 1% to a quadratic's rise.
    if length(step - wanted) > 0.1 * length(wanted):
        raise ValueError(
            f"a step of radius {length(wanted):.3g} is lost in the rounding of the model's "
            "weights; use a larger radius, or measure model.float() or model.double()"
        )
