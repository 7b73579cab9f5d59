"""Turns a count of training calls into one of optimiser steps.

Lightning's `accumulate_grad_batches`, like a loop that divides the loss by k, calls a criterion k
times for each step and does not tell it. So after any torch optimiser's step, the calls since the
one before are folded into one. Without a torch optimiser, every call remains a step.

A *window* is two int64 numbers: the count at the last optimiser step, and the calls that it took.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from robustops.support.assertions import can_read

# Each has the tensors `step` and `_window`.
_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(criterion: Any) -> None:
    _install_hook()
    _watched.add(criterion)


def new_window(step: Tensor) -> Tensor:
    return torch.stack([step, torch.ones_like(step)])


def count(step: Tensor, window: Tensor) -> Tensor | int:
    """The optimiser steps so far, if the next one takes as many calls as the last one did."""
    if can_read(step):
        start, calls = window.tolist()
        return int(start + (step.item() - start) // calls)
    return window[0] + (step - window[0]) // window[1]


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_fold_calls)


def _fold_calls(*_: object) -> None:
    for criterion in list(_watched):
        step, window = criterion.step, criterion._window
        calls = step - window[0]
        has_moved = calls > 0
        with torch.inference_mode(step.is_inference()):
            step.copy_(torch.where(has_moved, window[0] + 1, step))
            window.copy_(torch.stack([step, torch.where(has_moved, calls, window[1])]))
