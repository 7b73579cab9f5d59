"""What any code that borrows a user's module needs: its type and its wrappers."""

import sys
from typing import Any

from torch import nn

from robustops.support.torch_private import COMPILED_NAME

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
