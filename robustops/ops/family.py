"""Registers a family of loss kernels with torch.library, and picks the route of each call."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from robustops import kernels
from robustops.kernels.batches import Rows, Values, empty_like_rows, upstream_shape
from robustops.kernels.dtypes import compute_type, total_type
from robustops.ops.checks import check_exact, check_floats
from robustops.ops.library import is_transformed, needs_dispatcher, register

Batch = Rows | Values


class Family:
    """`robustops::<name>` and `robustops::<name>_backward`, whose arguments are a batch's fields.

    A call takes one of three routes. Plain eager tensors go straight to the kernels. Tracers,
    modes and subclasses go through the registered op. What the kernels cannot differentiate goes
    to the reference, which autograd can.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        batch_type: type[Batch],
        check: Callable[[Any], Batch],
        reference: ModuleType,
    ) -> None:
        self.name, self.batch_type, self.check, self.reference = name, batch_type, check, reference
        self.forward_op = register(
            f"{name}({schema}, bool saves) -> (Tensor, Tensor)", self._run, self._fake
        )
        self.backward_op = register(
            f"{name}_backward({schema}, Tensor? saved, Tensor upstream) -> Tensor",
            self._run_backward,
            self._fake_backward,
        )
        torch.library.register_autograd(
            self.forward_op, self._differentiate, setup_context=self._setup_context
        )

    def indirect_output(self, batch: Batch) -> Tensor | None:
        """The differentiable output, or None if the kernels can be called directly."""
        tensors = batch.tensors()
        if is_transformed() or (torch.is_grad_enabled() and _any_needs_grad(tensors[1:])):
            return self.reference.forward(batch, 0)[0]
        if needs_dispatcher(tensors):
            return self.forward_op(*batch, torch.is_grad_enabled() and batch.input.requires_grad)[0]
        return None

    def save(
        self, ctx: Any, batch: Batch, saved: Tensor | None, coefficient: Tensor | None
    ) -> None:
        # The coefficient is kept as it is: checkpointing must not recompute it from later state.
        ctx.kept = self, type(batch), batch.settings(), coefficient
        ctx.save_for_backward(saved, *batch.tensors())

    def input_gradient(
        self, ctx: Any, upstream: Tensor | None, unweighted: Tensor | None = None
    ) -> Tensor:
        """Backpropagate `upstream * coefficient + unweighted` through what `save` kept."""
        (_, kind, settings, coefficient), tensors = ctx.kept, ctx.saved_tensors
        saved, batch = tensors[0], kind.assemble(tensors[1:], settings)
        if unweighted is not None:
            upstream = unweighted if upstream is None else upstream * coefficient + unweighted
            coefficient = None
        assert upstream is not None
        # A batch of upstream gradients, as from is_grads_batched, has no storage.
        if torch.is_grad_enabled() or is_transformed() or not torch._C._has_storage(upstream):
            return self.reference.backward(batch, saved, upstream, coefficient)
        if needs_dispatcher((upstream, batch.input)):
            upstream = upstream if coefficient is None else upstream * coefficient
            return self.backward_op(*batch, saved, upstream.expand(upstream_shape(batch)))
        # The derivative of sgn, and so the second of abs, is a zero tensor without memory.
        if upstream.is_neg() or upstream._is_zerotensor():
            upstream = upstream.clone()
        return kernels.load(self.name, upstream).backward(batch, saved, upstream, coefficient)

    def checked_batch(self, fields: tuple[Any, ...]) -> Batch:
        batch = self.check(self.batch_type._make(fields))
        if batch.input.shape != fields[0].shape:
            raise ValueError(f"robustops::{self.name} takes at most one dimension of positions")
        return batch

    def _run(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        batch, saves = self.checked_batch(arguments[:-1]), arguments[-1]
        statistics = batch.statistics() if saves else 0
        output, saved = kernels.load(self.name, batch.input).forward(batch, statistics)
        if batch.num_groups and output.shape[0] != 1:
            output = output.sum(0, keepdim=True)
        if saved is None:
            saved = empty_like_rows(batch, compute_type(batch.input.dtype), statistics).zero_()
        return output, saved

    def _fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        # Checked, because one meta tensor among real ones sends the whole call here.
        batch, saves = self.checked_batch(arguments[:-1]), arguments[-1]
        dtype = compute_type(batch.input.dtype)
        saved = empty_like_rows(batch, dtype, batch.statistics() if saves else 0)
        if batch.num_groups == 0:
            return empty_like_rows(batch, dtype), saved
        return saved.new_empty((1, 2, batch.num_groups), dtype=total_type(saved.device)), saved

    def _checked_backward(self, *arguments: Any) -> tuple[Batch, Tensor | None, Tensor]:
        batch, (saved, upstream) = self.checked_batch(arguments[:-2]), arguments[-2:]
        device, expected = batch.input.device, upstream_shape(batch)
        if saved is not None:
            shape = (batch.statistics(), *batch.row_shape())
            check_exact(saved, "saved", shape, compute_type(batch.input.dtype), device)
            saved = saved if shape[0] else None
        upstream = check_floats(upstream, "upstream", device)
        if upstream.shape != expected:
            raise ValueError(f"upstream must have shape {expected}, got {tuple(upstream.shape)}")
        return batch, saved, upstream

    def _run_backward(self, *arguments: Any) -> Tensor:
        batch, saved, upstream = self._checked_backward(*arguments)
        gradient = kernels.load(self.name, upstream).backward(batch, saved, upstream, None)
        return conform(gradient, arguments[0])

    def _fake_backward(self, *arguments: Any) -> Tensor:
        self._checked_backward(*arguments)
        return torch.empty_like(arguments[0])

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        batch = self.batch_type._make(inputs[:-1])
        if _any_needs_grad(batch.tensors()[1:]):
            raise ValueError(
                f"robustops::{self.name} differentiates only its first argument; "
                "the public functions differentiate the others too"
            )
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.no_gradients = [[None] * len(x) if isinstance(x, list) else None for x in inputs[1:]]
        ctx.is_grouped = batch.num_groups > 0
        self.save(ctx, batch, output[1] if output[1].shape[0] else None, None)

    def _differentiate(self, ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
        if upstream is None:
            return None, *ctx.no_gradients
        upstream = upstream[0, 0] if ctx.is_grouped else upstream
        return self.input_gradient(ctx, upstream), *ctx.no_gradients


def conform(result: Tensor, like: Tensor) -> Tensor:
    """Give an op's result the strides that its fake kernel promised: those of `empty_like`."""
    if result.stride() == like.stride():
        return result
    if result.stride() == torch.empty_like(like, device="meta").stride():
        return result
    return torch.empty_like(like, dtype=result.dtype).copy_(result)


def _any_needs_grad(tensors: tuple[Tensor | None, ...]) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator costs a microsecond on every call)
        if tensor is not None and tensor.requires_grad:
            return True
    return False
