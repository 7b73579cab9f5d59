"""Tries a user's loss function for the faults that its signature hides."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustops.support.randomness import RandomState
from robustops.support.statistics import Statistics

_MOST_ELEMENTS = 1 << 22
_TOLERANCE = 1e-3
# These broadcast their arguments and then reduce them, so their result's shape tells nothing.
_BROADCASTING = (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.poisson_nll_loss)


class RefuseBroadcast(TorchFunctionMode):
    """Raises where predictions with an axis of length 1 meet targets without it, or the reverse."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self._shapes, self._size = (output.shape, target.shape), output.numel()

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, Tensor)]
        found = {(tensor.shape, tensor.requires_grad) for tensor in tensors}
        has_grown = isinstance(result, Tensor) and result.numel() > self._size
        output, target = self._shapes
        if {(output, True), (target, False)} <= found and (has_grown or func in _BROADCASTING):
            raise ValueError(
                f"the criterion broadcasts an output of shape {tuple(output)} against a target of "
                f"shape {tuple(target)}, which compares every prediction with every target; give "
                "the two one shape, or use one of torch's losses, whose targets are reshaped"
            )
        return result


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
