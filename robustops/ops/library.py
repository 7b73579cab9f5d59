"""Registers ops with torch.library, and tells when a call has to go through them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_LIBRARY = torch.library.Library("robustops", "FRAGMENT")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `torch.ops.robustops.<name>`. `run` must check its own arguments."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    # A meta kernel serves fake tensors too, and register_fake would slow the import.
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.robustops, name).default


def needs_dispatcher(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether something must see this call as an op: a tracer, a mode or a tensor subclass.

    Otherwise the launcher is called directly, which saves tens of microseconds.
    """
    if is_dynamo_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_meta):
            return True
    # A pre-dispatch mode is not on the stack.
    return _len_torch_dispatch_stack() > 0 or is_in_torch_dispatch_mode() or _is_tracing()


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active. Both need plain PyTorch."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0
