"""The host's side of a head: its guards, its results' memory, and launches of it alone."""

from typing import Any

import torch
from torch import Tensor

from robustops.kernels.interface import Cvar, Dro, Head, Output, Share, Total
from robustops.kernels.reference import heads as reference
from robustops.kernels.triton import heads
from robustops.kernels.triton.guards import guard_dense
from robustops.kernels.triton.heads import GroupsHead, ShareHead, TotalHead, head_kernel
from robustops.kernels.triton.launch import divide_up, launcher
from robustops.kernels.triton.robust_heads import CvarHead, DroHead
from robustops.kernels.triton.sweeps import EVERY_STAGE, LAST_STAGE, TABLE_LINES, HeadConfig
from robustops.kernels.triton.totals import MOST_COMPARED_GROUPS

NO_NUMBERS = (0.0, 0.0, 0.0)
NO_HEAD = (heads.ROWS.value, False, False, False, False, False), None, None
_NO_FLAGS = NO_HEAD[0][1:]
_TOTALS = (heads.TOTALS.value, *_NO_FLAGS), None, None
_GROUPS = (heads.GROUPS.value, *_NO_FLAGS), GroupsHead, None
_SHARE = heads.SHARE.value, *_NO_FLAGS
_TOTAL, _DRO, _CVAR = heads.TOTAL.value, heads.DRO.value, heads.CVAR.value
_STATE = "the criterion's state"
_WARPS = 8

# The first six fields of a `HeadConfig`, the named tuple of the tensors, and which are misaligned.
type Variant = tuple[tuple[Any, ...], Any, Any]
# The variant, the kernel's tensors and numbers, the result and the coefficient.
type Call = tuple[Variant, Any, tuple[float, float, float], Any, Tensor | None]


def prepare_head(head: Head, size: int, dtype: torch.dtype, device: torch.device) -> Call:
    """For `size` groups, a loss of type `dtype`, and any head but `Output.ROWS`."""
    if head is Output.TOTALS:
        totals = torch.empty(1, 2, size, dtype=torch.float64, device=device)
        return _TOTALS, (totals,), NO_NUMBERS, totals, None
    if isinstance(head, Share):
        return _share(head, size, torch.empty((), dtype=dtype, device=device), device)
    coefficient = torch.empty(size, dtype=torch.float64, device=device)
    if isinstance(head, Output):
        sums = torch.empty(size, dtype=dtype, device=device)
        result = sums, torch.empty_like(sums, dtype=torch.int64), torch.empty_like(sums)
        return _GROUPS, (*result, coefficient), NO_NUMBERS, result, coefficient
    loss = torch.empty_strided((), (), dtype=dtype, device=device)
    if isinstance(head, Total):
        is_mean, weights = head
        misaligned = None if weights is None else guard_dense(weights, "weights", size, device)
        variant = (_TOTAL, is_mean, False, False, False, False), TotalHead, misaligned
        return variant, (loss, coefficient, weights), NO_NUMBERS, loss, coefficient
    if isinstance(head, Dro):
        return _dro(head, size, loss, coefficient, device)
    return _cvar(head, size, loss, coefficient, device)


def _share(head: Share, size: int, loss: Tensor, device: torch.device) -> Call:
    coefficient, constant_per_row, totals = head
    misaligned = (
        guard_dense(coefficient, "coefficient", size, device),
        guard_dense(constant_per_row, "constant_per_row", 1, device),
        None if totals is None else guard_dense(totals, "totals", 2 * size, device),
    )
    return (_SHARE, ShareHead, misaligned), (loss, *head), NO_NUMBERS, loss, coefficient


def _dro(head: Dro, size: int, loss: Tensor, coefficient: Tensor, device: torch.device) -> Call:
    constants, log_weights, level, absence, scale = tensors = head[:5]
    misaligned = (
        guard_dense(constants, "constants", 3 * size, device),
        guard_dense(log_weights, _STATE, size, device),
        guard_dense(level, _STATE, 2, device),
        None if absence is None else guard_dense(absence, _STATE, size, device),
        None if scale is None else guard_dense(scale, _STATE, 1, device),
    )
    flags = _DRO, False, head.is_training, head.lagged, head.normalize, head.absent_at_level
    numbers = head.gradient_scale, head.step_size, head.smoothing
    return (flags, DroHead, misaligned), (loss, coefficient, *tensors), numbers, loss, coefficient


def _cvar(head: Cvar, size: int, loss: Tensor, coefficient: Tensor, device: torch.device) -> Call:
    constants, running_loss, seen = tensors = head[:3]
    misaligned = (
        guard_dense(constants, "constants", 3 * size, device),
        guard_dense(running_loss, _STATE, size, device),
        guard_dense(seen, _STATE, size, device),
    )
    flags = _CVAR, False, head.is_training, head.lagged, False, False
    numbers = head.gradient_scale, head.alpha, 0.0
    return (flags, CvarHead, misaligned), (loss, coefficient, *tensors), numbers, loss, coefficient


def apply_head(totals: Tensor, head: Head, dtype: torch.dtype) -> tuple[Any, Any]:
    size, device = totals.shape[2], totals.device
    is_misaligned = guard_dense(totals, "totals", 2 * size, device)
    variant, tensors, numbers, result, coefficient = prepare_head(head, size, dtype, device)
    block, stages, groups_each = 32 * _WARPS, (EVERY_STAGE.value,), size
    table = totals
    if size > MOST_COMPARED_GROUPS:
        if isinstance(head, Cvar):
            # Sorting beats comparing every pair of groups.
            return reference.apply_head(totals, head, dtype)
        stages, groups_each = _stages(head), divide_up(size, block * block) * block
        table = totals.new_empty(TABLE_LINES * block)
    for stage in stages:
        key, kinds = (variant, stage, dtype, is_misaligned), (variant[1], HeadConfig)
        launcher(head_kernel, device, _WARPS, key, kinds, asserts=True)(
            divide_up(size, groups_each),
            *(tensors, (*variant[0], block, stage), totals, table, size, groups_each, *numbers),
        )
    return result, coefficient


def _stages(head: Head) -> tuple[Any, ...]:
    """Those in which the head has a sweep."""
    last = LAST_STAGE.value
    if isinstance(head, Dro):
        if not head.is_training:
            return 0, 3, last
        return (0, 1, 2, 3, last) if head.normalize else (0, 2, 3, last)
    if isinstance(head, Total):
        return 0, 1, last
    return (0, last) if isinstance(head, Share) else (0,)
