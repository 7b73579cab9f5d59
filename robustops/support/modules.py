"""What any code that borrows a user's module needs: its type, its wrappers and its modes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from robustops.support.torch_private import COMPILED_NAME
from robustops.support.writing import Bits

type Modes = list[tuple[nn.Module, bool]]

PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")


def uncompiled(model: nn.Module) -> nn.Module:
    return dict(model.named_children()).get(COMPILED_NAME, model)


def fsdp_modules(model: nn.Module) -> list[Any]:
    # Importing FSDP is slow, and no model can use it before it is imported.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


def without_parallel_wrapper(model: nn.Module) -> nn.Module:
    inner = uncompiled(model)
    return inner.module if isinstance(inner, PARALLEL_WRAPPERS) else model


def modes_of(model: nn.Module) -> Modes:
    """Parents come first, and a shared layer follows each of its parents."""
    return [(each, each.training) for _, each in model.named_modules(remove_duplicate=False)]


def set_modes(modes: Modes) -> None:
    """Go through `train()`, where some layers merge an adapter, drop a cache or swap a graph."""
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)


def acts_on_mode(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def merge_targets(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that a module's `train()` may fold an adapter into: its own or a child's.

    A whole network that overrides `train()` is no such layer, and is too large to copy.
    """
    if not acts_on_mode(module):
        return []
    own, children = list(module.parameters(recurse=False)), list(module.children())
    if not own and any(list(child.children()) for child in children):
        return []
    return own + [each for child in children for each in child.parameters(recurse=False)]


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """On exit each layer has its own mode again, where `train()` would give them all the same.

    Merging and unmerging an adapter rounds the frozen weight under it, which is undone as well.
    """
    modes = modes_of(model)
    # Gathered copies are freed during the block, and could not be written to.
    sharded = fsdp_modules(model) if any(merge_targets(module) for module, _ in modes) else []
    for module in sharded:
        module.reshard()
    targets = (each for module, _ in modes for each in merge_targets(module))
    frozen = Bits(each for each in targets if not each.requires_grad)
    try:
        yield
    finally:
        for module in sharded:
            module.reshard()
        set_modes(modes)
        frozen.restore()
