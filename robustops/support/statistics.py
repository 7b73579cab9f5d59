"""Keeps and restores what a forward pass may move."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from robustops.support.roles import KeepsState
from robustops.support.shards import local_shard

# A larger buffer is a table or a mask, which is too dear to copy at each step.
_LARGEST_STATISTIC = 1 << 16


class Statistics:
    """What a forward pass may move: the modules' small buffers, and the state of criteria."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._slots = [
            (module, name)
            for module in nn.ModuleList(modules).modules()
            for name in _statistic_names(module)
        ]
        # Some hold an infinity on purpose, as masks and the log of a zero weight do.
        self._watched = [
            (module, name)
            for module, name in self._slots
            if not isinstance(module, KeepsState) and is_finite(getattr(module, name))
        ]
        self._kept: list[tuple[list[tuple[nn.Module, str, Tensor]], Tensor]] = []

    def watched(self) -> list[Tensor]:
        tensors = (getattr(module, name) for module, name in self._watched)
        return [tensor for tensor in tensors if tensor is not None]

    def keep(self) -> None:
        """Copy the present values, in one operation for each type."""
        alike = defaultdict(list)
        for module, name in self._slots:
            if (tensor := getattr(module, name)) is not None:
                alike[tensor.dtype, tensor.device].append((module, name, tensor))
        self._kept = [
            (slots, torch.cat([_flat(tensor) for *_, tensor in slots])) for slots in alike.values()
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for slots, copies in self._kept:
            sizes = [tensor.numel() for *_, tensor in slots]
            for (module, name, tensor), kept in zip(slots, copies.split(sizes), strict=True):
                if (now := getattr(module, name)) is not tensor:  # the forward pass rebound it
                    tensor = torch.empty_like(tensor, device=getattr(now, "device", None))
                    setattr(module, name, tensor)
                tensor.data.copy_(kept.view(tensor.shape))  # a graph may have saved it


def _statistic_names(module: nn.Module) -> list[str]:
    buffers = [
        name
        for name, buffer in module.named_buffers(recurse=False)
        if type(buffer) is Tensor
        and buffer.layout == torch.strided
        and buffer.numel() <= _LARGEST_STATISTIC
    ]
    return [*buffers, *module._state] if isinstance(module, KeepsState) else buffers


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


@torch.no_grad()
def is_finite(tensor: Tensor) -> bool:
    """False also for a tensor that has no floating-point values to judge."""
    if tensor.is_meta or tensor.layout != torch.strided:
        return False
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return False
    return math.isfinite(torch.linalg.vector_norm(local_shard(tensor)))
