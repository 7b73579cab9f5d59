"""The search for the smallest random subspace in which a model learns its task."""

import math
from dataclasses import dataclass

from torch import nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.data import Data, as_data
from robustops.diagnostics.display import axes, progress_bar, table
from robustops.diagnostics.runs import Train, borrowed, fit, fit_copy
from robustops.diagnostics.scores import Score, choose_score, measure
from robustops.diagnostics.subspace import Projection, RandomSubspace, trainable_size
from robustops.evaluation.scoring import RowLoss


@dataclass(frozen=True, repr=False)
class IntrinsicDimension:
    """`dimension` is the least one tried whose score reached `threshold`, or None if none did."""

    dimension: int | None
    threshold: float
    baseline: float
    parameters: int
    scores: dict[int, float]

    def __repr__(self) -> str:
        found = self.dimension or f"above {max(self.scores)}"
        return table(
            f"Intrinsic dimension: {found} of {self.parameters} parameters, "
            f"for a score of {self.threshold:.4f} (baseline {self.baseline:.4f})",
            ("dimension", "score"),
            ((str(dimension), f"{score:.4f}") for dimension, score in self.scores.items()),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the score against the dimension."""
        ax = axes(ax, "Intrinsic dimension", "subspace dimension", "test score")
        ax.plot(list(self.scores), list(self.scores.values()), "o-", markersize=4)
        ax.axhline(self.baseline, color="grey", label="baseline")
        ax.axhline(self.threshold, color="grey", linestyle="--", label="threshold")
        if self.dimension is not None:
            ax.axvline(self.dimension, color="C1", linestyle=":", label=f"d = {self.dimension}")
        ax.legend()
        return ax


def intrinsic_dimension(
    model: nn.Module,
    train: Train,
    train_data: Data,
    test_data: Data,
    *,
    fraction: float = 0.9,
    baseline: float | None = None,
    start: int = 100,
    limit: int | None = None,
    tolerance: float = 0.1,
    projection: Projection = "fastfood",
    loss: RowLoss | None = None,
    score: Score | None = None,
    seed: int = 0,
    progress: bool = True,
) -> IntrinsicDimension:
    """Find d90: the least d at which a `RandomSubspace` reaches `fraction` of the `baseline`.

    The baseline is the score of `model` trained in full, unless it is given. The search doubles
    d from `start`, at most to `limit` (by default all the parameters), then bisects until a
    dimension that fails is within the share `tolerance` of one that passes. Each step is one
    call of `train`. Short training overstates the result.

    `score(model, data)` is by default the accuracy under `loss`, which is `evaluate`'s, and R
    squared for `loss="squared"`.

    >>> import torch
    >>> def train(model, data):
    ...     optimizer = torch.optim.Adam(model.parameters(), 0.1)
    ...     for _ in range(30):
    ...         optimizer.zero_grad()
    ...         torch.nn.functional.cross_entropy(model(data[:][0]), data[:][1]).backward()
    ...         optimizer.step()
    >>> data = torch.eye(8), torch.arange(8)
    >>> intrinsic_dimension(torch.nn.Linear(8, 8), train, data, data, start=4).dimension < 72
    True

    Li et al., "Measuring the Intrinsic Dimension of Objective Landscapes", 2018, arXiv 1804.08838.
    """
    size = trainable_size(model)
    limit = size if limit is None else min(limit, size)
    if not 0 < fraction <= 1 or not tolerance >= 0:
        raise ValueError(f"need 0 < fraction <= 1 and tolerance >= 0, not {fraction}, {tolerance}")
    if start < 1 or limit < 1:
        raise ValueError(
            f"start ({start}), limit ({limit}) and the number of trainable parameters ({size}) "
            "must be at least 1"
        )
    score = choose_score(score, loss)
    train_data, test_data = as_data(train_data), as_data(test_data)
    scores = {}
    with borrowed(model, seed), progress_bar("intrinsic dimension", progress) as bar:
        if baseline is None:
            baseline = measure(score, fit_copy(model, train, train_data, seed), test_data, seed)
            bar.update()
        if not 0 < baseline < math.inf:
            raise ValueError(f"the baseline score must be positive and finite, not {baseline}")
        threshold = fraction * baseline
        failed, passed = 0, None
        dimension = min(start, limit)
        while dimension > failed:
            bar.set_postfix(dimension=dimension)
            subspace = RandomSubspace(model, dimension, projection=projection, seed=seed)
            fit(subspace, train, train_data, seed)
            scores[dimension] = measure(score, subspace.merged(), test_data, seed)
            bar.update()
            if scores[dimension] >= threshold:
                passed = dimension
            else:
                failed = dimension
            if passed is not None and passed - failed <= tolerance * passed:
                break
            dimension = min(2 * failed, limit) if passed is None else (failed + passed) // 2
    return IntrinsicDimension(passed, threshold, baseline, size, dict(sorted(scores.items())))
