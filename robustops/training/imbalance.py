"""Finds an imbalance that both the sampler and the criterion correct."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from robustops.data.batches import Batch
from robustops.data.sampling import BalancedSampler
from robustops.losses import Criterion, GGDLoss, LogitAdjustedLoss, PairwiseMarginLoss
from robustops.losses.group_dro import GroupCriterion
from robustops.training.importance import ImportanceWeightedLoss

# Draws that follow the criterion's counts reach this log-likelihood ratio once in e^12 runs.
_DECISIVE = 12
_MOST_ROWS = 4096
_CORRECTIONS = (GroupCriterion, ImportanceWeightedLoss, LogitAdjustedLoss, PairwiseMarginLoss)


def may_correct_twice(sampler: Any, criterion: Any) -> bool:
    is_balancing = isinstance(sampler, BalancedSampler | WeightedRandomSampler)
    return (
        is_balancing
        and isinstance(_base(criterion), _CORRECTIONS)
        and bool(criterion.corrects_imbalance)
    )


def check_corrected_once(sampler: Any, criterion: Any, batches: Iterable[Batch]) -> None:
    """Raise if the labels that are drawn fit equal shares better than the criterion's counts.

    The labels decide, since a sampler may balance something else, such as domains.
    """
    criterion = _base(criterion)
    log_shares, by_group = _assumed_log_shares(criterion), criterion.corrects_imbalance == "groups"
    is_drawn = log_shares.isfinite()
    log_ratios = torch.where(
        is_drawn, -is_drawn.double().sum(-1, keepdim=True).log() - log_shares, 0
    )
    evidence, rows = 0.0, 0
    for batch in batches:
        labels = batch.group if by_group else batch.target
        if labels is None:
            return
        evidence += _evidence(log_ratios, labels, not by_group and criterion.loss == "sigmoid")
        rows += len(labels)
        if evidence > _DECISIVE:
            raise ValueError(
                f"{type(sampler).__name__} has balanced the {'groups' if by_group else 'classes'}, "
                f"so {type(criterion).__name__} would correct their imbalance a second time; "
                "shuffle plainly, or train with a plain loss"
            )
        if evidence < -_DECISIVE or rows >= _MOST_ROWS:
            return


def _base(criterion: Any) -> Any:
    """The part of a criterion that would make a correction."""
    if isinstance(criterion, GGDLoss):
        return _base(criterion.base)
    if isinstance(criterion, GroupCriterion) and isinstance(criterion.loss, Criterion):
        return criterion.loss
    return criterion


def _assumed_log_shares(criterion: Any) -> Tensor:
    """The shares that the correction would make equal; under a sigmoid, two for each label."""
    match criterion:
        case ImportanceWeightedLoss(importance=weights):
            terms = [torch.where(weights > 0, -weights.log(), -torch.inf)]
        case LogitAdjustedLoss(loss="sigmoid"):
            terms = [F.pad(criterion.tau * criterion._log_prior.unsqueeze(1), (1, 0))]
        case LogitAdjustedLoss():
            terms = [criterion.tau * criterion._log_prior]
        case GroupCriterion(loss="sigmoid", logit_offset=Tensor() as offset):
            terms = [F.pad(offset.unsqueeze(1), (1, 0))]
        case GroupCriterion(logit_offset=Tensor() as offset):
            terms = [offset]
        case _:
            terms = [] if criterion.logit_offset is None else [criterion.logit_offset]
            terms += [] if criterion.row_weight is None else [-criterion.row_weight.log()]
    return torch.stack([term.detach().cpu().double() for term in terms]).sum(0).log_softmax(-1)


def _evidence(log_ratios: Tensor, labels: Tensor, is_sigmoid: bool) -> float:
    """The sum over the samples of their labels' mean log ratio. Each sample is one draw."""
    if is_sigmoid:
        positive = labels.double().reshape(len(labels), len(log_ratios.view(-1, 2)), -1)
        no, yes = log_ratios.view(-1, 2, 1).unbind(1)
        ratios, counted = no + (yes - no) * positive, positive >= 0
    elif labels.is_floating_point():
        if labels.shape[1:2] != log_ratios.shape:
            return 0  # the criterion names the fault
        ratios = labels.double().movedim(1, -1) @ log_ratios
        counted = torch.ones_like(ratios, dtype=torch.bool)
    else:
        counted = (labels.long() >= 0) & (labels.long() < len(log_ratios))
        ratios = log_ratios[labels.long() * counted]
    ratios, counted = (each.reshape(len(labels), -1) for each in (ratios * counted, counted))
    return float((ratios.sum(1) / counted.sum(1).clamp(min=1)).sum())
