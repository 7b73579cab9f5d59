"""Group DRO and its CVaR variant (Sagawa et al., ICLR 2020, arXiv 1911.08731)."""

import math
from functools import partial
from typing import Any, Literal, override

import torch
import torch.distributed as dist
from torch import Tensor

from robustops.losses.accumulation import Labels, Ranks, SplitStep, check_seen, reduce_in_step
from robustops.losses.criterion import Criterion, Loss
from robustops.losses.fused import FusedCriterion
from robustops.losses.row_functions import task_of
from robustops.ops import Cvar, Dro, Operands
from robustops.ops.checks import check_num_groups
from robustops.ops.group_reduce import given_losses
from robustops.ops.heads import apply_head, lagged_weights
from robustops.ops.step import run_step
from robustops.support.assertions import require
from robustops.support.counts import as_counts, as_vector

_ABSENT_RULES = ("compensated", "baseline", "zero")
# Keeps a group that is merely noisy from taking all the weight.
_RELATIVE_SMOOTHING = 1e-3


class GroupCriterion(FusedCriterion):
    """A weighted sum of the groups' mean losses, with weights that the losses themselves move."""

    uses_groups = True
    lagged: bool
    _constants = ("_per_group", "logit_offset", "pos_weight")
    _settings: tuple[str, ...] = ("lagged", "logit_offset", "pos_weight")

    def _set_groups(
        self, size: int, group_counts: Any, adjustment: Any, reference_loss: Any, logit_offset: Any
    ) -> None:
        self.num_groups = size = check_num_groups(size)
        self._refuse_unused(logit_offset=logit_offset)
        self.logit_offset = self._keep_vector(logit_offset, "logit_offset")
        counts = as_counts(1 if group_counts is None else group_counts, "group_counts", size)
        adjustment = as_vector(adjustment, "adjustment", size)
        if group_counts is None and adjustment.any():
            raise ValueError("adjustment needs group_counts")
        reference = as_vector(
            0 if reference_loss is None else reference_loss, "reference_loss", size
        )
        terms = torch.where(counts > 0, torch.stack([adjustment / counts.sqrt(), reference]), 0)
        require(terms.isfinite(), "adjustment and reference_loss must be finite")
        self._per_group = torch.cat([counts.unsqueeze(0), terms])

    @property
    @override
    def corrects_imbalance(self) -> Literal["classes", "groups"] | None:
        if self.logit_offset is not None:
            return "classes"
        return self.loss.corrects_imbalance if isinstance(self.loss, Criterion) else None

    @property
    def group_weights(self) -> Tensor:
        """The groups' current weights q, of shape (G,). They sum to 1."""
        weights, _ = lagged_weights(self._head(False, True, 1.0), self._per_group[0])
        return weights.to(torch.promote_types(torch.get_default_dtype(), torch.float32))

    def reduce(self, losses: Tensor, group: Tensor, mask: Tensor | None = None) -> Tensor:
        """One step on losses that you computed. Returns the weighted loss, a scalar.

        Args:
            losses: One for each row, (N, ...).
            group: An id for each row, position or sample.
            mask: Rows where this is false are ignored. It is shaped as `group` may be.

        Example:
            >>> losses, group = torch.tensor([1.0, 9.0]), torch.tensor([0, 0])
            >>> GroupDROLoss(1).reduce(losses, group, mask=losses < 5)
            tensor(1.)
        """
        self._follow(losses)
        batch = given_losses(losses, group, mask, self.num_groups)
        return self._reduce(batch, None, self._current_split(), False)

    @override
    def settings(self) -> dict[str, Any]:
        names = "group_counts", "adjustment", "reference_loss"
        return super().settings() | dict(zip(names, self._per_group, strict=True))

    @override
    def _margins(self, input: Tensor) -> tuple[Tensor | None, None, float]:
        return self.logit_offset, None, 1.0

    @override
    def _reduce(
        self, batch: Operands, reduction: str | None, split: SplitStep | None, overwrite: bool
    ) -> Tensor:
        if reduction is not None:
            raise TypeError(f"{type(self).__name__} takes no reduction: it weights the groups")
        if split is not None:
            return reduce_in_step(batch, "mean", split, overwrite)
        is_training = self._is_training()
        ranks = self._ranks(is_training)
        exchange = partial(dist.all_reduce, group=self.process_group) if ranks > 1 else None
        # DDP and FSDP average the ranks' gradients, which the number of ranks undoes.
        head = self._head(is_training, self.lagged, float(ranks))
        loss: Tensor = run_step(batch, head, overwrite, exchange)
        return loss

    @override
    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        split = super()._begin_split(targets, groups, masks)
        split.weigh(*lagged_weights(self._head(split.is_training, True, 1.0), split.counts))
        return split

    @override
    def _end_split(self, split: SplitStep) -> None:
        totals = split.add_ranks(split.totals)
        check_seen(totals[0, 1], split.counts)
        apply_head(totals, self._head(split.is_training, True, 1.0), torch.float32)

    def _head(self, is_training: bool, lagged: bool, gradient_scale: float) -> Dro | Cvar:
        raise NotImplementedError


