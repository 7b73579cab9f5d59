"""`average_`: moves many running averages towards their values in one launch."""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from robustops.kernels.reference.average import Weight
from robustops.ops.average_plan import NO_DITHER, Fingerprint, Plan, check_memory, check_pairs
from robustops.ops.checks import check_tensor
from robustops.ops.route import Route, are_plain, is_watched, register, route
from robustops.support.dtypes import FLOAT_TYPES
from robustops.support.shards import local_shard, sharding

# A training loop passes the same few lists at every step.
_recent_plans: deque[tuple[Fingerprint, Plan]] = deque(maxlen=8)


def average_(averages: Iterable[Tensor], values: Iterable[Tensor], weight: float | Tensor) -> None:
    """Move each average towards its value in place: `average += weight * (value - average)`.

    A weight of 1 copies, and an element equal to its value stays as it is, `-inf` included.
    Integer tensors are copied. A pair listed twice is updated once. As in an optimiser's step,
    autograd records nothing.

    Args:
        averages: Tensors to update. Use float32 for the averages of half-precision values.
        values: One for each average, of its shape and on its device.
        weight: A number from 0 to 1, or a tensor of one element. A tensor on a GPU is read
            there, unchecked, so it can change between the replays of a CUDA graph.

    Example:
        >>> averages = [torch.zeros(2)]
        >>> average_(averages, [torch.ones(2, dtype=torch.bfloat16)], 0.25)
        >>> averages
        [tensor([0.2500, 0.2500])]
    """
    averages, values = _as_list(averages), _as_list(values)
    # Tensors that lie as checked ones did need no look at each of them.
    if type(weight) is float and not is_watched() and (plan := _known_plan(averages, values)):
        return _launch(plan, averages, values, _checked_weight(weight, averages))
    _check_tensors("averages", averages)
    _check_tensors("values", values)
    if route([*averages, *values, weight if isinstance(weight, Tensor) else None]) is Route.DIRECT:
        _run(averages, values, weight)
        return
    _check_lengths(averages, values)
    for position, (average, value) in enumerate(zip(averages, values, strict=True)):
        if sharding(average) != sharding(value):
            raise ValueError(f"averages[{position}] and values[{position}] are sharded differently")
    if not isinstance(weight, Tensor):
        # A product, since torch.tensor(weight) would compile once for each value.
        weight = torch.ones((), dtype=torch.float64, device="cpu") * weight
    with torch.no_grad():
        _OP(list(map(local_shard, averages)), list(map(local_shard, values)), weight)


def _as_list(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _check_tensors(name: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must hold tensors, got a {type(tensor).__name__}")


def _check_lengths(averages: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if len(averages) != len(values):
        raise ValueError(f"got {len(averages)} averages but {len(values)} values")


def _check_weight_tensor(weight: Tensor) -> None:
    if check_tensor(weight, "weight").numel() != 1 or weight.dtype not in FLOAT_TYPES:
        raise ValueError(
            f"weight must be one floating-point number, got a {weight.dtype} tensor of shape "
            f"{tuple(weight.shape)}"
        )


def _checked_weight(weight: Weight, averages: Sequence[Tensor]) -> Weight:
    if isinstance(weight, Tensor):
        _check_weight_tensor(weight)
        check_memory("weight", weight)
        weight = weight.detach()
        if not weight.is_cpu:
            if any(average.device != weight.device for average in averages):
                raise ValueError(f"weight is on {weight.device}, but not every average is")
            return weight.resolve_neg()
    if not 0 <= weight <= 1:
        raise ValueError(f"weight must be from 0 to 1, got {float(weight)}")
    return float(weight)


def _known_plan(averages: Sequence[Tensor], values: Sequence[Tensor]) -> Plan | None:
    tensors = [*averages, *values]
    for fingerprint, plan in list(_recent_plans) if len(averages) == len(values) else ():
        if fingerprint.matches(tensors) and plan.is_on_current_backend():
            return plan
    return None


def _run(averages: Sequence[Tensor], values: Sequence[Tensor], weight: Weight) -> None:
    _check_lengths(averages, values)
    weight = _checked_weight(weight, averages)
    if (plan := _known_plan(averages, values)) is None:
        plan, tensors = Plan(averages, values), [*averages, *values]
        if are_plain(tensors):
            _recent_plans.appendleft((Fingerprint(tensors), plan))
    _launch(plan, averages, values, weight)


def _launch(
    plan: Plan, averages: Sequence[Tensor], values: Sequence[Tensor], weight: Weight
) -> None:
    torch.autograd.graph.increment_version(averages)
    plan.run(averages, values, weight, NO_DITHER)


def _fake(averages: Sequence[Tensor], values: Sequence[Tensor], weight: Tensor) -> None:
    _check_lengths(averages, values)
    _check_weight_tensor(weight)
    check_pairs(averages, values)
    # One meta tensor sends the whole call here, which must not pass for an update of the others.
    if weight.is_meta or any(average.is_meta for average in averages):
        for position, average in enumerate(averages):
            if not average.is_meta:
                raise ValueError(f"averages[{position}] is listed with tensors on the meta device")


_OP = register("average_(Tensor(a!)[] averages, Tensor[] values, Tensor weight) -> ()", _run, _fake)
