"""Greedy de-biasing (Han et al., GGE arXiv 2107.12651 and GGD arXiv 2112.10572)."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, override

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robustops.losses import optimizer_steps
from robustops.losses.accumulation import Labels, Ranks, Reading, SplitStep, reduce_in_step
from robustops.losses.criterion import Criterion
from robustops.ops import Rows
from robustops.ops.cross_entropy import check_reduction
from robustops.ops.debias import (
    ONE_LOGIT_REMEDY,
    BiasLogits,
    as_scores,
    check_scores,
    is_sigmoid,
    pseudo_labels,
)
from robustops.ops.elements import like_input, shapes_match
from robustops.ops.heads import refuse_recomputation
from robustops.ops.rows import as_chain, refuse_one_class, split_curriculum
from robustops.support.assertions import can_read
from robustops.support.dtypes import total_type


class GGDLoss(Criterion):
    """The whole greedy objective, for one backward pass through the biased and the base models.

    Each biased model is fitted to what the chain before it leaves of the target, and the base
    model to what the whole chain leaves; see `pseudo_labels`. Biased logits that need no gradient
    add no term. Only the base model predicts.

    Args:
        total_steps: With T optimiser steps, use the curriculum lambda = sin(pi t / 2T). Without,
            use gradient supervision. t moves only in training mode with gradients enabled, and not
            on a non-finite loss. All the calls before one step of a torch optimiser count as one.
        start: lambda at t = 0. The sine then runs from that value to 1.
        activation: "softmax", or "sigmoid" for binary cross-entropy on VQA-style soft scores.
            By default the `loss` of `base`, or else "softmax".
        base: A criterion that computes the base model's term on the de-biased targets, such as a
            `GroupDROLoss` or a `LogitAdjustedLoss`. Its `ignore_index` holds for all the terms.
        weight, ignore_index, reduction, label_smoothing, process_group, synchronize: As in
            `CrossEntropyLoss`, but "mean" divides by the number of rows not ignored.

    Example:
        >>> GGDLoss()(torch.zeros(1, 2), torch.tensor([0]), torch.zeros(1, 2))
        tensor(0.3466)
    """

    _state = ("step",)
    _constants = ("_window",)
    _settings = ("total_steps", "start", "reduction")

    def __init__(
        self,
        total_steps: int | None = None,
        *,
        start: float = 0.0,
        activation: Literal["softmax", "sigmoid"] | None = None,
        base: Criterion | None = None,
        weight: Any = None,
        ignore_index: int | None = None,
        reduction: str | None = None,
        label_smoothing: float = 0.0,
        process_group: Ranks = None,
        synchronize: bool | None = None,
    ) -> None:
        if base is not None:
            _check_base(base, activation, weight is not None or bool(label_smoothing))
        super().__init__(
            weight,
            ignore_index=_shared(base, "ignore_index", ignore_index, -100),
            label_smoothing=label_smoothing,
            process_group=_shared(base, "process_group", process_group, None),
            synchronize=_shared(base, "synchronize", synchronize, True),
        )
        self.reduction = _shared(base, "reduction", reduction, "mean")
        check_reduction(self.reduction)
        if total_steps is not None and not total_steps >= 1:
            raise ValueError(f"total_steps must be at least 1, got {total_steps}")
        if not 0 <= start <= 1:
            raise ValueError(f"start is a value of lambda and must be in [0, 1], got {start}")
        if start and total_steps is None:
            raise ValueError("start needs total_steps")
        self.total_steps, self.start = total_steps, start
        self.is_binary = is_sigmoid(activation or ("softmax" if base is None else str(base.loss)))
        self.loss = "sigmoid" if self.is_binary else "softmax"
        self.base = base
        self.uses_groups = base is not None and base.uses_groups
        self.step = torch.zeros((), dtype=torch.int64, device="cpu")
        self._after_loading()

    @property
    @override
    def corrects_imbalance(self) -> Literal["classes", "groups"] | None:
        return None if self.base is None else self.base.corrects_imbalance

    @override
    def settings(self) -> dict[str, Any]:
        of_base = {} if self.base is None else self.base.settings()
        return super().settings() | {f"base.{name}": value for name, value in of_base.items()}

    @property
    def curriculum(self) -> Tensor | None:
        """lambda for the next step, or None under gradient supervision."""
        share = self._curriculum()
        return (
            torch.tensor(share, dtype=torch.float64, device="cpu")
            if isinstance(share, float)
            else share
        )

    def _curriculum(self) -> Tensor | float | None:
        """Python's arithmetic is far cheaper, where reading the step makes no device wait."""
        if self.total_steps is None:
            return None
        phase = math.asin(self.start)
        rate = (math.pi / 2 - phase) / self.total_steps
        steps = optimizer_steps.count(self.step, self._window)
        if isinstance(steps, int):
            return math.sin(min(steps, self.total_steps) * rate + phase)
        steps = steps.to(total_type(steps.device)).clamp(max=self.total_steps)
        return (steps * rate + phase).sin()

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        bias_logits: BiasLogits = (),
        *,
        prior: Any = None,
        group: Tensor | None = None,
        reduction: str | None = None,
        weight: Any = None,
        ignore_index: int | None = None,
        label_smoothing: float | None = None,
        sample_weight: Any = None,
        logit_offset: Any = None,
        target_margin: Any = None,
        overwrite_logits: bool = False,
    ) -> Tensor:
        """The sum of all the models' losses: a scalar, or with `reduction="none"` one per row.

        Args:
            input: The base model's logits, (N, C, ...).
            target, bias_logits, prior: As in `pseudo_labels`. A `base` whose loss is "sigmoid"
                lets single labels be `ignore_index`.
            group: For a `base` that uses groups.
            reduction, weight, ignore_index, label_smoothing, sample_weight, logit_offset,
                target_margin, overwrite_logits: As in `cross_entropy`.
        """
        is_training = self._is_training()
        has_clock = is_training and self.total_steps is not None
        # First, because checkpointing stops recomputing once it has what the backward pass needs.
        if has_clock and not torch.compiler.is_compiling():
            refuse_recomputation()
        if group is not None and not self.uses_groups:
            raise ValueError("group needs a base that uses groups, such as base=GroupDROLoss(...)")
        if not self.is_binary:
            refuse_one_class(input, None, ONE_LOGIT_REMEDY)
        self._follow(input)
        split = self._split and self._current_split(ignore_index=ignore_index, reduction=reduction)
        chain, curriculum = as_chain(bias_logits), self._curriculum()
        fixed = tuple([_fixed(logits) for logits in chain])
        ignored, missing = self.ignore_index if ignore_index is None else ignore_index, None
        if self.is_binary and self.base is not None and self.base.loss == "sigmoid":
            target, missing = _without_missing(target, input, ignored)
        target = as_scores(target, input, self.is_binary)
        if self.is_binary:
            check_scores(target)
        own_weight = self.weight if weight is None else weight
        settings = (
            1,
            ignored if missing is None else -100,
            self.label_smoothing if label_smoothing is None else label_smoothing,
            1.0,
            self.is_binary,
            False,
        )
        if self.base is None:
            on_device, on_host = split_curriculum(curriculum)
            vectors = own_weight, sample_weight, logit_offset, target_margin
            fields = *vectors, prior, on_device, fixed, *settings, on_host
            rows = Rows(input, target, None, *fields)
            loss = reduce_in_step(rows, reduction or self.reduction, split, overwrite_logits)
        else:
            options: dict[str, object] = {
                "reduction": reduction,
                "weight": weight,
                "ignore_index": ignore_index,
                "label_smoothing": label_smoothing,
                "sample_weight": sample_weight,
                "logit_offset": logit_offset,
                "target_margin": target_margin,
                "overwrite_logits": overwrite_logits or None,
            }
            labels = target
            if self.base.loss == "sigmoid":  # It keeps its own rows, which are single labels.
                labels = pseudo_labels(
                    target, fixed, prior=prior, activation="sigmoid", curriculum=curriculum
                )
                labels = labels if missing is None else labels.masked_fill(missing, ignored)
            else:
                options.update(
                    bias_logits=fixed, prior=prior, curriculum=curriculum, activation=self.loss
                )
            given = {name: value for name, value in options.items() if value is not None}
            loss = self.base(input, labels, *[group][: self.uses_groups], **given)

        terms_split = split
        if split is None and self.uses_groups and self._ranks(is_training) > 1:
            # A group criterion is exact across ranks by itself, so the other terms must be too.
            terms_split = self._begin_split([target], None, None)
        # Margins shape the base model's predictions, not the biased models'.
        shared = target, None, own_weight, sample_weight, None, None, prior, None
        for position, logits in enumerate(chain):
            if logits.requires_grad and torch.is_grad_enabled():
                if missing is not None:  # A sure no against a target of 0 adds nothing.
                    logits = logits.masked_fill(missing, -math.inf)
                term = Rows(logits, *shared, fixed[:position], *settings)
                # The other terms read the biased logits, so those are never overwritten.
                loss = loss + reduce_in_step(
                    term, reduction or self.reduction, terms_split, False, is_recorded=False
                )

        if has_clock:
            if split is None:
                self._advance(loss.detach())
            else:
                split.loss.add_(loss.detach().sum())
        return loss

    @contextmanager
    def accumulate(
        self, targets: Labels | None, groups: Labels | None = None, *, masks: Labels | None = None
    ) -> Iterator[None]:
        """As `Criterion.accumulate`, for `base` too."""
        base = self.base
        # Both read the labels, which may be generators.
        targets, groups, masks = (x if x is None else as_chain(x) for x in (targets, groups, masks))
        if targets is not None and base is not None and base.loss == "sigmoid":
            targets = [
                target if target.is_floating_point() else target.float() for target in targets
            ]
        with (
            super().accumulate(targets, groups, masks=masks),
            nullcontext() if base is None else base.accumulate(targets, groups, masks=masks),
        ):
            yield

    @override
    def extra_repr(self) -> str:
        return f"total_steps={self.total_steps}, start={self.start}"

    @override
    def _reading(self) -> Reading:
        # Under a sigmoid too, a row is all of a position's labels.
        return "softmax", self.ignore_index

    @override
    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        return super()._begin_split(targets, None, masks)

    @override
    def _end_split(self, split: SplitStep) -> None:
        if self.base is None and self.reduction == "mean":
            split.check_seen_here()
        if split.is_training and self.total_steps is not None:
            self._advance(split.loss)

    @override
    def _after_loading(self) -> None:
        self._window = optimizer_steps.new_window(self.step)
        if self.total_steps is not None:
            optimizer_steps.watch(self)

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.2.0 had neither `loss` nor a window.
        super().__setstate__({**state, "loss": "sigmoid" if state["is_binary"] else "softmax"})
        self._after_loading()

    def _advance(self, loss: Tensor) -> None:
        if self._ranks(True) > 1:
            # One rank's overflow skips the optimiser step on all of them.
            loss = loss.sum()
            dist.all_reduce(loss, group=self.process_group)
        loss = loss.sum() if loss.ndim else loss
        is_finite = math.isfinite(loss) if can_read(loss) else loss.abs() < math.inf
        optimizer_steps.advance(self.step, self._window, is_finite)


