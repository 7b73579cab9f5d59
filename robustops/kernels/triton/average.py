# mypy: allow-untyped-decorators
"""The running average in Triton: one launch for all the tensors of one pair of types."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from robustops.kernels.reference.average import Launch, Span, Weight
from robustops.kernels.triton.launch import divide_up, launcher
from robustops.support.dtypes import FLOAT_TYPES, compute_type

# Elements and warps of a program; bench/sweep.py finds the best for a GPU.
TILE = (4096, 8)
_TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.uint8: tl.uint8,
}
# A CUDA graph reads its tables at every replay, and nothing tells when the graph is gone.
_captured_tables: dict[int, Tensor] = {}


@triton.jit
def _blend(average: tl.tensor, value: tl.tensor, weight: tl.tensor, dither: tl.tensor) -> tl.tensor:
    """robustops/kernels/reference/average.py explains the arithmetic."""
    step = weight * (average - value)
    nearest = average - step
    lost = (average - nearest) - step
    integer: tl.constexpr = tl.int64 if average.dtype == tl.float64 else tl.int32
    bits = nearest.to(integer, bitcast=True)
    towards = tl.where((bits ^ lost.to(integer, bitcast=True)) < 0, -1, 1)
    following = (bits + towards).to(average.dtype, bitcast=True)
    result = tl.where(tl.abs(lost) > dither * tl.abs(following - nearest), following, nearest)
    result = tl.where(lost == lost, result, (1 - weight) * average + weight * value)
    return tl.where(weight == 1, value, tl.where(weight == 0, average, result))


@triton.jit
def _update(
    average_ptrs: tl.tensor,
    value_ptrs: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    dither: tl.tensor,
) -> None:
    value = tl.load(value_ptrs, mask=mask)
    if value.dtype == tl.uint8:
        tl.store(average_ptrs, value, mask=mask)
    else:
        average = tl.load(average_ptrs, mask=mask)
        result = _blend(average.to(weight.dtype), value.to(weight.dtype), weight, dither)
        tl.store(average_ptrs, result.to(average.dtype), mask=mask)


@triton.jit(do_not_specialize_on_alignment=["weight_ptr"])
def _average_kernel(
    table_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    host_weight: tl.float64,
    dither: tl.float32,
    AVERAGE: tl.constexpr,
    VALUE: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row_ptr = table_ptr + tl.load(table_ptr + program)
    first = (program - tl.load(row_ptr + 3)) * BLOCK
    left = tl.load(row_ptr + 2) - first
    average_address = tl.load(row_ptr) + first * (AVERAGE.primitive_bitwidth // 8)
    value_address = tl.load(row_ptr + 1) + first * (VALUE.primitive_bitwidth // 8)
    if weight_ptr is None:
        weight = tl.full((), host_weight, COMPUTE)
    else:
        weight = tl.load(weight_ptr).to(COMPUTE)
    offsets = tl.arange(0, BLOCK)
    # Each branch makes its own pointers, since the hint of alignment stays with a pointer.
    if (left >= BLOCK) & ((average_address | value_address) % 16 == 0):
        aligned_average_ptr = tl.multiple_of(average_address.to(tl.pointer_type(AVERAGE)), 16)
        aligned_value_ptr = tl.multiple_of(value_address.to(tl.pointer_type(VALUE)), 16)
        _update(aligned_average_ptr + offsets, aligned_value_ptr + offsets, None, weight, dither)
    else:
        average_ptr = average_address.to(tl.pointer_type(AVERAGE))
        value_ptr = value_address.to(tl.pointer_type(VALUE))
        # In quarters, since each masked scalar load takes registers for an address of its own.
        start = 0
        while start < tl.minimum(left, BLOCK):
            some = start + tl.arange(0, BLOCK // 4)
            _update(average_ptr + some, value_ptr + some, some < left, weight, dither)
            start += BLOCK // 4


class _Table:
    """Spans of one pair of types, laid out for the kernel.

    First comes, for each program, the place of its span's row. A row is the two addresses, the
    size and the number of the span's first program.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        programs = np.array([divide_up(span.size, TILE[0]) for span in spans])
        self.programs = int(programs.sum())
        places = np.repeat(self.programs + 4 * np.arange(len(spans)), programs)
        columns = [(span.average, span.value, span.size) for span in spans]
        rows = np.column_stack([columns, programs.cumsum() - programs])
        self.host = torch.from_numpy(np.concatenate([places, rows.ravel()], dtype=np.int64))
        if device.type == "cuda":
            # Only a copy from pinned memory spares the host a wait.
            self.host = self.host.pin_memory()
        self.device = device
        self.uploads: dict[int, Tensor] = {}
        average, value = spans[0].average_type, spans[0].value_type
        self.constants = _TYPES[average], _TYPES[value], _TYPES[compute_type(average)], TILE[0]
        self.launchers = {
            dtype: launcher(_average_kernel, device, TILE[1], (average, value, TILE[0], dtype))
            for dtype in (None, *FLOAT_TYPES)
        }

    def on_device(self) -> Tensor:
        if self.host.device == self.device:
            return self.host
        if torch.cuda.is_current_stream_capturing():
            # The graph repeats this copy, into memory of its own.
            _captured_tables[id(self.host)] = self.host
            return self.host.to(self.device, non_blocking=True)
        # A copy for each stream is ready before that stream reads it, and freed only after.
        stream = driver.active.get_current_stream(self.device.index)
        if stream not in self.uploads:
            self.uploads[stream] = _lasting_copy(self.host, self.device)
        return self.uploads[stream]


def _lasting_copy(host: Tensor, device: torch.device) -> Tensor:
    """A copy on the current stream, outside any CUDA graph's memory pool.

    While `torch.compile` warms a graph up, all that its thread allocates goes to the graph's pool,
    where nothing may outlive the call. So another thread allocates.
    """
    stream = torch.cuda.current_stream(device)

    def allocate() -> Tensor:
        with torch.cuda.stream(stream):
            return torch.empty_like(host, device=device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(allocate).result().copy_(host, non_blocking=True)


def prepare(spans: Sequence[Span], device: torch.device) -> Launch:
    by_types: dict[tuple[torch.dtype, torch.dtype], list[Span]] = {}
    for span in spans:
        by_types.setdefault((span.average_type, span.value_type), []).append(span)
    tables = [_Table(group, device) for group in by_types.values()]

    def run(
        averages: Sequence[Tensor], values: Sequence[Tensor], weight: Weight, dither: float
    ) -> None:
        dtype = weight.dtype if isinstance(weight, Tensor) else None
        weights = (None, weight) if dtype is None else (weight, 0.0)
        for table in tables:
            table.launchers[dtype](
                table.programs, table.on_device(), *weights, dither, *table.constants
            )

    return run
