"""The types that kernels read and compute in."""

import torch

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """Half types compute in float32."""
    return dtype if dtype is torch.float64 else torch.float32


def total_type(device: torch.device) -> torch.dtype:
    """The type of per-group totals and of state: the widest that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64
