"""Adds up scored rows by class and by group."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustops.evaluation.scoring import ScoredRows
from robustops.ops.elements import expanded
from robustops.ops.group_reduce import group_reduce
from robustops.support.assertions import checked_ids
from robustops.support.dtypes import total_type

_MAX_WAITING_ROWS = 1 << 15
_MAX_WAITING_BATCHES = 256
_ID_LIMIT = 1 << 31


class Totals(NamedTuple):
    """Summed loss, summed score and count: `(3, C + 1)` by class, and `(3, G)` by group.

    The last class holds the rows with none. Each of `num_labels` labels has two classes.
    """

    classes: Tensor
    groups: Tensor | None
    num_labels: int

    def plus(self, other: "Totals") -> "Totals":
        """What looked like labels but differs in number are positions, so those are pooled."""
        left, right = self, other
        if left.num_labels and right.num_labels and left.num_labels != right.num_labels:
            left, right = left._pooled(), right._pooled()
        check_same_classes(right.classes.shape[1] - 1, left.classes.shape[1] - 1)
        groups = left.groups if right.groups is None else _added(left.groups, right.groups)
        return Totals(left.classes + right.classes, groups, max(left.num_labels, right.num_labels))

    def _pooled(self) -> "Totals":
        answers = self.classes[:, :-1].unflatten(1, (-1, 2)).sum(1)
        return Totals(torch.cat([answers, self.classes[:, -1:]], 1), self.groups, 1)


def check_same_classes(num_classes: int, before: int) -> None:
    if num_classes != before:
        raise ValueError(f"the output has {num_classes} classes, but had {before}")


class Tallies:
    """Running totals on the rows' device.

    Adding up has a fixed cost, so small batches are checked at once and added up together.
    """

    def __init__(self, num_classes: int, num_labels: int, num_groups: int | None) -> None:
        self.num_classes, self._num_labels, self._num_groups = num_classes, num_labels, num_groups
        self._classes: Tensor | None = None
        self._groups: Tensor | None = None
        self._waiting: list[list[Tensor | None]] = []
        self._waiting_rows = 0

    def add(self, rows: ScoredRows, group: Tensor | None) -> None:
        """`group` has one id per sample or per row. A batch that is refused leaves no trace."""
        size = rows.loss.numel()
        if 4 * size > _MAX_WAITING_ROWS or (group is not None and group.is_floating_point()):
            self._add_now(rows, group)
            return
        if group is not None:
            if group.ndim < rows.loss.ndim:
                group = expanded(group, rows.loss.shape)
            group = checked_ids(group, rows.counted, self._num_groups or _ID_LIMIT, "group")
        counted = rows.counted
        if counted is None:
            counted = torch.ones_like(rows.loss, dtype=torch.bool)
        # These may be the caller's own memory, which the next batch can overwrite.
        loss, label, group = (x if x is None else x.clone() for x in (rows.loss, rows.label, group))
        parts = [loss, rows.score, label, counted, group]
        if rows.loss.ndim > 1:
            parts = [x if x is None else x.flatten() for x in parts]
        self._waiting.append(parts)
        self._waiting_rows += size
        if self._waiting_rows >= _MAX_WAITING_ROWS or len(self._waiting) == _MAX_WAITING_BATCHES:
            self._add_waiting()

    def read(self) -> Totals:
        """The totals so far, on the CPU."""
        self._add_waiting()
        assert self._classes is not None
        groups = None if self._groups is None else self._groups.cpu().double()
        return Totals(self._classes.cpu().double(), groups, self._num_labels)

    def _add_waiting(self) -> None:
        if self._waiting:
            columns = (
                [x for x in each if x is not None] for each in zip(*self._waiting, strict=True)
            )
            loss, score, label, counted, group = (torch.cat(x) if x else None for x in columns)
            assert loss is not None
            self._add_now(ScoredRows(loss, score, label, counted), group)
            self._waiting, self._waiting_rows = [], 0

    def _add_now(self, rows: ScoredRows, group: Tensor | None) -> None:
        dtype, label = total_type(rows.loss.device), rows.label
        score = None if rows.score is None else rows.score.to(dtype)
        rows = ScoredRows(rows.loss.to(dtype), score, label, rows.counted)
        if label is None:
            label = rows.loss.new_zeros(len(rows.loss), dtype=torch.uint8)
        classes = _tally(rows, label, self.num_classes + 1)
        if group is not None:
            num_groups = self._num_groups or _groups_seen(group, rows.counted)
            self._groups = _added(self._groups, _tally(rows, group, num_groups))
        self._classes = _added(self._classes, classes)


def _added(left: Tensor | None, right: Tensor) -> Tensor:
    """The sum of two totals, one of which may know more groups."""
    if left is None:
        return right
    if left.shape == right.shape:
        return left + right
    longer = right.shape[1] - left.shape[1]
    return F.pad(left, (0, max(longer, 0))) + F.pad(right, (0, max(-longer, 0)))


def _tally(rows: ScoredRows, ids: Tensor, size: int) -> Tensor:
    losses = group_reduce(rows.loss, ids, size, mask=rows.counted)
    if rows.score is None:
        scores = torch.full_like(losses.sum, torch.nan)
    else:
        scores = group_reduce(rows.score, ids, size, mask=rows.counted).sum
    return torch.stack([losses.sum, scores, losses.count])


def _groups_seen(group: Tensor, counted: Tensor | None) -> int:
    if counted is not None:
        group = group.long() * (counted.flatten(1).any(1) if counted.ndim > group.ndim else counted)
    return max(int(group.long().max()), 0) + 1 if group.numel() else 1
