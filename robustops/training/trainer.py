"""The training loop."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from robustops.averaging import Averager
from robustops.data.batches import Unpack, read_batch
from robustops.data.groups import Names
from robustops.evaluation.scoring import RowLoss
from robustops.losses.any_loss import LossFunction
from robustops.support import parallel
from robustops.training.checks import check_optimizer, check_settings
from robustops.training.divergence import Guard
from robustops.training.history import History
from robustops.training.modes import TrainingModes
from robustops.training.objective import Objective
from robustops.training.reporting import Log
from robustops.training.run import Run
from robustops.training.selection import SelectBy


@dataclass(eq=False, repr=False)
class Trainer:
    """Trains a model with any robustops or torch criterion, in one process or under `torchrun`.

    Args:
        model: trains in the modes that its parts have, or in training mode if all are in eval.
        optimizer: holds the parameters of the model and of the biased models.
        criterion: a robustops criterion, a torch loss or a function of the output and the target.
        averager: updated after each step. `SWAD` also sees each validation loss and ends the run.
        biased_models: trained beside the model by `GGDLoss`, which wraps any other criterion.
        scheduler: stepped after each step; `ReduceLROnPlateau` after each validation.
        scheduler_interval: `"epoch"` steps it after each epoch. By default a schedule that would
            be over in the run's first steps is refused, and `"step"` lets it run.
        unpack: maps a loader's batch to `(input, target)`, `(input, target, group)` or a `Batch`.
        device: by default the model's if it is off the CPU, else this rank's GPU, else the CPU.
        precision: `torch.bfloat16`, or `torch.float16` with loss scaling, turns on autocast.
        accumulation_steps: the loader's batches in one step.
        max_grad_norm: clips each model's gradient to this norm.
        skip_non_finite: skips a step whose loss or gradient is not finite, which makes each step
            wait for a GPU. If false, an error names the step. By default true on the CPU and
            in float16.
        compile: runs the models through `torch.compile`.
        val_every: steps between validations; by default one after each epoch.
        val_loss: `evaluate`'s `loss`; by default the plain loss of the criterion's task.
        select_by: the validation figure that picks the best weights, or a function of the
            `Evaluation` to maximise. By default the first that exists of worst-group accuracy,
            balanced accuracy, worst-group loss and loss. `"last"` keeps the last weights, even
            with an averager.
        patience: stops after this many validations in a row that are not the best.
        group_names: for the history and the log.
        batch_norm_batches: the most training batches from which BatchNorm's statistics are
            estimated for the averaged weights; 0 keeps the averaged statistics.
        checkpoint: the file to save to. `fit` resumes from it if it exists.
        checkpoint_every: steps between saves; by default one after each epoch.
        log: called on rank 0 as `log(figures, step)`, each `log_every` steps and each validation.
        log_every: steps between the logged training figures.
        progress: shows a progress bar on rank 0.

    >>> model = nn.Linear(4, 2)
    >>> batches = [(torch.randn(16, 4), torch.randint(2, (16,)))]
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> trainer = Trainer(model, optimizer, nn.CrossEntropyLoss(), progress=False)
    >>> trainer.fit(batches, batches, epochs=3).weights
    'best'
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    criterion: LossFunction
    _: KW_ONLY
    averager: Averager | None = None
    biased_models: nn.Module | Sequence[nn.Module] = ()
    scheduler: LRScheduler | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None
    unpack: Unpack | None = None
    device: torch.device | str | None = None
    precision: torch.dtype = torch.float32
    accumulation_steps: int = 1
    max_grad_norm: float | None = None
    skip_non_finite: bool | None = None
    compile: bool = False
    val_every: int | None = None
    val_loss: RowLoss | None = None
    select_by: SelectBy = None
    patience: int | None = None
    group_names: Names | None = None
    batch_norm_batches: int = 500
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    log: Log | None = None
    log_every: int = 10
    progress: bool = True

    def __post_init__(self) -> None:
        biased: Any = self.biased_models
        single = isinstance(biased, nn.Module) and not isinstance(biased, nn.ModuleList)
        self.models: list[Any] = [self.model, *([biased] if single else biased)]
        check_settings(self)
        self.device = self._device = parallel.choose_device(self.model, self.device)
        check_optimizer(self)
        self.models = [parallel.parallelize(model, self._device) for model in self.models]
        if self.optimizer.state:  # loading moves it to where the parameters now are
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        called: list[Any] = [
            torch.compile(model) if self.compile else model for model in self.models
        ]
        self.objective = Objective(self.criterion, called, self._device)
        self.scaler = torch.GradScaler(self._device.type, enabled=self.precision == torch.float16)
        self.modes, self.guard = TrainingModes(self.models), self.new_guard()
        self.epochs_begun = 0

    def fit(
        self,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> History:
        """Train for `epochs` epochs or `steps` steps, whichever ends first.

        Leaves in the model the averaged weights if there is an averager, else the best on
        validation if there is any, else the last. `History.weights` says which, and
        `History.result` holds their validation figures.

        Raises:
            FloatingPointError: the run diverged. Nothing that is not finite was saved.
        """
        with torch.enable_grad(), Run(self, train_loader, val_loader, epochs, steps) as run:
            while not run.should_stop():
                for batches in run.stream:
                    run.reporter.step(self.step(batches))
                    if run.is_due(self.log_every):
                        run.reporter.record()
                    if run.is_due(self.val_every):
                        run.validate()
                    if run.is_due(self.checkpoint_every):
                        run.save()
                    if run.should_stop():
                        break
                else:
                    run.end_epoch()
                    if self.val_every is None:
                        run.validate()
                    if self.checkpoint_every is None:
                        run.save()
            return run.finish()

    def step(self, batches: list[Any]) -> Tensor | None:
        """One step on these micro-batches. Returns this rank's loss, or None if it was skipped."""
        self.guard.begin_step()
        loss = self.backward(batches)
        self.scaler.unscale_(self.optimizer)
        groups = self.optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        is_forward_finite, is_finite = self.guard.judge(loss, gradients)
        if not is_finite:
            # A bad input says nothing about the loss scale, which it would wear down to 0.
            self.scaler.update(None if is_forward_finite else self.scaler.get_scale())
            self.optimizer.zero_grad()
            self.guard.undo_step(is_overflow=is_forward_finite and self.scaler.is_enabled())
            return None
        if self.max_grad_norm is not None:
            # Any other parameter's gradient is neither cleared nor unscaled.
            optimized = {id(p) for group in groups for p in group["params"]}
            for model in self.models:
                parameters = [p for p in model.parameters() if id(p) in optimized]
                nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scheduler_interval != "epoch":
            self.advance_schedule()
        if self.averager is not None:
            self.averager.update()
        return loss

    def backward(self, raw_batches: list[Any]) -> Tensor:
        """Leave the gradient of the whole step in the parameters."""
        batches = [read_batch(batch, self.unpack, self._device) for batch in raw_batches]
        self.optimizer.zero_grad()
        shares = []
        accumulating = max(self.accumulation_steps, len(batches)) > 1
        with self.objective.split(batches, accumulating) as criterion:
            for batch in batches:
                with parallel.sync_gradients(batch is batches[-1], *self.models):
                    with self.autocast():
                        share = self.objective.loss(criterion, batch)
                    self.scaler.scale(share).backward()
                shares.append(share.detach())
        return sum(shares[1:], shares[0])

    def advance_schedule(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def new_guard(self) -> Guard:
        criterion, skips = self.objective.criterion, self.skip_non_finite
        modules = list(map(parallel.unwrap, self.models))
        modules += [criterion] if isinstance(criterion, nn.Module) else []
        if skips is None:  # wherever it costs no further wait
            skips = self._device.type == "cpu" or self.precision == torch.float16
        return Guard(modules, self._device, skips)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self.precision)