def _without_missing(target: Tensor, input: Tensor, ignored: int) -> tuple[Tensor, Tensor | None]:
    """Yes-or-no labels with 0 for those that are missing, and which those are."""
    if not (isinstance(target, Tensor) and shapes_match(target.shape, input.shape)):
        return target, None
    target = like_input(target, input)
    missing = (target if target.is_floating_point() else target.long()) == ignored
    return target.masked_fill(missing, 0), missing


def _fixed(logits: Any) -> Any:
    return logits.detach() if isinstance(logits, Tensor) and logits.requires_grad else logits


def _check_base(base: Any, activation: str | None, has_own_options: bool) -> None:
    if not isinstance(base, Criterion) or isinstance(base, GGDLoss):
        raise TypeError(f"base must be another robustops criterion, got {type(base).__name__}")
    if base.loss != "softmax" and (base.loss != "sigmoid" or activation == "softmax"):
        raise ValueError(f"a base whose loss is {base.loss!r} cannot be de-biased in this way")
    if has_own_options:
        raise ValueError("with a base, give weight and label_smoothing to the base")


def _shared(base: Criterion | None, name: str, given: Any, default: Any) -> Any:
    """A setting that holds for all the terms, and so is the base's if there is one."""
    if base is None:
        return default if given is None else given
    inherited = getattr(base, name, default)
    if given is not None and given != inherited:
        raise ValueError(f"{name} differs from that of base; set it on base alone")
    return inherited


@torch.no_grad()
def self_ensemble_twin[Model: nn.Module](model: Model) -> Model:
    """A freshly initialised copy of `model`: the biased model of self-ensembling, GGD_se.

    Layers reset themselves where they can. Any other trainable parameter is drawn from a normal
    distribution with its own mean and spread. Frozen parameters keep their values.

    Args:
        model: The base model, which is left as it is.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> torch.equal(self_ensemble_twin(model).weight, model.weight)
        False
    """
    twin = copy.deepcopy(model)
    for module in twin.modules():
        own = list(module.parameters(recurse=False))
        is_frozen = bool(own) and not any(parameter.requires_grad for parameter in own)
        if (reset := getattr(module, "reset_parameters", None)) and not is_frozen:
            reset()
    for fresh, original in zip(twin.parameters(), model.parameters(), strict=True):
        if not original.requires_grad:
            fresh.copy_(original)
        elif original.numel() > 1 and torch.equal(fresh, original):
            spread, mean = torch.std_mean(original.float())
            fresh.copy_(torch.randn_like(fresh) * spread + mean)
    return twin
