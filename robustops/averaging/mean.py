"""One copy of a model's weights: the mean of some updates."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustops.ops.average_plan import NO_DITHER, Plan

# Its multiples, modulo 1, cover [0, 1) more evenly than random numbers do.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# With larger weights, rounding to nearest lags by at most 32 places and is the more exact.
_DITHER_BELOW = 1 / 64


@dataclass
class Mean:
    """The tensors are this rank's shards, and mean nothing while `updates` is 0."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    updates: int = 0
    segments: int = 0

    def absorb(self, later: "Mean", copied: Collection[str] = ()) -> None:
        """Become the mean of both sets of updates, but take the `copied` tensors from `later`."""
        averages, values = [], []
        for name, value in later.tensors.items():
            average = self.tensors[name] = laid_out_like(value, self.tensors[name])
            if name in copied:
                average.copy_(value)
            else:
                averages.append(average)
                values.append(value)
        weight = later.updates / (self.updates + later.updates)
        Plan(averages, values).run(averages, values, weight, dither(weight, self.segments))
        self.updates += later.updates
        self.segments += later.segments


def combined(means: Sequence[Mean], name: str) -> Tensor:
    """One tensor of the mean of `means`, which are left as they are. Do not write to it."""
    first, *others = (Mean({name: mean.tensors[name]}, mean.updates) for mean in means)
    if others:
        first.tensors[name] = first.tensors[name].clone()
    for other in others:
        first.absorb(other)
    return first.tensors[name]


def dither(weight: float, step: int) -> float:
    """The kernel's rounding threshold for one of a sequence of small steps."""
    return (step + 1) * _GOLDEN_RATIO % 1 if weight < _DITHER_BELOW else NO_DITHER


def laid_out_like(
    value: Tensor, average: Tensor, device: torch.device | None = None, *, copy: bool = False
) -> Tensor:
    """`average` on the device and with the strides of `value`, and wide enough to average it."""
    dtype = value.dtype
    if value.is_floating_point() or value.is_complex():
        dtype = torch.promote_types(torch.promote_types(dtype, average.dtype), torch.float32)
    device = device or value.device
    layout = average.dtype, average.device, average.shape, average.stride()
    if not copy and layout == (dtype, device, value.shape, value.stride()):
        return average
    # An inference tensor could not be updated outside inference mode.
    with torch.inference_mode(False):
        result = torch.empty_like(value, dtype=dtype, device=device, requires_grad=False)
        return result.copy_(average.detach().reshape(value.shape))
