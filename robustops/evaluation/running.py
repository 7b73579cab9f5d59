"""Runs a model over a loader and measures it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from robustops.data.batches import Batch, Unpack, predict, read_batch, to_device
from robustops.data.groups import Names
from robustops.data.loaders import without_padding
from robustops.evaluation.merging import merged
from robustops.evaluation.metrics import GroupMetrics
from robustops.evaluation.results import Evaluation
from robustops.evaluation.scoring import RowLoss, plain_loss
from robustops.support import parallel, ranks
from robustops.support.modes import preserved_modes
from robustops.support.modules import without_parallel_wrapper
from robustops.support.randomness import RandomState


def evaluate(
    model: nn.Module,
    loader: Iterable[Any],
    num_groups: int | None = None,
    *,
    loss: RowLoss | None = None,
    unpack: Unpack | None = None,
    group_names: Names | None = None,
    class_names: Names | None = None,
    train_counts: Any = None,
    ignore_index: int | None = None,
    synchronize: bool = True,
) -> Evaluation:
    """Measure `model` on every batch of `loader`, on the model's device.

    The model's modes and the global random state are left as they were. Under `torch.distributed`
    each rank passes its own part of the data, in any number of batches, and all get the figures
    of the whole. The rows that a `DistributedSampler` repeats to even out the ranks are left out.

    Args:
        model: returns `(N,)` or `(N, C, ...)` logits or values.
        loader: yields `(input, target)`, `(input, target, group)` or what `unpack` takes.
        num_groups: by default the length of `group_names` or `train_counts`, or else the largest
            id seen plus one, which means waiting for the device.
        loss: the task, as `GroupMetrics` describes it: classification by default, `"softmax"`,
            `"sigmoid"`, `"squared"`, `"vqa"`, a torch loss, a robustops criterion, or a function
            that gives each row's loss.
        unpack: maps a batch to one of those forms or to a `Batch`.
        group_names, class_names: for the printed table. Several labels take one name each.
        train_counts: the groups' sizes in the training set, for `weighted_accuracy`.
        ignore_index: rows with this target are left out, except in a regression. By default the
            loss's own, or -100.
        synchronize: false lets one rank evaluate alone.

    Returns:
        The loss and accuracy over all rows, by group and by class.

    >>> batches = [(torch.eye(3), torch.tensor([0, 1, 1]), torch.tensor([0, 1, 1]))]
    >>> evaluate(nn.Identity(), batches).worst_group_accuracy
    0.5
    """
    metrics = GroupMetrics(
        num_groups,
        group_names=group_names,
        class_names=class_names,
        train_counts=train_counts,
        loss=loss,
        ignore_index=ignore_index,
        synchronize=synchronize,
    )
    device = parallel.device_of(model)
    if synchronize:
        parallel.share_buffers(model)
        loader = without_padding(loader)
    model = without_parallel_wrapper(model)  # DDP's forward may wait for the other ranks
    with torch.no_grad(), _evaluating(model), RandomState().preserved():
        batches: Iterator[Batch] = (read_batch(batch, unpack, device) for batch in loader)
        if parallel.has_shards(model):
            batches = _in_step_with_all_ranks(batches, model, device)
        scored = ((predict(model, each.input, device), each.target, each.group) for each in batches)
        # A user's function sees the user's batches.
        for batch in scored if callable(plain_loss(loss)) else merged(scored):
            metrics.update(*batch)
            del batch  # large logits must be freed before the next are made
    return metrics.compute()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with preserved_modes(model):
        model.eval()
        try:
            yield
        finally:
            parallel.reshard(model)


def _in_step_with_all_ranks(
    batches: Iterator[Batch], model: nn.Module, device: torch.device
) -> Iterator[Batch]:
    """A sharded forward needs every rank, so one that has run out repeats an input for the rest."""
    batch = next(batches, None)
    spare = None if batch is None else batch.input
    if not all(has_data := ranks.from_all_ranks(batch is not None)) and any(has_data):
        lent = [to_device(spare, torch.device("cpu"))]
        dist.broadcast_object_list(lent, has_data.index(True))
        spare = lent[0]
    while any(ranks.from_all_ranks(batch is not None)):
        if batch is None:
            predict(model, spare, device)
        else:
            yield batch
            batch = next(batches, None)
