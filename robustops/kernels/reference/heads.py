"""From the groups' totals to the loss. robustops/kernels/interface.py describes the heads.

Each function returns the loss, and the loss's derivative in each group's sum.
"""

import math

import torch
from torch import Tensor

from robustops.kernels.interface import Cvar, Dro, Share, Total
from robustops.support.assertions import can_read, require

# The weight of the past in the running level of Group DRO and the running losses of CVaR.
MEMORY = 0.9
# The same for a group's rate of absence.
ABSENCE_MEMORY = 0.97


def apply_head(
    totals: Tensor, head: Total | Share | Dro | Cvar, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if isinstance(head, Total):
        loss, coefficient = _total(totals, head)
    elif isinstance(head, Share):
        loss, coefficient = _share(totals, head)
    elif isinstance(head, Dro):
        loss, coefficient = _dro(totals, head)
    else:
        loss, coefficient = _cvar(totals, head)
    return loss.to(dtype), coefficient


def summarise(totals: Tensor, dtype: torch.dtype) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Each group's sum, count and mean, and the coefficient of the mean."""
    sums, counts = totals[0]
    divisor = counts.detach().clamp(min=1)
    return (sums.to(dtype, copy=True), counts.long(), (sums / divisor).to(dtype)), 1 / divisor


def _total(totals: Tensor, head: Total) -> tuple[Tensor, Tensor]:
    sums, counts = totals[0]
    divisor = counts.sum() if head.is_mean else counts.new_ones(())
    if head.group_weights is None:
        return sums[0] / divisor, (1 / divisor).unsqueeze(0)
    check_trained(counts, head.group_weights)
    return (sums * head.group_weights).sum() / divisor, head.group_weights / divisor


def _share(totals: Tensor, head: Share) -> tuple[Tensor, Tensor]:
    sums, counts = totals[0]
    if head.totals is not None:
        head.totals.add_(totals.detach())
    loss = (sums * head.coefficient).sum() + counts.detach().sum() * head.constant_per_row
    return loss, head.coefficient


def lagged_weights(head: Dro | Cvar, counts: Tensor) -> tuple[Tensor, Tensor | float]:
    """The weights of the groups' mean losses, and the constant that is added, before a step."""
    if head.is_training:
        check_trained(counts, head.constants[0])
    if isinstance(head, Cvar):
        return _cvar_weights(head), 0.0
    return _dro_weights(head, _next_absence(head, counts > 0), counts > 0)


def _dro(totals: Tensor, head: Dro) -> tuple[Tensor, Tensor]:
    step = _Step(totals, head)
    absence = _next_absence(head, step.is_present)
    lagged = _dro_weights(head, absence, step.is_present) if head.lagged else None
    if head.is_training:
        _move_weights(step, head, absence)
    return step.finish(*(lagged or _dro_weights(head, absence, step.is_present)))


def _dro_weights(head: Dro, absence: Tensor | None, is_present: Tensor) -> tuple[Tensor, Tensor]:
    weights = head.log_weights.exp()
    if absence is not None:
        weights = _compensated(weights, absence, is_present)
    # A relative adjustment is measured in the running mean loss.
    unit = 1.0 if head.scale is None else _ratio(head.scale[0], head.level[1])
    return weights, unit * (weights * head.constants[1]).sum()


def _move_weights(step: "_Step", head: Dro, absence: Tensor | None) -> None:
    log_weights, is_present = head.log_weights, step.is_present
    if head.absence is None or absence is None:
        shares = torch.where(is_present, log_weights, -math.inf).softmax(0)
    else:
        step.move(head.absence, absence)
        shares = _compensated(log_weights.exp(), absence, is_present)
    mass = MEMORY * head.level[1] + (1.0 if absence is None else shares.sum())
    unit: Tensor | float = 1.0
    if head.scale is not None:
        scale = MEMORY * head.scale + (shares * step.means.abs()).sum()
        unit = _ratio(scale[0], mass)
        step.move(head.scale, scale)
    scores = step.means + unit * step.adjustment - head.constants[2]
    level = MEMORY * head.level[0] + (shares * scores).sum()
    if head.absent_at_level or head.scale is not None:
        step.move(head.level, torch.stack([level, mass]))
    if head.absent_at_level:
        scores = torch.where(is_present, scores, _ratio(level, mass))
    is_trained = step.training_counts > 0
    scores = torch.where(is_trained, scores, 0)
    if head.normalize:
        scores = _ratio(scores, scores.abs().sum())
    elif isinstance(unit, Tensor):
        scores = _ratio(scores, unit)
    moved = (log_weights + head.step_size * scores).log_softmax(0)
    if head.smoothing > 0:
        uniform = is_trained.to(moved.dtype) / is_trained.sum()
        moved = ((1 - head.smoothing) * moved.exp() + head.smoothing * uniform).log()
    step.move(log_weights, moved)


def _next_absence(head: Dro, is_present: Tensor) -> Tensor | None:
    """None if this step compensates for nothing. It stays 0 for a group that is never absent."""
    if head.absence is None or not head.is_training:
        return None
    return ABSENCE_MEMORY * head.absence + (1 - ABSENCE_MEMORY) * (~is_present).to(head.absence)


def _compensated(weights: Tensor, absence: Tensor, is_present: Tensor) -> Tensor:
    """Weights whose mean over the steps is `weights`, though each counts only when present."""
    return torch.where(is_present, weights / (1 - absence), 0)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 0)


