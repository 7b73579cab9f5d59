"""Heads on totals that no fused launch has finished, and the ops of the two that hold state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.module_tracker import ModuleTracker

from robustops import kernels
from robustops.kernels.interface import Cvar, Dro, Head, Output, Share, Steps, Total
from robustops.kernels.reference import heads as reference
from robustops.ops.checks import check_exact, check_num_groups, check_tensor
from robustops.ops.route import Route, register, route
from robustops.support.dtypes import compute_type, total_type

_TRACKER = ModuleTracker()

# Both run once in a split step, before any rows, so they need no kernel.
lagged_weights = reference.lagged_weights
check_trained = reference.check_trained


def refuse_recomputation() -> None:
    """A forward pass during a backward pass would move the state twice."""
    if _TRACKER.is_bw:
        raise RuntimeError(
            "a stateful criterion was recomputed by activation checkpointing; "
            "move the criterion outside the checkpointed function"
        )


def announce(head: Head) -> None:
    """Do for a head's state what autograd would, before a kernel writes it unseen."""
    if type(head) is Dro or type(head) is Cvar:
        if head.is_training:
            refuse_recomputation()
            increment_version(_state(head))
    elif type(head) is Share and head.totals is not None:
        refuse_recomputation()


def finish(
    output: Tensor, head: Head, dtype: torch.dtype, exchange: Callable[[Tensor], object] | None
) -> Any:
    """What `head` makes of the differentiable losses or totals of an input of this type."""
    dtype = compute_type(dtype)
    if head is Output.GROUPS:
        return reference.summarise(output, dtype)[0]
    if isinstance(head, Output):
        return output
    if isinstance(head, Total | Share):
        if not torch.compiler.is_compiling():
            announce(head)
        return reference.apply_head(output, head, dtype)[0]
    totals = output.detach()
    if exchange is not None:
        exchange(totals := totals.clone())
    loss, coefficient = apply_head(totals, head, dtype)
    linear = (output[0, 0] * coefficient).sum()
    # Adds 0 with the right gradient. An infinite loss must stay infinite, not become inf - inf.
    return loss + (linear - linear.detach().nan_to_num(0, 0, 0)).to(dtype)


def apply_head(totals: Tensor, head: Dro | Cvar, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Take a step on totals that need no gradient. Returns the loss and the coefficient."""
    way = route((totals,))
    if way is Route.REFERENCE:
        return reference.apply_head(totals, head, dtype)
    if way is Route.DIRECT:
        return _launch(totals, head, dtype)
    if isinstance(head, Dro):
        return _DRO_STEP(totals, *head[:3], dtype, *head[5:], head.absence, head.scale)
    return _CVAR_STEP(totals, *head[:3], dtype, *head[3:])


def _state(head: Dro | Cvar) -> Sequence[Tensor]:
    return head[1:3] if isinstance(head, Cvar) else [x for x in head[1:5] if x is not None]


def _launch(totals: Tensor, head: Dro | Cvar, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    announce(head)
    steps: Steps = kernels.load("steps", totals)
    return steps.apply_head(totals, head, dtype)


def _check(totals: Tensor, head: Dro | Cvar, dtype: torch.dtype) -> None:
    groups = check_num_groups(totals.shape[-1] if check_tensor(totals, "totals").ndim else 0)
    check_exact(totals, "totals", (1, 2, groups), total_type(totals.device), totals.device)
    shapes = {"constants": (3, groups), "level": (2,), "scale": (1,)}
    for name, tensor in zip(head._fields, head[: 5 if isinstance(head, Dro) else 3], strict=False):
        if tensor is not None or name not in ("absence", "scale"):
            check_exact(tensor, name, shapes.get(name, (groups,)), totals.dtype, totals.device)
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be float32 or float64, got {dtype}")


def _define(
    name: str, states: str, settings: str, build: Callable[..., Dro | Cvar]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """`build` makes the head of the op's arguments, less the totals and the type."""

    def checked(totals: Tensor, *arguments: Any) -> tuple[Tensor, Dro | Cvar, torch.dtype]:
        head, dtype = build(*arguments[:3], *arguments[4:]), arguments[3]
        _check(totals, head, dtype)
        return totals, head, dtype

    def fake(*arguments: Any) -> tuple[Tensor, Tensor]:
        totals, _, dtype = checked(*arguments)
        return totals.new_empty((), dtype=dtype), totals.new_empty(totals.shape[2])

    op: Callable[..., tuple[Tensor, Tensor]] = register(
        f"{name}(Tensor totals, Tensor constants, {states}, ScalarType dtype, bool is_training, "
        f"bool lagged, float gradient_scale, {settings}) -> (Tensor, Tensor)",
        lambda *arguments: _launch(*checked(*arguments)),
        fake,
    )
    return op


def _dro(*arguments: Any) -> Dro:
    # The dispatcher leaves out the last arguments if they have their defaults.
    optional_state = (*arguments[10:], None, None)[:2]
    return Dro._make((*arguments[:3], *optional_state, *arguments[3:10]))


_DRO_STEP = _define(
    "dro_step",
    "Tensor(a!) log_weights, Tensor(b!) level",
    "float step_size, float smoothing, bool normalize, bool absent_at_level, "
    "Tensor(c!)? absence=None, Tensor(d!)? scale=None",
    _dro,
)
_CVAR_STEP = _define("cvar_step", "Tensor(a!) running_loss, Tensor(b!) seen", "float alpha", Cvar)
