"""The three ways from a call to its arithmetic, and the one place that chooses among them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from robustops.support.torch_private import has_dispatch_mode, is_transformed

_LIBRARY = torch.library.Library("robustops", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Route(enum.Enum):
    # Straight to the kernels, because the dispatcher would cost more than a small batch.
    DIRECT = enum.auto()
    # Through a registered op, which a tracer, a mode or a tensor subclass must see.
    REGISTERED = enum.auto()
    # In plain PyTorch, for derivatives that the kernels do not give.
    REFERENCE = enum.auto()


def route(tensors: Sequence[Tensor | None], constants: Sequence[Tensor | None] = ()) -> Route:
    """The route of a call on `tensors`. The kernels give `constants`, among them, no gradient."""
    if is_transformed():
        return Route.REFERENCE
    if torch.is_grad_enabled():
        for tensor in constants:
            if tensor is not None and tensor.requires_grad:
                return Route.REFERENCE
    return Route.DIRECT if not is_watched() and are_plain(tensors) else Route.REGISTERED


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_meta):
            return False
    return True


def is_watched() -> bool:
    """Whether the context alone rules out the direct route."""
    return is_dynamo_compiling() or has_dispatch_mode() or is_transformed()


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `torch.ops.robustops.<name>`. `run` must check its own arguments."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    # A meta kernel serves fake tensors too, and register_fake would slow the import.
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.robustops, name).default
