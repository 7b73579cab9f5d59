"""Dense weight averaging over the valley of the validation loss."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robustops.averaging.averager import Averager
from robustops.averaging.mean import Mean, laid_out_like
from robustops.averaging.model_tensors import ModelTensors
from robustops.averaging.valley import Valley
from robustops.support.process_groups import ProcessGroupAttribute
from robustops.support.ranks import is_distributed, summed


class Window(NamedTuple):
    """The segments and updates in SWAD's average, counted from 0, with both ends included.

    Updates since the last `observe` belong to no segment yet, but may be in the average.
    `converged` is false while fewer than `n_converge` losses back the start.

    >>> swad = SWAD(nn.Linear(1, 1))
    >>> swad.update()
    >>> swad.observe(0.5)
    >>> swad.window
    Window(first_segment=0, last_segment=0, first_update=0, last_update=0, converged=False)
    """

    first_segment: int
    last_segment: int
    first_update: int
    last_update: int
    converged: bool


class SWAD(Averager):
    """The mean of every update from where validation loss settles to where it overfits.

    Cha et al., "SWAD: Domain Generalization by Seeking Flat Minima", NeurIPS 2021,
    arXiv 2102.08604. A segment is the updates between two calls of `observe`. The average starts
    at the first segment whose loss is the lowest of the `n_converge` that begin there. With m the
    mean of those, it ends before the first run of `n_tolerance` losses above
    `m + tolerance_ratio * |m|`. At most `max(3, n_converge)` copies of the weights are held.

    Args:
        model: The model to follow. It may be compiled, wrapped in DDP or sharded with FSDP2.
        n_converge: The paper's N_s.
        n_tolerance: The paper's N_e.
        tolerance_ratio: The paper's r, less 1.
        restart: Search again if the loss falls to under half of the start's, which shows that the
            start was a plateau. False gives the paper's rule.
        offload: Keep closed segments in host memory, leaving one copy on the model's device.
        process_group: The ranks whose losses are averaged; by default all.
        synchronize: False lets each rank of a distributed run use its own loss.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(1, 1)
        >>> swad = SWAD(model, n_tolerance=2)
        >>> for step, loss in enumerate([2.0, 0.5, 0.52, 0.55, 0.9, 0.9]):
        ...     _ = torch.nn.init.constant_(model.weight, step)
        ...     swad.update()
        ...     swad.observe(loss)
        >>> swad.should_stop, swad.window.first_segment, swad.window.last_segment
        (True, 1, 3)
        >>> swad.copy_to(model)
        >>> model.weight.item()
        2.0
    """

    _KIND = "SWAD"
    process_group = ProcessGroupAttribute()

    def __init__(
        self,
        model: nn.Module,
        n_converge: int = 3,
        n_tolerance: int = 6,
        tolerance_ratio: float = 0.3,
        *,
        restart: bool = True,
        offload: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        synchronize: bool = True,
    ) -> None:
        super().__init__(model)
        self._valley = Valley(n_converge, n_tolerance, tolerance_ratio, restart)
        self._first_update = 0
        self._closed_device = torch.device("cpu") if offload else None
        self.process_group = process_group
        self._synchronize = synchronize

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of format 1 hold the group, always None, under a private name.
        self.process_group = state.pop("_process_group", None)
        super().__setstate__(state)

    @property
    def should_stop(self) -> bool:
        """Whether the valley has ended. `update` and `observe` then do nothing."""
        return self._valley.has_ended

    @property
    def window(self) -> Window | None:
        """What the average covers now, or None if no segment can be the start."""
        valley = self._valley
        if not valley.opening:
            return None
        updates = sum(mean.updates for mean in self._kept_means())
        return Window(
            first_segment=valley.start,
            last_segment=valley.start + valley.kept - 1,
            first_update=self._first_update,
            last_update=self._first_update + updates - 1,
            converged=valley.has_started,
        )

    def observe(self, validation_loss: float | Tensor) -> None:
        """Close the segment with the loss of the model's own weights, not the average's.

        It is ignored if there has been no update since the last. In a distributed run every rank
        calls it, and the mean of their losses is used.

        Args:
            validation_loss: A number, or a tensor with one element.

        >>> swad = SWAD(nn.Linear(1, 1), n_converge=1, n_tolerance=1)
        >>> for loss in (0.5, 0.9):
        ...     swad.update()
        ...     swad.observe(loss)
        >>> swad.should_stop
        True
        """
        if self._is_applied:
            raise RuntimeError("observe() takes the model's own loss, so call it outside applied()")
        loss = _as_number(validation_loss)
        segment, valley = self._open, self._valley
        if segment.updates == 0:
            return
        if self._synchronize and is_distributed():
            own = torch.tensor([loss, 1], dtype=torch.float64, device="cpu")
            total, ranks = summed(own, self.model, self.process_group).tolist()
            loss = total / ranks
        if self._closed_device:
            tensors = {
                name: laid_out_like(tensor, tensor, self._closed_device)
                for name, tensor in segment.tensors.items()
            }
            segment = Mean(tensors, segment.updates)
        segment.segments = 1

        valley.observe(loss)
        if not valley.opening or valley.start == valley.observed - 1:
            self._closed = []
            self._first_update = self.num_updates - segment.updates
        if valley.opening:
            self._closed.append(segment)
        if valley.has_started:
            self._merge_closed()
        self._reopen()

    def _merge_closed(self) -> None:
        """Leave one mean for the valley, and one for a run above it that may yet rejoin."""
        kept, above = self._split_closed()
        groups = [kept, above] if above and not self.should_stop else [kept]
        copied = ModelTensors(self.model).copied_names()
        for first, *later in groups:
            for mean in later:
                first.absorb(mean, copied)
        self._closed = [group[0] for group in groups]

    def _reopen(self) -> None:
        """Start a segment in the last one's memory if that is free, which keeps the binding."""
        tensors = self._open.tensors
        is_in_use = any(
            mean.tensors[name] is tensor
            for mean in self._closed
            for name, tensor in tensors.items()
        )
        if is_in_use or self.should_stop:
            tensors, self._binding = {}, None
        self._open = Mean(tensors)

    def _split_closed(self) -> tuple[list[Mean], list[Mean]]:
        segments = count = 0
        while segments < self._valley.kept:
            segments += self._closed[count].segments
            count += 1
        return self._closed[:count], self._closed[count:]

    def _kept_means(self) -> list[Mean]:
        kept, _ = self._split_closed()
        return [*kept, self._open] if self._open.updates and not self._valley.above else kept

    def _update(self) -> None:
        if not self._valley.has_ended:
            super()._update()

    def _weight(self) -> float:
        return 1 / (self._open.updates + 1)

    def _result(self) -> list[Mean]:
        valley = self._valley
        if not valley.opening:
            cause = "the last validation loss was not finite"
            if valley.observed == 0:
                cause = "observe() has not been given a validation loss"
            raise RuntimeError(f"SWAD has no segment to average: {cause}")
        if not valley.has_started:
            warnings.warn(
                f"the validation loss has not converged, so SWAD averages from segment "
                f"{valley.start}, which only {len(valley.opening)} of n_converge="
                f"{valley.n_converge} losses back; train longer or validate more often",
                stacklevel=4,
            )
        return self._kept_means()

    @property
    def _most_means(self) -> int:
        return max(3, self._valley.n_converge)

    def _get_progress(self) -> dict[str, Any]:
        return {"valley": dataclasses.asdict(self._valley), "first_update": self._first_update}

    def _set_progress(self, state: Mapping[str, Any], means: list[Mean]) -> None:
        valley = Valley(
            **{key.name: state["valley"][key.name] for key in dataclasses.fields(Valley)}
        )
        held = valley.kept + valley.above if valley.has_started else len(valley.opening)
        if sum(mean.segments for mean in means) != (valley.kept if valley.has_ended else held):
            raise ValueError("the state's count of segments does not agree with its averages")
        self._valley, self._first_update = valley, int(state["first_update"])


def _as_number(loss: float | Tensor) -> float:
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(f"validation_loss must be one number, got shape {tuple(loss.shape)}")
    return float(loss.detach() if isinstance(loss, Tensor) else loss)
