"""Each loss as users call it, beside the same formula in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import robustops
from bench.problems import Data

CrossEntropy = Callable[..., Tensor]
CURRICULUM = 0.5


class Pair(NamedTuple):
    """`ours` takes the logits and a call's options; `plain` the logits and a cross-entropy."""

    ours: Callable[..., Tensor]
    plain: Callable[[Tensor, CrossEntropy], Tensor]
    # Biased models' logits or dense targets, which each pass must read too.
    biases: tuple[Tensor, ...] = ()


def _function(data: Data) -> Pair:
    return Pair(
        lambda z, **call: robustops.cross_entropy(z, data.target, **data.options, **call),
        lambda z, f: f(z, data.target, **data.options),
    )


def _module(data: Data) -> Pair:
    criterion = robustops.CrossEntropyLoss(**data.options)
    return _function(data)._replace(ours=lambda z, **call: criterion(z, data.target, **call))


def _group_means(data: Data, losses: Tensor) -> Tensor:
    """A sample's rows share a group, so they are added up first."""
    losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
    counts = torch.ones_like(losses) if data.target.is_floating_point() else data.target != -100
    if losses.ndim > 1:
        losses, counts = losses.flatten(1).sum(1), counts.flatten(1).sum(1)
    zeros = losses.new_zeros(data.num_groups)
    counts = zeros.index_add(0, data.group, counts.to(losses.dtype))
    return zeros.index_add(0, data.group, losses) / counts.clamp(min=1)


def _row_losses(data: Data, logits: Tensor, cross_entropy: CrossEntropy) -> Tensor:
    return cross_entropy(logits, data.target, reduction="none", **data.options)


def _group_cross_entropy(data: Data) -> Pair:
    labels = data.target, data.group, data.num_groups
    return Pair(
        lambda z: robustops.group_cross_entropy(z, *labels, **data.options).mean.max(),
        lambda z, f: _group_means(data, _row_losses(data, z, f)).max(),
    )


def _group_reduce(data: Data) -> Pair:
    """The logits stand for a loss per token."""
    data = data._replace(target=data.leaf.detach())
    group = data.group
    return Pair(
        lambda z: robustops.group_reduce(z, group, data.num_groups).mean.max(),
        lambda z, f: _group_means(data, z).max(),
    )


def _plain_dro_step(data: Data) -> Callable[[Tensor], Tensor]:
    """The authors' rule for absent groups, which is cheaper than our default."""
    log_weights = torch.zeros(data.num_groups, device=data.leaf.device)

    def step(means: Tensor) -> Tensor:
        log_weights.copy_((log_weights + 0.01 * means.detach()).log_softmax(0))
        return (log_weights.exp() * means).sum()

    return step


def _group_dro(data: Data) -> Pair:
    criterion = robustops.GroupDROLoss(data.num_groups, **data.options)
    step = _plain_dro_step(data)
    return Pair(
        lambda z, **call: criterion(z, data.target, data.group, **call),
        lambda z, f: step(_group_means(data, _row_losses(data, z, f))),
    )


def _group_cvar(data: Data) -> Pair:
    counts = data.group.bincount(minlength=data.num_groups)
    criterion, shares = robustops.GroupCVaRLoss(counts), counts / counts.sum() / 0.2
    running = torch.zeros_like(shares)

    def plain(logits: Tensor, cross_entropy: CrossEntropy) -> Tensor:
        means = _group_means(data, _row_losses(data, logits, cross_entropy))
        order = running.lerp_(means.detach(), 0.1).argsort(descending=True)
        left = (1 - shares[order].cumsum(0) + shares[order]).clamp(min=0)
        return (left.minimum(shares[order]) * means[order]).sum()

    return Pair(lambda z: criterion(z, data.target, data.group), plain)


def _importance(data: Data) -> Pair:
    counts = data.group.bincount(minlength=data.num_groups)
    criterion, weights = robustops.ImportanceWeightedLoss(counts), counts.float().mean() / counts
    return Pair(
        lambda z: criterion(z, data.target, data.group),
        lambda z, f: (weights[data.group] * _row_losses(data, z, f)).mean(),
    )


def _logit_adjusted(data: Data) -> Pair:
    criterion = robustops.LogitAdjustedLoss(data.class_counts, **data.options)
    offset = (data.class_counts / data.class_counts.sum()).log().to(data.leaf.dtype)
    offset = offset.view(-1, *[1] * (data.leaf.ndim - 2))
    return Pair(
        lambda z: criterion(z, data.target), lambda z, f: f(z + offset, data.target, **data.options)
    )


def _ldam(data: Data) -> Pair:
    # The logits are normal, not cosines, so this scale gives the spread that 30 gives those.
    criterion = robustops.PairwiseMarginLoss.ldam(data.class_counts, scale=3)
    margins = 0.5 * (data.class_counts.min() / data.class_counts) ** 0.25
    column = data.target.unsqueeze(1)
    return Pair(
        lambda z: criterion(z, data.target),
        lambda z, f: f(3 * z.scatter_add(1, column, -margins[column].to(z.dtype)), data.target),
    )


