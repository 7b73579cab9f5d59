"""One call of `Trainer.fit`: its loop and its clock, and what happens between the steps."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robustops.averaging import Averager, update_batch_norm
from robustops.data.batches import predict, read_batch
from robustops.data.groups import as_names
from robustops.data.loaders import sampler_of
from robustops.data.splitting import with_own_batches
from robustops.data.stream import StepStream
from robustops.evaluation.results import Evaluation
from robustops.evaluation.running import evaluate
from robustops.support import parallel, ranks, schedules
from robustops.support.divergence import Guard
from robustops.support.modules import fsdp_modules
from robustops.support.training_modes import TrainingModes, held_in_eval
from robustops.training import imbalance
from robustops.training.checks import check_run
from robustops.training.history import History, Validation
from robustops.training.reporting import Reporter
from robustops.training.resuming import RunFile
from robustops.training.selection import Selection
from robustops.training.settings import Learner, RunSettings

# With early stopping, a larger limit than this says nothing about the run's length.
_MOST_LIKELY_EPOCHS = 100


class Run:
    """A run, to be `opened` and then trained. It alone moves the history's steps and epochs."""

    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None,
        epochs: int | None,
        steps: int | None,
        epochs_begun: int,
    ) -> None:
        check_run(settings, learner, train_loader, val_loader, epochs, steps)
        self._settings, self._learner, self._val_loader = settings, learner, val_loader
        self._model, self._swad, objective = learner.model, learner.swad, learner.objective
        self._sampler = sampler_of(train_loader)
        self._one_pass = isinstance(train_loader, Iterator)
        self._epochs, self._steps = (1 if self._one_pass else epochs) or math.inf, steps or math.inf
        self._group_names = None
        if settings.group_names is not None:
            self._group_names = as_names(settings.group_names)
        elif objective.num_groups is not None:
            self._group_names = list(map(str, range(objective.num_groups)))
        is_fsdp = any(map(fsdp_modules, learner.models))
        # Ranks that share out a model's layers, and not the data, all need the same rows.
        needs_own_rows = ranks.world_size() > 1 and (
            is_fsdp or not parallel.has_shards(self._model)
        )
        if needs_own_rows and val_loader is not None:
            self._val_loader = with_own_batches(val_loader)
        self._stream = StepStream(
            train_loader,
            settings.accumulation_steps,
            epoch=epochs_begun,
            needs_own_rows=needs_own_rows,
            needs_equal_steps=is_fsdp,
        )
        self._history = History(group_names=self._group_names or [])
        self._reporter = Reporter(self._history, learner.optimizer, objective, settings.log)
        selected = self._model if learner.averager is None else None
        self._selection = Selection(selected, settings.select_by, settings.patience)
        self._file = RunFile(
            settings,
            learner,
            train_loader,
            val_loader,
            stream=self._stream,
            selection=self._selection,
            history=self._history,
            reporter=self._reporter,
        )

    @property
    def epochs_begun(self) -> int:
        """The epoch at which the next run takes up a sampler."""
        return self._stream.epochs_begun

    @contextmanager
    def opened(self, modes: TrainingModes) -> Iterator[Guard]:
        """Hold the checkpoint and resume from it. Yields the guard by which to judge the steps."""
        settings, objective, history = self._settings, self._learner.objective, self._history
        self._check_schedule(self._stream.steps_per_epoch)
        self._check_imbalance()
        modes.enter()
        if isinstance(objective.criterion, nn.Module):
            objective.criterion.train()
        with self._file.held():
            resumed = self._file.resume(self._should_stop)
            if self._swad and self._swad.should_stop and not resumed:
                raise ValueError(
                    "this SWAD has already ended a run; build a new one to train further"
                )
            self._guard = Guard(
                [*self._learner.models, objective.criterion],
                objective.device,
                settings.precision,
                settings.skip_non_finite,
                clock=lambda: history.steps,
            )
            total = min(self._steps, self._stream.steps_per_epoch * self._epochs)
            with self._reporter.opened(int(total) if total < math.inf else None, settings.progress):
                say = self._reporter.say
                if resumed:
                    say(f"Resumed from {settings.checkpoint} at step {history.steps}.")
                if held := held_in_eval(self._model):
                    more = f" and {len(held) - 3} more" if len(held) > 3 else ""
                    say(f"Left in eval mode: {', '.join(held[:3])}{more}.")
                yield self._guard

    def train(self) -> History:
        settings, history = self._settings, self._history
        while not self._should_stop():
            for batches in self._stream:
                history.steps += 1
                loss = self._learner.step(batches)
                if loss is None:
                    history.skipped_steps.append(history.steps)
                self._reporter.add(loss)
                if self._is_due(settings.log_every):
                    self._reporter.record()
                if self._is_due(settings.val_every):
                    self._validate()
                if self._is_due(settings.checkpoint_every):
                    self._save()
                if self._should_stop():
                    break
            else:
                self._end_epoch()
                if settings.val_every is None:
                    self._validate()
                if settings.checkpoint_every is None:
                    self._save()
        self._finish()
        return history

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self._history.steps % every == 0

    def _should_stop(self) -> bool:
        history = self._history
        if self._swad and self._swad.should_stop:
            history.stopped_by = "swad"
        elif self._selection.should_stop:
            history.stopped_by = "patience"
        elif history.epochs >= self._epochs:
            history.stopped_by = "epochs"
        else:
            history.stopped_by = "steps" if history.steps >= self._steps else None
        return history.stopped_by is not None

    def _end_epoch(self) -> None:
        self._history.epochs += 1
        if self._history.epochs == 1 and self._stream.steps_per_epoch == math.inf:
            self._check_schedule(self._history.steps)
        if self._settings.scheduler_interval == "epoch":
            schedules.advance(self._learner.scheduler)

    def _validate(self) -> None:
        if self._val_loader is None:
            return
        history = self._history
        self._guard.check()
        self._reporter.record()
        result = self._evaluate(self._val_loader)
        history.validations.append(Validation.of(result, history.steps))
        history.group_names = result.group_names or history.group_names
        if self._selection.offer(result):
            history.best_step = history.steps
        if self._swad:
            self._swad.observe(result.loss)
        if isinstance(plateau := self._learner.scheduler, ReduceLROnPlateau):
            plateau.step(result.loss if plateau.mode == "min" else self._selection.score(result))
        self._reporter.validation(result)

    def _save(self) -> None:
        # Weights that give no finite loss must not replace the last that did.
        if self._settings.checkpoint is not None and not self._guard.is_diverging:
            self._guard.check_weights()
            self._file.save()

    def _finish(self) -> None:
        """Leave the run's result in the model, and in the checkpoint."""
        settings, learner, history = self._settings, self._learner, self._history
        self._guard.check_run()
        self._guard.check_weights()
        # Saved first, so that a run that is given more epochs goes on as if it had never ended.
        self._file.save()
        history.epochs += self._stream.is_at_epoch_end
        if not history.validations or history.validations[-1].step != history.steps:
            self._validate()
        self._reporter.record()
        self._reporter.deliver()
        learner.optimizer.zero_grad()
        selects = learner.averager is None and settings.select_by != "last"
        is_needed = selects or history.stopped_by == "patience"
        if is_needed and history.validations and history.best_step is None:
            raise FloatingPointError(
                "every validation gave NaN, so none is the best and the model holds the last "
                "weights; look for NaN in the validation data"
            )
        if learner.averager is None or settings.select_by == "last":
            self._leave_best_or_last()
        else:
            self._leave_average(learner.averager)
        parallel.share_buffers(learner.models[0])
        self._file.store_result()
        self._reporter.conclude()

    def _leave_best_or_last(self) -> None:
        history = self._history
        history.weights, step = "last", history.steps
        if self._selection.weights is not None and history.best_step is not None:
            self._model.load_state_dict(self._selection.weights)
            history.weights, step = "best", history.best_step
        history.result = {each.step: each for each in history.validations}.get(step)

    def _leave_average(self, averager: Averager) -> None:
        history = self._history
        averager.copy_to()
        if not self._one_pass and self._settings.batch_norm_batches > 0:
            self._refresh_batch_norm()
        self._guard.check_weights()
        history.weights = "averaged"
        if self._val_loader is not None:
            history.result = Validation.of(self._evaluate(self._val_loader), history.steps)
        if self._swad and (window := self._swad.window):
            history.swad_window = (
                self._step_of(window.first_update, averager.num_updates),
                self._step_of(window.last_update, averager.num_updates),
            )

    def _step_of(self, update: int, num_updates: int) -> int:
        """The step that made the averager's update of this number, counted from 0."""
        history = self._history
        step = update + 1 - (num_updates - history.steps + len(history.skipped_steps))
        for skipped in history.skipped_steps:
            step += skipped <= step
        return step

    def _refresh_batch_norm(self) -> None:
        settings, device = self._settings, self._learner.objective.device

        def forward(model: nn.Module, batch: Any) -> None:
            with self._learner.autocast():
                predict(model, read_batch(batch, settings.unpack, device).input, device)

        batches = itertools.islice(self._stream.next_epoch_batches(), settings.batch_norm_batches)
        update_batch_norm(self._model, batches, forward=forward)
        parallel.reshard(self._model)

    def _evaluate(self, loader: Iterable[Any]) -> Evaluation:
        objective, loss = self._learner.objective, self._settings.val_loss
        if loss is None:
            loss = objective.validation_loss()
            if loss == "sigmoid" and not self._selection.by_task:
                loss = "vqa"
        try:
            with self._learner.autocast():
                return evaluate(
                    objective.models[0],
                    loader,
                    unpack=self._settings.unpack,
                    group_names=self._group_names,
                    loss=loss,
                    ignore_index=objective.ignore_index,
                )
        except ValueError as error:
            if "loss=" in str(error):
                error.add_note("Trainer takes evaluate's loss= as val_loss=.")
            raise

    def _check_schedule(self, steps_per_epoch: float) -> None:
        settings, scheduler, epochs = self._settings, self._learner.scheduler, self._epochs
        if scheduler is not None and settings.scheduler_interval is None:
            if settings.patience or self._swad:
                epochs = min(epochs, _MOST_LIKELY_EPOCHS)
            steps = min(self._steps, steps_per_epoch * epochs)
            schedules.check_counts_steps(scheduler, steps, steps_per_epoch)

    def _check_imbalance(self) -> None:
        criterion, cpu = self._learner.objective.criterion, torch.device("cpu")
        if imbalance.may_correct_twice(self._sampler, criterion):
            with ranks.failing_together(), self._stream.preview() as loader:
                batches = (read_batch(batch, self._settings.unpack, cpu) for batch in loader)
                imbalance.check_corrected_once(self._sampler, criterion, batches)
