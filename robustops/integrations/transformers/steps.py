"""Keeps a step with a non-finite gradient from leaving any trace in a Transformers run."""

import warnings
from typing import Any, override

from accelerate import Accelerator
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# A loss scaler that starts at 2**16 has come down to 2**-16 by then.
MOST_SKIPS_IN_A_ROW = 32


class SkipNonFiniteSteps(TrainerCallback):
    """Skips such a step, and takes back what it did to the criterion and to running statistics.

    Trainer would apply it, and keep the NaN out of its logs. Reading the gradient's norm waits for
    the device, as Trainer does for each micro-batch's loss.
    """

    def __init__(self, criterion: nn.Module, accelerator: Accelerator) -> None:
        self._criterion, self._accelerator = criterion, accelerator

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> None:
        self._skips, self._has_stepped = 0, False
        self._layers = [
            layer
            for layer in keywords["model"].modules()
            if getattr(layer, "track_running_stats", False)
        ]

    @override
    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> None:
        self._state = {name: value.clone() for name, value in self._criterion.state_dict().items()}
        self._statistics = [buffer.clone() for buffer in self._buffers()]

    @override
    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> None:
        model = keywords["model"]
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        # DDP has averaged the gradients, so all ranks decide alike.
        if nn.utils.get_total_norm(gradients).isfinite():
            self._skips, self._has_stepped = 0, True
            return
        self._skips += 1
        self._criterion.load_state_dict(self._state)
        for buffer, before in zip(self._buffers(), self._statistics, strict=True):
            buffer.copy_(before)
        if self._skips == MOST_SKIPS_IN_A_ROW:
            self._give_up(state.global_step + 1)
        if self._accelerator.scaler is None:  # A scaler skips the step itself, and expects to.
            model.zero_grad(set_to_none=True)
            warnings.warn(
                f"step {state.global_step + 1} had a non-finite gradient and was skipped",
                RuntimeWarning,
                stacklevel=1,
            )

    @override
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> None:
        if self._skips and not self._has_stepped and self._accelerator.scaler is None:
            self._give_up(state.global_step)

    def _buffers(self) -> list[Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def _give_up(self, step: int) -> None:
        raise FloatingPointError(
            f"steps {step - self._skips + 1} to {step} all had a non-finite gradient and were "
            "skipped; look for NaN in the data, or lower the learning rate"
        )
