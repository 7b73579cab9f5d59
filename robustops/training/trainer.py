"""The trainer: a user's parts and options, and one step of them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from robustops.averaging import Averager
from robustops.data.batches import Unpack, read_batch
from robustops.data.groups import Names
from robustops.evaluation.scoring import RowLoss
from robustops.losses.any_loss import LossFunction
from robustops.support import parallel
from robustops.support.divergence import Guard
from robustops.support.schedules import advance
from robustops.support.training_modes import TrainingModes
from robustops.training.checks import check_parts
from robustops.training.history import History
from robustops.training.objective import Objective
from robustops.training.reporting import Log
from robustops.training.run import Run
from robustops.training.selection import SelectBy
from robustops.training.settings import Learner, RunSettings


@dataclass(eq=False, repr=False)
class Trainer:
    """Trains a model with any robustops or torch criterion, in one process or under `torchrun`.

    The arguments are attributes. Each `fit` reads them as it begins, but for the models, the
    criterion, `device` and `compile`, which are set up here, once.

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
        models: list[nn.Module] = [self.model, *([biased] if single else biased)]
        if self._settings().checkpoint_every is not None and self.checkpoint is None:
            raise ValueError("checkpoint_every needs checkpoint=, the file to save to")
        self.device = self._device = parallel.choose_device(self.model, self.device)
        check_parts(models, self.optimizer, self.scheduler, self.averager)
        self.models = [parallel.parallelize(model, self._device) for model in models]
        if self.optimizer.state:  # loading moves it to where the parameters now are
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        called: list[Any] = [
            torch.compile(model) if self.compile else model for model in self.models
        ]
        self.objective = Objective(self.criterion, called, self._device)
        self.scaler = torch.GradScaler(self._device.type, enabled=self.precision == torch.float16)
        self.modes = TrainingModes(self.models)
        self.guard: Guard | None = None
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
        validation if there is any, else the last.

        Args:
            train_loader: yields `(input, target)`, `(input, target, group)` or what `unpack` takes.
            val_loader: yields the same, and is read once for each validation.
            epochs, steps: the limits, of which at least one is needed. A resumed run counts from
                its start.

        Returns:
            The run's `History`. Its `weights` says which were left, and `result` how they did.

        Raises:
            FloatingPointError: the run diverged. Nothing that is not finite was saved.

        >>> model, batches = nn.Linear(4, 1), [(torch.randn(8, 4), torch.randn(8))] * 4
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> Trainer(model, optimizer, nn.MSELoss(), progress=False).fit(batches, steps=9).epochs
        2
        """
        learner = Learner(**{each.name: getattr(self, each.name) for each in fields(Learner)})
        run = Run(
            self._settings(), learner, train_loader, val_loader, epochs, steps, self.epochs_begun
        )
        try:
            with torch.enable_grad(), run.opened(self.modes) as self.guard:
                return run.train()
        finally:
            self.guard, self.epochs_begun = None, run.epochs_begun

    def step(self, batches: list[Any]) -> Tensor | None:
        """Take one step of the optimiser, the scheduler and the averager. `fit` calls this.

        Args:
            batches: the step's micro-batches, as a loader gives them.

        Returns:
            This rank's loss, a scalar, or None if the step was not finite and was skipped.

        >>> model, batch = nn.Linear(4, 1), (torch.randn(8, 4), torch.randn(8))
        >>> Trainer(model, torch.optim.SGD(model.parameters()), nn.MSELoss()).step([batch]).shape
        torch.Size([])
        """
        if self.guard is None:  # outside a run
            modules = [*self.models, self.objective.criterion]
            self.guard = Guard(modules, self._device, self.precision, self.skip_non_finite)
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
            advance(self.scheduler)
        if self.averager is not None:
            self.averager.update()
        return loss

    def backward(self, raw_batches: list[Any]) -> Tensor:
        """Leave the gradient of a whole step in the parameters, scaled if in float16.

        Args:
            raw_batches: the step's micro-batches, as a loader gives them.

        Returns:
            This rank's loss, a scalar.

        >>> model, batch = nn.Linear(4, 1), (torch.randn(8, 4), torch.randn(8))
        >>> _ = Trainer(model, torch.optim.SGD(model.parameters()), nn.MSELoss()).backward([batch])
        >>> model.weight.grad.shape
        torch.Size([1, 4])
        """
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

    def autocast(self) -> AbstractContextManager[object]:
        """The context in which the models run, in training and in validation."""
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self.precision)

    def _settings(self) -> RunSettings:
        return RunSettings(**{each.name: getattr(self, each.name) for each in fields(RunSettings)})
