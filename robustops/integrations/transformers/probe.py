"""Learns from one batch what a model's own loss is made of, so that a criterion can replace it.

The own loss is compared with each standard loss by its gradient with respect to the logits. Values
alone would not do: an untrained model has nearly the same loss whether or not labels are shifted.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustops.integrations.transformers.batches import Alignment, classes_first
from robustops.integrations.transformers.models import (
    UnknownRouterWeightError,
    logits_of,
    router_loss,
)
from robustops.integrations.transformers.own_loss import OwnLoss, StandardLoss
from robustops.support.backups import undisturbed


class _Pass(NamedTuple):
    """One forward pass with labels, detached from its graph.

    Attributes:
        routers: The routers' part of `loss`, or None if their weights are not known.
        loss_names: The outputs that hold a term of the loss.
        gradient: That of `loss` with respect to `logits`, if it was computed from them.
        bypasses_logits: Whether `loss` also reaches a parameter in some other way.
    """

    labels: Tensor
    logits: Tensor
    loss: Tensor
    routers: Tensor | float | None
    loss_names: set[str]
    gradient: Tensor | None
    bypasses_logits: bool


class LossProbe:
    """Runs a model on one batch, a few times and without a trace, to find its `OwnLoss`.

    Args:
        model: The model, unwrapped from DDP, and in the mode that it will run in.
        ignore_index: The label that the model leaves out.
        shift: The user's word on whether labels are shifted, if any.
        keeps_terms: Whether the own loss's further terms are wanted.
    """

    def __init__(
        self, model: Any, ignore_index: int, shift: bool | None, keeps_terms: bool
    ) -> None:
        self._model, self._ignore_index = model, ignore_index
        self._shift, self._keeps_terms = shift, keeps_terms

    def run(self, inputs: Mapping[str, Any], labels: Tensor) -> OwnLoss:
        """`inputs` and `labels` are as the model is to be given them."""
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd cannot use a tensor that was made in inference mode.
            inputs = {k: v.clone() if isinstance(v, Tensor) else v for k, v in inputs.items()}
            for sample, its_labels in self._samples(inputs, labels):
                if (first := self._pass(sample, self._telling(its_labels))) is not None:
                    return self._from_own_loss(first, sample)
            return self._without_own_loss(inputs, labels.clone())

    def _from_own_loss(self, first: _Pass, inputs: Mapping[str, Any]) -> OwnLoss:
        name = type(self._model).__name__
        if first.logits.isnan().any():
            raise FloatingPointError(
                f"{name} gives NaN on the first batch, which its loss is checked on"
            )
        unlabelled = self._outputs_without_labels(inputs)
        takes_labels = unlabelled is None or not _is_same_output(unlabelled, first)
        standard, has_terms = self._recognised(first, inputs)
        if standard is None and self._keeps_terms:
            raise ValueError(
                f"the loss that {name} computes, {first.loss.item():.6g} on one batch, is "
                "not a mean cross-entropy or squared error of its logits with further terms added, "
                "so a criterion cannot replace it. Give the criterion any class weights or label "
                "smoothing, and pass ignore_model_loss=True to train on the criterion alone"
            )
        if standard is None or standard.kind != "softmax":
            alignment = self._declared_alignment(inputs, first.logits, first.labels)
        else:
            shift = standard.alignment.shift if self._shift is None else self._shift
            alignment = standard.alignment._replace(shift=shift)
        if has_terms and self._keeps_terms:
            return OwnLoss(alignment, True, standard)
        return OwnLoss(alignment, takes_labels)

    def _without_own_loss(self, inputs: Mapping[str, Any], labels: Tensor) -> OwnLoss:
        outputs = self._outputs_without_labels(inputs)
        if takes_labels := outputs is None:
            with undisturbed(self._model):
                outputs = self._model(**inputs, labels=labels)
        return OwnLoss(self._declared_alignment(inputs, logits_of(outputs), labels), takes_labels)

    def _recognised(
        self, first: _Pass, inputs: Mapping[str, Any]
    ) -> tuple[StandardLoss | None, bool]:
        """The standard loss within the own loss, and whether more than the routers is added."""
        candidates = list(self._candidates(first))
        if first.gradient is None:
            equal = [standard for standard in candidates if _has_value(first, standard)]
            return (equal[0], False) if len(equal) == 1 else (None, False)
        for standard in candidates:
            if _is_negligible(_gradient_of_rest(first, standard), first):
                # A penalty on the distance from the first weights is 0 on the first batch.
                is_hidden = first.bypasses_logits and not isinstance(first.routers, Tensor)
                return standard, is_hidden or not _has_value(first, standard)
        # A term that acts on the logits is a further one if other labels leave it as it is.
        if (second := self._pass(inputs, self._other_labels(first))) is not None:
            for standard in candidates:
                change = _gradient_of_rest(first, standard) - _gradient_of_rest(second, standard)
                if _is_negligible(change, first):
                    return standard, True
        return None, False

    def _candidates(self, first: _Pass) -> Iterator[StandardLoss]:
        logits, labels = first.logits, first.labels
        if logits.numel() == labels.numel():
            yield from (StandardLoss("sigmoid"), StandardLoss("squared"))
        elif labels.is_floating_point():
            return
        elif logits.ndim == 3 and labels.ndim == 2:
            if (prefix := logits.shape[1] - labels.shape[1]) >= 0:
                for shift in (False, True):
                    yield StandardLoss("softmax", Alignment(shift, prefix), self._ignore_index)
        elif logits.numel() == labels.numel() * logits.shape[1]:
            yield StandardLoss("softmax", Alignment(), self._ignore_index)

    def _declared_alignment(
        self, inputs: Mapping[str, Any], logits: Tensor, labels: Tensor
    ) -> Alignment:
        """For a model whose own loss does not tell."""
        model, shift = self._model, self._shift
        if logits.ndim != 3 or labels.ndim < 2:
            return Alignment()
        is_prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", 0)
        prefix = logits.shape[1] - labels.shape[1] if is_prompted else 0
        if shift is None and (labels.is_floating_point() or _is_encoder_decoder(model)):
            shift = False
        elif shift is None and hasattr(model, "can_generate"):
            is_in_doubt = not model.can_generate() and self._repeats_input(inputs, labels)
            shift = None if is_in_doubt else model.can_generate()
        if shift is None:
            raise ValueError(
                f"{type(model).__name__} has no cross-entropy of its own that shows how its labels "
                "line up, so pass shift_labels=True if it predicts the next token's label, and "
                "False otherwise"
            )
        return Alignment(shift, prefix)

    def _repeats_input(self, inputs: Mapping[str, Any], labels: Tensor) -> bool:
        """Unshifted, such labels would teach a model to copy."""
        tokens = inputs.get(self._model.main_input_name)
        if tokens is None or tokens.shape != labels.shape:
            return False
        return bool(((tokens == labels) | (labels == self._ignore_index)).all())

    def _telling(self, labels: Tensor) -> Tensor:
        """A mean over no rows would show nothing, and one over a single class no class weights."""
        is_ignored = labels == self._ignore_index
        has_none = (is_ignored[:, 1:] if labels[0].numel() > 1 else is_ignored).all()
        flat = labels.masked_fill(is_ignored & has_none, int(self._ignore_index == 0)).flatten()
        counted = (flat != self._ignore_index).nonzero().flatten()
        if len(counted) > 1 and len(flat[counted].unique()) == 1:
            flat[counted[0]] = flat[counted[0]] == 0
        return flat.view(labels.shape)

    def _samples(
        self, inputs: Mapping[str, Any], labels: Tensor
    ) -> Iterator[tuple[Mapping[str, Any], Tensor]]:
        """One sequence first: a language model's own loss needs far more memory than ours."""
        shapes = {value.shape for value in inputs.values() if isinstance(value, Tensor)}
        if labels.ndim == 2 and len(labels) > 1 and shapes == {labels.shape}:
            row = int((labels[:, 1:] != self._ignore_index).sum(1).argmax())
            one = {k: v[row : row + 1] if isinstance(v, Tensor) else v for k, v in inputs.items()}
            yield one, labels[row : row + 1]
        yield inputs, labels

    def _other_labels(self, first: _Pass) -> Tensor:
        labels = first.labels
        if labels.is_floating_point():
            return torch.where(labels < 0.5, 1, 0).to(labels.dtype)
        classes = classes_first(first.logits).shape[1]
        other = (labels + 1) % classes
        other = other.where(other != self._ignore_index, (other + 1) % classes)
        return other.where(labels != self._ignore_index, labels)

    def _outputs_without_labels(self, inputs: Mapping[str, Any]) -> dict[str, Tensor] | None:
        if _is_encoder_decoder(self._model):  # The decoder's input is made from the labels.
            return None
        with undisturbed(self._model):
            try:
                outputs = self._model(**inputs)
            except TypeError as error:
                if "labels" not in str(error):
                    raise
                return None
        logits = logits_of(outputs).detach()
        return {key: outputs[key].detach() for key in _loss_names(outputs)} | {"logits": logits}

    def _pass(self, inputs: Mapping[str, Any], labels: Tensor) -> _Pass | None:
        """None if the model has no loss for these labels, so that no Trainer could use one."""
        try:
            return self._measure(inputs, labels)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, IndexError, RuntimeError):
            return None  # A fault that is not the labels' comes again without them.

    def _measure(self, inputs: Mapping[str, Any], labels: Tensor) -> _Pass | None:
        with undisturbed(self._model):
            outputs = self._model(**inputs, labels=labels)
        if not isinstance(outputs, Mapping) or not isinstance(outputs.get("loss"), Tensor):
            return None
        loss, logits = outputs["loss"].mean(), outputs.get("logits")
        gradient, bypasses = None, False
        if logits is None:  # A fused head makes none when it is given labels.
            logits = logits_of(self._outputs_without_labels(inputs))
        elif loss.requires_grad and logits.requires_grad:
            bypasses = _reaches_parameters(loss, avoiding=logits)
            gradient = _gradient(loss, logits, labels)
        try:
            routers = router_loss(self._model, outputs)
            weighed = 0.0 if routers is None else routers.detach()
        except UnknownRouterWeightError:
            weighed = None
        names = _loss_names(outputs)
        return _Pass(labels, logits.detach(), loss.detach(), weighed, names, gradient, bypasses)


