"""Carries an average over to the tensors that pruning or a parametrization put in its place."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from robustops.averaging.matching import Owners
from robustops.averaging.mean import Mean
from robustops.averaging.model_tensors import ModelTensors
from robustops.support.torch_private import SPECTRAL_VECTORS

# The new names, and what gives their averages from a mean's tensors.
type Successors = tuple[list[str], Callable[[Mapping[str, Tensor]], Sequence[Tensor]]]


def carry_over(model: ModelTensors, names: Owners, means: Sequence[Mean]) -> Owners | None:
    """Rewrite the means and return their new names, if tensors are gone and all have successors."""
    stored = {name: owner for name, owner in names.items() if owner}
    if all(name in model.slots for name in stored):
        return None
    found = {name: _successors(model, stored, name) for name in stored}
    successors = {name: each for name, each in found.items() if each}
    if len(successors) < len(found):
        return None

    renamed: Owners = {name: None for name in names if name not in stored}
    owners: dict[tuple[int, str], str] = {}
    for name, (new_names, _) in successors.items():
        for new in new_names:
            renamed[new] = owners.setdefault((id(model.slots[new].tensor), stored[name]), new)

    def converted(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Copies, since tensors that were tied may now part.
        return {
            new: average if new == stored[name] else average.clone()
            for name, (new_names, convert) in successors.items()
            for new, average in zip(new_names, convert(tensors), strict=True)
            if renamed[new] == new
        }

    # An inference tensor could not be updated outside inference mode.
    with torch.inference_mode(False), torch.no_grad():
        results = [converted(mean.tensors) if mean.updates else {} for mean in means]
    for mean, tensors in zip(means, results, strict=True):
        mean.tensors = tensors
    return renamed


@torch.no_grad()
def sharpen_masks(model: ModelTensors, means: Sequence[Mean]) -> None:
    """Recover the last pruning mask from a mean of masks, which format 1 stored.

    Pruning only removes weights, so the last mask keeps those that every mask kept.
    """
    for mean in means:
        for name, average in mean.tensors.items():
            weight = name.removesuffix("_mask")
            if name != weight and name in model.slots and f"{weight}_orig" in model.slots:
                mask = model.slots[name].tensor
                if ((mask == 0) | (mask == 1)).all():
                    average.copy_(average == 1)


def _successors(model: ModelTensors, stored: Mapping[str, str], name: str) -> Successors | None:
    slots, owner = model.slots, stored[name]
    for new in (name, f"{name}_orig"):
        if new in slots:
            return [new], lambda tensors: [tensors[owner]]

    if f"{name}_g" in slots and f"{name}_v" in slots:
        shape = slots[f"{name}_g"].tensor.shape
        return [f"{name}_g", f"{name}_v"], lambda tensors: [
            tensors[owner].square().sum_to_size(shape).sqrt(),
            tensors[owner],
        ]

    path, dot, key = name.rpartition(".")
    if (prefix := f"{path}{dot}parametrizations.{key}.") in model.modules:
        return _originals(model, prefix, owner)

    # `prune.remove` multiplies the mask into the weight.
    weight, _, part = name.rpartition("_")
    if weight in slots and (mask := stored.get(f"{weight}_mask")):
        if part == "orig":
            return [weight], lambda tensors: [tensors[owner] * tensors[mask]]
        if part == "mask":
            return [], lambda tensors: []
    return None


def _originals(model: ModelTensors, prefix: str, owner: str) -> Successors:
    inverted = [step for step in model.modules[prefix].children() if hasattr(step, "right_inverse")]
    # An inverse may rewrite its module's own tensors, as `orthogonal` does its base. The originals
    # then mean nothing without those, and join the average as new tensors do.
    if any(set(step.state_dict()) - set(SPECTRAL_VECTORS) for step in inverted):
        return [], lambda tensors: []
    names = [name for name in model.slots if name.startswith(f"{prefix}original")]

    def invert(tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
        value: Any = tensors[owner]
        for step in reversed(inverted):
            with suppress(NotImplementedError):
                value = step.right_inverse(value)  # type: ignore[operator]
        return [value] if isinstance(value, Tensor) else value

    return names, invert