def _plain_debiased(data: Data, logits: Tensor, bias: Tensor, f: CrossEntropy) -> Tensor:
    if data.target.is_floating_point():
        return F.cross_entropy(logits, (data.target - bias.softmax(1)).clamp(0, 1))
    kept = 1 - CURRICULUM * (-_row_losses(data, bias, f)).exp()
    return (kept * _row_losses(data, logits, f)).mean()


def _debiased(data: Data) -> Pair:
    bias = torch.randn_like(data.leaf)
    options: dict[str, Any] = {} if data.target.is_floating_point() else {"curriculum": CURRICULUM}
    return Pair(
        lambda z: robustops.debiased_cross_entropy(z, data.target, bias, **options),
        lambda z, f: _plain_debiased(data, z, bias, f),
        (bias,),
    )


def _debiased_binary(data: Data) -> Pair:
    bias = torch.randn_like(data.leaf)

    def plain(logits: Tensor, _: CrossEntropy) -> Tensor:
        labels = (data.target - bias.sigmoid()).clamp(0, 1)
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(logits)

    return Pair(
        lambda z: robustops.debiased_binary_cross_entropy(z, data.target, bias), plain, (bias,)
    )


def _ggd(data: Data) -> Pair:
    """The biased model is trained too."""
    bias = torch.randn_like(data.leaf).requires_grad_()
    criterion = robustops.GGDLoss(total_steps=10**9, start=CURRICULUM)
    return Pair(
        lambda z: criterion(z, data.target, bias),
        lambda z, f: _plain_debiased(data, z, bias.detach(), f) + f(bias, data.target),
        (bias,),
    )


def _by_element(data: Data, loss: str) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Targets of the logits' shape, and each element's loss in plain PyTorch."""
    target = torch.rand_like(data.leaf.detach())
    if loss == "squared":
        return target, lambda z: F.mse_loss(z, target, reduction="none")
    target = target.round()
    return target, lambda z: F.binary_cross_entropy_with_logits(z, target, reduction="none")


def _element_dro(loss: str, data: Data) -> Pair:
    target, losses_of = _by_element(data, loss)
    criterion = robustops.GroupDROLoss(data.num_groups, loss=loss, relative=False)
    step = _plain_dro_step(data)
    return Pair(
        lambda z: criterion(z, target, data.group),
        lambda z, f: step(_group_means(data._replace(target=target), losses_of(z))),
        (target,),
    )


def _element_importance(loss: str, data: Data) -> Pair:
    target, losses_of = _by_element(data, loss)
    counts = data.group.bincount(minlength=data.num_groups)
    criterion = robustops.ImportanceWeightedLoss(counts, loss=loss)
    weights = counts.float().mean() / counts
    return Pair(
        lambda z: criterion(z, target, data.group),
        lambda z, f: (weights[data.group].unsqueeze(1) * losses_of(z)).mean(),
        (target,),
    )


def _sigmoid_adjusted(data: Data) -> Pair:
    target, _ = _by_element(data, "sigmoid")
    counts = torch.stack([2000 - data.class_counts, data.class_counts], 1)
    criterion = robustops.LogitAdjustedLoss(counts, loss="sigmoid")
    offset = (counts[:, 1] / counts[:, 0]).log().to(data.leaf.dtype)
    return Pair(
        lambda z: criterion(z, target),
        lambda z, f: F.binary_cross_entropy_with_logits(z + offset, target),
        (target,),
    )


def _pseudo_labels(data: Data) -> Pair:
    return Pair(
        lambda z: robustops.pseudo_labels(data.target, z),
        lambda z, f: (data.target - z.softmax(1)).clamp(0, 1),
    )


METHODS: dict[str, Callable[[Data], Pair]] = {
    "cross_entropy": _function,
    "CrossEntropyLoss": _module,
    "group_cross_entropy": _group_cross_entropy,
    "group_reduce": _group_reduce,
    "GroupDROLoss": _group_dro,
    "GroupCVaRLoss": _group_cvar,
    "ImportanceWeightedLoss": _importance,
    "LogitAdjustedLoss": _logit_adjusted,
    "PairwiseMarginLoss.ldam": _ldam,
    "debiased_cross_entropy": _debiased,
    "debiased_binary_cross_entropy": _debiased_binary,
    "GGDLoss": _ggd,
    "pseudo_labels": _pseudo_labels,
    "GroupDROLoss sigmoid": partial(_element_dro, "sigmoid"),
    "GroupDROLoss squared": partial(_element_dro, "squared"),
    "ImportanceWeightedLoss sigmoid": partial(_element_importance, "sigmoid"),
    "ImportanceWeightedLoss squared": partial(_element_importance, "squared"),
    "LogitAdjustedLoss sigmoid": _sigmoid_adjusted,
}
