"""Error against capacity, where double descent shows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.data import Data, as_data
from robustops.diagnostics.helpers.display import axes, progress_bar, table, train_and_test
from robustops.diagnostics.helpers.runs import Train, fit_copy
from robustops.diagnostics.helpers.scores import Score, choose_error, measure
from robustops.diagnostics.helpers.seeds import seeded
from robustops.evaluation.scoring import RowLoss


@dataclass(frozen=True, repr=False)
class CapacitySweep:
    """The `train` and `test` error at each of the `capacities`, which ascend."""

    capacities: list[float]
    train: list[float]
    test: list[float]

    @property
    def peak(self) -> float | None:
        """The capacity whose test error stands highest above a lower one on each side, if any."""
        heights = {
            self.capacities[at]: self.test[at] - max(min(self.test[:at]), min(self.test[at + 1 :]))
            for at in range(1, len(self.test) - 1)
        }
        return max((at for at in heights if heights[at] > 0), key=heights.__getitem__, default=None)

    def __repr__(self) -> str:
        rows = zip(self.capacities, self.train, self.test, strict=True)
        peak = "has no peak" if self.peak is None else f"peaks at {self.peak}"
        return table(
            f"Capacity sweep: the test error {peak}",
            ("capacity", "train error", "test error"),
            ((str(capacity), f"{train:.4g}", f"{test:.4g}") for capacity, train, test in rows),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw both errors against the capacity, on `ax` or a new figure."""
        ax = axes(ax, "Capacity sweep", "capacity", "error")
        if self.peak is not None:
            ax.axvline(self.peak, color="grey", linestyle=":", label=f"peak at {self.peak}")
        train_and_test(ax, self.capacities, self.train, self.test)
        ax.set_xscale("log" if self.capacities[0] > 0 else "linear")
        return ax


def capacity_sweep(
    make_model: Callable[[Any], nn.Module],
    train: Train,
    train_data: Data,
    test_data: Data,
    *,
    capacities: Iterable[float],
    loss: RowLoss | None = None,
    error: Score | None = None,
    seed: int = 0,
    progress: bool = True,
) -> CapacitySweep:
    """Train `make_model(capacity)` for each capacity, and take `error(model, data)` on both sets.

    In double descent the test error falls, peaks where the model first fits the training data
    exactly, and falls again. Weight decay and early stopping flatten the peak.

    Args:
        make_model: builds an untrained model of a given capacity.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        train_data, test_data: datasets of `(input, target[, group])`, tuples of columns or loaders.
        capacities: numbers, such as widths.
        loss: the task, as in `evaluate`. The default error is its share of wrong rows, or a
            regression's loss.
        error: `error(model, data)` judges a trained model, in place of that default.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        Both errors at each capacity, and the `peak`.

    >>> import torch
    >>> def train(model, data):
    ...     torch.nn.functional.cross_entropy(model(data[:][0]), data[:][1]).backward()
    ...     torch.optim.SGD(model.parameters(), 1.0).step()
    >>> def make_model(width):
    ...     return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 4))
    >>> data = torch.eye(4), torch.arange(4)
    >>> len(capacity_sweep(make_model, train, data, data, capacities=[1, 4, 16]).test)
    3

    Belkin et al., "Reconciling Modern Machine Learning Practice and the Bias-Variance
    Trade-off", 2019, arXiv 1812.11118.
    """
    result = CapacitySweep(np.unique(list(capacities)).tolist(), [], [])
    if not result.capacities:
        raise ValueError("capacities is empty")
    error = choose_error(error, loss)
    train_data, test_data = as_data(train_data), as_data(test_data)
    for capacity in progress_bar("capacity sweep", progress, result.capacities):
        with seeded(seed, "model"):
            model = make_model(capacity)
        # A copy, since the models may share a part, such as a pretrained backbone.
        trained = fit_copy(model, train, train_data, seed)
        result.train.append(measure(error, trained, train_data, seed))
        result.test.append(measure(error, trained, test_data, seed))
    return result
