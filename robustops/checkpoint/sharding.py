"""Brings the states of all ranks into one file, and shards them again."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from robustops.support import ranks
from robustops.support.shards import is_sharded
from robustops.support.trees import leaves, map_leaves, snapshot

# A whole tensor, the ranks of the mesh it was sharded over, and its dimension split on each axis.
type Shards = list[tuple[Tensor, list[Any], list[int | None]]]


@dataclass
class _AsOnRankZero:
    """Stands for rank 0's tensor of this number, which is then neither sent nor stored again."""

    number: int


def gather_states(state: Any) -> tuple[list[Any], Shards]:
    """On rank 0, every rank's state with its sharded tensors made whole, and their layouts."""
    first = ranks.rank() == 0
    shards: Shards = []
    tensors: list[Tensor] = []

    def on_host(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()  # a schedule written with numpy leaves these in the optimiser
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        if not is_sharded(leaf):
            tensors[-1] = leaf.detach().cpu()
            return tensors[-1]
        # An averager's state and FSDP's offloading keep shards on the host, which NCCL refuses.
        moved: Any = leaf.detach().to(leaf.device_mesh.device_type)
        whole = moved.contiguous().full_tensor()
        if not first:
            return _AsOnRankZero(len(tensors) - 1)
        tensors[-1] = whole.cpu()
        dims = [getattr(placement, "dim", None) for placement in leaf.placements]
        shards.append((tensors[-1], leaf.device_mesh.mesh.tolist(), dims))
        return tensors[-1]

    state = map_leaves(on_host, state)
    if ranks.world_size() == 1:
        return [state], shards

    whole_ids = {id(tensor) for tensor, _, _ in shards}
    digests = [None if id(t) in whole_ids or is_sharded(t) else _digest(t) for t in tensors]
    same = {
        id(tensor): _AsOnRankZero(number)
        for number, (tensor, own, theirs) in enumerate(
            zip(tensors, digests, ranks.from_all_ranks(digests)[0], strict=False)
        )
        if own is not None and own == theirs
    }
    states: list[Any] = [None] * ranks.world_size() if first else []
    dist.gather_object(map_leaves(lambda x: same.get(id(x), x), None if first else state), states)
    others = map_leaves(
        lambda leaf: tensors[leaf.number] if isinstance(leaf, _AsOnRankZero) else leaf, states[1:]
    )
    return [state, *others], shards


def meshes_of(live: Any) -> dict[str, Any]:
    """The meshes of the sharded tensors in `live`, by their ranks."""
    meshes = {leaf.device_mesh for leaf in leaves(live) if is_sharded(leaf)}
    return {str(mesh.mesh.tolist()): mesh for mesh in meshes}


def restore_shards(state: Any, shards: Shards, meshes: dict[str, Any], *, to_host: bool) -> Any:
    """A copy of a loaded state, sharded as it was if one of `meshes` has the same ranks."""
    layouts = {id(tensor): (meshes.get(str(mesh)), dims) for tensor, mesh, dims in shards}

    def restored(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        mesh, dims = layouts.get(id(leaf), (None, []))
        if mesh is not None:
            from torch.distributed.tensor import Replicate, Shard

            leaf = _shard(leaf, mesh, [Replicate() if dim is None else Shard(dim) for dim in dims])
        # The loaded tensor maps the file, which the next save replaces.
        return leaf.to("cpu", copy=True) if to_host else leaf.clone()

    return map_leaves(restored, state)


def sharded_as(state: Any, live: Any) -> Any:
    """A module's loaded state, sharded as its `live` state is, however it was when saved."""
    if not isinstance(state, dict):
        return state
    state = copy.copy(state)
    for name, saved in state.items():
        if not isinstance(like := live.get(name), Tensor):
            state[name] = snapshot(saved)  # extra state, which the module may keep
        elif is_sharded(like) and isinstance(saved, Tensor) and saved.shape == like.shape:
            # The module copies it to its device, where all the shards at once may not fit.
            state[name] = _shard(saved, like.device_mesh, like.placements).cpu()
    return state


def _shard(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def _digest(tensor: Tensor) -> tuple[Any, ...] | None:
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return None
    data = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(data.data).digest()
