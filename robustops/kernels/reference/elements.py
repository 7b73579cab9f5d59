"""Losses of single elements: given ones, binary cross-entropy on logits, and squared error."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustops.kernels.interface import Elements
from robustops.kernels.reference.groups import row_groups, spread_over_rows, sum_by_group
from robustops.support.assertions import require
from robustops.support.dtypes import compute_type

STRAY_TARGET = 'target must lie in [0, 1] or be ignore_index; for a regression use loss="squared"'


def forward(batch: Elements) -> Tensor:
    """The rows' losses, or with groups their totals."""
    counted, input, target = _read(batch)
    if target is None:
        losses = input
    elif batch.is_sigmoid:
        positive, negative = _sides(batch, target)
        losses = -_times(positive, F.logsigmoid(input)) - _times(negative, F.logsigmoid(-input))
    else:
        losses = (input - target).square()
    losses = _scale(batch, losses, counted)
    if batch.num_groups == 0:
        return losses
    ids = row_groups(batch.group, counted, batch.num_groups, losses)
    counts = torch.ones_like(ids) if counted is None else counted
    return sum_by_group(losses, counts, ids, batch.num_groups)


def backward(batch: Elements, upstream: Tensor, coefficient: Tensor | None) -> Tensor:
    counted, input, target = _read(batch)
    if batch.num_groups > 0:
        ids = row_groups(batch.group, counted, batch.num_groups, input)
        upstream = spread_over_rows(upstream, coefficient, ids)
    gradient = upstream.to(input.dtype)
    if target is not None and batch.is_sigmoid:
        positive, negative = _sides(batch, target)
        gradient = gradient * (negative * input.sigmoid() - positive * (-input).sigmoid())
    elif target is not None:
        gradient = gradient * 2 * (input - target)
    return _scale(batch, gradient, counted).to(batch.input.dtype).contiguous()


def _read(batch: Elements) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Which rows count, and the input and the target with 0 in the other rows."""
    dtype, counted = compute_type(batch.input.dtype), batch.mask
    input = batch.input.to(dtype)
    if batch.logit_offset is not None:
        input = input + _cycle(batch.logit_offset, batch.logit_offset_repeat, input)
    if batch.target is None:
        return counted, _blank(input, counted), None
    target = batch.target.to(dtype)
    if batch.is_sigmoid:
        is_labelled = target != batch.ignore_index
        counted = is_labelled if counted is None else counted & is_labelled
        # NaN passes, and makes the loss NaN.
        require(~(((target < 0) | (target > 1)) & counted), STRAY_TARGET)
    return counted, _blank(input, counted), _blank(target, counted)


def _sides(batch: Elements, target: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the positive and the negative label."""
    if batch.pos_weight is None:
        return target, 1 - target
    return target * _cycle(batch.pos_weight, batch.pos_weight_repeat, target), 1 - target


def _cycle(vector: Tensor, repeat: int, like: Tensor) -> Tensor:
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    return vector.to(like.dtype)[places // repeat % len(vector)]


def _times(weights: Tensor, log_probabilities: Tensor) -> Tensor:
    """A zero weight contributes 0 even on an infinite logit."""
    is_moot = (weights == 0) & (log_probabilities == -torch.inf)
    return weights * torch.where(is_moot, 0, log_probabilities)


def _scale(batch: Elements, values: Tensor, counted: Tensor | None) -> Tensor:
    if batch.sample_weight is not None:
        factors = _cycle(batch.sample_weight, batch.sample_weight_repeat, values)
        values = values * _blank(factors, counted)
    return _blank(values, counted)


def _blank(values: Tensor, counted: Tensor | None) -> Tensor:
    return values if counted is None else torch.where(counted, values, 0)
