"""Splits the step of a loss that gives only its own mean or sum, as torch's do."""

import copy
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustops.losses.accumulation import Declared, SplitStep, count_rows
from robustops.losses.probing import splits_as_mean
from robustops.losses.row_functions import (
    class_weights_of,
    formula,
    ignore_index_of,
    option,
    task_of,
)
from robustops.ops.elements import like_input
from robustops.support import ranks

type LossFunction = Callable[..., Tensor]

# How many split steps each user's function has taken.
_STEP_COUNTERS: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


@contextmanager
def accumulate(
    criterion: LossFunction, targets: Sequence[Tensor], groups: Sequence[Tensor] | None = None
) -> Iterator[LossFunction]:
    """One optimiser step of any criterion, split over micro-batches, ranks or both.

    Takes the labels of this rank's micro-batches, and yields a function to call in the criterion's
    place. Each call returns its share of the step's loss: call `backward` on it undivided, and DDP
    or FSDP ends with the gradient of the whole batch. For a robustops criterion this is
    `criterion.accumulate`. A torch loss (module, function or `functools.partial`) is read for its
    `reduction`, `ignore_index` and class `weight`. Any other function must return the mean over
    the target's elements, those equal to -100 aside. It is tried on parts of the first steps, and
    ever more rarely after, unless its attribute `split_as_mean` is true.

    Args:
        criterion: a robustops criterion, a torch loss or a function of the output and the target.
        targets: the target of each of this rank's micro-batches.
        groups: their group ids, for a criterion that uses groups.

    Raises:
        ValueError: the function is no such mean, as with a sum or class weights inside a `lambda`.

    >>> logits, target = torch.randn(8, 3), torch.randint(3, (8,))
    >>> with accumulate(nn.functional.cross_entropy, target.split([1, 7])) as share:
    ...     loss = share(logits[:1], target[:1]) + share(logits[1:], target[1:])
    >>> torch.allclose(loss, nn.functional.cross_entropy(logits, target))
    True
    """
    if hasattr(criterion, "accumulate") and getattr(criterion, "splits_its_steps", True):
        with criterion.accumulate(targets, groups):
            yield criterion
        return

    world_size = ranks.world_size()
    if reduction_of(criterion) == "sum":
        yield (
            lambda input, target, *args, **options: (
                world_size * criterion(input, fitted(criterion, input, target), *args, **options)
            )
        )
        return
    scale = SplitStep(_declared(criterion, targets), True, world_size, None).coefficient[0]
    # Its sum is finite, gradient and all, where a micro-batch's mean would be 0 / 0.
    summed = _with_reduction(criterion, "sum") if is_cross_entropy(criterion) else None

    is_due = not torch.compiler.is_compiling() and _is_due_for_a_trial(criterion)

    def share(input: Tensor, target: Tensor, *args: Any, **options: Any) -> Tensor:
        if summed is not None:
            # A sum of many rows would overflow float16.
            wide = input.to(torch.promote_types(input.dtype, torch.float32))
            loss = summed(wide, target, *args, **options)
            return loss * scale.to(loss.dtype)
        target = fitted(criterion, input, target)
        mean, divisor = criterion(input, target, *args, **options), _divisor(criterion, target)
        nonlocal is_due
        if is_due and not (args or options):
            is_due = False
            _check_splits(criterion, input, targets)
        return torch.where(divisor == 0, 0, mean) * (divisor * scale).to(mean.dtype)

    yield share


def fitted(criterion: Any, output: Any, target: Tensor) -> Tensor:
    """The target as torch's elementwise losses need it: floating point, in the output's shape."""
    if task_of(criterion) in (None, "classes") or not isinstance(output, Tensor):
        return target
    if not target.is_floating_point():
        target = target.to(torch.promote_types(output.dtype, torch.float32))
    return like_input(target, output)


def is_users_function(criterion: Any) -> bool:
    """Whether the criterion is neither torch's nor ours, so that its workings are unknown."""
    module = getattr(formula(criterion), "__module__", None) or ""
    return not (hasattr(criterion, "accumulate") or module.startswith(("torch.nn.", "robustops.")))


def is_cross_entropy(criterion: Any) -> bool:
    """Whether it is torch's cross-entropy or NLL, or our function."""
    return task_of(criterion) == "classes" and not hasattr(criterion, "accumulate")


def reduction_of(criterion: Any) -> str:
    if (reduction := option(criterion, "reduction", "mean")) == "none":
        raise ValueError('the criterion must return one number, but its reduction is "none"')
    return str(reduction)


def _is_due_for_a_trial(criterion: Any) -> bool:
    """A trial waits for the device, and a rare class may be missing from the first steps."""
    if not is_users_function(criterion) or getattr(criterion, "split_as_mean", False):
        return False
    owner = getattr(criterion, "__func__", criterion)  # a bound method is made anew at each use
    key = owner if isinstance(owner, Hashable) and type(owner).__weakrefoffset__ else type(owner)
    step = next(_STEP_COUNTERS.setdefault(key, itertools.count(1)))
    return step <= 8 or step.bit_count() == 1


def _check_splits(criterion: Any, output: Any, targets: Sequence[Tensor]) -> None:
    has_rows = isinstance(output, Tensor) and output.ndim and output.numel() and not output.is_meta
    if not has_rows or all(target.shape[:1] != output.shape[:1] for target in targets):
        return
    if not splits_as_mean(criterion, partial(_divisor, criterion), output, targets):
        raise ValueError(
            "the criterion is not a plain mean over the target's elements, so its parts on "
            "micro-batches or ranks would not add up to the whole step. A function hides a sum, "
            "class weights or an ignore_index: pass the torch loss itself, or a functools.partial "
            "of one. To average the parts all the same, set criterion.split_as_mean = True"
        )


def _declared(criterion: Any, targets: Sequence[Tensor]) -> Declared:
    """What the criterion's mean would divide the sum over these micro-batches by."""
    is_by_sample = option(criterion, "reduction") == "batchmean"
    if is_by_sample:
        targets = [target.new_empty(len(target)) for target in targets]
    # Called by themselves, torch's elementwise losses ignore no value, as "squared" does.
    loss = "squared" if is_by_sample or task_of(criterion) not in (None, "classes") else criterion
    reading = loss, ignore_index_of(criterion, -100)
    return count_rows(targets, None, None, 1, reading, class_weights_of(criterion))


def _divisor(criterion: Any, target: Tensor) -> Tensor:
    return _declared(criterion, [target]).counts[0]


def _with_reduction(criterion: Any, reduction: str) -> LossFunction:
    if not isinstance(criterion, nn.Module):
        return partial(criterion, reduction=reduction)
    changed = copy.copy(criterion)
    vars(changed)["reduction"] = reduction
    return changed
