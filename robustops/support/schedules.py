"""Steps a learning-rate schedule, and recognises one that counts epochs."""

import math
from collections.abc import Iterator

from torch.optim import lr_scheduler as schedulers
from torch.optim.lr_scheduler import LRScheduler

# A rate below this share of its peak no longer trains.
_DEAD = 1e-4


def advance(scheduler: LRScheduler | None) -> None:
    """Step any scheduler but the one that waits for a validation's figure."""
    if scheduler is not None and not isinstance(scheduler, schedulers.ReduceLROnPlateau):
        scheduler.step()


def check_counts_steps(scheduler: LRScheduler, steps: float, steps_per_epoch: float) -> None:
    """Raise if, stepped after each of a run's `steps`, the schedule would be over far too soon."""
    if steps == math.inf or steps_per_epoch == 1:
        return
    soon = min(2 * steps / steps_per_epoch, steps / 4)
    ends = [end for part in _parts(scheduler) if (end := _end_of_decay(part)) and end <= soon]
    if ends:
        fault = f"would finish its decay at step {ends[0]} of {steps:.0f}"
    elif (share := _share_in_second_half(scheduler, int(steps))) < _DEAD:
        fault = f"would leave {share:.0e} of the learning rate for half of the {steps:.0f} steps"
    else:
        return
    raise ValueError(
        f"the scheduler is stepped after each step, so {type(scheduler).__name__} {fault}; pass "
        'scheduler_interval="epoch" if it counts epochs, or "step" if this is what you want'
    )


def _parts(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    yield scheduler
    for value in vars(scheduler).values():
        if isinstance(value, list | tuple):
            for each in value:
                if isinstance(each, LRScheduler):
                    yield from _parts(each)


def _end_of_decay(scheduler: LRScheduler) -> int | None:
    match scheduler:
        case schedulers.MultiStepLR() if scheduler.gamma < 1:
            return max(scheduler.milestones, default=None)
        case schedulers.CosineAnnealingLR():
            return scheduler.T_max
        case schedulers.PolynomialLR():
            return scheduler.total_iters
        case schedulers.LinearLR() if scheduler.end_factor < scheduler.start_factor:
            return scheduler.total_iters
    return None


def _share_in_second_half(scheduler: LRScheduler, steps: int) -> float:
    """The highest rate in the run's second half, over the highest in its first."""
    half = steps // 2
    match scheduler:
        case schedulers.StepLR():
            return min(scheduler.gamma, 1) ** (half // scheduler.step_size)
        case schedulers.ExponentialLR():
            return min(scheduler.gamma, 1) ** half
        case schedulers.PolynomialLR() if scheduler.total_iters < half:
            return 0
        case schedulers.LinearLR() if scheduler.total_iters < half:
            return scheduler.end_factor / scheduler.start_factor
        case schedulers.LambdaLR() if half:
            stride = half // 16 + 1
            early, late = (
                max(factor(step) for factor in scheduler.lr_lambdas for step in span)
                for span in (range(0, half, stride), range(half, steps, stride))
            )
            return max(late, 0) / early if early > 0 else 1
    return 1
