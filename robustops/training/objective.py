"""How the trainer calls each kind of criterion."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustops.data.batches import Batch, logits_of, predict, run_model, to_device
from robustops.evaluation.scoring import RowLoss
from robustops.losses import Criterion, CrossEntropyLoss, GGDLoss
from robustops.losses.any_loss import (
    LossFunction,
    accumulate,
    fitted,
    is_cross_entropy,
    is_users_function,
    reduction_of,
)
from robustops.losses.probing import RefuseBroadcast
from robustops.losses.row_functions import formula, is_elementwise, option, task_of
from robustops.ops.cross_entropy import cross_entropy
from robustops.support import ranks

_MULTI_LABEL = (nn.MultiLabelSoftMarginLoss.forward, F.multilabel_soft_margin_loss)


class Objective:
    """A criterion with the base model and the biased models that feed it.

    Attributes:
        criterion: the user's, inside a `GGDLoss` if biased models need one.
        weighting: the criterion that holds group weights, if any.
    """

    def __init__(
        self, criterion: LossFunction, models: Sequence[nn.Module], device: torch.device
    ) -> None:
        reduction_of(criterion)
        if len(models) > 1 and not isinstance(criterion, GGDLoss):
            criterion = GGDLoss(base=_as_base(criterion))
        if isinstance(criterion, nn.Module):
            criterion.to(device)
        self.criterion, self.models, self.device = criterion, models, device
        self._uses_groups = getattr(criterion, "uses_groups", False)
        self._debiases = isinstance(criterion, GGDLoss)
        base = criterion.base if isinstance(criterion, GGDLoss) else criterion
        self.weighting: Any = base if hasattr(base, "group_weights") else None
        self.num_groups: int | None = (
            getattr(base, "num_groups", None) if self._uses_groups else None
        )
        # A group criterion is exact across ranks by itself, and accumulating would make it lagged.
        self._is_exact_alone = ranks.world_size() == 1 or self.weighting is not None
        self.ignore_index: int = option(criterion, "ignore_index", -100)
        self._may_read_mapping = self._may_broadcast = is_users_function(criterion)
        # Our other criteria check and fit their own operands.
        is_plain = not isinstance(criterion, Criterion) or type(criterion) is CrossEntropyLoss
        task = task_of(criterion) if is_plain else None
        self._is_softmax, self._is_elementwise = task == "classes", task not in (None, "classes")

    def split(self, batches: list[Batch], accumulating: bool) -> AbstractContextManager[Any]:
        """The context of one step, which yields the function that `loss` needs."""
        groups: Any = [batch.group for batch in batches] if self._uses_groups else None
        if groups is not None and any(group is None for group in groups):
            raise ValueError(
                f"{type(self.criterion).__name__} needs batches of (input, target, group)"
            )
        if self._is_exact_alone and not accumulating:
            return nullcontext(self.criterion)
        return accumulate(self.criterion, [batch.target for batch in batches], groups)

    def loss(self, criterion: LossFunction, batch: Batch) -> Tensor:
        output = run_model(self.models[0], batch.input, self.device)
        if self._may_read_mapping and isinstance(output, Mapping) and "logits" not in output:
            # A user's function may want the `aux` beside a segmentation model's `out`.
            try:
                return self._loss_of(criterion, output, batch)
            except (TypeError, AttributeError):
                if "out" not in output:
                    raise
                loss = self._loss_of(criterion, output["out"], batch)
                self._may_read_mapping = False
                return loss
        return self._loss_of(criterion, logits_of(output), batch)

    def _loss_of(self, criterion: LossFunction, output: Any, batch: Batch) -> Tensor:
        if self._is_softmax and isinstance(output, Tensor) and output.shape[1:2] == (1,):
            raise ValueError(
                f"cross-entropy over the one class of an output of shape {tuple(output.shape)} is "
                "always 0, so nothing would train; use BCEWithLogitsLoss or MSELoss"
            )
        if self._debiases:
            options = {"group": batch.group} if self._uses_groups else {}
            prior = to_device(batch.prior, self.device)
            return criterion(output, batch.target, self._bias_logits(batch), prior=prior, **options)
        if batch.prior is not None or len(batch.bias_logits) > 0:
            raise ValueError("a batch's bias_logits and prior need biased_models or a GGDLoss")
        labels = (batch.target, batch.group) if self._uses_groups else (batch.target,)
        if self._is_elementwise:
            return criterion(output, fitted(self.criterion, output, batch.target))
        if self._may_broadcast and isinstance(output, Tensor) and output.numel() > 1:
            self._may_broadcast = output.shape[0] == 1  # one sample cannot show it
            if output.shape != batch.target.shape and is_elementwise(output, batch.target):
                with RefuseBroadcast(output, batch.target):
                    return criterion(output, *labels)
        return criterion(output, *labels)

    def validation_loss(self) -> RowLoss:
        """The plain loss of the criterion's task, with no weights, margins or smoothing."""
        criterion = self.criterion
        if isinstance(criterion, Criterion):
            loss: RowLoss = criterion.loss
            return loss
        if is_cross_entropy(criterion):
            return "softmax"
        if task_of(criterion) == "logits" or formula(criterion) in _MULTI_LABEL:
            return "sigmoid"
        return criterion if self._is_elementwise else self._by_row

    def _by_row(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss under a function of the user's; cross-entropy for class ids."""
        if not (target.is_floating_point() or is_elementwise(output, target)):
            return cross_entropy(output, target, ignore_index=self.ignore_index, reduction="none")
        rows = output.unsqueeze(1), target.unsqueeze(1)
        try:
            return torch.vmap(self.criterion)(*rows)
        except RuntimeError as error:
            if not target.is_floating_point():  # vmap cannot follow a mask of ignored labels
                return torch.stack(list(map(self.criterion, *rows)))
            error.add_note(
                "Validation applies the criterion to each row through torch.vmap. If it cannot "
                "run so, pass val_loss=, a function that gives each row's loss."
            )
            raise

    def _bias_logits(self, batch: Batch) -> list[Tensor]:
        biased = self.models[1:]
        inputs = [batch.input] * len(biased) if batch.bias_inputs is None else batch.bias_inputs
        if isinstance(inputs, Tensor) or len(inputs) != len(biased):
            raise ValueError(
                f"bias_inputs must be a list with one input for each of {len(biased)} biased models"
            )
        given = to_device(batch.bias_logits, self.device)
        return [
            *([given] if isinstance(given, Tensor) else given),
            *(predict(*pair, self.device) for pair in zip(biased, inputs, strict=True)),
        ]


def _as_base(criterion: Any) -> Criterion:
    """The robustops criterion that equals this one, since only those can be de-biased."""
    if isinstance(criterion, Criterion):
        return criterion
    softmax = formula(criterion) in (nn.CrossEntropyLoss.forward, F.cross_entropy, cross_entropy)
    if not softmax or reduction_of(criterion) != "mean":
        raise TypeError(
            "biased_models need a robustops criterion or torch's mean cross-entropy, "
            f'got {criterion}; for binary cross-entropy pass GGDLoss(activation="sigmoid")'
        )
    return CrossEntropyLoss(
        option(criterion, "weight"),
        ignore_index=option(criterion, "ignore_index", -100),
        label_smoothing=option(criterion, "label_smoothing", 0.0),
    )
