"""One optimiser step that is split over micro-batches, over ranks, or both."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from robustops.losses.row_functions import Function, task_of
from robustops.ops import Operands, Rows, Share
from robustops.ops.checks import check_ids, check_tensor
from robustops.ops.cross_entropy import reduce_rows
from robustops.ops.elements import expanded
from robustops.ops.group_reduce import group_reduce
from robustops.ops.rows import as_chain
from robustops.ops.step import run_step
from robustops.support.assertions import checked_ids, require
from robustops.support.dtypes import total_type

type Ranks = dist.ProcessGroup | None
type Labels = Tensor | Sequence[Tensor]
# A criterion's `loss` and `ignore_index`, by which the rows in a target are found.
type Reading = tuple[Function | str, int]

# Class weights are added in float32 tiles by the kernels and in float64 by accumulate().
_WEIGHT_SUM_TOLERANCE = 1e-5


class Declared(NamedTuple):
    """What the labels given to `accumulate` say of this rank's micro-batches."""

    # Each group's number of rows, or their class weights' sum.
    counts: Tensor
    # The numbers of rows in a micro-batch, ignored ones included.
    sizes: set[int]
    # Whether masks, and not the targets, gave the rows their shape.
    is_shaped_by_masks: bool


class SplitStep:
    """Holds the whole step's row counts, and turns each micro-batch's totals into its share.

    The step's loss is `constant + sum of weights * sums / counts`. Sums and counts are per group.
    """

    def __init__(
        self,
        declared: Declared,
        is_training: bool,
        ranks: int,
        process_group: Ranks,
    ) -> None:
        self.declared, self.is_training = declared, is_training
        self.ranks, self.process_group = ranks, process_group
        counts = self.counts = self.add_ranks(declared.counts)
        self.totals = counts.new_zeros(1, 2, len(counts))
        # For a criterion that needs only to know whether the whole step was finite.
        self.loss = counts.new_zeros(())
        self.weigh(counts.new_ones(()))

    def weigh(self, weights: Tensor, constant: Tensor | float = 0.0) -> None:
        # DDP and FSDP average the ranks' gradients, which the number of ranks undoes.
        self.coefficient = torch.where(self.counts != 0, self.ranks * weights / self.counts, 0)
        self.constant_per_row = self.ranks * constant / self.counts.sum().clamp(min=1)

    def add_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def share_of(self, batch: Operands, is_recorded: bool = True) -> Share:
        """The head of one call. It catches labels that were read as other rows in time."""
        shape = check_tensor(batch.input, "input").shape
        if isinstance(batch, Rows):
            shape = shape[:1] + shape[2:] if len(shape) > 1 else shape[:0]
        if not torch.compiler.is_compiling() and math.prod(shape) not in self.declared.sizes:
            raise ValueError(
                f"this call has rows of shape {tuple(shape)}, but accumulate() counted "
                f"micro-batches of {sorted(self.declared.sizes)} rows. Under a softmax it reads "
                "integer targets as class ids and float targets as scores over dimension 1, so "
                "pass one-hot targets as floats, or pass `masks` with one entry per row"
            )
        return Share(self.coefficient, self.constant_per_row, self.totals if is_recorded else None)

    def check_seen_here(self, is_weighted: bool = False) -> None:
        tolerance = _WEIGHT_SUM_TOLERANCE if is_weighted else 0.0
        check_seen(self.totals[0, 1], self.declared.counts, tolerance)


def reduce_in_step(
    batch: Operands,
    reduction: str,
    split: SplitStep | None,
    overwrite: bool,
    is_recorded: bool = True,
) -> Tensor:
    """Reduce a batch of one group, or give its share of a split step."""
    if reduction == "none":
        return reduce_rows(batch._replace(num_groups=0), reduction, overwrite)
    if split is None:
        return reduce_rows(batch, reduction, overwrite)
    if reduction == "sum":
        return reduce_rows(batch, reduction, overwrite) * split.ranks
    _refuse_learned_divisor(batch)
    share: Tensor = run_step(batch, split.share_of(batch, is_recorded), overwrite)
    return share


def _refuse_learned_divisor(batch: Operands) -> None:
    if not isinstance(batch, Rows) or batch.weight is None:
        return
    if batch.counts_weights and not batch.is_soft() and batch.weight.requires_grad:
        raise ValueError("accumulate() cannot differentiate a mean's divisor: detach `weight`")


def check_seen(seen: Tensor, declared: Tensor, tolerance: float = 0.0) -> None:
    require(
        (seen - declared).abs() <= tolerance * declared.abs(),
        "the calls inside accumulate() did not see the rows that it was given: pass the targets, "
        "groups and masks of exactly those micro-batches, and call the criterion once on each",
    )


def count_rows(
    targets: Labels | None,
    groups: Labels | None,
    masks: Labels | None,
    num_groups: int,
    reading: Reading,
    class_weight: Tensor | None,
) -> Declared:
    given = {
        name: as_chain(labels)
        for name, labels in (("targets", targets), ("groups", groups), ("masks", masks))
        if labels is not None
    }
    lengths = {name: len(labels) for name, labels in given.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(f"accumulate() needs the labels of each micro-batch, got {lengths}")
    is_shaped_by_masks = masks is not None and (targets is None or reading[0] == "softmax")
    counts, sizes = [], set()
    for labels in zip(*given.values(), strict=True):
        batch = {name: check_tensor(x, name) for name, x in zip(given, labels, strict=True)}
        if is_shaped_by_masks:
            counted = batch["masks"] != 0
        elif targets is None:
            counted = torch.ones_like(batch["groups"], dtype=torch.bool)
        else:
            counted = _counted_rows(batch["targets"], *reading)
            if masks is not None:
                counted = counted & expanded(batch["masks"] != 0, counted.shape)
        sizes.add(counted.numel())
        counts.append(_count(counted, batch, num_groups, class_weight))
    return Declared(torch.stack(counts).sum(0), sizes, is_shaped_by_masks)


def _counted_rows(targets: Tensor, loss: Function | str, ignore_index: int) -> Tensor:
    task = task_of(loss)
    if not (targets.is_floating_point() or task == "values"):
        return check_ids(targets, "targets").long() != ignore_index
    if task in ("logits", "probabilities"):
        return targets != ignore_index
    is_scores = task == "classes" and targets.ndim > 1
    return torch.ones_like(targets[:, 0] if is_scores else targets, dtype=torch.bool)


def _count(
    counted: Tensor, batch: dict[str, Tensor], num_groups: int, class_weight: Tensor | None
) -> Tensor:
    dtype, targets = total_type(counted.device), batch.get("targets")
    if "groups" in batch:
        # Only the counts are wanted, so any values will do.
        return group_reduce(counted, batch["groups"], num_groups, mask=counted).count.to(dtype)
    if class_weight is None or targets is None or targets.is_floating_point():
        return counted.sum().to(dtype).unsqueeze(0)
    return sum_of_class_weights(targets, counted, class_weight).unsqueeze(0)


def sum_of_class_weights(targets: Tensor, counted: Tensor, class_weight: Tensor) -> Tensor:
    labels = checked_ids(targets, counted, len(class_weight), "targets")
    return (class_weight.to(counted.device, total_type(counted.device))[labels] * counted).sum()
