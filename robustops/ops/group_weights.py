"""The steps of Group DRO and group CVaR, as ops that move their state in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.module_tracker import ModuleTracker

from robustops import kernels
from robustops.kernels.dtypes import total_type
from robustops.kernels.reference import group_weights as reference
from robustops.ops.checks import check_exact, check_num_groups, check_tensor
from robustops.ops.library import is_transformed, needs_dispatcher, register

Step = Callable[..., tuple[Tensor, Tensor]]

_TRACKER = ModuleTracker()


def refuse_recomputation() -> None:
    """A forward pass during a backward pass would move the state twice."""
    if _TRACKER.is_bw:
        raise RuntimeError(
            "a stateful criterion was recomputed by activation checkpointing; "
            "move the criterion outside the checkpointed function"
        )


def _define(name: str, states: tuple[str, str], second_size: int | None, settings: str) -> Step:
    """Register a step. Its second state has `second_size` values, or else one per group."""

    def launch(totals: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        _, first, second, _, is_training = arguments[:5]
        if is_training:
            refuse_recomputation()
            increment_version((first, second))
        return getattr(kernels.load("group_weights", totals), name)(totals, *arguments)

    def check(totals: Tensor, constants: Tensor, *arguments: Any) -> None:
        groups = check_num_groups(totals.shape[-1] if check_tensor(totals, "totals").ndim else 0)
        check_exact(totals, "totals", (1, 2, groups), total_type(totals.device), totals.device)
        for tensor, label, shape in (
            (constants, "constants", (3, groups)),
            (arguments[0], states[0], (groups,)),
            (arguments[1], states[1], (second_size or groups,)),
        ):
            check_exact(tensor, label, shape, totals.dtype, totals.device)
        if arguments[2] not in (torch.float32, torch.float64):
            raise TypeError(f"dtype must be float32 or float64, got {arguments[2]}")

    def run(*arguments: Any) -> tuple[Tensor, Tensor]:
        check(*arguments)
        return launch(*arguments)

    def fake(totals: Tensor, constants: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        check(totals, constants, *arguments)
        return totals.new_empty((), dtype=arguments[2]), totals.new_empty(totals.shape[2])

    op = register(
        f"{name}(Tensor totals, Tensor constants, Tensor(a!) {states[0]}, Tensor(b!) {states[1]}, "
        "ScalarType dtype, bool is_training, bool lagged, float gradient_scale, "
        f"{settings}) -> (Tensor, Tensor)",
        run,
        fake,
    )
    composite = getattr(reference, name)

    def step(totals: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        if is_transformed():
            return composite(totals, *arguments)
        return op(totals, *arguments) if needs_dispatcher((totals,)) else launch(totals, *arguments)

    return step


dro_step = _define(
    "dro_step",
    ("log_weights", "level"),
    2,
    "float step_size, float smoothing, bool normalize, bool absent_at_level",
)
cvar_step = _define("cvar_step", ("running_loss", "seen"), None, "float alpha")
