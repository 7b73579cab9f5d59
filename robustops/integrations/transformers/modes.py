"""Keeps BatchNorm layers that the user put in eval mode there, though Trainer calls `train()`."""

from typing import Any, override

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from robustops.averaging import freeze_batch_norm


class KeepBatchNormFrozen(TrainerCallback):
    """A model wholly in eval mode, as `from_pretrained` and evaluation leave it, freezes nothing.

    Other layers follow Trainer, since a PEFT model is built around a base that is in eval mode,
    and needs its dropout and its activation checkpointing.
    """

    def __init__(self) -> None:
        self._chosen: list[nn.Module] = []
        self._held: list[nn.Module] = []

    def note_modes(self, model: nn.Module) -> None:
        """Call it before anything that puts the model in eval mode."""
        if model.training:
            self._chosen = [
                layer
                for layer in model.modules()
                if getattr(layer, "track_running_stats", False) and not layer.training
            ]

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> None:
        self.note_modes(keywords["model"])
        # One with a train() of its own is frozen already, and is to stay so afterwards.
        for layer in (layer for layer in self._chosen if "train" not in vars(layer)):
            freeze_batch_norm(layer)
            self._held.append(layer)

    def release(self) -> None:
        while self._held:
            freeze_batch_norm(self._held.pop(), frozen=False)
