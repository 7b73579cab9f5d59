"""Checks lists of tensors once, so that repeated averaging pays only to see that none has moved."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops import kernels
from robustops.kernels.memory import check_stored, may_overlap_itself, varying_dimensions
from robustops.kernels.reference.average import Launch, Span, Weight, average_positions
from robustops.support.dtypes import FLOAT_TYPES
from robustops.support.torch_private import tensor_guards

AVERAGED_TYPES = (*FLOAT_TYPES, torch.complex64, torch.complex128)
NO_DITHER = 1.0
# Elsewhere, as on Apple's GPUs, an address is a handle to the storage plus an offset.
_TRUE_ADDRESS_DEVICES = ("cpu", "cuda")


class Fingerprint:
    """Where and how some checked tensors lay in memory. It keeps none of them alive.

    `matches` runs at every update, and so has no Python loop over the tensors.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # Reading the tensors' layouts from Python would take longer than averaging a small model.
        self._guards = tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._memory = _memory(tensors)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these lie as those did. A tensor that is listed twice never matches."""
        return (
            len(tensors) == len(self._memory[0])
            and self._guards.check(*tensors)
            and _memory(tensors) == self._memory
        )


class Plan:
    """Checked launches, valid for as long as the tensors match their fingerprint.

    It holds no tensor, and so keeps no memory alive.
    """

    def __init__(self, averages: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        positions = _distinct_positions(averages, values)
        check_pairs(averages, values)
        spans: dict[torch.device, list[Span]] = {}
        strided = []
        for position in positions:
            average = averages[position]
            if span := _span(position, average, values[position]):
                spans.setdefault(average.device, []).append(span)
            else:
                strided.append(position)
        self._backends = {device: kernels.backend_name(device) for device in spans}
        self._launches: list[Launch] = [
            kernels.load("average", averages[group[0].position]).prepare(group, device)
            for device, group in spans.items()
        ]
        if strided:
            self._launches.append(functools.partial(average_positions, strided))

    def is_on_current_backend(self) -> bool:
        return all(kernels.backend_name(device) == name for device, name in self._backends.items())

    def run(
        self, averages: Sequence[Tensor], values: Sequence[Tensor], weight: Weight, dither: float
    ) -> None:
        for launch in self._launches:
            launch(averages, values, weight, dither)


def check_pairs(averages: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """The checks that need no memory, and so also run under a tracer."""
    for position, (average, value) in enumerate(zip(averages, values, strict=True)):
        for feature in ("shape", "device"):
            if getattr(average, feature) != getattr(value, feature):
                raise ValueError(
                    f"averages[{position}] has {feature} {getattr(average, feature)}, but "
                    f"values[{position}] has {feature} {getattr(value, feature)}"
                )
        if not _can_follow(average.dtype, value.dtype):
            raise TypeError(
                f"averages[{position}] of dtype {average.dtype} cannot follow values[{position}] "
                f"of dtype {value.dtype}: both must be floats of 16 bits or more, both complex, "
                "or of one integer type"
            )


def check_memory(name: str, tensor: Tensor) -> tuple[int, int]:
    """Check that a kernel may read `tensor`, and return the range of addresses that it covers."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is sparse, nested or quantized; only dense tensors are averaged")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, a subclass that hides its memory")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no values")
    return check_stored(tensor, name)


def _memory(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    storages = map(Tensor.untyped_storage, tensors)
    return list(map(Tensor.data_ptr, tensors)), list(map(torch.UntypedStorage.nbytes, storages))


def _can_follow(average: torch.dtype, value: torch.dtype) -> bool:
    if average in AVERAGED_TYPES and value in AVERAGED_TYPES:
        return average.is_complex == value.is_complex
    return average == value and not (average.is_floating_point or average.is_complex)


def _distinct_positions(averages: Sequence[Tensor], values: Sequence[Tensor]) -> list[int]:
    """The pairs that need an update, each once. Refuses writes whose order would matter."""
    positions: dict[tuple[Any, Any], int] = {}
    regions = []
    for position, (average, value) in enumerate(zip(averages, values, strict=True)):
        names = f"averages[{position}]", f"values[{position}]"
        written, read = check_memory(names[0], average), check_memory(names[1], value)
        pair = _identity(average), _identity(value)
        if average.numel() == 0 or pair[0] == pair[1] or pair in positions:
            continue
        if may_overlap_itself(average):
            raise ValueError(f"{names[0]} is expanded: several elements share one address")
        positions[pair] = position
        regions.append((_address_space(average), *written, True, names[0]))
        regions.append((_address_space(value), *read, False, names[1]))

    furthest: dict[tuple[str, bool], tuple[int, str]] = {}
    for space, start, end, is_written, name in sorted(regions):
        for other_is_written in (True, False) if is_written else (True,):
            other_end, other = furthest.get((space, other_is_written), (0, ""))
            if start < other_end:
                raise ValueError(f"{other} and {name} overlap or interleave in memory")
        key = space, is_written
        furthest[key] = max(furthest.get(key, (0, "")), (end, name))
    return list(positions.values())


def _address_space(tensor: Tensor) -> str:
    """Name the memory within which the addresses of two tensors can be compared."""
    if tensor.device.type in _TRUE_ADDRESS_DEVICES:
        return str(tensor.device)
    return f"{tensor.device} {tensor.untyped_storage().data_ptr()}"


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *layout


def _span(position: int, average: Tensor, value: Tensor) -> Span | None:
    """Describe a pair as two flat runs of memory, if that is what it is."""
    size = average.numel()
    if not (average.is_contiguous() and value.is_contiguous()):
        dimensions = varying_dimensions(average)
        has_gaps = sum(stride * (length - 1) for stride, length in dimensions) >= size
        if has_gaps or dimensions != varying_dimensions(value):
            return None
    for tensor in (average, value):
        if tensor.is_conj() or tensor.is_neg() or tensor.data_ptr() % tensor.itemsize:
            return None
    addresses = average.data_ptr(), value.data_ptr()
    if average.is_complex():
        return Span(position, *addresses, 2 * size, average.dtype.to_real(), value.dtype.to_real())
    if average.is_floating_point():
        return Span(position, *addresses, size, average.dtype, value.dtype)
    return Span(position, *addresses, average.nbytes, torch.uint8, torch.uint8)
