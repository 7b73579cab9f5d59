"""Scores a batch of predictions row by row, for each kind of task."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustops.evaluation.axes import with_outputs_axis
from robustops.losses import Criterion, row_functions
from robustops.ops.cross_entropy import cross_entropy
from robustops.ops.elements import expanded, like_input
from robustops.support.assertions import can_read, require

LOSS_NAMES = ("softmax", "sigmoid", "squared", "vqa")
type RowLoss = Literal["softmax", "sigmoid", "squared", "vqa"] | Callable[[Tensor, Tensor], Tensor]

# Probabilities that were rounded to two decimals or to bfloat16 still count as a distribution.
_SUM_TOLERANCE = 0.03
# On the probability that a loss gives the target, which saturation and rounding hardly move.
_BCE_TOLERANCE, _BFLOAT16_TOLERANCE = 0.01, 0.06
_WIDE_ROW = 64  # numpy reads 64 floats at a time


class ScoredRows(NamedTuple):
    """Tensors of one shape, `(N,)` or `(N, d1, ...)`.

    Attributes:
        score: None or NaN where the task has no accuracy.
        label: None for a regression. A row with no class has the label `num_classes`.
        counted: None if every row is.
        is_decision: whether each row is one output's yes or no, its label being the right answer.
    """

    loss: Tensor
    score: Tensor | None = None
    label: Tensor | None = None
    counted: Tensor | None = None
    num_classes: int = 0
    is_decision: bool = False


def plain_loss(loss: RowLoss | None) -> RowLoss | None:
    """The task of one of our criteria, unless it gives each row's loss. Others stay as they are."""
    if isinstance(loss, Criterion) and getattr(loss, "reduction", None) != "none":
        task: RowLoss = loss.loss
        return task
    return loss


def score_rows(
    output: Tensor, target: Tensor, loss: RowLoss | None, ignore_index: int
) -> ScoredRows:
    if output.ndim == 0:  # squeeze() on a last batch of one sample
        output, target = output.unsqueeze(0), torch.atleast_1d(target)
    if callable(loss):
        return _by_function(output, target, loss, ignore_index)
    if loss == "squared":
        output = _widened(output)
        return ScoredRows(_without_lone_column((output - _like(output, target)).square()))
    return _classification(output, target, loss, ignore_index)


def _classification(
    output: Tensor, target: Tensor, loss: str | None, ignore_index: int
) -> ScoredRows:
    if not output.is_floating_point():
        raise TypeError(f"the model's output must be floating-point logits, not {output.dtype}")
    is_elementwise = row_functions.is_elementwise(output, target)
    if output.ndim == 1 or output.shape[1] == 1 or (is_elementwise and loss == "sigmoid"):
        return _decisions(output, target, ignore_index, takes_soft=loss in ("sigmoid", "vqa"))
    if is_elementwise:
        return _soft(output, _like(output, target), loss)
    return _indexed(output, target, loss, ignore_index)


def _indexed(output: Tensor, target: Tensor, loss: str | None, ignore_index: int) -> ScoredRows:
    # Also under a sigmoid, this call is what checks the targets' type, shape and range.
    losses = cross_entropy(output, target, ignore_index=ignore_index, reduction="none")
    target, num_classes = target.long(), output.shape[1]
    counted = target != ignore_index
    if loss in ("sigmoid", "vqa"):
        logits = _widened(output)
        picked = _picked(logits, target * counted)
        losses = (F.softplus(logits).sum(1) - picked) / (1 if loss == "vqa" else num_classes)
    top, predicted = _top(output)
    return ScoredRows(losses, (predicted == target) & ~top.isnan(), target, counted, num_classes)


