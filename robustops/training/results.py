"""The figures of an evaluation, and their printed table."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from robustops.training.tables import aligned


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Loss and accuracy over all rows, by group `(G,)` and by class `(C,)`. Prints as a table.

    Accuracies lie in [0, 1], and tensors are on the CPU. An empty group or class has NaN figures
    and is left out of the summaries. Without groups the group tensors are empty.
    """

    loss: float
    accuracy: float
    count: int
    group_loss: Tensor
    group_accuracy: Tensor
    group_counts: Tensor
    group_names: list[str]
    class_loss: Tensor
    class_accuracy: Tensor
    class_counts: Tensor
    class_names: list[str]
    train_counts: Tensor | None = None

    @property
    def worst_group_accuracy(self) -> float:
        """The lowest accuracy of a group; NaN without groups."""
        return min(self.group_accuracy[self.group_counts > 0].tolist(), default=math.nan)

    @property
    def worst_group_loss(self) -> float:
        """The highest mean loss of a group; NaN without groups."""
        losses = self.group_loss[self.group_counts > 0]
        return float(losses.max()) if len(losses) else math.nan

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' accuracies."""
        return float(self.class_accuracy[self.class_counts > 0].mean())

    @property
    def weighted_accuracy(self) -> float:
        """The groups' accuracies weighted by `train_counts`; NaN without them."""
        if self.train_counts is None:
            return math.nan
        present = self.group_counts > 0
        weights = self.train_counts[present]
        return float(weights @ self.group_accuracy[present] / weights.sum())

    def table(self, by: Literal["group", "class"] | None = None) -> str:
        """A line for each group or class, then the summaries. By group if there are groups."""
        by = by or ("group" if self.group_names else "class")
        if by not in ("group", "class"):
            raise ValueError(f'by must be "group" or "class", got {by!r}')
        columns = [
            getattr(self, f"{by}_{name}").tolist() for name in ("counts", "loss", "accuracy")
        ]
        body = [_cells(*row) for row in zip(getattr(self, f"{by}_names"), *columns, strict=True)]
        summaries = {
            "training-weighted": self.weighted_accuracy,
            "balanced": self.balanced_accuracy,
            "worst group": self.worst_group_accuracy,
        }
        footer = [_cells("average", self.count, self.loss, self.accuracy)] + [
            (name, "", "", f"{value:.2%}")
            for name, value in summaries.items()
            if not math.isnan(value)
        ]
        header = (by, "rows", "loss", "accuracy")
        return aligned([header, None, *body, *[None][: len(body)], *footer])

    def __repr__(self) -> str:
        return self.table()


def _cells(name: str, count: int, loss: float, accuracy: float) -> tuple[str, ...]:
    shown = "-" if math.isnan(accuracy) else f"{accuracy:.2%}"
    return name, f"{count:,}", f"{loss:.4f}" if count else "-", shown