class GroupDROLoss(GroupCriterion):
    """Online Group DRO: a drop-in loss that shifts weight to the groups that are doing worst.

    With L_g a group's mean loss in the batch and A_g = L_g + adjustment_g / sqrt(n_g), a step sets
    q to q exp(step_size (A - reference_loss)), normalised, and returns the sum of q_g A_g. The
    state moves only in training mode with gradients enabled, and not on a non-finite loss.

    Args:
        num_groups: The number of groups, G.
        loss: A row's loss. "softmax" is cross-entropy. "sigmoid" is binary cross-entropy on logits
            and "squared" the squared error, in which each element is a row. Or a torch loss, or a
            function of the input and the target that gives each row's loss.
        step_size: How fast q moves.
        group_counts: Each group's number of training examples, n_g. A group with none has weight 0.
        adjustment: One number, or one per group, that favours small groups. Needs `group_counts`.
        normalize: Divide the scores by the sum of their magnitudes before the update.
        absent: For a group that the batch lacks. "baseline" scores it at the running level of the
            others, and "zero" at a loss of 0, as in the authors' code. "compensated" scores as
            "baseline" does, and makes up the weight that the group missed when it is present.
        lagged: Weight the loss by q from before the update.
        reference_loss: Each group's best reachable loss, so that q follows the excess over it.
        smoothing: The share of the starting weights that is mixed back in at each step. By default
            0, or 0.001 with `relative`.
        relative: Measure the scores and `adjustment` in units of the running mean loss, so that
            the target's units do not matter. By default true for "squared" and for torch's
            regression losses.
        process_group: The ranks that share a step; all of them by default.
        synchronize: Add sums and counts across ranks, so that a split batch acts as one.
        weight, ignore_index, label_smoothing, logit_offset, pos_weight: For every call; see
            `forward`.

    Example:
        >>> criterion = GroupDROLoss(num_groups=2, step_size=1.0)
        >>> criterion.reduce(torch.tensor([1.0, 2.0]), torch.tensor([0, 1]))
        tensor(1.7311)
        >>> criterion.group_weights
        tensor([0.2689, 0.7311])
    """

    _optional_state = ("absence", "scale")
    _settings = (
        *GroupCriterion._settings,
        "step_size",
        "smoothing",
        "normalize",
        "absent",
        "relative",
    )

    def __init__(
        self,
        num_groups: int,
        *,
        loss: Loss = "softmax",
        step_size: float = 0.01,
        group_counts: Any = None,
        adjustment: Any = 0.0,
        normalize: bool = False,
        absent: str = "compensated",
        lagged: bool = False,
        reference_loss: Any = None,
        smoothing: float | None = None,
        relative: bool | None = None,
        process_group: Ranks = None,
        synchronize: bool = True,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_offset: Any = None,
        pos_weight: Any = None,
    ) -> None:
        super().__init__(
            loss, weight, pos_weight, ignore_index, label_smoothing, process_group, synchronize
        )
        self._set_groups(num_groups, group_counts, adjustment, reference_loss, logit_offset)
        self.relative = task_of(loss) == "values" if relative is None else bool(relative)
        if smoothing is None:
            smoothing = _RELATIVE_SMOOTHING if self.relative else 0.0
        if not 0 <= step_size < math.inf:
            raise ValueError(f"step_size must be finite and not negative, got {step_size}")
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must be in [0, 1], got {smoothing}")
        if absent not in _ABSENT_RULES:
            raise ValueError(f"absent must be one of {_ABSENT_RULES}, got {absent!r}")
        self.step_size, self.smoothing = float(step_size), float(smoothing)
        self.normalize, self.absent, self.lagged = bool(normalize), absent, bool(lagged)
        is_trained = (self._per_group[0] > 0).double()
        self.log_weights = (is_trained / is_trained.sum()).log()
        # The running level is level[0] / level[1].
        self.level = self.log_weights.new_zeros(2)
        self.absence = self.log_weights.new_zeros(self.num_groups)
        # The running mean loss is scale / level[1].
        self.scale = self.log_weights.new_zeros(1)
        self._let_file_lack("absence")

    @property
    def _state(self) -> tuple[str, ...]:  # type: ignore[override]
        absence = ("absence",) if self.absent == "compensated" else ()
        return "log_weights", "level", *absence, *(("scale",) if self.relative else ())

    def extra_repr(self) -> str:
        return f"num_groups={self.num_groups}, step_size={self.step_size}, absent={self.absent!r}"

    @override
    def _head(self, is_training: bool, lagged: bool, gradient_scale: float) -> Dro:
        return Dro(
            self._per_group,
            self.log_weights,
            self.level,
            self.absence if self.absent == "compensated" else None,
            self.scale if self.relative else None,
            is_training,
            lagged,
            gradient_scale,
            self.step_size,
            self.smoothing,
            self.normalize,
            self.absent != "zero",
        )

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.2.0 had none of these.
        zeros = state["level"].new_zeros
        earlier = {"absence": zeros(state["num_groups"]), "scale": zeros(1), "relative": False}
        super().__setstate__({**earlier, **state})

    @override
    def _check_loaded(self, loaded: dict[str, Tensor]) -> None:
        has_weight = loaded.get("log_weights", self.log_weights).isfinite().cpu()
        if not torch.equal(has_weight, self._per_group[0].cpu() > 0):
            raise ValueError("log_weights was saved with other empty groups than group_counts has")


