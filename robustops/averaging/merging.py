"""Takes adapters out of the weights that `eval()` has merged them into, and puts them back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

from torch import nn
from torch.overrides import TorchFunctionMode

from robustops.support.modules import acts_on_mode, merge_targets, modes_of, set_modes
from robustops.support.writing import Bits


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
    saved = [(layer, modes_of(layer), Bits(merge_targets(layer))) for layer in layers]
    try:
        yield
    finally:
        for layer, modes, bits in saved:
            if modes_of(layer) == modes:
                bits.restore()


class _Watch(TorchFunctionMode):
    saw_a_tensor = False

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.saw_a_tensor = True
        return func(*args, **(kwargs or {}))
