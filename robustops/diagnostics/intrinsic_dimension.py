"""The search for the smallest random subspace in which a model learns its task."""

import math
from dataclasses import dataclass

from torch import nn
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.data import Data, as_data
from robustops.diagnostics.helpers.display import axes, progress_bar, table
from robustops.diagnostics.helpers.runs import Train, borrowed, fit, fit_copy
from robustops.diagnostics.helpers.scores import Score, choose_score, measure
from robustops.diagnostics.helpers.weights import trainable_size
from robustops.diagnostics.random_subspace import Projection, RandomSubspace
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
        """Draw the score against the dimension, on `ax` or a new figure."""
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

    The search doubles d until one passes, then bisects. Each step is one call of `train`. Short
    training overstates the result.

    Args:
        model: holds the initial weights. Only copies of it are trained.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        train_data, test_data: datasets of `(input, target[, group])`, tuples of columns or loaders.
        fraction: the share of the baseline that passes.
        baseline: by default the score of `model` trained in full.
        start, limit: the first and the largest d to try; by default up to all the parameters.
        tolerance: the search ends once a d that fails is within this share of one that passes.
        projection: as in `RandomSubspace`.
        loss: the task, as in `evaluate`. The default score is its accuracy, or R squared for
            `"squared"`.
        score: `score(model, data)` judges a trained copy, in place of that default.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        The `dimension`, and the score of each one tried.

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
