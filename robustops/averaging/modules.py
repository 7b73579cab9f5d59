"""What any code that borrows a user's module needs: its type, its wrappers and its modes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")


def without_parallel_wrapper(model: nn.Module) -> nn.Module:
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, PARALLEL_WRAPPERS) else model


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """On exit each layer has its own mode again, where `train()` would give them all the same."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