def _is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _rounding(dtype: torch.dtype) -> float:
    """A float64 model may still compute its loss in float32."""
    return max(4 * torch.finfo(dtype).eps, 1e-5)


def _gradient(loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor | None:
    # Scaled from a mean to a sum, whose gradient does not vanish in float16.
    scale = min(labels.numel(), 2**14)
    return torch.autograd.grad(loss * scale, logits, allow_unused=True)[0]


def _gradient_of_rest(found: _Pass, standard: StandardLoss) -> Tensor:
    logits = found.logits.detach().requires_grad_()
    gradient = _gradient(standard(logits, found.labels), logits, found.labels)
    assert gradient is not None
    assert found.gradient is not None
    return found.gradient - gradient


def _is_negligible(gradient: Tensor, found: _Pass) -> bool:
    assert found.gradient is not None
    # A confident model's gradient is tiny, but its rounding errors are those of a probability.
    labels = found.labels.numel()
    scale = found.gradient.abs().max().clamp(min=min(labels, 2**14) / labels)
    return bool(gradient.abs().max() <= _rounding(gradient.dtype) * scale)


def _has_value(found: _Pass, standard: StandardLoss) -> bool:
    if found.routers is None:
        return False
    values = [standard(found.logits, found.labels)]
    if standard.kind == "softmax" and found.logits.itemsize < 4:
        # Many models round the log-probabilities to the logits' type.
        rows, target = standard.rows(found.logits, found.labels)
        rounded = rows.log_softmax(1, dtype=rows.dtype).float()
        values.append(F.nll_loss(rounded, target, ignore_index=standard.ignore_index))
    tolerance = max(torch.finfo(found.loss.dtype).eps, 2e-6) * found.loss.abs().clamp(min=1)
    return any((found.loss - found.routers - value).abs() <= tolerance for value in values)


def _loss_names(outputs: Mapping[str, Any]) -> set[str]:
    return {key for key in outputs if key.endswith("_loss") and isinstance(outputs[key], Tensor)}


def _is_same_output(unlabelled: Mapping[str, Tensor], found: _Pass) -> bool:
    logits, rounding = unlabelled["logits"], _rounding(found.logits.dtype)
    return (
        found.loss_names <= unlabelled.keys()
        and logits.shape == found.logits.shape
        and torch.allclose(logits.to(found.logits), found.logits, rounding, rounding)
    )


def _reaches_parameters(loss: Tensor, avoiding: Tensor) -> bool:
    """Whether the loss depends on a parameter other than through the tensor `avoiding`."""
    seen, waiting = {None, avoiding.grad_fn}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if not node.next_functions:
            return True
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
    return False
