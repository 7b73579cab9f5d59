"""Brings what a model derives from its weights into line with weights that were just written."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from robustops.support.backups import write
from robustops.support.shards import is_sharded
from robustops.support.torch_private import pre_hooks_of, pruned_name, spectral_vectors

# They start from the last update's vectors. torch takes 15 from random ones.
_POWER_ITERATIONS = 50


@torch.no_grad()
def rederive(model: nn.Module, written: Collection[Tensor]) -> None:
    """Renew spectral norm's vectors, and the weight that a hook caches until the next forward."""
    ids = set(map(id, written))
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if ids.isdisjoint(map(id, own)):
            continue
        if isinstance(module, ParametrizationList):
            _align_chain(list(module), own)
        for name, hook in _caching_hooks(module):
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{name}_{part}") for part in ("orig", "u", "v"))
                _align(weight, u, v, hook.dim, hook.eps)
            # A sharded layer has a whole weight only during its forward pass.
            if any(map(is_sharded, own)):
                continue
            if isinstance(hook, SpectralNorm):
                setattr(module, name, hook.compute_weight(module, do_power_iteration=False))
            else:
                hook(module, ())


@contextmanager
def preserved_caches(model: nn.Module) -> Iterator[None]:
    """Put back the very tensors that hooks had cached, with their graphs."""
    cached = [
        (vars(module), name, getattr(module, name))
        for module in model.modules()
        for name, _ in _caching_hooks(module)
    ]
    try:
        yield
    finally:
        for attributes, name, tensor in cached:
            if name in attributes:
                attributes[name] = tensor


def _caching_hooks(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for hook in pre_hooks_of(module):
        if isinstance(hook, SpectralNorm | WeightNorm):
            yield hook.name, hook
        elif isinstance(hook, BasePruningMethod):
            yield pruned_name(hook), hook


def _align_chain(steps: list[Any], originals: list[Any]) -> None:
    for position, step in enumerate(steps):
        if vectors := spectral_vectors(step):
            inputs = list(map(_whole, originals))
            for earlier in steps[:position]:
                inputs = [earlier(*inputs)]
            _align(inputs[0], vectors[0], vectors[1], step.dim, step.eps)


def _align(weight: Tensor, u: Tensor, v: Tensor, dim: int, eps: float) -> None:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    matrix = _whole(weight).movedim(dim, 0).reshape(len(u), len(v)).to(dtype)
    left = u.to(matrix)
    for _ in range(_POWER_ITERATIONS):
        right = normalize(matrix.H @ left, dim=0, eps=eps)
        left = normalize(matrix @ right, dim=0, eps=eps)
    # A weight of zeros has no direction, and training could never leave vectors of zeros.
    write(u, torch.where(left.any(), left, u.to(left)))
    write(v, torch.where(right.any(), right, v.to(right)))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor
