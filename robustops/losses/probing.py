"""Tries a user's loss function for the faults that its signature hides."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustops.ops.elements import shapes_match
from robustops.support.randomness import RandomState
from robustops.support.statistics import Statistics

_MOST_ELEMENTS = 1 << 22
_TOLERANCE = 1e-3
# These do not pair their arguments element by element.
_NOT_BROADCASTING = (
    *(Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as),
    *(Tensor.__getitem__, Tensor.__setitem__, Tensor.index_select, Tensor.gather, torch.gather),
    *(Tensor.__matmul__, Tensor.matmul, torch.matmul, torch.einsum, F.cross_entropy, F.nll_loss),
)
# These refuse or warn of two shapes, even in a batch of one sample.
_WANTING_ONE_SHAPE = (
    *(F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


class BroadcastError(ValueError):
    """An op was about to compare every prediction with every target."""


class RefuseBroadcast(TorchFunctionMode):
    """Raises before an op pairs a batch that has an axis of length 1 with one that lacks it.

    With `allows_pairs`, predictions may meet predictions so, and targets targets.
    """

    def __init__(self, output: Tensor, target: Tensor, allows_pairs: bool = True) -> None:
        super().__init__()
        self._shapes, self._allows_pairs = (tuple(output.shape), tuple(target.shape)), allows_pairs

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
        if len(tensors) > 1 and func not in _NOT_BROADCASTING:
            for place, first in enumerate(tensors):
                for second in tensors[place + 1 :]:
                    self._check(first, second, func in _WANTING_ONE_SHAPE and second is tensors[1])
        return func(*args, **(kwargs or {}))

    def _check(self, first: Tensor, second: Tensor, wants_one_shape: bool) -> None:
        if self._allows_pairs and first.requires_grad == second.requires_grad:
            return
        short, long = (first, second) if first.ndim < second.ndim else (second, first)
        padded = (1,) * (0 if wants_one_shape else long.ndim - short.ndim) + tuple(short.shape)
        if padded != tuple(long.shape) and shapes_match(short.shape, long.shape):
            raise BroadcastError(
                f"the criterion broadcasts an output of shape {self._shapes[0]} against a target "
                f"of shape {self._shapes[1]}, which compares every prediction with every target; "
                "give the two one shape, or use one of torch's losses, whose targets are reshaped"
            )


def splits_as_mean(
    criterion: Callable[..., Tensor],
    count: Callable[[Tensor], Tensor],
    output: Tensor,
    targets: Sequence[Tensor],
) -> bool:
    """False if two parts, weighted by `count`, give another gradient than their whole does.

    The parts pair this micro-batch's outputs with targets from all over the step, so that a
    micro-batch of one row shows class weights too. A function that cannot run on them passes.
    """
    most = max(1, _MOST_ELEMENTS // output[0].numel())
    alike = [each for each in targets if each.shape[1:] == targets[0].shape[1:]]
    pool = torch.cat(alike)[:most].to(output.device)
    head = min(2, most)  # two rows, since squeeze() treats one differently
    target = torch.cat([pool[:1]] * head + [pool] * (head if len(pool) == 1 else 1))
    rows = torch.arange(len(target), device=output.device) % len(output)
    output = output.detach()[rows].to(torch.promote_types(output.dtype, torch.float32))
    statistics = Statistics([criterion] if isinstance(criterion, nn.Module) else [])
    statistics.keep()
    if isinstance(criterion, nn.Module):  # the original's counters and hooks see no trial
        criterion = copy.copy(criterion).forward

    def gradient(part: slice) -> Tensor:
        input = output[part].requires_grad_()
        loss = criterion(input.clone(), target[part].clone()) * count(target[part])
        return torch.autograd.grad(loss, input, retain_graph=True)[0]

    try:
        with (
            torch.enable_grad(),
            torch.autocast(output.device.type, enabled=False),
            RandomState().preserved(),
        ):
            whole, again = gradient(slice(None)), gradient(slice(None))
            parts = torch.cat([gradient(slice(head)), gradient(slice(head, None))])
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return True
    finally:
        statistics.restore()
    allowed = _TOLERANCE * whole.abs().max()
    is_random = (again - whole).abs().max() > allowed
    return bool(is_random or not (parts - whole).abs().max() > allowed)
