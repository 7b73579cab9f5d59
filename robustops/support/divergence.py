"""Keeps a step that is not finite out of a run, and ends a run that keeps taking such steps."""

import math
import warnings
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from robustops.support import ranks
from robustops.support.parallel import unwrap
from robustops.support.shards import local_shard
from robustops.support.statistics import Statistics, is_finite
from robustops.support.torch_private import norms

_MOST_IN_A_ROW, _MOST_AT_THE_END = 10, 3
# Enough for a loss scale to fall from 2^16 to 2^-16.
_MOST_OVERFLOWS_IN_A_ROW = 32
# A flag that left the device this many steps ago has long since arrived.
_DELAY = 16
_ADVICE = "look for NaN or infinity in the data, or lower the learning rate"


class Guard:
    """Judges each step by its loss, its gradients and the statistics that it moved, on all ranks.

    If `skips`, a step that fails is undone. Otherwise nothing is read from the device in time
    for that, and a `FloatingPointError` names the step a little later.

    Args:
        parts: the models and the criterion.
        skips: by default true wherever it costs no further wait for the device.
        clock: gives the number of the latest step. Without one, the first that is judged is 1.
    """

    def __init__(
        self,
        parts: Iterable[object],
        device: torch.device,
        precision: torch.dtype,
        skips: bool | None,
        clock: Callable[[], int] | None = None,
    ) -> None:
        self._modules = nn.ModuleList(unwrap(each) for each in parts if isinstance(each, nn.Module))
        self._device, self._clock, self._is_on_cpu = device, clock, device.type == "cpu"
        self._skips = (self._is_on_cpu or precision == torch.float16) if skips is None else skips
        self._has_peers = ranks.world_size() > 1
        self._statistics = Statistics(self._modules)
        weights = self._weights()
        self._finite_names = {name for name, tensor in weights if _is_fit(tensor)}
        self._was_lazy = any(is_lazy(tensor) for _, tensor in weights)
        self._judged = self._skipped = self._in_a_row = self._overflows_in_a_row = 0
        self._is_sound = torch.ones((), dtype=torch.bool, device=device)
        self._sound_steps = torch.zeros((), dtype=torch.int64, device=device)
        self._in_flight: tuple[int, Tensor, torch.cuda.Event | None] | None = None

    def begin_step(self) -> None:
        if self._was_lazy and self._judged == 1:
            self._statistics = Statistics(self._modules)
        if self._skips:
            self._statistics.keep()

    def judge(self, loss: Tensor, gradients: list[Tensor]) -> tuple[bool, bool]:
        """Whether the step's forward pass was finite, and whether the whole step was."""
        self._judged += 1
        statistics = self._statistics.watched()
        if not self._skips:
            # The loss is left out: torch's mean over no rows is NaN, and does no harm.
            self._is_sound &= self._norm([*gradients, *statistics]) < math.inf
            self._sound_steps += self._is_sound
            if self._judged % _DELAY == 0:
                self._receive()
                self._send()
            return True, True
        forward, backward = self._are_finite([loss, *statistics], gradients)
        if forward and backward:
            self._in_a_row = self._overflows_in_a_row = 0
        return forward, forward and backward

    def undo_step(self, is_overflow: bool) -> None:
        """An overflow under a loss scale is routine, and the scaler's to cure."""
        self._statistics.restore()
        self._overflows_in_a_row += is_overflow
        self._in_a_row += not is_overflow
        self._skipped += not is_overflow
        if self._in_a_row >= _MOST_IN_A_ROW or self._overflows_in_a_row >= _MOST_OVERFLOWS_IN_A_ROW:
            raise self._divergence()
        if self._skipped == 1 and not is_overflow:
            warnings.warn(
                f"step {self._step} was skipped, since its loss or gradient is not finite; "
                "History.skipped_steps lists every such step",
                RuntimeWarning,
                stacklevel=5,
            )

    def check(self) -> None:
        """Raise unless every step so far was sound or undone. It waits for the device."""
        if not self._skips:
            self._send()
            self._receive()

    def check_weights(self) -> None:
        """Raise unless the weights are fit to be saved or returned."""
        self.check()
        with ranks.failing_together():
            for name, tensor in self._weights():
                if name in self._finite_names and not _is_fit(tensor):
                    raise FloatingPointError(
                        f"{name.partition('.')[2]} is not finite after step {self._step}, "
                        f"so the weights were neither saved nor returned; {_ADVICE}"
                    )

    @property
    def is_diverging(self) -> bool:
        return self._in_a_row >= _MOST_AT_THE_END

    def check_run(self) -> None:
        """Raise if a run that has ended was diverging, or was mostly skipped."""
        if self.is_diverging:
            raise self._divergence()
        if 2 * self._skipped > self._judged:
            raise FloatingPointError(
                f"{self._skipped} of {self._judged} steps were skipped, since their loss or "
                f"gradient is not finite; {_ADVICE}"
            )

    def _divergence(self) -> FloatingPointError:
        first = self._step + 1 - self._in_a_row - self._overflows_in_a_row
        return FloatingPointError(
            f"the loss or the gradient is not finite at every step from {first} to {self._step}. "
            f"Those steps were skipped; {_ADVICE}"
        )

    @property
    def _step(self) -> int:
        return self._judged if self._clock is None else self._clock()

    def _weights(self) -> list[tuple[str, Tensor]]:
        return [*self._modules.named_parameters(), *self._modules.named_buffers()]

    def _are_finite(self, first: list[Tensor], second: list[Tensor]) -> tuple[bool, bool]:
        """Whether, on all ranks, each list's tensors and their squares, which Adam keeps, are."""
        if self._is_on_cpu:  # get_total_norm would slow a small model's step
            each = list(map(Tensor.item, norms(_values(first + second))))
            sizes = [sum(each[: len(first)]), sum(each[len(first) :])]
            if self._has_peers:
                sizes = self._summed(torch.tensor(sizes, dtype=torch.float32, device=self._device))
        else:
            sizes = self._summed(torch.stack([self._norm(first), self._norm(second)]))
        return math.isfinite(sizes[0]), math.isfinite(sizes[1])

    def _summed(self, sizes: Tensor) -> list[float]:
        if self._has_peers:
            dist.all_reduce(sizes := sizes.float())
        return sizes.tolist()

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(_values(tensors)).to(self._device, non_blocking=True)

    def _send(self) -> None:
        sound_steps = self._sound_steps.clone()
        if self._has_peers:
            dist.all_reduce(sound_steps, dist.ReduceOp.MIN)
        is_cuda = sound_steps.is_cuda
        sound_steps = sound_steps.to("cpu", non_blocking=is_cuda)
        copied = torch.cuda.current_stream(self._device).record_event() if is_cuda else None
        self._in_flight = self._judged, sound_steps, copied

    def _receive(self) -> None:
        if self._in_flight is None:
            return
        judged, sound_steps, copied = self._in_flight
        if copied is not None:
            copied.synchronize()
        if sound_steps < judged:
            step = self._step - self._judged + int(sound_steps) + 1
            raise FloatingPointError(
                f"step {step} was not finite, and has spoilt the model in memory; nothing from it "
                f"or after it was saved. Pass skip_non_finite=True to skip such steps, or {_ADVICE}"
            )


def _is_fit(tensor: Tensor) -> bool:
    return is_lazy(tensor) or is_finite(tensor)


def _values(tensors: list[Tensor]) -> list[Tensor]:
    local = [each if type(each) is Tensor else local_shard(each) for each in tensors]
    return [each.coalesce().values() if each.is_sparse else each for each in local]
