"""Per-group and per-class loss and accuracy, gathered a batch at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustops.kernels.batches import Values
from robustops.kernels.dtypes import total_type
from robustops.losses.counts import as_counts
from robustops.ops.checks import check_tensor, flatten_rows
from robustops.ops.group_reduce import GROUP_REDUCE, make_values
from robustops.ops.reductions import to_totals
from robustops.training import ranks
from robustops.training.batches import as_labels
from robustops.training.groups import Names, as_names
from robustops.training.results import Evaluation
from robustops.training.scoring import RowLoss, Rows, score_rows


class GroupMetrics:
    """A streaming metric: `update` with each batch, then `compute` an `Evaluation`.

    Outputs are logits `(N, C)` or `(N, C, d1, ...)`, or one logit per row for two classes. Targets
    are class indices, or scores of the output's shape: a prediction then earns its class's score.

    Args:
        num_groups: by default the length of `group_names` or `train_counts`, or else the largest
            id seen plus one, which makes each `update` wait for the device.
        group_names, class_names: for the printed table.
        train_counts: the groups' sizes in the training set, for `weighted_accuracy`.
        loss: `"softmax"` for cross-entropy, `"sigmoid"` for binary cross-entropy summed over the
            classes, or a function of the output and target that gives each row's loss. A function
            with floating-point targets means regression, which has no accuracy.
        ignore_index: rows with this target are left out.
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
        loss: RowLoss = "softmax",
        ignore_index: int = -100,
        synchronize: bool = True,
    ) -> None:
        if not callable(loss) and loss not in ("softmax", "sigmoid"):
            raise ValueError(f'loss must be "softmax", "sigmoid" or a function, got {loss!r}')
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
        # Rows of summed loss, count, summed score, count. The last class holds the rows with none.
        self._classes: Tensor | None = None
        self._groups: Tensor | None = None

    @torch.no_grad()
    def update(self, output: Tensor, target: Any, group: Any = None) -> None:
        """Add a batch. `group` has one id per sample or one per row."""
        check_tensor(output, "the model's output")
        target = as_labels(target, "target", output.device)
        rows = score_rows(output, target, self._loss, self._ignore_index)
        dtype = total_type(output.device)
        rows = Rows(rows.loss.to(dtype), rows.score.to(dtype), *rows[2:])
        if self._classes is not None:
            if (group is None) != (self._groups is None):
                raise ValueError("group was given with some batches and not with others")
            if (before := self._classes.shape[1] - 1) != rows.num_classes:
                raise ValueError(f"the output has {rows.num_classes} classes, but had {before}")
        classes = _tally(rows, rows.label, rows.num_classes + 1)
        if group is not None:
            group = as_labels(group, "group", output.device)
            num_groups = self._num_groups or _groups_seen(group, rows.counted)
            self._groups = _add(self._groups, _tally(rows, group, num_groups))
        self._classes = _add(self._classes, classes)

    def compute(self) -> Evaluation:
        """The figures over every row so far. The metric can go on being updated."""
        own = [
            None if tally is None else tally.cpu().double()[[0, 2, 1]]
            for tally in (self._classes, self._groups)
        ]
        classes = groups = None
        for more_classes, more_groups in ranks.from_all_ranks(own) if self._synchronize else [own]:
            classes, groups = _add(classes, more_classes), _add(groups, more_groups)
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
            group_names=_names(self._group_names if groups.numel() else None, groups, "group"),
            class_loss=classes[0] / classes[2],
            class_accuracy=classes[1] / classes[2],
            class_counts=classes[2].long(),
            class_names=_names(self._class_names, classes, "class"),
            train_counts=self._train_counts,
        )


def _tally(rows: Rows, ids: Tensor, size: int) -> Tensor:
    losses = make_values(rows.loss, ids, rows.counted, size)
    scores = Values(flatten_rows(rows.score, "score", rows.loss.shape).contiguous(), *losses[1:])
    both = [to_totals(GROUP_REDUCE, values) for values in (losses, scores)]
    return torch.cat(both, 1).sum(0)


def _groups_seen(group: Tensor, counted: Tensor) -> int:
    if counted.ndim > group.ndim > 0:
        counted = counted.flatten(group.ndim).any(-1)
    if group.shape != counted.shape or group.numel() == 0:
        return 1  # make_values names a wrong shape
    return max(int((group.long() * counted).max()), 0) + 1


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    if left.shape == right.shape:
        return left + right
    longer = right.shape[1] - left.shape[1]
    return F.pad(left, (0, max(longer, 0))) + F.pad(right, (0, max(-longer, 0)))


def _names(given: Names | None, tally: Tensor, kind: str) -> list[str]:
    size = tally.shape[1]
    if given is not None and len(given) != size:
        raise ValueError(f"{kind}_names has {len(given)} names, but {size} are needed")
    return as_names(range(size) if given is None else given)
