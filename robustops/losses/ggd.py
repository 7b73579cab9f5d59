"""Greedy de-biasing (Han et al., GGE arXiv 2107.12651 and GGD arXiv 2112.10572)."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robustops.kernels.dtypes import total_type
from robustops.kernels.reference.ids import can_read
from robustops.losses.accumulation import Labels, SplitStep
from robustops.losses.criterion import Criterion
from robustops.losses.cross_entropy import ReducedLoss
from robustops.ops.debias import BiasLogits, as_scores, is_sigmoid
from robustops.ops.group_weights import refuse_recomputation
from robustops.ops.rows import as_chain

Model = TypeVar("Model", bound=nn.Module)


class GGDLoss(ReducedLoss):
    """The whole greedy objective, for one backward pass through the biased and the base models.

    Each biased model is fitted to what the chain before it leaves of the target, and the base
    model to what the whole chain leaves; see `pseudo_labels`. Biased logits that need no gradient
    add no term. Only the base model predicts.

    Args:
        total_steps: With T optimiser steps, use the curriculum lambda = sin(pi t / 2T). Without,
            use gradient supervision. t moves only in training mode with gradients enabled, and not
            on a non-finite loss.
        start: lambda at t = 0. The sine then runs from that value to 1.
        activation: "softmax", or "sigmoid" for binary cross-entropy on VQA-style soft scores.
        base: A criterion that computes the base model's term on the de-biased targets, such as a
            `GroupDROLoss` or a `LogitAdjustedLoss`. Its `ignore_index` holds for all the terms.
        **options: Those of `CrossEntropyLoss`. "mean" divides by the number of rows not ignored.

    Example:
        >>> GGDLoss()(torch.zeros(1, 2), torch.tensor([0]), torch.zeros(1, 2))
        tensor(0.3466)
    """

    _state = ("step",)

    def __init__(
        self,
        total_steps: int | None = None,
        *,
        start: float = 0.0,
        activation: str = "softmax",
        base: Criterion | None = None,
        **options: Any,
    ) -> None:
        if base is not None:
            if not isinstance(base, Criterion) or isinstance(base, GGDLoss):
                raise TypeError(
                    f"base must be another robustops criterion, got {type(base).__name__}"
                )
            for name in ("ignore_index", "reduction", "process_group", "synchronize"):
                inherited = getattr(base, name, "mean")
                if options.setdefault(name, inherited) != inherited:
                    raise ValueError(f"{name} differs from that of base; set it on base alone")
            if options.get("weight") is not None or options.get("label_smoothing"):
                raise ValueError("with a base, give weight and label_smoothing to the base")
        super().__init__(**options)
        if total_steps is not None and not total_steps >= 1:
            raise ValueError(f"total_steps must be at least 1, got {total_steps}")
        if not 0 <= start <= 1:
            raise ValueError(f"start is a value of lambda and must be in [0, 1], got {start}")
        if start and total_steps is None:
            raise ValueError("start needs total_steps")
        self.total_steps, self.start = total_steps, start
        self.is_binary = is_sigmoid(activation)
        self.base = base
        self.uses_groups = base is not None and base.uses_groups
        self.step = torch.zeros((), dtype=torch.int64, device="cpu")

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
        if can_read(self.step):
            return math.sin(min(self.step.item(), self.total_steps) * rate + phase)
        steps = self.step.to(total_type(self.step.device)).clamp(max=self.total_steps)
        return (steps * rate + phase).sin()

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        bias_logits: BiasLogits = (),
        *,
        prior: Tensor | None = None,
        group: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`group` is for a `base` that uses groups. The options are those of `cross_entropy`."""
        is_training = self._is_training()
        # First, because checkpointing stops recomputing once it has what the backward pass needs.
        if is_training and self.total_steps is not None and not torch.compiler.is_compiling():
            refuse_recomputation()
        if group is not None and not self.uses_groups:
            raise ValueError("group needs a base that uses groups, such as base=GroupDROLoss(...)")
        chain = as_chain(bias_logits)
        target, split = as_scores(target, input), self._current_split()
        shared = self._options(input, {"prior": prior, "is_binary": self.is_binary, **options})
        debias = {"bias_logits": chain, "curriculum": self._curriculum()}
        if self.base is None:
            loss = self._reduce(input, target, {**shared, **debias}, split)
        else:
            labels = (target, group) if self.uses_groups else (target,)
            loss = self.base(
                input, *labels, prior=prior, is_binary=self.is_binary, **debias, **options
            )

        terms_split = split
        if split is None and self.uses_groups and self._ranks(is_training) > 1:
            # A group criterion is exact across ranks by itself, so the other terms must be too.
            terms_split = self._begin_split([target], None, None)
        # Margins shape the base model's predictions, not the biased models'.
        # The other terms read the biased logits, so those are never overwritten.
        shared.update(logit_offset=None, target_margin=None, overwrite_logits=False)
        for position, logits in enumerate(chain):
            if logits.requires_grad and torch.is_grad_enabled():
                term = {**shared, "bias_logits": chain[:position]}
                loss = loss + self._reduce(logits, target, term, terms_split, is_recorded=False)

        if is_training and self.total_steps is not None:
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
        with (
            super().accumulate(targets, groups, masks=masks),
            nullcontext() if base is None else base.accumulate(targets, groups, masks=masks),
        ):
            yield

    def extra_repr(self) -> str:
        return f"total_steps={self.total_steps}, start={self.start}"

    def _end_split(self, split: SplitStep) -> None:
        if self.base is None:
            super()._end_split(split)
        if split.is_training and self.total_steps is not None:
            self._advance(split.loss)

    def _advance(self, loss: Tensor) -> None:
        if self._ranks(True) > 1:
            # One rank's overflow skips the optimiser step on all of them.
            loss = loss.sum()
            dist.all_reduce(loss, group=self.process_group)
        loss = loss.sum() if loss.ndim else loss
        self.step.add_(math.isfinite(loss) if can_read(loss) else loss.abs() < math.inf)


@torch.no_grad()
def self_ensemble_twin(model: Model) -> Model:
    """A freshly initialised copy of `model`: the biased model of self-ensembling, GGD_se.

    Layers reset themselves where they can. Any other trainable parameter is drawn from a normal
    distribution with its own mean and spread. Frozen parameters keep their values.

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
