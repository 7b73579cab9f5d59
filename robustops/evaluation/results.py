"""The figures of an evaluation, and their printed table."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from robustops.support.tables import aligned


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Loss and accuracy over all rows, by group `(G,)` and by class `(C,)`. Prints as a table.

    Accuracies lie in [0, 1], and tensors are on the CPU. An empty group or class has NaN figures
    and is left out of the summaries. Without groups the group tensors are empty. A regression has
    no classes, and NaN for every accuracy. With `num_labels` yes-or-no labels, label k has two
    classes: 2k for its negative rows and 2k + 1 for its positive ones.

    Attributes:
        loss, accuracy, count: the means over all counted rows, and their number.
        group_loss, group_accuracy, group_counts, group_names: `(G,)`.
        class_loss, class_accuracy, class_counts, class_names: `(C,)`.
        train_counts: `(G,)`, as given to `evaluate`.
        num_labels: the number of yes-or-no labels, or 0.

    >>> import robustops, torch
    >>> result = robustops.evaluate(torch.nn.Identity(), [(torch.eye(3), [0, 1, 1])])
    >>> result.class_accuracy.tolist(), result.balanced_accuracy
    ([1.0, 0.5, nan], 0.75)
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
    num_labels: int = 0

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
        """The mean of the classes' accuracies; for labels, the mean of their (TPR + TNR) / 2."""
        by_label = self.class_accuracy.view(-1, 2) if self.num_labels else self.class_accuracy[None]
        return float(by_label.nanmean(1).nanmean())

    @property
    def weighted_accuracy(self) -> float:
        """The groups' accuracies weighted by `train_counts`; NaN without them."""
        if self.train_counts is None:
            return math.nan
        present = self.group_counts > 0
        weights = self.train_counts[present]
        return float(weights @ self.group_accuracy[present] / weights.sum())

    def table(self, by: Literal["group", "class"] | None = None) -> str:
        """A line for each group or class, as `by` says, then the summaries.

        By default it is by group if there are groups.
        """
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
        lines = [(by, "rows", "loss", "accuracy"), None, *body, *[None][: len(body)], *footer]
        if self.class_names:
            return aligned(lines)
        if self.group_names:
            lines.append(("worst group", "", _loss(self.worst_group_loss)))
        return aligned([line and line[:3] for line in lines])

    def __repr__(self) -> str:
        return self.table()


def _cells(name: str, count: int, loss: float, accuracy: float) -> tuple[str, ...]:
    shown = "-" if math.isnan(accuracy) else f"{accuracy:.2%}"
    return name, f"{count:,}", _loss(loss) if count else "-", shown


def _loss(loss: float) -> str:
    """A regression's loss has the target's units, so it may be of any size."""
    return f"{loss:.4f}" if loss == 0 or 1e-3 <= abs(loss) < 1e6 else f"{loss:.3e}"
