"""Gets each row's loss from a user's function or from a torch loss."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustops.losses.probing import BroadcastError, RefuseBroadcast
from robustops.ops import Elements
from robustops.ops.checks import check_floats, check_tensor
from robustops.ops.cross_entropy import cross_entropy
from robustops.ops.elements import expanded, like_input, shapes_match
from robustops.ops.rows import refuse_one_class
from robustops.support.dtypes import compute_type

type Function = Callable[[Tensor, Tensor], Tensor]
# What the output holds: class scores, yes-or-no logits or probabilities, or a regression's values.
type Task = Literal["classes", "logits", "probabilities", "values"]

ONE_OUTPUT_REMEDY = 'pass loss="sigmoid" for one logit, or loss="squared" for a regression'

_TASKS: tuple[tuple[Task, type[nn.Module], Callable[..., Tensor]], ...] = (
    ("classes", nn.CrossEntropyLoss, cross_entropy),
    ("classes", nn.CrossEntropyLoss, F.cross_entropy),
    ("classes", nn.NLLLoss, F.nll_loss),
    ("logits", nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits),
    ("probabilities", nn.BCELoss, F.binary_cross_entropy),
    ("values", nn.MSELoss, F.mse_loss),
    ("values", nn.L1Loss, F.l1_loss),
    ("values", nn.SmoothL1Loss, F.smooth_l1_loss),
    ("values", nn.HuberLoss, F.huber_loss),
    ("values", nn.PoissonNLLLoss, F.poisson_nll_loss),
)
_NAMED_TASKS: dict[str, Task] = {"softmax": "classes", "sigmoid": "logits", "squared": "values"}


def task_of(loss: Function | str) -> Task | None:
    """The task of a loss that we know. A subclass of torch's with its own `forward` is not one."""
    if isinstance(loss, str):
        return _NAMED_TASKS.get(loss)
    if getattr(loss, "splits_its_steps", False):  # One of our criteria.
        return task_of(getattr(loss, "loss"))  # noqa: B009
    own = formula(loss)
    for task, module, function in _TASKS:
        if own is module.forward or own is function:
            return task
    return None


def formula(loss: object) -> object:
    """The function behind a loss. A subclass with its own `forward` is another loss."""
    if isinstance(loss, nn.Module):
        return type(loss).forward
    return loss.func if isinstance(loss, partial) else loss


def option(loss: object, name: str, default: Any = None) -> Any:
    """A setting of a loss module, or of a loss function bound with `functools.partial`."""
    if isinstance(loss, partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def class_weights_of(loss: Function | str) -> Tensor | None:
    """The weights by whose sum over the rows this loss's own mean would divide."""
    return option(loss, "weight") if task_of(loss) == "classes" else None


def ignore_index_of(loss: object, default: int) -> int:
    own: int | None = option(loss, "ignore_index")
    return default if own is None else own


def is_elementwise(output: Tensor, target: Tensor) -> bool:
    """Whether the shapes are the same, but for dimensions of size 1 after the first."""
    return shapes_match(output.shape, target.shape)


def apply(loss: Function, output: Tensor, target: Tensor) -> Tensor:
    """The function's losses on the whole batch, `(N, ...)`, whatever its own reduction."""
    if output.shape != target.shape and is_elementwise(output, target):
        # The function may fit the shapes itself, so they are changed only if it does not.
        try:
            with RefuseBroadcast(output, target, allows_pairs=False):
                losses = _call_unreduced(loss, output, target)
        except BroadcastError:
            with RefuseBroadcast(output, target, allows_pairs=False):
                losses = _call_unreduced(loss, output, target.reshape(output.shape))
    else:
        losses = _call_unreduced(loss, output, target)
    if not isinstance(losses, Tensor) or (losses.ndim == 0 and output.numel() != 1):
        raise ValueError('loss must return one value per row; use reduction="none"')
    if losses.ndim == 0:  # the function squeezed a batch of one
        return losses.unsqueeze(0)
    size = output.shape[0]
    is_pairwise = size > 1 and output.numel() == size and losses.shape == (size, size)
    if losses.shape[0] == size and not is_pairwise:
        return losses
    if losses.ndim == 1 and len(losses) == target.numel():  # the function flattened its rows
        return losses.reshape(target.shape)
    raise ValueError(
        f"loss must return one value per row, but returned the shape {tuple(losses.shape)} "
        f"for an output of shape {tuple(output.shape)}"
    )


def _call_unreduced(loss: Any, output: Tensor, target: Tensor) -> Any:
    """The user's own object runs, so that a later change to it is followed."""
    if isinstance(reduction := getattr(loss, "reduction", None), str):
        loss.reduction = "none"
        try:
            return loss(output, target)
        finally:
            loss.reduction = reduction
    function = loss.func if isinstance(loss, partial) else loss
    if inspect.isfunction(function) and "reduction" in inspect.signature(function).parameters:
        return loss(output, target, reduction="none")
    return loss(output, target)


def losses_of(
    loss: Function, input: Tensor, target: Tensor, mask: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The function's losses, and which of them count."""
    if input.ndim == 0:  # what squeeze() leaves of a last batch of one sample
        input, target = input.unsqueeze(0), like_input(target, input).unsqueeze(0)
    task, is_paired = task_of(loss), is_elementwise(input, target)
    if is_paired and task == "classes":
        refuse_one_class(input, target, ONE_OUTPUT_REMEDY)
    elif is_paired and task is not None:
        # Torch's losses want one shape and type, and no stray value in a row that is ignored.
        input = input.to(compute_type(input.dtype))
        target = like_input(target, input).to(input.dtype)
        mask = _both(None if task == "values" else target != ignore_index, mask, input.shape)
        if mask is not None:
            input, target = torch.where(mask, input, 0), torch.where(mask, target, 0)
        return apply(loss, input, target), mask
    elif is_paired and mask is not None and target.is_floating_point():
        # A masked row's gradient of 0 times a missing target's NaN would be NaN.
        input = torch.where(like_input(target, input).isfinite(), input, input.detach())
    losses = check_floats(apply(loss, input, target), "the loss's result")
    if not target.is_floating_point() and is_elementwise(losses, target):
        mask = _both(like_input(target, losses).long() != ignore_index, mask, losses.shape)
    return losses, mask


def _both(counted: Tensor | None, mask: Tensor | None, shape: torch.Size) -> Tensor | None:
    if mask is None:
        return counted
    mask = expanded(check_tensor(mask, "mask") != 0, shape)
    return mask if counted is None else counted & mask


def spread_over(batch: Elements, target: Tensor, ignore_index: int) -> Elements:
    """A batch with the same group means, and a loss for each element that `accumulate` counted."""
    losses, mask = batch.input, batch.mask
    if is_elementwise(losses, target):
        return batch
    by_position = [x for x in (mask, batch.group) if x is not None and x.numel() > len(losses)]
    if by_position and is_elementwise(losses, by_position[0]):
        losses = like_input(losses, by_position[0])
    elif not by_position and losses.ndim > 1:
        losses = losses.flatten(1).mean(1)
    if not target.is_floating_point():
        mask = _both(target.long() != ignore_index, mask, target.shape)
    return batch._replace(input=expanded(losses, target.shape), mask=mask)
