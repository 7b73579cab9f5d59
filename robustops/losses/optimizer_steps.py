"""Turns a count of training calls into one of optimiser steps.

Lightning's `accumulate_grad_batches`, like a loop that divides the loss by k, calls a criterion k
times for each step and does not tell it. So after any torch optimiser's step, the calls since the
one before are folded into one. Without a torch optimiser, every call remains a step.

A *window* is three int64 numbers: the count at the last optimiser step, the calls that it took, and
the calls since. The last tells our own counting from a user's `criterion.step.fill_(50)`.
"""

import functools
import weakref
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from robustops.support.assertions import can_read


class Counting(Protocol):
    step: Tensor
    _window: Tensor


_watched: weakref.WeakSet[Counting] = weakref.WeakSet()


def watch(criterion: Counting) -> None:
    _install_hook()
    _watched.add(criterion)


def new_window(step: Tensor) -> Tensor:
    return torch.stack([step, torch.ones_like(step), torch.zeros_like(step)])


def advance(step: Tensor, window: Tensor, is_counted: Tensor | bool) -> None:
    step.add_(is_counted)
    window[2].add_(is_counted)


def count(step: Tensor, window: Tensor) -> Tensor | int:
    """The optimiser steps so far, if the next one takes as many calls as the last one did."""
    if can_read(step):
        now, (start, size, calls) = int(step), window.tolist()
        calls = calls if now < start else min(calls, now - start)
        return int(now - calls + calls // size)
    # Fewer launches. With several calls to a step, a count set by hand holds from the next step.
    return window[0] + (step - window[0]) // window[1]


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_fold_calls)


def _fold_calls(*_: object) -> None:
    for criterion in list(_watched):
        step, window = criterion.step, criterion._window
        start, size, calls = window
        # The trainer takes back the calls of a step that it skips.
        calls = torch.where(step < start, calls, calls.minimum(step - start))
        with torch.inference_mode(step.is_inference()):
            step.sub_((calls - 1).clamp(min=0))
            window.copy_(torch.stack([step, torch.where(calls > 0, calls, size), 0 * calls]))
