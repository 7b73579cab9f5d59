"""Per-group and per-class loss and accuracy, gathered a batch at a time."""

from typing import Any

import torch
from torch import Tensor

from robustops.data.batches import as_labels
from robustops.data.groups import Names, as_names
from robustops.evaluation.results import Evaluation
from robustops.evaluation.scoring import LOSS_NAMES, RowLoss, Rows, score_rows
from robustops.evaluation.tallies import Tallies, added
from robustops.losses import row_functions
from robustops.support import ranks
from robustops.support.counts import as_counts


class GroupMetrics:
    """A streaming metric: `update` with each batch, then `compute` an `Evaluation`.

    Classes and labels are on dimension 1 of the output.

    Args:
        num_groups: by default the length of `group_names` or `train_counts`, or else the largest
            id seen plus one, which makes `update` wait for the device now and then.
        group_names, class_names: for the printed table. Several labels take one name each.
        train_counts: the groups' sizes in the training set, for `weighted_accuracy`.
        loss: the task. By default it is classification, and other targets are an error: class
            indices or probabilities that sum to 1, or 0 and 1 for a single logit.
            `"softmax"`: the same, but a row's scores may have any sum.
            `"sigmoid"`: each logit is a row, a yes-or-no decision at 0, with binary cross-entropy.
            `"squared"`: each value is a row of a regression, which has no accuracy.
            `"vqa"`: the top answer's score, and binary cross-entropy summed over the answers.
            A torch loss, with any reduction, or a function that gives each row's loss. Such a
            function has an accuracy if the targets are integers.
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
        if callable(loss):
            loss = row_functions.unreduced(loss)
        elif loss is not None and loss not in LOSS_NAMES:
            raise ValueError(f"loss must be one of {LOSS_NAMES} or a function, got {loss!r}")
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
        self._tallies: Tallies | None = None
        self._num_labels, self._has_groups = 0, False

    @torch.no_grad()
    def update(self, output: Tensor, target: Any, group: Any = None) -> None:
        """Add a batch. `group` has one id per sample, per position or per row."""
        if not isinstance(output, Tensor):
            raise TypeError(f"the model's output must be a tensor, got {type(output).__name__}")
        target = as_labels(target, "target", output.device)
        rows = score_rows(output, target, self._loss, self._ignore_index)
        tallies = self._tallies
        if tallies is None:
            tallies = Tallies(rows.num_classes, self._num_groups)
        elif (group is not None) != self._has_groups:
            raise ValueError("group was given with some batches and not with others")
        elif (before := tallies.num_classes) != rows.num_classes:
            raise ValueError(f"the output has {rows.num_classes} classes, but had {before}")
        if group is not None:
            group = _for_rows(as_labels(group, "group", output.device), rows)
        tallies.add(rows, group)
        self._tallies, self._num_labels = tallies, rows.num_labels
        self._has_groups = group is not None

    def compute(self) -> Evaluation:
        """The figures over every row so far. The metric can go on being updated."""
        own = (None, None) if self._tallies is None else self._tallies.read(), self._num_labels
        parts = ranks.from_all_ranks(own) if self._synchronize else [own]
        classes = groups = None
        for (more_classes, more_groups), _ in parts:
            classes, groups = added(classes, more_classes), added(groups, more_groups)
        num_labels = max(count for _, count in parts)
        if classes is None or classes[2].sum() == 0:
            raise ValueError("there is no row to evaluate: no batches, or only ignored targets")
        if groups is None and self._train_counts is not None:
            raise ValueError("train_counts needs batches with a group")
        total, classes = classes.sum(1), classes[:, :-1]
        groups = classes[:, :0] if groups is None else groups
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
            class_names=_class_names(self._class_names, classes.shape[1], num_labels),
            train_counts=self._train_counts,
            num_labels=num_labels,
        )


def _for_rows(group: Tensor, rows: Rows) -> Tensor:
    """The ids, if they are one per sample, and otherwise with one for each row."""
    shape = rows.loss.shape
    if group.shape == shape or group.shape == shape[:1]:
        return group
    if row_functions.is_elementwise(rows.loss, group):
        return group.reshape(shape)
    if rows.has_columns and row_functions.is_elementwise(position := rows.loss[:, :1], group):
        return group.reshape(position.shape).expand(shape)
    raise ValueError(
        f"group must have one id per sample, {tuple(shape[:1])}, or per row, {tuple(shape)}; "
        f"got shape {tuple(group.shape)}"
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
