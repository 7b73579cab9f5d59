"""The stored form of an averager's tensors. docs/averaging.md describes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from robustops.averaging import matching
from robustops.averaging.mean import Mean, laid_out_like
from robustops.averaging.model_tensors import ModelTensors
from robustops.ops.average_plan import check_memory
from robustops.support.shards import is_sharded, local_shard, sharded_like

FORMAT_VERSION = 2
_HOST = torch.device("cpu")


def check_header(state: Mapping[str, Any], kind: str) -> None:
    found = state.get("kind") if isinstance(state, Mapping) else None
    if found != kind:
        source = f"the state of a {found}" if found else "something that is no averager's state"
        raise ValueError(f"{kind}.load_state_dict() was given {source}")
    if state.get("version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the state has format version {state.get('version')}, but this release of robustops "
            f"reads versions up to {FORMAT_VERSION}"
        )


@torch.no_grad()
def save_means(
    model: ModelTensors, names: matching.Owners, means: list[Mean], most_means: int
) -> dict[str, Any]:
    # torch.distributed.checkpoint loads into the state of a new averager, and only what that has
    # room for. So a sharded model's state has every mean that there can be, used or not.
    is_padded = any(is_sharded(slot.tensor) for slot in model.slots.values())
    if is_padded:
        names = names or matching.extended_names(model, {})
        means = [*means, *(Mean() for _ in range(most_means - len(means)))]

    def snapshot(mean: Mean, name: str) -> Tensor:
        tensor = model.slots[name].tensor if name in model.slots else None
        if mean.updates:
            return sharded_like(mean.tensors[name], tensor).to(_HOST, copy=True)
        shard = local_shard(model.slots[name].tensor)
        return sharded_like(laid_out_like(shard, shard, copy=True).zero_(), tensor).to(_HOST)

    owners = [name for name, stored in names.items() if stored == name]
    return {
        "names": dict(names),
        "means": [
            {
                "updates": mean.updates,
                "segments": mean.segments,
                "tensors": {
                    name: snapshot(mean, name) for name in owners if mean.updates or is_padded
                },
            }
            for mean in means
        ],
    }


@torch.no_grad()
def load_means(
    model: ModelTensors, state: Mapping[str, Any], closed_device: torch.device | None
) -> tuple[matching.Owners, list[Mean]]:
    """Check the stored means against the model and copy them. The first is the open one."""
    if state["num_updates"] == 0:
        return {}, [Mean()]
    names = dict(state["names"])
    if not any(names.values()) or not state["means"]:
        raise ValueError(f"the state counts {state['num_updates']} updates but holds no average")
    matching.check_names(model, names)
    matching.check_covers(model, names)

    def load(stored: Mapping[str, Any], device: torch.device | None) -> Mean:
        mean = Mean({}, int(stored["updates"]), int(stored["segments"]))
        if mean.updates < 0:
            raise ValueError(f"the state holds a mean of {mean.updates} updates")
        for name, owner in names.items():
            if owner and mean.updates:
                average, tensor = stored["tensors"][owner], model.slots[name].tensor
                if not isinstance(average, Tensor):
                    raise ValueError(f"the state's {owner!r} is not a tensor")
                matching.check_sharding(name, tensor, average)
                average, tensor = local_shard(average), local_shard(tensor)
                check_memory(f"the state's {owner!r}", average)
                matching.check_fits(name, tensor, average)
                if owner == name:
                    mean.tensors[name] = laid_out_like(tensor, average, device, copy=True)
        return mean

    first, *closed = state["means"]
    return names, [load(first, None), *(load(m, closed_device) for m in closed if m["updates"])]
