"""Gets each row's loss from a user's function or from a torch loss."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustops.ops.cross_entropy import cross_entropy
from robustops.ops.elements import shapes_match

type Function = Callable[[Tensor, Tensor], Tensor]
# What the output holds: class scores, yes-or-no logits or probabilities, or a regression's values.
type Task = Literal["classes", "logits", "probabilities", "values"]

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
    formula = loss.func if isinstance(loss, partial) else getattr(type(loss), "forward", loss)
    known = (task for task, module, function in _TASKS if formula in (module.forward, function))
    return next(known, None)


def unreduced(loss: Function) -> Function:
    """The loss with `reduction="none"`, if it has that option. The user's object is unchanged."""
    if isinstance(getattr(loss, "reduction", None), str):
        copied: Any = copy.copy(loss)
        copied.reduction = "none"
        return copied
    function = loss.func if isinstance(loss, partial) else loss
    if inspect.isfunction(function) and "reduction" in inspect.signature(function).parameters:
        return partial(loss, reduction="none")  # type: ignore[call-arg]
    return loss


def ignore_index_of(loss: object, default: int) -> int:
    options = loss.keywords if isinstance(loss, partial) else getattr(loss, "__dict__", {})
    own = options.get("ignore_index")
    return default if own is None else own


def is_elementwise(output: Tensor, target: Tensor) -> bool:
    """Whether the shapes are the same, but for dimensions of size 1 after the first."""
    return shapes_match(output.shape, target.shape)


def apply(loss: Function, output: Tensor, target: Tensor) -> Tensor:
    """The function's losses, `(N, ...)`."""
    if output.shape != target.shape and is_elementwise(output, target) and len(output):
        losses = _sample_by_sample(loss, output, target)
    else:
        losses = loss(output, target)
    if not isinstance(losses, Tensor) or losses.ndim == 0:
        raise ValueError('loss must return one value per row; use reduction="none"')
    if len(losses) == len(output):
        return losses
    if losses.ndim == 1 and len(losses) == target.numel():  # the function flattened its rows
        return losses.reshape(target.shape)
    raise ValueError(
        f"loss must return one value per row, but returned the shape {tuple(losses.shape)} "
        f"for an output of shape {tuple(output.shape)}"
    )


def _sample_by_sample(loss: Function, output: Tensor, target: Tensor) -> Tensor:
    """`(N, 1)` against `(N,)` cannot pair one sample with another where N is 1.

    Reshaping the target would not do, since the function may itself squeeze the output.
    """
    mapped = partial(torch.vmap(loss), output.unsqueeze(1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a target size")
        try:
            losses = mapped(target.unsqueeze(1))
        except ValueError:  # torch's binary losses insist on one shape
            losses = mapped(target.reshape(output.shape).unsqueeze(1))
        except RuntimeError as error:
            error.add_note(
                f"The output is {tuple(output.shape)} and the target {tuple(target.shape)}, so the "
                "loss ran under torch.vmap, where they cannot broadcast. Give them one shape."
            )
            raise
    sizes = [size for size in losses.shape[1:] if size != 1]
    if losses[0].numel() > output[0].numel():
        raise ValueError(
            f"loss broadcast the output, {tuple(output.shape)}, against the target, "
            f"{tuple(target.shape)}; give them one shape"
        )
    is_whole = is_elementwise(output, losses)
    return losses.reshape(output.shape if is_whole else (len(output), *sizes))