class GroupCVaRLoss(GroupCriterion):
    """The mean loss of the worst groups that together hold the share `alpha` of the training set.

    Groups are ranked by a running mean of their loss plus adjustment_g / sqrt(n_g), and each in
    turn gets the weight f_g / alpha, f being its frequency, until the weights reach 1. A small
    `alpha` gives the worst group's loss. It is called as `GroupDROLoss` is.

    Args:
        group_counts: Each group's number of training examples, n_g, of shape (G,).
        alpha: The share of the training set to average over, in (0, 1].
        loss, adjustment, lagged, process_group, synchronize, weight, ignore_index,
            label_smoothing, logit_offset, pos_weight: As in `GroupDROLoss`.

    Example:
        >>> criterion = GroupCVaRLoss([90, 10], alpha=0.2)
        >>> criterion.reduce(torch.tensor([1.0, 2.0]), torch.tensor([0, 1]))
        tensor(1.5000)
    """

    _state = ("running_loss", "seen")
    _settings = (*GroupCriterion._settings, "alpha")

    def __init__(
        self,
        group_counts: Any,
        *,
        loss: Loss = "softmax",
        alpha: float = 0.2,
        adjustment: Any = 0.0,
        lagged: bool = False,
        process_group: Ranks = None,
        synchronize: bool = True,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_offset: Any = None,
        pos_weight: Any = None,
    ) -> None:
        super().__init__(
            loss, weight, pos_weight, ignore_index, label_smoothing, process_group, synchronize
        )
        counts = as_counts(group_counts, "group_counts")
        self._set_groups(len(counts), counts, adjustment, None, logit_offset)
        if not 0 < alpha <= 1:
            raise ValueError(f"alpha must be in (0, 1], got {alpha}")
        self.alpha, self.lagged = float(alpha), bool(lagged)
        self.running_loss = self._per_group.new_zeros(self.num_groups)
        self.seen = self._per_group.new_zeros(self.num_groups)

    def extra_repr(self) -> str:
        return f"num_groups={self.num_groups}, alpha={self.alpha}"

    @override
    def _head(self, is_training: bool, lagged: bool, gradient_scale: float) -> Cvar:
        state = self.running_loss, self.seen
        return Cvar(self._per_group, *state, is_training, lagged, gradient_scale, self.alpha)
