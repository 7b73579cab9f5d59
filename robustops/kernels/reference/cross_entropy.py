"""Every row loss, as a sum over classes against one dense matrix of target weights."""

import math

import torch
from torch import Tensor

from robustops.kernels.interface import Rows
from robustops.kernels.reference.groups import row_groups, spread_over_rows, sum_by_group
from robustops.support.assertions import checked_ids, require
from robustops.support.dtypes import compute_type


def forward(rows: Rows) -> Tensor:
    """The rows' losses, or with groups their totals."""
    labels, counted = _labels(rows)
    logits, weights = _logits_and_weights(rows, labels, counted)
    if rows.is_binary:
        losses = -_weighted(weights, torch.nn.functional.logsigmoid(logits))
        losses = losses - _weighted(1 - weights, torch.nn.functional.logsigmoid(-logits))
    else:
        losses = -_weighted(weights, logits.log_softmax(1))
    losses = _scale_rows(rows, losses, counted)
    if rows.num_groups == 0:
        return losses.contiguous()
    counts = torch.ones_like(losses) if counted is None else counted
    if rows.weight is not None and rows.sums_class_weights():
        counts = counts * rows.weight.to(losses.dtype)[labels]
    ids = row_groups(rows.group, counted, rows.num_groups, losses)
    return sum_by_group(losses, counts, ids, rows.num_groups)


def backward(rows: Rows, upstream: Tensor, coefficient: Tensor | None) -> Tensor:
    labels, counted = _labels(rows)
    logits, weights = _logits_and_weights(rows, labels, counted)
    if rows.num_groups > 0:
        ids = row_groups(rows.group, counted, rows.num_groups, logits[:, 0])
        upstream = spread_over_rows(upstream, coefficient, ids)
    if rows.is_binary:
        gradient = logits.sigmoid() - weights
    else:
        gradient = weights.sum(1, keepdim=True) * logits.softmax(1) - weights
    upstream = _scale_rows(rows, upstream.to(logits.dtype) * rows.logit_scale, counted)
    return (gradient * upstream.unsqueeze(1)).to(rows.input.dtype)


def pseudo_labels(rows: Rows) -> Tensor:
    labels, counted = _labels(rows)
    # A copy, because without a bias this would be the caller's own tensor.
    return _debias(rows, _dense_targets(rows, labels, counted), counted).clone()


def check_curriculum(curriculum: Tensor) -> None:
    require((curriculum >= 0) & (curriculum <= 1), "curriculum must be in [0, 1]")


def _labels(rows: Rows) -> tuple[Tensor | None, Tensor | None]:
    """The index targets and which rows count, or neither for soft targets."""
    if rows.is_soft():
        return None, None
    counted = rows.target.long() != rows.ignore_index
    return checked_ids(rows.target, counted, rows.input.shape[1], "target"), counted


def _along_classes(rows: Rows, vector: Tensor) -> Tensor:
    vector = vector.to(compute_type(rows.input.dtype))
    return vector if rows.input.ndim == 2 else vector.unsqueeze(1)


def _blank_ignored(matrix: Tensor, counted: Tensor | None) -> Tensor:
    return matrix if counted is None else torch.where(counted.unsqueeze(1), matrix, 0)


def _dense_targets(rows: Rows, labels: Tensor | None, counted: Tensor | None) -> Tensor:
    dtype = compute_type(rows.input.dtype)
    if labels is None:
        return rows.target.to(dtype)
    classes = torch.arange(rows.input.shape[1], device=labels.device)
    one_hot = labels.unsqueeze(1) == (classes if labels.ndim == 1 else classes.unsqueeze(1))
    return _blank_ignored(one_hot.to(dtype), counted)


def _debias(rows: Rows, targets: Tensor, counted: Tensor | None) -> Tensor:
    if not rows.is_debiased():
        return targets
    terms = [logits.to(targets.dtype) for logits in rows.bias_logits]
    priors = [] if rows.prior is None else [rows.prior.to(targets.dtype)]
    if rows.is_binary:
        biased = torch.stack([*(term.sigmoid() for term in terms), *priors]).sum(0).clamp(max=1)
    else:
        biased = torch.stack([*terms, *(prior.log() for prior in priors)]).sum(0).softmax(1)
    if rows.host_curriculum is not None:
        return _blank_ignored(targets * (1 - rows.host_curriculum * biased), counted)
    if rows.curriculum is None:
        return _blank_ignored((targets - biased).clamp(0, 1), counted)
    check_curriculum(rows.curriculum)
    return _blank_ignored(targets * (1 - rows.curriculum.to(targets.dtype) * biased), counted)


def _logits_and_weights(
    rows: Rows, labels: Tensor | None, counted: Tensor | None
) -> tuple[Tensor, Tensor]:
    targets = _dense_targets(rows, labels, counted)
    logits = rows.input.to(targets.dtype) * rows.logit_scale
    if rows.logit_offset is not None:
        logits = logits + _along_classes(rows, rows.logit_offset)
    if rows.target_margin is not None:
        logits = torch.where(targets > 0, logits - _along_classes(rows, rows.target_margin), logits)
    weights = _debias(rows, targets, counted)
    if rows.label_smoothing > 0:
        kept: Tensor | float = 1.0
        if rows.is_debiased():
            # Scaled by the share of the target that is left, so that a one-hot target and its
            # index agree.
            before, after = targets.sum(1, keepdim=True), weights.sum(1, keepdim=True)
            kept = torch.where(before == 0, 1, after / before)
        spread = rows.label_smoothing / logits.shape[1]
        weights = (1 - rows.label_smoothing) * weights + spread * kept
    if rows.weight is not None:
        weights = weights * _along_classes(rows, rows.weight)
    if labels is None and not rows.is_binary:
        # A row of -inf logits that nothing points at has loss 0, not log 0.
        counted = ((logits != -math.inf) | (weights != 0)).any(1)
    return _blank_ignored(logits, counted), weights


def _weighted(weights: Tensor, log_probabilities: Tensor) -> Tensor:
    """A zero weight contributes 0 even on a -inf logit."""
    is_moot = (weights == 0) & (log_probabilities == -math.inf)
    return (weights * torch.where(is_moot, 0, log_probabilities)).sum(1)


def _scale_rows(rows: Rows, values: Tensor, counted: Tensor | None) -> Tensor:
    if rows.sample_weight is not None:
        scale = rows.sample_weight.to(values.dtype)
        values = values * (scale if counted is None else torch.where(counted, scale, 0))
    return values if counted is None else torch.where(counted, values, 0)
