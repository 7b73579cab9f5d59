"""Finds a model's parameters and buffers, and finds them again cheaply at every step."""

import re
from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import getitem, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustops.ops.average_plan import AVERAGED_TYPES
from robustops.support.modules import PARALLEL_WRAPPERS, check_is_module, fsdp_modules
from robustops.support.torch_private import (
    WRAPPED_NAMES,
    buffers_of,
    children_of,
    parameters_of,
    unsaved_buffers_of,
)

# Any other buffer may be a mask, a unit vector or a codebook, of which a mean is none.
_RUNNING_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance|std)$")


class Slot(NamedTuple):
    """A place in a module that holds a tensor. The tensor in it may change."""

    holder: dict[str, Tensor]
    key: str
    is_parameter: bool
    is_persistent: bool

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.key]

    @property
    def can_change(self) -> bool:
        """Whether it is a trained parameter, or a buffer that is dense and not a cache."""
        tensor = self.tensor
        if self.is_parameter:
            # A GAN's loop turns requires_grad off for half of each step.
            return tensor.requires_grad or tensor.grad is not None
        is_dense = tensor.layout == torch.strided and not tensor.is_quantized
        is_scale = tensor.is_floating_point() and tensor.dtype not in AVERAGED_TYPES
        return self.is_persistent and is_dense and not is_scale

    @property
    def is_copied(self) -> bool:
        """Whether it is a buffer of floats that takes its last value, as integers always do."""
        tensor = self.tensor
        if self.is_parameter or (tensor.requires_grad and tensor.is_leaf):
            return False
        return tensor.dtype in AVERAGED_TYPES and not _RUNNING_STATISTIC.search(self.key)


class ModelTensors:
    """A model's slots by name, as they were when this was made.

    Names leave out torch's wrappers, so they are the same with and without DDP or torch.compile.
    """

    def __init__(self, model: nn.Module) -> None:
        check_is_module(model)
        named_modules = list(_named_modules(model, ""))
        modules = [module for _, module in named_modules]
        self.root, self.modules = model, dict(named_modules)
        self._sharded_modules = fsdp_modules(model)
        self.reshard()
        self._parents = [module for module in modules if children_of(module)]
        self._children = [dict(children_of(module)) for module in self._parents]
        self._holders: list[Any] = [children_of(each) for each in modules if not children_of(each)]
        empty = []
        self.slots: dict[str, Slot] = {}
        for prefix, module in named_modules:
            for holder, is_parameter in (
                (parameters_of(module), True),
                (buffers_of(module), False),
            ):
                self._holders.append(holder)
                for key, tensor in holder.items():
                    is_persistent = key not in unsaved_buffers_of(module)
                    slot = Slot(holder, key, is_parameter, is_persistent)
                    if tensor is None:
                        empty.append(slot)
                    else:
                        self.slots[prefix + key] = slot
        self._empty = Reader(empty)
        self._size = sum(map(len, self._holders))

    def is_current(self) -> bool:
        """Whether the model still has the same modules and slots."""
        self.reshard()
        return (
            list(map(children_of, self._parents)) == self._children
            and sum(map(len, self._holders)) == self._size
            and all(map(is_, self._empty.tensors(), repeat(None)))
        )

    def copied_names(self) -> set[str]:
        return {name for name, slot in self.slots.items() if slot.is_copied}

    def require(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self.slots]:
            raise ValueError(f"the average holds {listed(missing)}, which the model lacks")

    def reshard(self) -> None:
        """Drop the gathered copies that FSDP leaves in the slots after a forward pass alone."""
        for module in self._sharded_modules:
            module.reshard()


class Reader:
    """Reads the tensors now in some slots, with no Python loop."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        slots = list(slots)
        self._holders = [slot.holder for slot in slots]
        self._keys = [slot.key for slot in slots]

    def tensors(self) -> list[Tensor]:
        return list(map(getitem, self._holders, self._keys))


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _named_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in children_of(module).items():
        if child is not None:
            is_wrapper = name in WRAPPED_NAMES or isinstance(module, PARALLEL_WRAPPERS)
            yield from _named_modules(child, prefix if is_wrapper else f"{prefix}{name}.")
