"""Keeps a kernel inside its tensors, whatever happened to them since they were checked."""

import torch
from torch import Tensor

from robustops.kernels.interface import Operands
from robustops.kernels.memory import address_range, check_stored


class BatchGuard:
    """Guards the storages of batches of one signature."""

    def __init__(self, batch: Operands) -> None:
        self._reaches = []
        for place, tensor in enumerate(batch.tensors()):
            if tensor is not None:
                start, end = address_range(tensor)
                self._reaches.append((place, tensor.itemsize, end - start))

    def __call__(self, batch: Operands) -> int:
        """Returns a bit for each tensor whose address 16 does not divide. The input's is 1."""
        tensors, misaligned = batch.tensors(), 0
        for place, itemsize, reach in self._reaches:
            tensor = tensors[place]
            address = tensor.data_ptr()
            needed = tensor.storage_offset() * itemsize + reach
            if not address or tensor.untyped_storage().nbytes() < needed:
                check_stored(tensor, batch._fields[min(place, 9)])
            if address & 15:
                misaligned |= 1 << place
        return misaligned


def guard_dense(
    tensor: Tensor, name: str, size: int, device: torch.device, dtype: torch.dtype = torch.float64
) -> bool:
    """Guard a tensor that no signature covers. Returns whether 16 does not divide its address."""
    if (
        tensor.numel() != size
        or tensor.dtype is not dtype
        or tensor.device != device
        or not tensor.is_contiguous()
    ):
        raise ValueError(
            f"{name} must be {size} dense values of {dtype} on {device}, got shape "
            f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}; was it replaced or "
            "changed in place?"
        )
    address = tensor.data_ptr()
    needed = (tensor.storage_offset() + size) * dtype.itemsize
    if not address or tensor.untyped_storage().nbytes() < needed:
        check_stored(tensor, name)
    return address & 15 != 0
