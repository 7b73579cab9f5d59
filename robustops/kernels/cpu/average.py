"""The running average in C++: one call for all the tensors, whatever their types."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robustops.kernels.cpu.native import native
from robustops.kernels.reference.average import Launch, Span, Weight

# Each span starts on a multiple of this, so that threads never split a cache line.
_ALIGNMENT = 64
# The values of DType in csrc/tensor/dtypes.h.
_TYPE_CODES = {
    torch.float64: 0,
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.uint8: 8,
}


def prepare(spans: Sequence[Span], device: torch.device) -> Launch:
    rows, end = [], 0
    for span in spans:
        end += span.size + -span.size % _ALIGNMENT
        types = _TYPE_CODES[span.average_type], _TYPE_CODES[span.value_type]
        rows.append((span.average, span.value, span.size, *types, end))
    table = np.array(rows, dtype=np.int64)

    def run(
        averages: Sequence[Tensor], values: Sequence[Tensor], weight: Weight, dither: float
    ) -> None:
        threads = torch.get_num_threads()
        native().average(table.ctypes.data, len(table), float(weight), dither, threads)

    return run
