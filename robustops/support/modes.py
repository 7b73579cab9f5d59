"""Changes the training modes of a model's layers, and undoes it and what it did to weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

from torch import nn
from torch.overrides import TorchFunctionMode

from robustops.support.backups import Backup
from robustops.support.modules import fsdp_modules

type Modes = list[tuple[nn.Module, bool]]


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
    frozen = Backup(each for each in targets if not each.requires_grad)
    try:
        yield
    finally:
        for module in sharded:
            module.reshard()
        set_modes(modes)
        frozen.restore(quietly=True)


@contextmanager
def unmerged(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Layers that act in `train()` spend the block in training mode.

    So weights are read and written bare, and caches are made anew from what was written. It gives
    the layers that have proved to merge nothing, since their change of mode touched no tensor.
    """
    modes = modes_of(model)
    layers = [module for module, is_training in modes if not is_training and acts_on_mode(module)]
    try:
        with _Watch() as watch:
            for layer in layers:
                if not layer.training:
                    layer.train()
        yield set() if watch.saw_a_tensor else set(layers)
    finally:
        set_modes(modes)


@contextmanager
def preserved_merges(model: nn.Module) -> Iterator[None]:
    """Layers that are in evaluation mode both before and after the block get their bits back."""
    layers = [module for module in model.modules() if not module.training and merge_targets(module)]
    saved = [(layer, modes_of(layer), Backup(merge_targets(layer))) for layer in layers]
    try:
        yield
    finally:
        for layer, modes, bits in saved:
            if modes_of(layer) == modes:
                bits.restore(quietly=True)


class _Watch(TorchFunctionMode):
    saw_a_tensor = False

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.saw_a_tensor = True
        return func(*args, **(kwargs or {}))
