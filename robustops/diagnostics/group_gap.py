"""The generalisation gap of each group."""

import math
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
lazy from matplotlib.axes import Axes

from robustops.data.batches import Unpack
from robustops.data.groups import Names
from robustops.diagnostics.helpers.data import Data, batches
from robustops.diagnostics.helpers.display import axes, paired_bars, table
from robustops.diagnostics.helpers.runs import borrowed
from robustops.evaluation import Evaluation, evaluate
from robustops.evaluation.scoring import RowLoss


@dataclass(frozen=True, eq=False)
class GroupFigures:
    """One data set's figures by group, each `(G,)`. A group with no rows has NaN."""

    counts: Tensor
    loss: Tensor
    accuracy: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class GroupGap:
    """Each group's figures on the `train` and on the `test` data."""

    names: list[str]
    train: GroupFigures
    test: GroupFigures

    @property
    def loss_gap(self) -> Tensor:
        """Held-out minus training loss: positive where the model overfits."""
        return self.test.loss - self.train.loss

    @property
    def accuracy_gap(self) -> Tensor:
        """Held-out minus training accuracy: negative where the model overfits."""
        return self.test.accuracy - self.train.accuracy

    def __repr__(self) -> str:
        columns = {
            "train rows": (self.train.counts, "d"),
            "train acc": (self.train.accuracy, ".1%"),
            "test acc": (self.test.accuracy, ".1%"),
            "acc gap": (self.accuracy_gap, "+.1%"),
            "train loss": (self.train.loss, "#.3g"),
            "test loss": (self.test.loss, "#.3g"),
            "loss gap": (self.loss_gap, "+#.3g"),
        }
        cells = [
            ["-" if math.isnan(value) else format(value, style) for value in values.tolist()]
            for values, style in columns.values()
        ]
        rows = zip(self.names, *cells, strict=True)
        return table("Generalisation gap", ("group", *columns), rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each group's accuracy, or else its loss, on both sets, on `ax` or a new figure."""
        figure = "loss" if self.train.accuracy.isnan().all() else "accuracy"
        ax = axes(ax, "Generalisation gap", figure, "group (training rows)", self.names)
        counts = self.train.counts.tolist()
        paired_bars(
            ax,
            [f"{name} ({count})" for name, count in zip(self.names, counts, strict=True)],
            {side: getattr(getattr(self, side), figure).tolist() for side in ("train", "test")},
        )
        return ax


def group_gap(
    model: nn.Module,
    train_data: Data,
    test_data: Data,
    *,
    num_groups: int | None = None,
    loss: RowLoss | None = None,
    unpack: Unpack | None = None,
    group_names: Names | None = None,
    class_names: Names | None = None,
    ignore_index: int | None = None,
    synchronize: bool = False,
    seed: int = 0,
) -> GroupGap:
    """Measure a trained model's held-out minus training loss and accuracy, for each group.

    Args:
        model: the trained model.
        train_data, test_data: datasets of `(input, target[, group])`, tuples of columns or loaders.
            Without groups, the classes serve.
        num_groups, loss, unpack, group_names, class_names, ignore_index: as in `evaluate`.
        synchronize: whether to add up all ranks. By default one measures alone.
        seed: decides every random draw.

    Returns:
        The `(G,)` figures of both sets, and their differences.

    >>> import torch
    >>> inputs, groups = torch.eye(2), torch.tensor([0, 1])
    >>> seen, unseen = (inputs, [0, 1], groups), (inputs, [0, 0], groups)
    >>> group_gap(torch.nn.Identity(), seen, unseen).accuracy_gap.tolist()
    [0.0, -1.0]

    Sagawa et al., "Distributionally Robust Neural Networks for Group Shifts", 2020,
    arXiv 1911.08731.
    """
    measure = partial(
        evaluate,
        num_groups=num_groups,
        loss=loss,
        unpack=unpack,
        group_names=group_names,
        class_names=class_names,
        ignore_index=ignore_index,
        synchronize=synchronize,
    )
    with borrowed(model, seed):
        train, test = (measure(model, batches(data)) for data in (train_data, test_data))
    if bool(train.group_names) != bool(test.group_names):
        raise ValueError("train_data and test_data must both have groups, or neither")
    by = "group" if train.group_names else "class"
    names = max((getattr(side, f"{by}_names") for side in (train, test)), key=len)
    if not names:
        raise ValueError("the data has neither groups nor classes; add a column of group ids")
    return GroupGap(names, _figures(train, by, len(names)), _figures(test, by, len(names)))


def _figures(evaluation: Evaluation, by: str, size: int) -> GroupFigures:
    """The last groups may be missing from one set, which then counts fewer of them."""

    def padded(name: str, fill: float) -> Tensor:
        values = getattr(evaluation, f"{by}_{name}")
        return F.pad(values, (0, size - len(values)), value=fill)

    return GroupFigures(padded("counts", 0), padded("loss", math.nan), padded("accuracy", math.nan))
