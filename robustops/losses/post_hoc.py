"""Corrects a trained model's logits for long-tailed classes (Menon et al., arXiv 2007.07314)."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from robustops.losses.margins import check_classes, check_offset, prior_offset
from robustops.ops import Rows
from robustops.ops.checks import check_floats, check_tensor
from robustops.ops.elements import along, like_input
from robustops.ops.group_reduce import group_reduce
from robustops.ops.rows import check_rows, refuse_one_class
from robustops.support.assertions import checked_ids, require
from robustops.support.counts import class_prior
from robustops.support.dtypes import compute_type


class TauSearch(NamedTuple):
    """The best tau, its score, and the score of every tau that was tried."""

    tau: float
    score: float
    scores: dict[float, float]


def adjust_logits(
    logits: Tensor,
    class_counts: Any,
    tau: float = 1.0,
    *,
    loss: Literal["softmax", "sigmoid"] = "softmax",
) -> Tensor:
    """z - tau log(pi), for a model trained with the plain loss. Classes are dimension 1.

    Under a sigmoid it is z - tau log(positives / negatives). The result has the shape of the
    logits, and is float32 for half-precision ones.

    Args:
        logits: The raw logits z, (N, C, ...).
        class_counts, tau, loss: As in `LogitAdjustedLoss`.

    Example:
        >>> adjust_logits(torch.tensor([[1.0, 0.0]]), [99, 1]).argmax(1)
        tensor([1])
    """
    offset = prior_offset(class_counts, tau, loss=loss)
    check_offset(check_floats(logits, "logits"), offset, loss)
    return logits - _along_classes(offset, logits)


def normalize_logits(logits: Tensor, classes: Any, tau: float = 1.0) -> Tensor:
    """The weight-normalisation baseline: z_k / nu_k^tau.

    Args:
        logits: The raw logits z, (N, C, ...), whose shape the result has.
        classes: The classifier's (C, ...) weight, which makes nu the norm of each class's row, or
            the (C,) class counts, which make nu the class frequencies.
        tau: The exponent; 0 changes nothing.

    Example:
        >>> normalize_logits(torch.ones(1, 2), torch.tensor([[3.0, 4.0], [0.0, 2.0]]))
        tensor([[0.2000, 0.5000]])
    """
    if isinstance(classes, Tensor) and classes.ndim > 1:
        norms = classes.detach().flatten(1).to(compute_type(classes.dtype)).norm(dim=1)
        require(norms > 0, "a class's weight row is zero, so it cannot be normalised")
        name = "the classifier's weight"
    else:
        norms, name = class_prior(classes), "class_counts"
    check_classes(check_floats(logits, "logits"), len(norms), name)
    return logits / _along_classes(norms**tau, logits)


@torch.no_grad()
def choose_tau(
    logits: Tensor,
    target: Tensor,
    class_counts: Any,
    *,
    loss: Literal["softmax", "sigmoid"] = "softmax",
    metric: Callable[[Tensor, Tensor], float | Tensor] | None = None,
    maximize: bool = True,
    taus: Iterable[float] = tuple(step / 20 for step in range(61)),
    adjust: Callable[[Tensor, Any, float], Tensor] = adjust_logits,
    ignore_index: int = -100,
) -> TauSearch:
    """Choose the post-hoc tau on validation logits. Ties go to the tau nearest 1.

    Args:
        logits: Raw validation logits, (N, C, ...).
        target: Their class ids, or under a sigmoid a 0 or 1 for each logit.
        class_counts: The training set's counts, or whatever else `adjust` takes.
        loss: "softmax" or "sigmoid", as in `LogitAdjustedLoss`.
        metric: Scores `(predicted ids, true ids)`, both flat and without the ignored rows. The
            default is balanced accuracy, under a sigmoid the mean of the labels' own; the tau that
            suits it can ruin IoU or precision.
        maximize: False if the metric is an error.
        taus: The values to try; by default 0 to 3 in steps of 0.05.
        adjust: `adjust_logits` or `normalize_logits`.
        ignore_index: Rows with this class id are left out.

    Example:
        >>> logits = torch.tensor([[9.0, 0.0], [1.0, 0.0]])
        >>> choose_tau(logits, torch.tensor([0, 1]), [99, 1])[:2]
        (1.0, 1.0)
    """
    read = _decisions if loss == "sigmoid" else _classes
    logits, counted, labels, cells = read(logits, target, ignore_index)
    if len(labels) == 0:
        raise ValueError("target has no row that is not ignored")
    adjust, scores = bound_to(adjust, loss), {}
    for tau in map(float, taus):
        adjusted = adjust(logits, class_counts, tau)
        predictions = ((adjusted > 0).long() if loss == "sigmoid" else adjusted.argmax(1))[counted]
        if metric is None:
            sides = 2 if loss == "sigmoid" else logits.shape[1]
            size = (int(cells.max()) // sides + 1) * sides
            hits = group_reduce(predictions == labels, cells, size)
            rates = hits.mean.masked_fill(hits.count == 0, math.nan).view(-1, sides)
            scores[tau] = float(rates.nanmean(1).nanmean())
        else:
            scores[tau] = float(metric(predictions, labels))
    usable = [tau for tau, score in scores.items() if not math.isnan(score)]
    if not usable:
        raise ValueError("taus is empty, or the metric was NaN for every tau")
    best = max(usable, key=lambda tau: (scores[tau] if maximize else -scores[tau], -abs(tau - 1)))
    return TauSearch(best, scores[best], scores)


def bound_to(adjust: Callable[..., Tensor], loss: str) -> Callable[[Tensor, Any, float], Tensor]:
    """`adjust_logits` needs to be told the loss. A user's own function knows it."""
    return partial(adjust, loss=loss) if adjust is adjust_logits else adjust


def _classes(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, ...]:
    """The logits, which rows count, their labels, and the class whose recall each adds to."""
    refuse_one_class(logits, target, 'pass loss="sigmoid" for one logit')
    rows = check_rows(Rows(logits, target))
    if rows.is_soft():
        raise TypeError(
            'target must hold integer class ids; for several labels pass loss="sigmoid"'
        )
    counted = rows.target.long() != ignore_index
    labels = checked_ids(rows.target, counted, rows.input.shape[1], "target")[counted]
    return rows.input, counted, labels, labels


def _decisions(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, ...]:
    """As `_classes`, where label k has the classes 2k, no, and 2k + 1, yes."""
    target = like_input(check_tensor(target, "target"), check_floats(logits, "logits")).float()
    counted = target != ignore_index
    require((target == 0) | (target == 1) | ~counted, "under a sigmoid target must hold 0 or 1")
    labels = target.long()
    numbers = torch.arange(logits.shape[1] if logits.ndim > 1 else 1, device=logits.device)
    cells = 2 * along(numbers, 1, logits.shape) + labels
    return logits, counted, labels[counted], cells[counted]


def _along_classes(vector: Tensor, logits: Tensor) -> Tensor:
    return along(vector.to(logits.device, compute_type(logits.dtype)), 1, logits.shape)
