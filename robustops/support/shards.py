"""Reads DTensors, the sharded tensors of FSDP2 and tensor parallelism."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: object) -> "TypeGuard[DTensor]":
    # The module is slow to import, and no DTensor exists before someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself. Call it without gradients."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharding(tensor: Tensor) -> str:
    """Say which part of which whole a tensor is. Parts that correspond get the same words."""
    if not is_sharded(tensor):
        return "not sharded"
    mesh = tensor.device_mesh
    return (
        f"part {tuple(mesh.get_coordinate() or ())} of {tuple(mesh.shape)} of shape "
        f"{tuple(tensor.shape)} placed as {tensor.placements}"
    )


def sharded_like(shard: Tensor, like: Tensor | None) -> Tensor:
    """Make `shard` this rank's part of a whole that is sharded as `like` is, if it is."""
    if not is_sharded(like):
        return shard
    return type(like).from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
