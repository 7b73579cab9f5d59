"""Matches the names in an average with the tensors in a model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from robustops.averaging.model_tensors import ModelTensors, listed
from robustops.ops.average_plan import AVERAGED_TYPES, check_memory
from robustops.support.shards import local_shard, sharding

# For each parameter and persistent buffer: the name under which its average is stored, which
# tied tensors share, or None if it is not averaged.
type Owners = dict[str, str | None]


def extended_names(model: ModelTensors, names: Owners) -> Owners:
    """`names`, brought up to date with what has been added, unfrozen or untied."""
    model.require(name for name, stored in names.items() if stored)
    tensors = {name: slot.tensor for name, slot in model.slots.items() if slot.is_persistent}
    owners = {id(tensors[name]): name for name, stored in names.items() if stored == name}
    extended: Owners = {}
    for name, tensor in tensors.items():
        if names.get(name) == name:
            extended[name] = name
        elif names.get(name) or model.slots[name].can_change:
            extended[name] = owners.setdefault(id(tensor), name)
        else:
            extended[name] = None
    return extended


def check_names(model: ModelTensors, names: Owners) -> None:
    """Check that an average with these names can be written into the model."""
    model.require(name for name, stored in names.items() if stored)
    tensors = {name: model.slots[name].tensor for name, stored in names.items() if stored}
    owners: dict[int, str] = {}
    for name, tensor in tensors.items():
        other = owners.setdefault(id(tensor), name)
        if names[other] != names[name]:
            raise ValueError(f"the model ties {name!r} to {other!r}, but their averages differ")


def check_covers(
    model: ModelTensors, names: Mapping[str, object], *, with_frozen: bool = False
) -> None:
    unknown = [
        name
        for name, slot in model.slots.items()
        if name not in names and (slot.is_persistent if with_frozen else slot.can_change)
    ]
    if unknown:
        raise ValueError(f"the model has {listed(unknown)}, which the average lacks")


@torch.no_grad()
def check_fits(name: str, tensor: Tensor, average: Tensor) -> None:
    """Check that a model's tensor can be exchanged with an average's shard."""
    # Until it is gathered, such a parameter passes for an ordinary empty tensor.
    if getattr(tensor, "ds_numel", 0) and not tensor.numel():
        raise ValueError(
            f"{name!r} is partitioned by DeepSpeed's ZeRO stage 3 and holds no values here; use "
            "the averager inside deepspeed.zero.GatheredParameters, or shard with FSDP2"
        )
    shard = local_shard(tensor)
    check_memory(repr(name), shard)
    if any(_kind(shard)) and shard.dtype not in AVERAGED_TYPES:
        raise TypeError(f"{name!r} has dtype {shard.dtype}, which cannot be averaged")
    check_alike(name, shard, average)


def check_alike(name: str, tensor: Tensor, average: Tensor) -> None:
    # FSDP gives a rank's empty shard different shapes at different times.
    if tensor.shape != average.shape and (tensor.numel() or average.numel()):
        raise ValueError(
            f"{name!r} has shape {tuple(tensor.shape)} in the model, but {tuple(average.shape)} "
            "in the average"
        )
    if _kind(tensor) != _kind(average):
        raise ValueError(
            f"{name!r} has dtype {tensor.dtype} in the model, but {average.dtype} in the average"
        )


def check_sharding(name: str, tensor: Tensor, average: Tensor) -> None:
    if sharding(tensor) != sharding(average):
        raise ValueError(
            f"{name!r} is {sharding(tensor)} in the model, but {sharding(average)} in the average"
        )


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()
