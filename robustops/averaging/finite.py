"""Refuses to write an average that a diverged step has spoilt."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from robustops.averaging.mean import Mean
from robustops.averaging.model_tensors import ModelTensors, listed
from robustops.support.ranks import summed
from robustops.support.shards import is_sharded, local_shard


@torch.no_grad()
def check_finite(means: Sequence[Mean], source: ModelTensors, target: ModelTensors) -> None:
    """It waits for the device. The ranks of a sharded model raise together, or not at all."""
    copied = target.copied_names()
    averages = [
        (name, tensor)
        for mean in means
        for name, tensor in mean.tensors.items()
        if (tensor.is_floating_point() or tensor.is_complex())
        and (name not in copied or mean is means[-1])
    ]
    # A sum makes no temporary, and all are queued before the first is read.
    screens = [tensor.sum().isfinite() for _, tensor in averages]
    spoilt = [
        name
        for (name, tensor), is_finite in zip(averages, screens, strict=True)
        if not is_finite and not _is_intended(name, tensor, name in copied, source, target)
    ]
    if _on_any_rank(bool(spoilt), target):
        what = listed(list(dict.fromkeys(spoilt))) if spoilt else "another rank's shard"
        raise RuntimeError(
            f"the average of {what} is not finite, so it was not written into the model: "
            "update() was called after training had diverged. Load an earlier state of the averager"
        )


def _is_intended(
    name: str, average: Tensor, is_copied: bool, source: ModelTensors, target: ModelTensors
) -> bool:
    """Masks, the bounds of an unused observer and placeholders are not finite on purpose."""

    def held_by(model: ModelTensors) -> Tensor:
        return local_shard(model.slots[name].tensor).to(average.device)

    replaced = held_by(target)
    if is_copied:
        return bool((~average.isnan() | replaced.isnan()).all())
    is_fine = average.isfinite() | (average == replaced)
    if name in source.slots:
        is_fine |= (average == -math.inf) & (average == held_by(source))
    return bool(is_fine.all())


def _on_any_rank(is_true: bool, model: ModelTensors) -> bool:
    tensors = [slot.tensor for slot in model.slots.values()]
    count = torch.tensor(int(is_true), device="cpu")
    for mesh in dict.fromkeys(tensor.device_mesh for tensor in tensors if is_sharded(tensor)):
        for group in mesh.get_all_groups():
            count = summed(count, model.root, group)
    return bool(count)
