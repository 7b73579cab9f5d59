"""The criterion's loss on a Transformers model's batches, with its own loss's further terms."""

import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustops.integrations.transformers.batches import (
    classes_first,
    labels_of,
    model_inputs,
    read_labels,
)
from robustops.integrations.transformers.models import logits_of, without_float32_copy
from robustops.integrations.transformers.own_loss import OwnLoss
from robustops.integrations.transformers.probe import LossProbe
from robustops.losses.group_dro import GroupCriterion

# The own loss is examined again after this many steps, or after that part of the steps so far.
_RECHECK = 8


class ModelPass(NamedTuple):
    """A model's outputs, the criterion's arguments, and what training adds to its loss."""

    outputs: Mapping[str, Tensor]
    logits: Tensor
    target: Tensor
    group: Tensor | None
    further_terms: Tensor | None


class Objective:
    """Lasts for one run, since it remembers what the model's own loss turned out to be.

    Its arguments are those of `GroupDROTrainer`, and the device that the model is on.
    """

    def __init__(
        self,
        criterion: GroupCriterion,
        column: str,
        shift_labels: bool | None,
        ignore_model_loss: bool,
        device: torch.device,
    ) -> None:
        self._criterion, self._column, self._device = criterion, column, device
        self._shift, self._keeps_terms = shift_labels, not ignore_model_loss
        # By whether the model was training, since a term may be added only then.
        self._own_losses: dict[bool, OwnLoss] = {}
        self._step = self._checked_at = 0
        self._is_check_due = self._was_unrecognised = False
        self._micro_batches = 1
        self._window: Generator[None] | None = None

    @property
    def knows_own_loss(self) -> bool:
        return True in self._own_losses

    def own_loss(self, model: nn.Module, batch: Mapping[str, Any], is_training: bool) -> OwnLoss:
        """`model` is unwrapped from DDP, and `batch` is on its device."""
        is_training = is_training or self.knows_own_loss
        if is_training not in self._own_losses:
            self._check(batch, is_training)
            model.train(is_training)
            self._own_losses[is_training] = self._examine(model, batch, is_training)
            self._checked_at, self._is_check_due = self._step, False
        return self._own_losses[is_training]

    def begin_step(self, step: int, last_step: int) -> None:
        """All ranks examine the own loss at the same steps, since a model may use collectives."""
        self.abandon_step()
        self._step, self._micro_batches = step, 1
        is_late = step - self._checked_at >= max(_RECHECK, step // _RECHECK)
        self._is_check_due = self._keeps_terms and (is_late or step == last_step)

    def split_step(self, batches: Sequence[Mapping[str, Any]]) -> None:
        self._micro_batches, self._window = len(batches), self._accumulate(batches)
        next(self._window)

    def end_micro_batch(self) -> None:
        if self._window is not None:
            next(self._window, None)

    def abandon_step(self) -> None:
        """A step that an error or a callback cut short leaves the criterion as it was."""
        if self._window is not None:
            self._window.close()
            self._window = None

    def run(self, wrapped: nn.Module, model: nn.Module, batch: Mapping[str, Any]) -> ModelPass:
        """Calls `wrapped`, which is `model` or that under DDP."""
        own = self.own_loss(model, batch, wrapped.training)
        target, group = self._labels(batch, own, wrapped.training)
        if wrapped.training and self._is_check_due:
            own = self._own_losses[True] = self._examine_again(model, batch, own)
            self._checked_at, self._is_check_due = self._step, False
        labels = {"labels": self._model_labels(model, batch)} if own.takes_labels else {}
        with without_float32_copy(model):
            outputs = wrapped(**model_inputs(batch, self._column), **labels)
        logits = classes_first(logits_of(outputs))
        if logits.ndim == 2 and logits.shape[1] > 1 and target.shape[1:] == (1,):
            target = target.squeeze(1)
        terms = (
            own.further_terms(model, outputs, labels.get("labels")) if wrapped.training else None
        )
        return ModelPass(outputs, logits, target, group, terms)

    def training_loss(self, found: ModelPass) -> Tensor:
        """This micro-batch's share of the step's loss."""
        loss: Tensor = self._criterion(found.logits, found.target, found.group)
        terms = found.further_terms
        return loss if terms is None else loss + terms / self._micro_batches

    def _accumulate(self, batches: Sequence[Mapping[str, Any]]) -> Generator[None]:
        """Holds the criterion's context open across Trainer's calls, one for each micro-batch."""
        labels = [self._labels(batch, self._own_losses[True], True) for batch in batches]
        with self._criterion.accumulate(*zip(*labels, strict=True)):
            for _ in batches:
                yield

    def _check(self, batch: Mapping[str, Any], is_training: bool) -> None:
        if is_training and self._column not in batch:
            raise ValueError(
                f"the training data has no {self._column!r} column; name the one that holds the "
                "groups with group_column="
            )
        if labels_of(batch).is_floating_point() and self._criterion.loss == "softmax":
            raise TypeError(
                f"labels must be class or token ids, not {labels_of(batch).dtype}: give the "
                'criterion loss="sigmoid" for yes-or-no labels, or loss="squared" for a regression'
            )

    def _labels(
        self, batch: Mapping[str, Any], own: OwnLoss, is_training: bool
    ) -> tuple[Tensor, Tensor | None]:
        self._check(batch, is_training)
        target, group = read_labels(
            batch, self._column, own.alignment, self._criterion.ignore_index
        )
        return target.to(self._device), None if group is None else group.to(self._device)

    def _examine(self, model: nn.Module, batch: Mapping[str, Any], is_training: bool) -> OwnLoss:
        keeps_terms = is_training and self._keeps_terms
        probe = LossProbe(model, self._model_ignore_index(model), self._shift, keeps_terms)
        with without_float32_copy(model):
            return probe.run(model_inputs(batch, self._column), self._model_labels(model, batch))

    def _examine_again(self, model: nn.Module, batch: Mapping[str, Any], known: OwnLoss) -> OwnLoss:
        """One odd batch must not end a long run, and a term that was seen once is kept."""
        try:
            found = self._examine(model, batch, is_training=True)
        except FloatingPointError:  # The step is then skipped, and that is reported.
            return known
        except torch.OutOfMemoryError:
            _warn("there is too little memory to see whether the model's own loss has a new term")
            return known
        except ValueError:
            if self._was_unrecognised:
                raise
            self._was_unrecognised = True
            _warn(f"the model's own loss at step {self._step} is no longer of a known form")
            return known
        self._was_unrecognised = False
        if known.replaced or not (found.replaced or found.takes_labels > known.takes_labels):
            return known
        _warn(
            f"the model's own loss has changed since step {self._checked_at}, which was noticed at "
            f"step {self._step}; training follows it from here on"
        )
        return found._replace(alignment=known.alignment)

    def _model_labels(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        labels = labels_of(batch)
        if labels.is_floating_point():
            return labels
        if self._criterion.loss in ("sigmoid", "squared"):
            return labels.float()
        is_ignored = labels == self._criterion.ignore_index
        return labels.long().masked_fill(is_ignored, self._model_ignore_index(model))

    def _model_ignore_index(self, model: nn.Module) -> int:
        config = type(getattr(model, "config", None))
        is_built_in = config.__module__.startswith("transformers.models.")
        return -100 if is_built_in else self._criterion.ignore_index


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
