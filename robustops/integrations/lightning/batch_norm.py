"""Re-estimates BatchNorm's statistics on the batches that a Lightning run trains on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from robustops.averaging import update_batch_norm

type BatchForward = Callable[[Any, Any], object]


def estimate(
    trainer: Trainer, module: nn.Module, batches: Iterable[Any], forward: BatchForward | None
) -> None:
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    if any(isinstance(each, Iterator) for each in loaders):
        return
    with trainer.precision_plugin.forward_context(), ExitStack() as restore:
        # Lightning trains with each layer in the mode it was given, so eval mode means frozen.
        for layer in module.modules():
            if getattr(layer, "track_running_stats", False) and not layer.training:
                restore.callback(setattr, layer, "track_running_stats", True)
                vars(layer)["track_running_stats"] = False
        update_batch_norm(module, batches, forward=forward)


def training_batches(trainer: Trainer, module: LightningModule) -> Iterator[Any]:
    """The batches as `training_step` gets them."""
    for batch, index, _ in CombinedLoader(trainer.train_dataloader, "max_size_cycle"):
        if index >= trainer.num_training_batches:
            return
        # Lightning has no public call that picks the module's hook or the data module's.
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        if (batch := trainer.strategy.batch_to_device(batch, module.device)) is not None:
            yield batch
