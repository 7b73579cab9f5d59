"""Registers the loss kernels with torch.library, and takes any step's backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.interface import (
    Elements,
    Keep,
    Operands,
    Output,
    Plan,
    Rows,
    empty_like_rows,
    upstream_shape,
)
from robustops.kernels.reference import steps as reference
from robustops.ops.checks import check_exact, check_floats
from robustops.ops.elements import check_elements
from robustops.ops.overwrite import spare_memory
from robustops.ops.plans import known_plan, planned
from robustops.ops.route import Route, register, route
from robustops.ops.rows import check_rows, with_curriculum_tensor
from robustops.support.dtypes import compute_type, total_type
from robustops.support.torch_private import has_storage, is_zero_tensor

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
}


class Family:
    """`robustops::<name>` and `robustops::<name>_backward`, which take some fields of a batch.

    Exported programs hold these ops, so a schema may only gain arguments that have defaults.
    """

    def __init__(
        self,
        name: str,
        kind: type[Operands],
        fields: tuple[str, ...],
        check: Callable[[Any], Operands],
        schema: str | None = None,
    ) -> None:
        self.name, self.kind, self.fields, self.check = name, kind, fields, check
        self.schema = schema or ", ".join(
            f"{_SCHEMA_TYPES.get(kind.__annotations__[field], 'Tensor[]')} {field}"
            for field in fields
        )
        self.forward_op = register(
            f"{name}({self.schema}, bool saves) -> (Tensor, Tensor)", self._run, self._fake
        )
        self.backward_op = register(
            f"{name}_backward({self.schema}, Tensor? saved, Tensor upstream) -> Tensor",
            self._run_backward,
            self._fake_backward,
        )
        torch.library.register_autograd(
            self.forward_op, self._differentiate, setup_context=self._setup_context
        )

    def arguments(self, batch: Operands) -> list[Any]:
        if isinstance(batch, Rows):
            batch = with_curriculum_tensor(batch)
        values = [getattr(batch, field) for field in self.fields]
        return [list(value) if isinstance(value, tuple) else value for value in values]

    def output(self, batch: Operands) -> Tensor:
        """The rows' losses, or with groups their totals."""
        saves = torch.is_grad_enabled() and batch.input.requires_grad
        output: Tensor = self.forward_op(*self.arguments(batch), saves)[0]
        return output

    def checked(self, arguments: tuple[Any, ...]) -> Any:
        batch = self.check(self._batch(arguments))
        if batch.input.shape != arguments[0].shape:
            raise ValueError(f"robustops::{self.name} takes at most one dimension of positions")
        return batch

    def planned(self, arguments: tuple[Any, ...]) -> tuple[Any, Plan]:
        batch = self._batch(arguments)
        if (plan := known_plan(batch)) is not None:
            return batch, plan
        batch = self.checked(arguments)
        # Whatever requires grad here gets none, which must not pass for a plan of the direct route.
        with torch.no_grad():
            return batch, planned(batch)

    def _batch(self, arguments: tuple[Any, ...]) -> Any:
        return self.kind(**dict(zip(self.fields, arguments, strict=False)))

    def _run(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        (batch, plan), saves = self.planned(arguments), arguments[-1]
        head = Output.TOTALS if batch.num_groups else Output.ROWS
        output, saved, _, _ = plan.forward(batch, head, Keep.STATISTICS if saves else Keep.NOTHING)
        if saved is None:
            statistics = batch.statistics() if saves else 0
            saved = empty_like_rows(batch, compute_type(batch.input.dtype), statistics).zero_()
        return output, saved

    def _fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        # Checked, because one meta tensor among real ones sends the whole call here.
        batch, saves = self.checked(arguments), arguments[-1]
        dtype = compute_type(batch.input.dtype)
        saved = empty_like_rows(batch, dtype, batch.statistics() if saves else 0)
        if batch.num_groups == 0:
            return empty_like_rows(batch, dtype), saved
        return saved.new_empty((1, 2, batch.num_groups), dtype=total_type(saved.device)), saved

    def _run_backward(self, *arguments: Any) -> Tensor:
        batch, plan = self.planned(arguments)
        gradient = plan.backward(batch, *_checked_gradients(batch, *arguments[-2:]), None)
        return conform(gradient, arguments[0])

    def _fake_backward(self, *arguments: Any) -> Tensor:
        _checked_gradients(self.checked(arguments), *arguments[-2:])
        return torch.empty_like(arguments[0])

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        batch = self._batch(inputs)
        if any(tensor is not None and tensor.requires_grad for tensor in batch.tensors()[1:]):
            raise ValueError(
                f"robustops::{self.name} differentiates only its first argument; "
                "the public functions differentiate the others too"
            )
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.no_gradients = [[None] * len(x) if isinstance(x, list) else None for x in inputs[1:]]
        ctx.settings = batch.settings()
        ctx.save_for_backward(output[1] if output[1].shape[0] else None, *batch.tensors())

    def _differentiate(self, ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
        if upstream is None:
            return None, *ctx.no_gradients
        saved, *tensors = ctx.saved_tensors
        batch = self.kind.assemble(tensors, ctx.settings)
        upstream = upstream[0, 0] if batch.num_groups else upstream
        return input_gradient(batch, saved, upstream, None), *ctx.no_gradients


def input_gradient(
    batch: Operands,
    saved: Tensor | None,
    upstream: Tensor,
    coefficient: Tensor | None,
    plan: Plan | None = None,
    early: Any = None,
    overwrite: bool = False,
) -> Tensor:
    """The backward pass, by a route of its own: it can be traced or differentiated alone."""
    way = route((upstream, batch.input))
    # A batch of upstream gradients, as from is_grads_batched, has no storage.
    if torch.is_grad_enabled() or way is Route.REFERENCE or not has_storage(upstream):
        return reference.gradient_of(batch, upstream, coefficient)
    family = family_of(batch)
    if way is Route.REGISTERED:
        upstream = upstream if coefficient is None else upstream * coefficient
        upstream = upstream.expand(upstream_shape(batch))
        gradient: Tensor = family.backward_op(*family.arguments(batch), saved, upstream)
        return gradient
    # The derivative of sgn, and so the second of abs, is a zero tensor without memory.
    if upstream.is_neg() or is_zero_tensor(upstream):
        upstream = upstream.clone()
    if plan is None or not plan.reads_any_signature:
        plan = known_plan(batch) or planned(_rechecked(family, batch))
    spare = spare_memory(batch) if overwrite else None
    return plan.backward(batch, saved, upstream, coefficient, early, spare)


def _rechecked(family: Family, batch: Operands) -> Operands:
    """A saved-tensor hook may lay tensors out anew, and a user may swap their data."""
    try:
        tensors = family.check(batch).tensors()
        if any(checked is not given for checked, given in zip(tensors, batch.tensors())):  # noqa: B905
            raise ValueError("a tensor's type or layout is not what it was")
    except (TypeError, ValueError) as error:
        raise ValueError(f"a tensor was changed in place since the forward pass: {error}") from None
    return batch


def _checked_gradients(
    batch: Operands, saved: Tensor | None, upstream: Tensor
) -> tuple[Tensor | None, Tensor]:
    device, expected = batch.input.device, upstream_shape(batch)
    if saved is not None:
        shape = (batch.statistics(), *batch.row_shape())
        check_exact(saved, "saved", shape, compute_type(batch.input.dtype), device)
        saved = saved if shape[0] else None
    upstream = check_floats(upstream, "upstream", device)
    if upstream.shape != expected:
        raise ValueError(f"upstream must have shape {expected}, got {tuple(upstream.shape)}")
    return saved, upstream


def conform(result: Tensor, like: Tensor) -> Tensor:
    """Give an op's result the strides that its fake kernel promised: those of `empty_like`."""
    if result.stride() == like.stride():
        return result
    if result.stride() == torch.empty_like(like, device="meta").stride():
        return result
    return torch.empty_like(like, dtype=result.dtype).copy_(result)


CROSS_ENTROPY = Family("cross_entropy", Rows, Rows._fields[:16], check_rows)
ELEMENT_LOSS = Family("element_loss", Elements, Elements._fields, check_elements)
GROUP_REDUCE = Family(
    "group_reduce",
    Elements,
    ("input", "group", "mask", "num_groups"),
    check_elements,
    "Tensor values, Tensor group, Tensor? mask, SymInt num_groups",
)


def family_of(batch: Operands) -> Family:
    if isinstance(batch, Rows):
        return CROSS_ENTROPY
    is_plain = batch.target is None and batch.group is not None and batch.sample_weight is None
    return GROUP_REDUCE if is_plain else ELEMENT_LOSS
