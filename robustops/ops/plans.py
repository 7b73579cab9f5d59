"""Remembers the plan of each call signature that has passed its checks."""

from typing import Any

import torch

from robustops import kernels
from robustops.kernels.interface import Operands, Plan
from robustops.ops.route import are_plain
from robustops.support.torch_private import has_storage

_MOST_PLANS = 1024

# A checked batch passes its checks unchanged. So a batch whose signature is here needs none.
plans: dict[Any, Plan] = {}


def signature(batch: Operands) -> tuple[Any, ...]:
    """All that the checks, the route and a plan depend on."""
    key = [kernels.forced, torch.is_grad_enabled(), batch.planned_settings()]
    for x in batch.tensors():
        key.append(
            None
            if x is None
            else (type(x), x.dtype, x.shape, x.stride(), x.device, x.requires_grad)
        )
        # Negated lazily, sparse, or left over from torch.func: the checks must see it.
        if x is not None and (x.is_neg() or not has_storage(x)):
            key.append("unusual")
    return tuple(key)


def planned(batch: Operands) -> Plan:
    """The plan of a checked batch whose tensors hold their own memory."""
    key = signature(batch)
    if (plan := plans.get(key)) is None:
        plan = kernels.load("steps", batch.input).plan(batch)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        # A registered op can be given a subclass, which must not find a way around that op.
        if are_plain(batch.tensors()):
            plans[key] = plan
    return plan


def known_plan(batch: Operands) -> Plan | None:
    """The plan of a batch as a user gave it, if one like it needed no conversion before."""
    try:
        # 4.0 would pass for 4 in a key.
        is_whole = type(batch.ignore_index) is type(batch.num_groups) is int
        return plans.get(signature(batch)) if is_whole else None
    except (AttributeError, TypeError, RuntimeError):  # The checks will name what is wrong.
        return None
