"""Writes into a model's tensors, and undoes it."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from robustops.support.shards import is_sharded, local_shard


class Place(Protocol):
    """A module's table of parameters or buffers, and a key of it."""

    @property
    def holder(self) -> Any: ...
    @property
    def key(self) -> str: ...
    @property
    def is_parameter(self) -> bool: ...
    @property
    def tensor(self) -> Tensor: ...


def write(target: Tensor, source: Tensor) -> None:
    """Copy into this rank's part of a model's tensor."""
    with torch.no_grad():
        target, source = local_shard(target), local_shard(source)
    if target.numel() == 0:
        return
    # A buffer rebound during validation may be an inference tensor.
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.layout == torch.strided and 0 in target.stride():
            # An expanded buffer has one element to write along each stride of 0.
            index = tuple(slice(None if stride else 1) for stride in target.stride())
            target, source = target[index], source[index]
        target.copy_(source)
    # An enclosing autocast block would go on using its casts of the old weights.
    torch.clear_autocast_cache()


def holds(tensor: Tensor, values: Tensor) -> bool:
    return tensor.layout == torch.strided and torch.equal(tensor.to(values.device), values)


class Bits:
    """The exact values of some parameters, to undo the rounding of a change and its reverse."""

    @torch.no_grad()
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._copies = {tensor: local_shard(tensor).clone() for tensor in set(tensors)}

    def restore(self) -> None:
        for tensor, copy in self._copies.items():
            # Through `data`, which spares a graph that saved these very values.
            write(tensor.data, copy)


class Backup:
    """The tensors in some slots, and a copy of this rank's part of each."""

    @torch.no_grad()
    def __init__(self, slots: Iterable[Place]) -> None:
        self._originals = [(slot, slot.tensor) for slot in slots]
        distinct = {id(tensor): tensor for _, tensor in self._originals}
        self._copies = [(tensor, local_shard(tensor).clone()) for tensor in distinct.values()]

    @torch.no_grad()
    def restore(self, *, only_changed: bool = False) -> None:
        """Undo writes, resizing and rebinding, but not a move or cast of the model.

        `only_changed` spares a graph that awaits its backward pass, but waits for the device.
        """
        for tensor, copy in self._copies:
            if only_changed and holds(local_shard(tensor), copy):
                continue
            # Quantisation observers, for one, resize their buffers in place.
            if not is_sharded(tensor) and tensor.shape != copy.shape:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.new_empty(copy.shape)
            write(tensor, copy)
        for slot, original in self._originals:
            if slot.key in slot.holder and (present := slot.tensor) is not original:
                may_have_moved = present is not None and not slot.is_parameter
                slot.holder[slot.key] = original.to(present) if may_have_moved else original
