"""Writes into a model's tensors, and undoes it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from robustops.support.randomness import RandomState
from robustops.support.shards import is_sharded, local_shard


class Place(Protocol):
    """A module's table of parameters or buffers, and a key of it."""

    @property
    def holder(self) -> dict[str, Tensor]: ...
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


class Backup:
    """A copy of this rank's part of some tensors, and of those in some places."""

    @torch.no_grad()
    def __init__(self, tensors: Iterable[Tensor] = (), *, places: Iterable[Place] = ()) -> None:
        self._originals = [(place, place.tensor) for place in places]
        distinct = dict.fromkeys([*tensors, *(tensor for _, tensor in self._originals)])
        self._copies = [(tensor, local_shard(tensor).clone()) for tensor in distinct]

    @torch.no_grad()
    def restore(self, *, only_changed: bool = False, quietly: bool = False) -> None:
        """Undo writes, resizing and rebinding, but not a move or cast of the model.

        Either option spares a graph that awaits its backward pass. `only_changed` waits for the
        device, and `quietly` hides the write from autograd.
        """
        for tensor, copy in self._copies:
            if only_changed and holds(local_shard(tensor), copy):
                continue
            # Quantisation observers, for one, resize their buffers in place.
            if not is_sharded(tensor) and tensor.shape != copy.shape:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.new_empty(copy.shape)
            write(tensor.data if quietly else tensor, copy)
        for place, original in self._originals:
            if place.key in place.holder and (present := place.tensor) is not original:
                may_have_moved = present is not None and not place.is_parameter
                place.holder[place.key] = original.to(present) if may_have_moved else original


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Takes back what a forward pass does to random numbers, buffers, caches and the config."""
    owners = [*model.modules(), getattr(model, "config", None)]
    tables = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    # A module keeps its buffers and hooks in dicts of their own.
    tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
    contents = [dict(table) for table in tables]
    try:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                # Integer matrices are quantised weights or masks: large, and never written.
                if buffer.is_floating_point() or buffer.ndim < 2:
                    setattr(module, name, buffer.clone())
        with RandomState().preserved():
            yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
