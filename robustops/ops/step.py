"""A step from a batch to its result: the route, and one autograd node for the direct one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustops import kernels
from robustops.kernels.interface import Head, Keep, Operands, Output, Plan, Rows
from robustops.kernels.reference import steps as reference
from robustops.ops import heads
from robustops.ops.dtensors import run_sharded
from robustops.ops.elements import check_elements
from robustops.ops.family import family_of, input_gradient
from robustops.ops.overwrite import can_overwrite
from robustops.ops.plans import known_plan, planned
from robustops.ops.route import Route, is_watched, route
from robustops.ops.rows import check_rows
from robustops.ops.small_steps import is_small_compiled_step, run_small_step
from robustops.support.dtypes import compute_type
from robustops.support.shards import is_sharded
from robustops.support.torch_private import has_saving_hooks, has_storage

# Adds the totals of all ranks, in place.
type Exchange = Callable[[Tensor], object]


def run_step(
    batch: Operands, head: Head, overwrite: bool = False, exchange: Exchange | None = None
) -> Any:
    """Check `batch`, and return what `head` makes of it.

    With `overwrite` the gradient may take the memory of the input.
    """
    plan = None if is_watched() else known_plan(batch)
    if plan is None:
        if is_sharded(batch.input):
            return run_sharded(batch, head, exchange, _checked, _traced_output)
        batch = _checked(batch)
        tensors = batch.tensors()
        way = route(tensors, tensors[1:])
        if way is Route.REGISTERED and exchange is None and is_small_compiled_step(batch, head):
            return run_small_step(batch, head)
        if way is not Route.DIRECT:
            return heads.finish(_traced_output(batch), head, batch.input.dtype, exchange)
        plan = planned(batch)
    heads.announce(head)
    if batch.input.requires_grad and torch.is_grad_enabled():
        return _Step.apply(batch.input, (plan, batch, head, overwrite, exchange))
    return _forward(plan, batch, head, Keep.NOTHING, exchange)[0]


def _checked(batch: Operands) -> Operands:
    return check_rows(batch) if isinstance(batch, Rows) else check_elements(batch)


def _traced_output(batch: Operands) -> Tensor:
    """The rows' losses or the totals, from ops that autograd and the tracers know."""
    tensors = batch.tensors()
    if route(tensors, tensors[1:]) is Route.REFERENCE:
        return reference.output_of(batch)
    return family_of(batch).output(batch)


def _forward(
    plan: Plan, batch: Operands, head: Any, keep: Keep, exchange: Exchange | None
) -> tuple[Any, Tensor | None, Tensor | None, Any]:
    if exchange is None:
        return plan.forward(batch, head, keep)
    totals, saved, _, _ = plan.forward(batch, Output.TOTALS, keep)
    exchange(totals)
    dtype = compute_type(batch.input.dtype)
    loss, coefficient = kernels.load("steps", totals).apply_head(totals, head, dtype)
    return loss, saved, coefficient, None


def _is_plain_backward(upstream: Tensor) -> bool:
    is_plain = type(upstream) is Tensor and has_storage(upstream)
    return is_plain and not (torch.is_grad_enabled() or is_watched())


class _Step(torch.autograd.Function):
    """One node from the input to the result, since at small batches a node outweighs the sums."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, call: tuple[Any, ...]) -> Any:
        plan, batch, head, overwrite, exchange = call
        # Either asks to save memory, which a gradient that is written early would take.
        keep = Keep.STATISTICS if overwrite or has_saving_hooks() else Keep.GRADIENT
        result, saved, coefficient, ctx.early = _forward(plan, batch, head, keep, exchange)
        # The coefficient is kept as it is: checkpointing must not recompute it from later state.
        overwrite = overwrite and can_overwrite(input)
        ctx.kept = plan, type(batch), batch.settings(), coefficient, overwrite
        ctx.save_for_backward(saved, *batch.tensors())
        if head is Output.GROUPS:
            # Usually only the sum or the mean is used, and the backward pass is then one launch.
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Any, *of_count_and_mean: Any) -> tuple[Tensor | None, None]:
        plan, kind, settings, coefficient, overwrite = ctx.kept
        tensors = ctx.saved_tensors
        if of_count_and_mean:
            of_mean = of_count_and_mean[1]
            if upstream is None:
                upstream = of_mean
            else:
                upstream = upstream if of_mean is None else upstream + of_mean * coefficient
                coefficient = None
            if upstream is None:
                return None, None
        # Handed over, so that autograd can keep it as the input's gradient without a copy.
        early, ctx.early = ctx.early, None
        if early is not None and upstream.is_cpu and _is_plain_backward(upstream):
            gradient = plan.claim(early, upstream.item())
            if gradient is not None:
                return gradient, None
        batch = kind.assemble(tensors[1:], settings)
        return input_gradient(
            batch, tensors[0], upstream, coefficient, plan, early, overwrite
        ), None
