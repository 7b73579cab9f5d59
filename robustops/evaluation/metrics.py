"""Per-group and per-class loss and accuracy, gathered a batch at a time."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from robustops.data.batches import as_labels
from robustops.data.groups import Names, as_names
from robustops.evaluation.axes import groups_for, label_axis, label_classes
from robustops.evaluation.results import Evaluation
from robustops.evaluation.scoring import LOSS_NAMES, RowLoss, ScoredRows, plain_loss, score_rows
from robustops.evaluation.tallies import Tallies, Totals, check_same_classes
from robustops.losses import row_functions
from robustops.support import ranks
from robustops.support.assertions import can_read
from robustops.support.counts import as_counts

# Fewer logits than this may all lie in [0, 1] by chance.
_MANY_ROWS = 16


class GroupMetrics:
    """A streaming metric: `update` with each batch, then `compute` an `Evaluation`.

    Classes and labels are on dimension 1 of the output. Labels come last where the groups or
    `class_names` say so, and count as one if their number changes, as a sequence's length does.

    Args:
        num_groups: by default the length of `group_names` or `train_counts`, or else the largest
            id seen plus one, which makes `update` wait for the device now and then.
        group_names, class_names: for the printed table. Several labels take one name each.
        train_counts: the groups' sizes in the training set, for `weighted_accuracy`.
        loss: the task. By default it is classification, and other targets are an error: class
            indices or probabilities that sum to 1, or 0 and 1 for a single logit, which
            must not look like a probability.
            `"softmax"`: the same, but a row's scores may have any sum.
            `"sigmoid"`: each logit is a row, a yes-or-no decision at 0, with binary cross-entropy.
            `"squared"`: each value is a row of a regression, which has no accuracy.
            `"vqa"`: the top answer's score, and binary cross-entropy summed over the answers.
            A torch loss, with any reduction, or a robustops criterion, which stands for its task.
            A function that gives each row's loss. On integer targets it has an accuracy if they
            are class ids, or if its values are binary cross-entropy of logits or probabilities.
        ignore_index: rows with this target are left out, except in a regression. By default the
            loss's own, or -100.
        synchronize: whether `compute` adds up all ranks, each of which must then call it.

    >>> metrics = GroupMetrics(2)
    >>> metrics.update(torch.eye(3), torch.tensor([0, 1, 1]), torch.tensor([0, 1, 1]))
    >>> metrics.compute().worst_group_accuracy
    0.5
    """

    def __init__(
        self,
        num_groups: int | None = None,
        *,
        group_names: Names | None = None,
        class_names: Names | None = None,
        train_counts: Any = None,
        loss: RowLoss | None = None,
        ignore_index: int | None = None,
        synchronize: bool = True,
    ) -> None:
        own_index = row_functions.ignore_index_of(loss, -100)
        loss = plain_loss(loss)
        if not callable(loss) and loss is not None and loss not in LOSS_NAMES:
            raise ValueError(f"loss must be one of {LOSS_NAMES} or a function, got {loss!r}")
        if own_index == -100:
            own_index = row_functions.ignore_index_of(loss, -100)
        if ignore_index in (None, -100):
            ignore_index = own_index
        elif own_index not in (ignore_index, -100):
            raise ValueError(f"ignore_index is {ignore_index}, but the loss's own is {own_index}")
        sizes = {} if num_groups is None else {"num_groups": num_groups}
        if group_names is not None:
            sizes["group_names"] = len(group_names)
        if train_counts is not None:
            size = next(iter(sizes.values()), None)
            train_counts = as_counts(train_counts, "train_counts", size).cpu().double()
            sizes["train_counts"] = len(train_counts)
        if len(set(sizes.values())) > 1 or min(sizes.values(), default=1) < 1:
            raise ValueError(f"expected one positive number of groups, got {sizes}")
        self._num_groups = next(iter(sizes.values()), None)
        self._group_names, self._class_names = group_names, class_names
        self._train_counts = train_counts
        self._loss, self._ignore_index, self._synchronize = loss, ignore_index, synchronize
        self.reset()

    def reset(self) -> None:
        """Forget every batch so far."""
        self._tallies: dict[int, Tallies] = {}  # by the number of labels
        self._restored: list[Totals] = []
        self._has_groups: bool | None = None
        # The least and the greatest single output under the default loss.
        self._extremes: tuple[Tensor, Tensor] | None = None
        self._may_be_probabilities = self._loss is None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_tallies" not in state:  # 0.2.0 kept rows of loss, count, score and count again.
            self._loss = "vqa" if self._loss == "sigmoid" else self._loss
            self.reset()
            stored = vars(self).pop("_classes"), vars(self).pop("_groups")
            classes, groups = (x if x is None else x[[0, 2, 1]].cpu().double() for x in stored)
            if classes is not None:
                self._restored, self._has_groups = [Totals(classes, groups, 0)], groups is not None

    @torch.no_grad()
    def update(self, output: Tensor, target: Any, group: Any = None) -> None:
        """Add a batch. One that is refused leaves no trace.

        Args:
            output: `(N,)` or `(N, C, ...)` logits or values.
            target: `(N, ...)` class ids, or one value for each of the output's.
            group: one id per sample, per position or per row.
        """
        if not isinstance(output, Tensor):
            raise TypeError(f"the model's output must be a tensor, got {type(output).__name__}")
        target = as_labels(target, "target", output.device)
        rows = score_rows(output, target, self._loss, self._ignore_index)
        if self._has_groups not in (None, group is not None):
            raise ValueError("group was given with some batches and not with others")
        ids = None if group is None else as_labels(group, "group", output.device)
        is_elementwise = rows.is_decision or rows.label is None
        row_ids = None if ids is None else groups_for(ids, rows.loss.shape, is_elementwise)
        rows, num_labels = self._labelled(rows, ids) if rows.is_decision else (rows, 0)
        for count, earlier in self._tallies.items():
            if not (count and num_labels):
                check_same_classes(rows.num_classes, earlier.num_classes)
        tallies = self._tallies.get(num_labels)
        tallies = tallies or Tallies(rows.num_classes, num_labels, self._num_groups)
        tallies.add(rows, row_ids)
        self._tallies[num_labels], self._has_groups = tallies, group is not None
        if self._may_be_probabilities and rows.is_decision and output.numel():
            self._note_extremes(*output.aminmax())

    def _labelled(self, rows: ScoredRows, group: Tensor | None) -> tuple[ScoredRows, int]:
        """Decisions with two classes for each of their labels, and the number of those."""
        shape = rows.loss.shape
        if len(shape) == 1 or rows.label is None:
            return rows, 1
        num_names = 0 if self._class_names is None else len(self._class_names)
        axis = 1 if self._loss is None else label_axis(shape, group, num_names)
        count = shape[axis]
        if count == 1 or (self._tallies and count not in self._tallies):
            return rows, 1
        return rows._replace(label=label_classes(rows.label, axis), num_classes=2 * count), count

    def _note_extremes(self, low: Tensor, high: Tensor) -> None:
        if self._extremes is not None:
            low, high = low.minimum(self._extremes[0]), high.maximum(self._extremes[1])
        self._extremes = low, high
        if can_read(low) and (low < 0 or high > 1):
            self._may_be_probabilities = False

    def _totals(self) -> Totals:
        """The totals of all ranks, which all raise the same errors."""
        parts = self._restored + [tallies.read() for tallies in self._tallies.values()]
        own = parts, [float(extreme) for extreme in self._extremes or ()]
        gathered = ranks.from_all_ranks(own) if self._synchronize else [own]
        parts = [part for each, _ in gathered for part in each]
        count = sum(int(part.classes[2].sum()) for part in parts)
        if count == 0:
            raise ValueError("there is no row to evaluate: no batches, or only ignored targets")
        extremes = [extreme for _, each in gathered for extreme in each]
        # A head that starts at zero gives logits that are all 0.
        if count >= _MANY_ROWS and any(extremes) and all(0 <= each <= 1 for each in extremes):
            raise ValueError(
                f"the model's one output lies in [0, 1] on all {count:,} rows, as a probability "
                "does, but is read as a logit; pass loss=nn.BCELoss() for probabilities, or "
                'loss="sigmoid" if these are logits'
            )
        return functools.reduce(Totals.plus, parts)

    def compute(self) -> Evaluation:
        """The figures over every row so far. The metric can go on being updated.

        Raises:
            ValueError: no row was counted, or the default loss was given probabilities.
        """
        classes, groups, num_labels = self._totals()
        if groups is None and self._train_counts is not None:
            raise ValueError("train_counts needs batches with a group")
        total, classes = classes.sum(1), classes[:, :-1]
        groups = classes[:, :0] if groups is None else groups
        class_names = self._class_names
        if num_labels and total[1].isnan():  # The function was no binary cross-entropy.
            classes, class_names, num_labels = classes[:, :0], None, 0
            groups = torch.stack([groups[0], groups[1] * math.nan, groups[2]])
        return Evaluation(
            loss=float(total[0] / total[2]),
            accuracy=float(total[1] / total[2]),
            count=int(total[2]),
            group_loss=groups[0] / groups[2],
            group_accuracy=groups[1] / groups[2],
            group_counts=groups[2].long(),
            group_names=_names(self._group_names, groups.shape[1], "group")
            if groups.numel()
            else [],
            class_loss=classes[0] / classes[2],
            class_accuracy=classes[1] / classes[2],
            class_counts=classes[2].long(),
            class_names=_class_names(class_names, classes.shape[1], num_labels),
            train_counts=self._train_counts,
            num_labels=num_labels,
        )


def _names(given: Names | None, size: int, kind: str) -> list[str]:
    if given is not None and len(given) != size:
        raise ValueError(f"{kind}_names has {len(given)} names, but {size} are needed")
    return as_names(range(size) if given is None else given)


def _class_names(given: Names | None, num_classes: int, num_labels: int) -> list[str]:
    if num_labels > 1 or (num_labels == 1 and given is not None and len(given) == 1):
        labels = _names(given, num_labels, "class")
        return [f"{label}: {answer}" for label in labels for answer in ("no", "yes")]
    return _names(given, num_classes, "class")