def _soft(output: Tensor, target: Tensor, loss: str | None) -> ScoredRows:
    """A prediction earns the target's score for it."""
    is_valid = (target >= 0) & (target <= 1)
    if loss is None:
        require(
            is_valid & ((target.sum(1, keepdim=True) - 1).abs() <= _SUM_TOLERANCE),
            "the target has the output's shape, but its rows are not probabilities that sum to 1; "
            'pass loss="sigmoid" for several labels, "squared" for a regression, '
            'or "vqa" for the score of the top answer',
        )
    else:
        require(is_valid, 'target must hold scores in [0, 1]; for a regression pass loss="squared"')
    if loss == "vqa":
        logits = output.to(target.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none").sum(1)
    else:
        losses = cross_entropy(output, target, reduction="none")
    top, predicted = _top(output)
    score = _picked(target, predicted) * ~top.isnan()
    best, label = _top(target)
    num_classes = output.shape[1]
    return ScoredRows(losses, score, label.masked_fill(best <= 0, num_classes), None, num_classes)


def _decisions(output: Tensor, target: Tensor, ignore_index: int, takes_soft: bool) -> ScoredRows:
    """Each logit says yes if it is above 0."""
    logits, target = _without_lone_column(output), _without_lone_column(_like(output, target))
    logits, counted = logits.to(target.dtype), target != ignore_index
    if takes_soft:
        is_valid = (target >= 0) & (target <= 1)
        message = 'target must lie in [0, 1]; for a regression pass loss="squared"'
    else:
        is_valid = (target == 0) | (target == 1)
        message = (
            "the output is read as yes-or-no logits, but the target holds values other than 0 and "
            '1; pass loss="squared" for a regression, or "sigmoid" for probabilities'
        )
    require(is_valid | ~counted, message)
    losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    is_positive = target > 0.5
    score = torch.where(is_positive, logits > 0, logits <= 0)
    return ScoredRows(losses, score, is_positive, counted, 2, is_decision=True)


def _by_function(
    output: Tensor, target: Tensor, loss: row_functions.Function, ignore_index: int
) -> ScoredRows:
    """The function gives the losses, and the accuracy is that of the task which it implies."""
    task = row_functions.task_of(loss)
    if task in ("logits", "probabilities", "values"):
        output = _widened(output)
        target = _like(output, target).to(output.dtype)
    if task == "values" or (task is None and target.is_floating_point()):
        return ScoredRows(row_functions.apply(loss, output, target))
    if task in ("logits", "probabilities"):
        logits = output if task == "logits" else output - 0.5
        rows = _decisions(logits, target, ignore_index, takes_soft=True)
        target = target.clamp(0, 1)  # BCELoss refuses an ignored row's target
    elif task is None and row_functions.is_elementwise(output, target):
        losses = row_functions.apply(loss, output, target)
        return _decisions_if_binary(losses, _widened(output), target, ignore_index)
    else:
        rows = _classification(output, target, "softmax", ignore_index)
    losses = row_functions.apply(loss, output, target)
    if not row_functions.is_elementwise(rows.loss, losses):
        raise _not_one_per_row(losses, rows.loss)
    return rows._replace(loss=losses.reshape(rows.loss.shape))


def _decisions_if_binary(
    losses: Tensor, output: Tensor, target: Tensor, ignore_index: int
) -> ScoredRows:
    """Whole targets under an unknown function may be labels or amounts, and the output anything.

    Only losses that equal binary cross-entropy, or its mean over a sample or a position, show that
    the output holds logits or probabilities. Otherwise the scores are NaN. No GPU waits for this.
    """
    shared = []
    if losses.shape != output.shape:
        try:
            losses = expanded(with_outputs_axis(losses, output.shape), output.shape)
        except RuntimeError:
            raise _not_one_per_row(losses, output) from None
        shared = [axis for axis in range(1, losses.ndim) if losses.stride(axis) == 0]
    target = _like(output, target)
    counted, is_positive = target != ignore_index, target.bool()
    tolerance = _BFLOAT16_TOLERANCE if losses.dtype == torch.bfloat16 else _BCE_TOLERANCE
    # A NaN is no match, except for a NaN output, whose comparisons are all false.
    given, is_unfit = losses.neg().exp().nan_to_num_(2.0), target != is_positive

    def differs(likelihood: Tensor, is_unfit: Tensor) -> Tensor:
        if shared:
            likelihood = likelihood.log().where(counted, torch.nan).nanmean(shared, True).exp()
        return ((((likelihood - given).abs_() > tolerance) | is_unfit) & counted).any()

    no_logits = differs(torch.where(is_positive, output, -output).sigmoid_(), is_unfit)
    score = torch.where(is_positive, output > 0, output <= 0).float()
    is_inside = output.clamp(0, 1) == output
    if not can_read(no_logits) or no_logits or is_inside.all():
        is_unfit |= ~(is_inside | output.isnan())
        no_probabilities = differs(torch.where(is_positive, output, 1 - output), is_unfit)
        at_half = torch.where(is_positive, output > 0.5, output <= 0.5)
        score = torch.where(no_probabilities, score.masked_fill_(no_logits, torch.nan), at_half)
    return ScoredRows(losses, score, is_positive, counted, 2, is_decision=True)


def _not_one_per_row(losses: Tensor, rows: Tensor) -> ValueError:
    return ValueError(
        f"loss must return one value per row, {tuple(rows.shape)}, "
        f"but returned the shape {tuple(losses.shape)}"
    )


def _top(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest value or NaN, and its first place."""
    is_wide = values.shape[1] >= _WIDE_ROW and values.stride(1) == 1
    if not (is_wide and values.dtype == torch.float32 and can_read(values)):
        return values.max(1)
    # On the CPU numpy's argmax is vectorised, and torch's is not.
    rows = values.movedim(1, -1).numpy(force=True)
    places = torch.from_numpy(rows.argmax(-1))
    return _picked(values, places), places


def _picked(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(1, places.unsqueeze(1)).squeeze(1)


def _like(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape, and in a type that holds both."""
    target = like_input(_widened(target), output)
    return target.double() if output.dtype == torch.float64 else target


def _widened(values: Tensor) -> Tensor:
    if values.dtype == torch.float32:
        return values
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _without_lone_column(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.ndim == 2 else values
