"""What every Triton launcher shares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.memory import check_stored


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Run `kernel` on the current stream of `device`, whichever device is current."""
    # A CPU tensor, under Triton's interpreter, has no index and so switches nothing.
    with torch.cuda.device(-1 if device.index is None else device.index):
        kernel[grid](*args, enable_fp_fusion=False, **options)


def guard(
    tensor: Tensor | None, name: str, device: torch.device, size: int | Sequence[int]
) -> None:
    """Keep a kernel inside `tensor`, whatever happened to it since its arguments were checked.

    `size` is the number of values of a dense tensor, or the shape of one with any strides.
    """
    if tensor is None:
        return
    if isinstance(size, int):
        fits = tensor.numel() == size and tensor.is_contiguous()
    else:
        fits = tensor.shape == size
    if not fits or tensor.device != device:
        raise ValueError(
            f"{name} must be of size {size} on {device}, got shape {tuple(tensor.shape)} on "
            f"{tensor.device}; was it replaced or changed in place?"
        )
    check_stored(tensor, name)


def power_of_two_at_least(size: int) -> int:
    """As `triton.next_power_of_2`, whose wrapper costs microseconds at every launch."""
    return 1 << max(size - 1, 0).bit_length()


def divide_up(size: int, step: int) -> int:
    return -(-size // step)
