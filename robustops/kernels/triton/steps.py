"""Steps on a GPU: one launch forward and one backward, both worked out once for each signature."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustops.kernels.interface import Head, Keep, Operands, Output, Rows, upstream_shape
from robustops.kernels.memory import check_stored
from robustops.kernels.triton import scheduling
from robustops.kernels.triton.arrival import new_tag
from robustops.kernels.triton.guards import BatchGuard, guard_dense
from robustops.kernels.triton.head_calls import NO_HEAD, NO_NUMBERS, Variant, prepare_head
from robustops.kernels.triton.head_calls import apply_head as apply_head
from robustops.kernels.triton.launch import (
    Launcher,
    divide_up,
    integer_kinds,
    launcher,
)
from robustops.kernels.triton.passes import (
    Outputs,
    Places,
    Schedule,
    backward_kernel,
    forward_kernel,
)
from robustops.kernels.triton.rows import pseudo_labels_kernel
from robustops.kernels.triton.sorted_totals import sorted_totals
from robustops.kernels.triton.sweeps import EVERY_STAGE, HeadConfig
from robustops.kernels.triton.tiling import Tiling, tile_elements, tile_rows
from robustops.support.dtypes import compute_type

# GPUs convert from float64 slowly. From here on, a launch that does so once for all rows pays.
_LEAST_NARROWED_LOGITS = 2**24


class _Forward(NamedTuple):
    launch: Launcher
    programs: int
    tiling: Tiling
    head_config: tuple[Any, ...]
    # The kernel's arguments from `places` to `num_groups`.
    arguments: tuple[Any, ...]
    work_size: int
    is_early: bool


class _Backward(NamedTuple):
    launch: Launcher
    programs: int
    tiling: Tiling
    # The kernel's arguments from `is_by_row` to `num_groups`.
    arguments: tuple[Any, ...]


class _Plan:
    reads_any_signature = False

    def __init__(self, batch: Operands) -> None:
        self._guard = BatchGuard(batch)
        self._device, self._dtype = batch.input.device, compute_type(batch.input.dtype)
        self._row_shape = tuple(batch.row_shape())
        self._size, self._num_groups = math.prod(self._row_shape), batch.num_groups
        self._statistics, self._is_fused = batch.statistics(), scheduling.is_fused(batch.num_groups)
        self._narrowed = _vectors_to_narrow(batch)
        self._types = tuple([None if x is None else x.dtype for x in batch.tensors()])
        self._forwards: dict[Any, _Forward] = {}
        self._backwards: dict[Any, _Backward] = {}

    def forward(
        self, batch: Operands, head: Head, keep: Keep
    ) -> tuple[Any, Tensor | None, Tensor | None, Any]:
        batch, misaligned = self._guarded(batch)
        device, dtype = self._device, self._dtype
        saved = losses = ids = gradient = assumed = work = None
        if self._is_fused:
            call = prepare_head(head, self._num_groups, dtype, device)
        else:
            losses = torch.empty(self._row_shape, dtype=dtype, device=device)
            ids = torch.empty_like(losses, dtype=torch.int32) if self._num_groups else None
            call = NO_HEAD, None, NO_NUMBERS, losses, None
        variant, head_tensors, head_numbers, result, coefficient = call
        key = variant, keep, misaligned
        if (known := self._forwards.get(key)) is None:
            known = self._forwards[key] = self._plan_forward(batch, head, *key)
        launch, programs, tiling, head_config, arguments, work_size, is_early = known
        if work_size:
            work = torch.empty(work_size, dtype=torch.float64, device=device)
        if self._statistics and keep is not Keep.NOTHING:
            saved = torch.empty(self._statistics, *self._row_shape, dtype=dtype, device=device)
        if is_early:
            gradient = torch.empty_like(batch.input)
            assumed = torch.empty((), dtype=torch.float32, device=device)
        operands, numbers = _operands(batch, tiling)
        launch(
            programs,
            operands,
            tiling.config,
            head_tensors,
            head_config,
            (work, saved, losses, ids, gradient, assumed),
            *arguments,
            new_tag(),
            *numbers,
            *head_numbers,
        )
        if losses is not None and ids is not None:
            result = sorted_totals(losses.flatten(), ids.flatten(), self._num_groups)
            if head is not Output.TOTALS:
                result, coefficient = apply_head(result, head, dtype)
        return result, saved, coefficient, (gradient, assumed) if is_early else None

    def claim(self, early: Any, upstream: float) -> None:
        """Only the device knows whether its early gradient holds."""

    def backward(
        self,
        batch: Operands,
        saved: Tensor | None,
        upstream: Tensor,
        coefficient: Tensor | None,
        early: Any = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        batch, misaligned = self._guarded(batch)
        input, device = batch.input, self._device
        if saved is not None:
            guard_dense(saved, "saved", self._statistics * self._size, device, self._dtype)
        if coefficient is not None:
            guard_dense(coefficient, "coefficient", self._num_groups, device)
        upstream, stride = _guarded_upstream(upstream, batch, device)
        assumed = None
        # Without statistics, some threads would still be measuring a row while others wrote it.
        if spare is not None and (saved is not None or not _needs_statistics(batch)):
            gradient = spare
        elif early is not None and _is_like(early[0], input):
            gradient, assumed, spare = early[0], None if stride else early[1], None
        else:
            gradient, spare = torch.empty_like(input), None
        absent = saved is None, coefficient is None, assumed is None, spare is None
        key = misaligned, upstream.dtype, absent
        if (known := self._backwards.get(key)) is None:
            known = self._backwards[key] = self._plan_backward(batch, gradient, saved, key)
        launch, programs, tiling, arguments = known
        if self._size:
            operands, numbers = _operands(batch, tiling)
            launch(
                programs,
                *(operands, tiling.config, gradient, assumed, saved, upstream, coefficient, stride),
                *arguments,
                *numbers,
            )
        return gradient

    def _guarded(self, batch: Operands) -> tuple[Operands, int]:
        misaligned = self._guard(batch)
        if self._narrowed:
            vectors = {name: getattr(batch, name).float() for name in self._narrowed}
            batch = batch._replace(**vectors)
        return batch, misaligned

    def _plan_forward(
        self, batch: Operands, head: Head, variant: Variant, keep: Keep, misaligned: int
    ) -> _Forward:
        size, num_groups, is_fused = self._size, self._num_groups, self._is_fused
        tiling = _tile(batch, _gradient_strides(batch.input), misaligned)
        # These targets need the softmax of the whole biased row first.
        is_serial = isinstance(batch, Rows) and batch.is_soft() and batch.is_debiased()
        shares = scheduling.share_tiles(tiling, not (is_serial and _needs_statistics(batch)))
        early = None
        if keep is Keep.GRADIENT and is_fused:
            early = scheduling.plan_early(batch, head, tiling, shares)
        shares, counts_first = early or (shares, False)
        is_grouped = num_groups > (1 if batch.group is None else 0)
        has_teams = is_fused and is_grouped
        team_size = scheduling.team_size(tiling, shares, size, num_groups) if has_teams else 1
        teams = divide_up(shares.programs // shares.splits, team_size) if is_fused else 0
        places, work_size = scheduling.lay_out_work(
            shares, teams, num_groups, size if has_teams else 0, self._dtype.itemsize
        )
        block_groups = scheduling.groups_per_block(tiling, num_groups)
        schedule = shares.splits > 1, is_grouped, block_groups, counts_first
        head_config = *variant[0], 32 * tiling.warps, EVERY_STAGE.value
        kinds = *tiling.kinds, variant[1], HeadConfig, Outputs, Places, Schedule
        key = misaligned, variant, keep is Keep.NOTHING, early is None, schedule
        launch = self._launcher(forward_kernel, tiling, (key, integer_kinds(places)), kinds)
        arguments = (
            *(places, schedule, size, tiling.tiles),
            *(shares.tiles_each, shares.span, team_size, num_groups),
        )
        is_early = early is not None
        return _Forward(
            launch, shares.programs, tiling, head_config, arguments, work_size, is_early
        )

    def _plan_backward(
        self, batch: Operands, gradient: Tensor, saved: Tensor | None, key: tuple[Any, ...]
    ) -> _Backward:
        tiling = _tile(batch, gradient.stride(), key[0])
        shares = scheduling.share_tiles(tiling, saved is not None or not _needs_statistics(batch))
        is_by_row = self._num_groups == 0
        launch = self._launcher(backward_kernel, tiling, (key, is_by_row), tiling.kinds)
        arguments = is_by_row, tiling.tiles, shares.tiles_each, shares.span, self._num_groups
        return _Backward(launch, shares.programs, tiling, arguments)

    def _launcher(self, kernel: Any, tiling: Tiling, key: Any, kinds: tuple[Any, ...]) -> Launcher:
        variant = self._types, self._narrowed, tiling.config, tiling.integer_kinds, key
        # The forward pass has made the assertions for the backward pass.
        asserts = kernel is not backward_kernel
        return launcher(kernel, self._device, tiling.warps, variant, kinds, asserts)

    def pseudo_labels(self, rows: Rows) -> Tensor:
        misaligned, labels = self._guard(rows), torch.empty_like(rows.input, dtype=self._dtype)
        tiling = tile_rows(rows, labels.stride(), may_vectorise=False)
        if tiling.tiles:
            operands, numbers = _operands(rows, tiling)
            launch = self._launcher(pseudo_labels_kernel, tiling, misaligned, tiling.kinds)
            launch(tiling.tiles, operands, tiling.config, labels, numbers[2])
        return labels


def plan(batch: Operands) -> _Plan:
    return _Plan(batch)


def pseudo_labels(rows: Rows) -> Tensor:
    return _Plan(rows).pseudo_labels(rows)


def _tile(batch: Operands, output_strides: tuple[int, ...], misaligned: int) -> Tiling:
    if isinstance(batch, Rows):
        return tile_rows(batch, output_strides, may_vectorise=not misaligned & 1)
    return tile_elements(batch)


def _operands(batch: Operands, tiling: Tiling) -> tuple[Any, tuple[float, float, float]]:
    """The batch as the kernels take it, and its numbers."""
    if isinstance(batch, Rows):
        numbers = batch.label_smoothing, batch.logit_scale, batch.host_curriculum or 0.0
        return (*batch[:9], tuple(batch.bias_logits), *tiling.integers), numbers
    return batch[:7] + tiling.integers, NO_NUMBERS


def _needs_statistics(batch: Operands) -> bool:
    return isinstance(batch, Rows) and not batch.is_binary


def _vectors_to_narrow(batch: Operands) -> tuple[str, ...]:
    """The float64 class vectors that are read for every logit of a large batch."""
    if (
        not isinstance(batch, Rows)
        or batch.input.numel() < _LEAST_NARROWED_LOGITS
        or batch.input.dtype is torch.float64
    ):
        return ()
    names = ("logit_offset", "weight")[: 2 if batch.is_soft() or batch.label_smoothing else 1]
    vectors = [(name, getattr(batch, name)) for name in names]
    return tuple(name for name, x in vectors if x is not None and x.dtype is torch.float64)


def _gradient_strides(input: Tensor) -> tuple[int, ...]:
    return (input if input.is_contiguous() else torch.empty_like(input, device="meta")).stride()


def _is_like(gradient: Tensor, input: Tensor) -> bool:
    """False if the input's data was swapped after the forward pass."""
    found = gradient.shape, gradient.dtype, gradient.device, gradient.stride()
    return found == (input.shape, input.dtype, input.device, _gradient_strides(input))


def _guarded_upstream(
    upstream: Tensor, batch: Operands, device: torch.device
) -> tuple[Tensor, int]:
    """The upstream gradient, and its stride between groups or rows."""
    if not upstream.ndim:
        guard_dense(upstream, "upstream", 1, device, upstream.dtype)
        return upstream, 0
    if upstream.shape != upstream_shape(batch) or upstream.device != device:
        raise ValueError(
            f"upstream must be of shape {tuple(upstream_shape(batch))} on {device}, got "
            f"{tuple(upstream.shape)} on {upstream.device}; was a tensor changed in place?"
        )
    check_stored(upstream, "upstream")
    upstream = upstream.flatten()
    return upstream, upstream.stride(0)
