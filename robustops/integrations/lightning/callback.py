"""The hooks that connect a Lightning run to SWAD."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, override

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from robustops.averaging import SWAD
from robustops.checkpoint.file import CheckpointError
from robustops.integrations.lightning.batch_norm import BatchForward, estimate, training_batches
from robustops.integrations.lightning.monitors import Mode, as_loss, mode_of
from robustops.support.backups import undisturbed
from robustops.support.process_groups import ProcessGroupAttribute

_AVERAGE_FILE = re.compile(r"(^|[/\\])swad(-v\d+)?\.\w+$")


class SWADCallback(Callback):
    """Averages the weights over the valley of a logged validation loss, and stops when it ends.

    `fit` leaves the average in the module, with BatchNorm's statistics re-estimated, and in
    `swad.ckpt`, which becomes the best checkpoint and so is what `trainer.test()` loads. The others
    hold the weights in training and SWAD's state, so a run resumes from them. See `robustops.SWAD`
    for the rule (Cha et al., arXiv 2102.08604).

    Args:
        monitor: The name under which the module logs its validation loss, or a score.
        mode: "min" for a loss. "max" for a score of at most 1, such as an accuracy, whose distance
            from 1 is then the loss. By default the name decides, and an unclear one is an error.
        batch_norm_batches: The most training batches that BatchNorm's statistics are re-estimated
            from. With 0 the averaged statistics stay.
        batch_norm_forward: Called as `batch_norm_forward(module, batch)` for that, where calling
            the module on the batch's first item, or on a mapping's keywords, would not do.
        n_converge, n_tolerance, tolerance_ratio, restart, offload, process_group, synchronize:
            As in `SWAD`.

    Attributes:
        swad: The averager of the latest `fit`.
        checkpoint_path: Where that run's average was saved, or None if checkpointing is off.

    Example:
        >>> callback = SWADCallback("val_loss", n_tolerance=4)
        >>> trainer = Trainer(callbacks=[callback], max_epochs=100, logger=False)
    """

    swad: SWAD
    process_group = ProcessGroupAttribute()

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        mode: Mode | None = None,
        batch_norm_batches: int = 500,
        batch_norm_forward: BatchForward | None = None,
        n_converge: int = 3,
        n_tolerance: int = 6,
        tolerance_ratio: float = 0.3,
        restart: bool = True,
        offload: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        synchronize: bool = True,
    ) -> None:
        if batch_norm_batches < 0:
            raise ValueError(f"batch_norm_batches must not be negative, got {batch_norm_batches}")
        self.monitor, self.mode = monitor, mode_of(monitor, mode)
        self.batch_norm_batches = batch_norm_batches
        self.batch_norm_forward = batch_norm_forward
        self.checkpoint_path: str | None = None
        self.process_group = process_group
        self._rule: dict[str, Any] = {
            "n_converge": n_converge,
            "n_tolerance": n_tolerance,
            "tolerance_ratio": tolerance_ratio,
            "restart": restart,
        }
        self._offload, self._synchronize = offload, synchronize
        self._is_fitting = False
        self._unaveraged_best: tuple[str, Tensor | None] = ("", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" in state:  # Pickled by 0.2.0, which minimised every figure.
            state = vars(SWADCallback(mode="min", **state.pop("_options"))) | state
        vars(self).update(state)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if not self._is_fitting:
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise ValueError(
                f"SWADCallback cannot run under {type(trainer.strategy).__name__}: Lightning saves "
                "only rank 0's callback state, which would hold one shard of the average"
            )
        self.swad = SWAD(
            pl_module,
            **self._rule,
            offload=self._offload,
            process_group=self.process_group,
            synchronize=self._synchronize,
        )
        self.checkpoint_path = None
        self._has_tried_batch_norm = False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            raise ValueError("SWADCallback needs a validation_step and a validation loader")
        best = trainer.checkpoint_callback
        if isinstance(best, ModelCheckpoint) and _AVERAGE_FILE.search(best.best_model_path):
            # It would otherwise delete an earlier average, as a best checkpoint that it replaces.
            best.best_model_path, best.best_model_score = self._unaveraged_best
        trainer.should_stop |= self.swad.should_stop
        self._step, self._scale = trainer.global_step, _loss_scale(trainer)

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._has_tried_batch_norm:
            self._has_tried_batch_norm = True
            self._try_batch_norm(trainer, pl_module, batch)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, scale = trainer.global_step, _loss_scale(trainer)
        # global_step also counts a step that the loss scaler skipped, which lowers the scale.
        if step > self._step and scale >= self._scale:
            self.swad.update()
        self._step, self._scale = step, scale

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_fitting or trainer.sanity_checking:
            return
        _check_finite(trainer, pl_module)
        metrics = trainer.callback_metrics
        if self.monitor not in metrics:
            raise ValueError(
                f"SWADCallback monitors {self.monitor!r}, but the module logged {sorted(metrics)}"
            )
        self.swad.observe(as_loss(metrics[self.monitor], self.monitor, self.mode))
        trainer.should_stop |= self.swad.should_stop

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_fitting:
            _check_finite(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting = False
        _check_finite(trainer, pl_module)
        for checkpoints in trainer.checkpoint_callbacks:
            # These run after every other callback, so a first last.ckpt would hold the average.
            if isinstance(checkpoints, ModelCheckpoint):
                ModelCheckpoint.on_train_end(checkpoints, trainer, pl_module)
        self.swad.copy_to()
        self._update_batch_norm(trainer, pl_module, training_batches(trainer, pl_module))
        self._save(trainer)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning skips on_train_end when it resumes a run that has no step left.
        if self._is_fitting and self.swad.num_updates:
            self.on_train_end(trainer, pl_module)

    @override
    def state_dict(self) -> dict[str, Any]:
        if not hasattr(self, "swad"):
            return {}
        return {**self.swad.state_dict(), "monitor": self.monitor, "mode": self.mode}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning also calls this when it loads a checkpoint to test or predict with.
        if not self._is_fitting:
            return
        # A file that names no mode was written when every figure was minimised.
        saved = {"mode": "min", **state_dict, **state_dict.get("valley", {})}
        for name, value in {"monitor": self.monitor, "mode": self.mode, **self._rule}.items():
            if saved.get(name, value) != value:
                raise CheckpointError(
                    f"SWADCallback's state was saved with {name}={saved[name]!r}, not {value!r}, "
                    "which chose the segments averaged so far; restore that setting to resume"
                )
        self.swad.load_state_dict(state_dict)

    def _update_batch_norm(
        self, trainer: Trainer, module: nn.Module, batches: Iterable[Any]
    ) -> None:
        if most := self.batch_norm_batches:
            estimate(trainer, module, itertools.islice(batches, most), self.batch_norm_forward)

    def _try_batch_norm(self, trainer: Trainer, module: nn.Module, batch: Any) -> None:
        """Fail at the first batch, and not after the last, if the module cannot be called on it."""
        try:
            with undisturbed(module):
                self._update_batch_norm(trainer, module, [batch])
        except Exception as error:
            raise ValueError(
                "SWADCallback could not run the module on a training batch, which re-estimating "
                f"BatchNorm needs ({error}); pass batch_norm_forward=lambda module, batch: ..."
            ) from error

    def _save(self, trainer: Trainer) -> None:
        checkpoints = trainer.checkpoint_callback
        if not isinstance(checkpoints, ModelCheckpoint) or getattr(trainer, "fast_dev_run", False):
            return
        versions = itertools.chain([None], itertools.count(1))
        paths = (checkpoints.format_checkpoint_name({}, "swad", ver=each) for each in versions)
        path = next(path for path in paths if not checkpoints.file_exists(path, trainer))
        # The optimiser's state belongs to other weights, so this is no file to resume from.
        trainer.save_checkpoint(path, weights_only=True)
        self.checkpoint_path = path
        self._unaveraged_best = checkpoints.best_model_path, checkpoints.best_model_score
        # The score was that of other weights.
        checkpoints.best_model_path, checkpoints.best_model_score = path, None
        rank_zero_info(f"The module holds SWAD's average, which is saved in {path}")


def _check_finite(trainer: Trainer, module: nn.Module) -> None:
    """Called where Lightning waits for the device anyway, and before it replaces a checkpoint."""
    # A trained weight may be -inf, as a forbidden transition is.
    faults = {
        name: weight.isnan().any()
        for name, weight in module.named_parameters()
        if weight.requires_grad
    }
    for name, buffer in module.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            faults[name] = ~buffer.isfinite().all()
    for name, is_faulty in faults.items():
        if is_faulty:
            raise FloatingPointError(
                f"{name} is not finite after step {trainer.global_step}, so SWADCallback stopped "
                "the run before a checkpoint was replaced; look for NaN in the data or lower the "
                "learning rate, and resume from the last checkpoint"
            )


def _loss_scale(trainer: Trainer) -> float:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return 1.0 if scaler is None else float(scaler.get_scale())
