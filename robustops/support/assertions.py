"""Range checks that name the argument, and that do not make a GPU wait."""

import torch
from torch import Tensor

from robustops.support.torch_private import assert_on_device


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values without a wait or a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and type(tensor) is Tensor


def require(condition: Tensor, message: str) -> None:
    """Raise ValueError now if `condition` can be read, and otherwise assert on its device."""
    if not can_read(condition):
        _assert_all(condition, message)
    elif not torch.func.debug_unwrap(condition).all():
        raise ValueError(message)


def _assert_all(condition: Tensor, message: str) -> None:
    if not torch.compiler.is_compiling():
        # vmap has no rule for the assertion.
        condition = torch.func.debug_unwrap(condition)
    assert_on_device(condition.all(), message)


def checked_ids(ids: Tensor, counted: Tensor | None, limit: int, name: str) -> Tensor:
    """Return `ids` as int64, with 0 in the rows that are not counted."""
    ids = ids.long() if counted is None else ids.long() * counted
    if can_read(ids) and ids.numel():
        # Unwrapped, because vmap forbids looking at values.
        for extreme in map(int, torch.func.debug_unwrap(ids).aminmax()):
            if not 0 <= extreme < limit:
                raise IndexError(
                    f"{name} holds {extreme}, outside the valid range [0, {limit - 1}]"
                )
        return ids
    is_valid = (ids >= 0) & (ids < limit)
    _assert_all(is_valid, f"{name} holds an id outside the valid range")
    return torch.where(is_valid, ids, 0)
