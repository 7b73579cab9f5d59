"""Every loss op and criterion behind one call, each beside its value from the float64 oracle."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import robustops as ro
from tests.support import oracle

GROUP_COUNTS = [5, 3, 2]


@dataclass
class Batch:
    logits: Tensor
    target: Tensor
    group: Tensor
    bias: Tensor
    ignore_index: int = -100

    @classmethod
    def random(cls, device, shape=(12, 6), dtype=torch.float32):
        logits, bias = (torch.randn(shape, device=device, dtype=dtype) for _ in range(2))
        target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
        group = torch.arange(shape[0], device=device) % len(GROUP_COUNTS)
        return cls(logits.requires_grad_(), target, group, bias)

    @property
    def by_class(self):
        """Counts, weights or an offset, in float32 whatever the logits are."""
        return torch.linspace(1, 2, self.logits.shape[1], device=self.logits.device)

    @property
    def counted(self):
        return oracle.counted_rows(self.logits, self.target, self.ignore_index)

    def exact(self):
        """In float64, with finite stand-ins for -inf and NaN that contribute nothing."""
        logits, bias = (x.double().nan_to_num(0, neginf=-1e4) for x in (self.logits, self.bias))
        return replace(self, logits=logits.detach().requires_grad_(), bias=bias.detach())


class Loss(NamedTuple):
    """`make(batch)` gives a function of batches like that one, which holds any state."""

    make: Callable[[Batch], Callable[[Batch], Tensor]]
    expected: Callable[[Batch], Tensor]


def call_criterion(criterion, batch):
    others = {"group": batch.group} if criterion.uses_groups else {}
    if isinstance(criterion, ro.GGDLoss):
        others["bias_logits"] = batch.bias
    return criterion(batch.logits, batch.target, **others)


class CriterionCall(torch.nn.Module):
    def __init__(self, make, batch):
        super().__init__()
        self.criterion = make(batch.by_class, ignore_index=batch.ignore_index)

    def forward(self, batch):
        return call_criterion(self.criterion, batch)


def _op(call, expected):
    return Loss(lambda _: lambda b: call(b, ignore_index=b.ignore_index), expected)


def _criterion(make, expected):
    return Loss(partial(CriterionCall, make), expected)


def _rows(b, **options):
    return oracle.row_losses(b.logits, b.target, ignore_index=b.ignore_index, **options)


def _mean(b, rows, weight=None):
    """As in torch, the mean of no rows is NaN and has a gradient of 0."""
    counts = b.counted
    if weight is not None and not b.target.is_floating_point():
        counts = counts * weight.double()[b.target * counts]
    return rows.sum() / counts.sum() if counts.any() else rows.sum() + torch.nan


def _totals(b, rows):
    return oracle.group_totals(rows, b.counted, b.group, len(GROUP_COUNTS))


def _group_means(b, rows):
    sums, counts = _totals(b, rows)
    return sums / counts.clamp(min=1)


def _first_step(b, method):
    sums, counts = _totals(b, _rows(b))
    return method(sums.cpu(), counts.cpu()).to(sums.device)


def _log_prior(b):
    return (b.by_class.double() / b.by_class.double().sum()).log()


def _importance(b):
    weights = sum(GROUP_COUNTS) / len(GROUP_COUNTS) / b.logits.new_tensor(GROUP_COUNTS)
    return weights[b.group].view(-1, *[1] * (b.logits.ndim - 2))


OPS = {
    "cross_entropy": _op(
        lambda b, **o: ro.cross_entropy(
            b.logits, b.target, logit_offset=b.by_class, reduction="none", **o
        ),
        lambda b: _rows(b, logit_offset=b.by_class),
    ),
    "group_cross_entropy": _op(
        lambda b, **o: ro.group_cross_entropy(b.logits, b.target, b.group, 3, **o).mean,
        lambda b: _group_means(b, _rows(b)),
    ),
    "group_reduce": _op(
        lambda b, **_: ro.group_reduce(b.logits[:, -1], b.group, 3, mask=b.counted).mean,
        lambda b: _group_means(b, b.logits[:, -1]),
    ),
    "pseudo_labels": _op(
        lambda b, **o: ro.pseudo_labels(b.target, b.logits, **o),
        lambda b: oracle.pseudo_labels(b.logits, b.target, [b.logits], ignore_index=b.ignore_index),
    ),
    "debiased_cross_entropy": _op(
        lambda b, **o: ro.debiased_cross_entropy(b.logits, b.target, b.bias, reduction="none", **o),
        lambda b: _rows(b, bias_logits=[b.bias]),
    ),
    "debiased_binary_cross_entropy": _op(
        lambda b, **o: ro.debiased_binary_cross_entropy(
            b.logits, b.target, b.bias, reduction="none", **o
        ),
        lambda b: _rows(b, bias_logits=[b.bias], is_binary=True),
    ),
}
CRITERIA = {
    "CrossEntropyLoss": _criterion(
        ro.CrossEntropyLoss, lambda b: _mean(b, _rows(b, weight=b.by_class), b.by_class)
    ),
    "LogitAdjustedLoss": _criterion(
        ro.LogitAdjustedLoss, lambda b: _mean(b, _rows(b, logit_offset=_log_prior(b)))
    ),
    "PairwiseMarginLoss": _criterion(
        lambda vector, **o: ro.PairwiseMarginLoss(target_margin=vector, **o),
        lambda b: _mean(b, _rows(b, target_margin=b.by_class)),
    ),
    "ImportanceWeightedLoss": _criterion(
        lambda _, **o: ro.ImportanceWeightedLoss(GROUP_COUNTS, **o),
        lambda b: _mean(b, _rows(b, sample_weight=_importance(b))),
    ),
    "GGDLoss": _criterion(
        lambda _, **o: ro.GGDLoss(10, start=0.5, **o),
        lambda b: _mean(b, _rows(b, bias_logits=[b.bias], curriculum=0.5)),
    ),
    "GroupDROLoss": _criterion(
        lambda _, **o: ro.GroupDROLoss(3, **o), lambda b: _first_step(b, oracle.GroupDRO(3))
    ),
    "GroupCVaRLoss": _criterion(
        lambda _, **o: ro.GroupCVaRLoss(GROUP_COUNTS, alpha=0.6, **o),
        lambda b: _first_step(b, oracle.GroupCVaR(GROUP_COUNTS, alpha=0.6)),
    ),
}
LOSSES = OPS | CRITERIA
GROUPED = [name for name in LOSSES if name.lower().startswith(("group", "importance"))]


def each(names=LOSSES, *, but=()):
    """Runs a test with each of the named losses as `loss`."""
    names = [name for name in names if name not in but]
    return pytest.mark.parametrize("loss", [LOSSES[name] for name in names], ids=names)


def value_and_gradient(call, batch):
    """`pseudo_labels` has no gradient, and gives None."""
    value = call(batch)
    if not value.requires_grad:
        return value, None
    return value.detach(), torch.autograd.grad(value.sum(), batch.logits)[0]