def _cvar(totals: Tensor, head: Cvar) -> tuple[Tensor, Tensor]:
    step, running_loss, seen = _Step(totals, head), head.running_loss, head.seen
    lagged = _cvar_weights(head) if head.lagged else None
    if head.is_training:
        mixed = torch.where(seen > 0, MEMORY * running_loss + (1 - MEMORY) * step.means, step.means)
        step.move(running_loss, torch.where(step.is_present, mixed, running_loss))
        step.move(seen, torch.where(step.is_present, 1, seen))
    return step.finish(_cvar_weights(head) if lagged is None else lagged, 0.0)


def _cvar_weights(head: Cvar) -> Tensor:
    """Fill the share `alpha` of the data from the worst group down; ties go to the lower id."""
    order = torch.argsort(head.running_loss + head.constants[1], descending=True, stable=True)
    sizes = head.constants[0][order]
    budget = head.alpha * sizes.sum()
    left = (budget - (sizes.cumsum(0) - sizes)).clamp(min=0)
    return torch.zeros_like(sizes).scatter(0, order, torch.minimum(sizes, left) / budget)


def check_trained(counts: Tensor, training_counts: Tensor) -> None:
    is_stray = (counts > 0) & (training_counts == 0)
    stray = int(is_stray.long().argmax()) if can_read(is_stray) else "an id"
    require(
        ~is_stray, f"group holds {stray}, but group_counts gives that group no training example"
    )


class _Step:
    """What Group DRO and CVaR share. Nothing here branches on a value, so a GPU never waits."""

    def __init__(self, totals: Tensor, head: Dro | Cvar) -> None:
        sums, self.counts = totals[0]
        self.training_counts, self.adjustment = head.constants[0], head.constants[1]
        self.gradient_scale = head.gradient_scale
        if head.is_training:
            check_trained(self.counts, self.training_counts)
        self.is_present = self.counts > 0
        self.means = sums / self.counts.clamp(min=1)
        self.plain_loss = sums.sum()
        self.is_usable = self.plain_loss.isfinite() & self.is_present.any()

    def move(self, state: Tensor, new: Tensor) -> None:
        state.copy_(torch.where(self.is_usable, new, state))

    def finish(self, weights: Tensor, constant: Tensor | float) -> tuple[Tensor, Tensor]:
        loss = torch.where(self.is_usable, (weights * self.means).sum() + constant, self.plain_loss)
        return loss, torch.where(self.is_present, self.gradient_scale * weights / self.counts, 0)
