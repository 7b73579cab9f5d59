"""A whole small step as one op, for `torch.compile`.

There each op of ours costs a call through the dispatcher, which is more than a small batch's
arithmetic. So one op takes both passes, and the compiled backward pass only scales its gradient.
"""

from typing import Any

import torch
from torch import Tensor

from robustops.kernels.interface import Cvar, Dro, Elements, Head, Keep, Operands, Rows, Total
from robustops.ops import heads
from robustops.ops.family import conform, family_of
from robustops.ops.plans import known_plan, planned
from robustops.ops.route import register
from robustops.ops.rows import with_curriculum_tensor
from robustops.support.dtypes import compute_type

# Beyond this, scaling the gradient in a pass of its own costs more than the calls that it saves.
_MOST_ELEMENTS = 2**17
_BATCHES: tuple[Any, ...] = Rows, Elements
_HEADS: tuple[Any, ...] = Total, Dro, Cvar


def is_small_compiled_step(batch: Operands, head: Head) -> bool:
    """For a checked batch. An exported program keeps to the ops whose schemas are stable."""
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return type(head) in _HEADS and guard_or_false(batch.input.numel() <= _MOST_ELEMENTS)


def run_small_step(batch: Operands, head: Any) -> Tensor:
    # Widened, so that the gradient is still rounded only after its upstream is applied.
    input = batch.input.to(compute_type(batch.input.dtype))
    if isinstance(batch, Rows):
        batch = with_curriculum_tensor(batch)
    tensors = [input.detach(), *batch.tensors()[1:]]
    if isinstance(head, Total):
        constants, state, numbers = head.group_weights, [], [head.is_mean]
    else:
        first = 5 if isinstance(head, Dro) else 3
        constants, state, numbers = head.constants, head[1:first], head[first:]
    needs_gradient = input.requires_grad and torch.is_grad_enabled()
    loss, gradient = _SMALL_STEP(
        tensors,
        [value for value in batch.settings() if value is not None],
        constants,
        [x for x in state if x is not None],
        list(numbers),
        _BATCHES.index(type(batch)),
        _HEADS.index(type(head)),
        isinstance(head, Dro) and head.absence is not None,
        needs_gradient,
    )
    result: Tensor = _WithGradient.apply(input, loss, gradient) if needs_gradient else loss
    return result


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.view(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * upstream, None, None


def _run(
    tensors: list[Any],
    settings: list[Any],
    constants: Any,
    state: list[Tensor],
    numbers: list[Any],
    batch_kind: int,
    head_kind: int,
    has_absence: bool,
    needs_gradient: bool,
) -> tuple[Tensor, Tensor]:
    kind, head_type = _BATCHES[batch_kind], _HEADS[head_kind]
    batch = kind.assemble(tensors, [*settings, None] if kind is Rows else settings)
    if head_type is Total:
        head: Any = Total(numbers[0], constants)
    else:
        optional = (state[2:] if has_absence else [None, *state[2:]]) + [None, None]
        head = head_type(constants, *state[:2], *optional[: 2 * (head_type is Dro)], *numbers)
    plan = known_plan(batch)
    if plan is None:
        batch = family_of(batch).check(batch)
        with torch.no_grad():
            plan = planned(batch)
    heads.announce(head)
    keep = Keep.GRADIENT if needs_gradient else Keep.NOTHING
    loss, saved, coefficient, early = plan.forward(batch, head, keep)
    if not needs_gradient:
        return loss, loss.new_empty(0)
    gradient = None if early is None else plan.claim(early, 1.0)
    if gradient is None:
        gradient = plan.backward(batch, saved, loss.new_ones(()), coefficient, early)
    return loss, conform(gradient, tensors[0])


def _fake(tensors: list[Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    input, needs_gradient = tensors[0], arguments[-1]
    return input.new_empty(()), torch.empty_like(input) if needs_gradient else input.new_empty(0)


# Only graphs that are compiled on the spot hold this op, so its schema is free to change.
_SMALL_STEP = register(
    "_small_step(Tensor?[] tensors, Scalar[] settings, Tensor? constants, Tensor(a!)[] state, "
    "Scalar[] numbers, int batch_kind, int head_kind, bool has_absence, bool needs_gradient) "
    "-> (Tensor, Tensor)",
    _run,
    _fake,
)
