"""One call of `Trainer.fit`: what happens between the steps, and after the last."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robustops.averaging import SWAD, update_batch_norm
from robustops.data.batches import predict, read_batch
from robustops.data.groups import as_names
from robustops.data.loaders import sampler_of
from robustops.data.splitting import with_own_batches
from robustops.data.stream import StepStream
from robustops.evaluation.results import Evaluation
from robustops.evaluation.running import evaluate
from robustops.support import parallel, ranks
from robustops.support.modules import fsdp_modules
from robustops.training import imbalance
from robustops.training.checks import check_run
from robustops.training.history import FIGURES, History, Validation
from robustops.training.modes import held_in_eval
from robustops.training.reporting import Reporter
from robustops.training.resuming import RunFile
from robustops.training.schedules import check_counts_steps
from robustops.training.selection import Selection

if TYPE_CHECKING:
    from robustops.training.trainer import Trainer

# With early stopping, a larger limit than this says nothing about the run's length.
_MOST_LIKELY_EPOCHS = 100


class Run:
    """The state of a run. Entering it resumes from the trainer's checkpoint, if that exists."""

    def __init__(
        self,
        trainer: "Trainer",
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        check_run(trainer, train_loader, val_loader, epochs, steps)
        self._trainer, self._val_loader = trainer, val_loader
        self._sampler = sampler_of(train_loader)
        self._model = parallel.unwrap(trainer.models[0])
        self._one_pass = isinstance(train_loader, Iterator)
        self._epochs, self._steps = (1 if self._one_pass else epochs) or math.inf, steps or math.inf
        names = trainer.group_names
        if names is None and trainer.objective.num_groups is not None:
            names = range(trainer.objective.num_groups)
        self._group_names = None if names is None else as_names(names)
        self.history = History(group_names=self._group_names or [])
        is_fsdp = any(map(fsdp_modules, trainer.models))
        # Ranks that share out a model's layers, and not the data, all need the same rows.
        needs_own_rows = ranks.world_size() > 1 and (
            is_fsdp or not parallel.has_shards(self._model)
        )
        if needs_own_rows and val_loader is not None:
            self._val_loader = with_own_batches(val_loader)
        self.stream = StepStream(
            train_loader,
            trainer.accumulation_steps,
            epoch=trainer.epochs_begun,
            needs_own_rows=needs_own_rows,
            needs_equal_steps=is_fsdp,
        )
        self.reporter = Reporter(self.history, trainer.optimizer, trainer.objective, trainer.log)
        selected = self._model if trainer.averager is None else None
        self._selection = Selection(selected, trainer.select_by, trainer.patience)
        self._swad = trainer.averager if isinstance(trainer.averager, SWAD) else None
        self._file = RunFile(
            trainer,
            train_loader,
            val_loader,
            stream=self.stream,
            selection=self._selection,
            history=self.history,
            reporter=self.reporter,
        )

    def __enter__(self) -> Self:
        trainer = self._trainer
        self._check_schedule(self.stream.steps_per_epoch)
        self._check_imbalance()
        trainer.modes.enter()
        if isinstance(trainer.objective.criterion, nn.Module):
            trainer.objective.criterion.train()
        with ExitStack() as stack:
            stack.enter_context(self._file.held())
            resumed = self._file.resume(self.should_stop)
            if self._swad and self._swad.should_stop and not resumed:
                raise ValueError(
                    "this SWAD has already ended a run; build a new one to train further"
                )
            trainer.guard = trainer.new_guard()
            trainer.guard.steps = self.history.steps
            total = min(self._steps, self.stream.steps_per_epoch * self._epochs)
            self.reporter.open(None if total == math.inf else int(total), trainer.progress)
            stack.callback(self.reporter.close)
            if resumed:
                step = self.history.steps
                self.reporter.say(f"Resumed from {trainer.checkpoint} at step {step}.")
            if held := held_in_eval(self._model):
                more = f" and {len(held) - 3} more" if len(held) > 3 else ""
                self.reporter.say(f"Left in eval mode: {', '.join(held[:3])}{more}.")
            self._opened = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._trainer.epochs_begun = self.stream.epochs_begun
        self._opened.close()

    def is_due(self, every: int | None) -> bool:
        return every is not None and self.history.steps % every == 0

    def should_stop(self) -> bool:
        history = self.history
        if self._swad and self._swad.should_stop:
            history.stopped_by = "swad"
        elif self._selection.should_stop:
            history.stopped_by = "patience"
        elif history.epochs >= self._epochs:
            history.stopped_by = "epochs"
        else:
            history.stopped_by = "steps" if history.steps >= self._steps else None
        return history.stopped_by is not None

    def end_epoch(self) -> None:
        self.history.epochs += 1
        if self.history.epochs == 1 and self.stream.steps_per_epoch == math.inf:
            self._check_schedule(self.history.steps)
        if self._trainer.scheduler_interval == "epoch":
            self._trainer.advance_schedule()

    def validate(self) -> None:
        trainer, history = self._trainer, self.history
        if self._val_loader is None:
            return
        trainer.guard.check()
        self.reporter.record()
        result = self._evaluate(self._val_loader)
        history.validations.append(self._figures_of(result))
        history.group_names = result.group_names or history.group_names
        if self._selection.offer(result):
            history.best_step = history.steps
        if self._swad:
            self._swad.observe(result.loss)
        if isinstance(plateau := trainer.scheduler, ReduceLROnPlateau):
            plateau.step(result.loss if plateau.mode == "min" else self._selection.score(result))
        self.reporter.validation(result)

    def save(self) -> None:
        # Weights that give no finite loss must not replace the last that did.
        if self._trainer.checkpoint is not None and not self._trainer.guard.is_diverging:
            self._trainer.guard.check_weights()
            self._file.save()

    def finish(self) -> History:
        """Leave the run's result in the model, and in the checkpoint."""
        history, guard = self.history, self._trainer.guard
        guard.check_run()
        guard.check_weights()
        # Saved first, so that a run that is given more epochs goes on as if it had never ended.
        self._file.save()
        history.epochs += self.stream.is_at_epoch_end
        if not history.validations or history.validations[-1].step != history.steps:
            self.validate()
        self.reporter.record()
        self.reporter.deliver()
        self._trainer.optimizer.zero_grad()
        origin = self._leave_result()
        self._file.store_result()
        self.reporter.conclude(origin)
        return history

    def _leave_result(self) -> str:
        """Returns the words for where the weights came from."""
        trainer, history, origin = self._trainer, self.history, ""
        averager = None if trainer.select_by == "last" else trainer.averager
        selects = trainer.averager is None and trainer.select_by != "last"
        is_needed = selects or history.stopped_by == "patience"
        if is_needed and history.validations and history.best_step is None:
            raise FloatingPointError(
                "every validation gave NaN, so none is the best and the model holds the last "
                "weights; look for NaN in the validation data"
            )
        if averager is not None:
            averager.copy_to()
            self._refresh_batch_norm()
            trainer.guard.check_weights()
            history.weights = "averaged"
            if self._val_loader is not None:
                history.result = self._figures_of(self._evaluate(self._val_loader))
            if self._swad and (window := self._swad.window):
                first = self._step_of(window.first_update, averager.num_updates)
                last = self._step_of(window.last_update, averager.num_updates)
                history.swad_window, origin = (first, last), f" of steps {first} to {last}"
        else:
            history.weights, step = "last", history.steps
            if self._selection.weights is not None and history.best_step is not None:
                self._model.load_state_dict(self._selection.weights)
                history.weights, step = "best", history.best_step
                origin = f", from step {step}"
            history.result = {each.step: each for each in history.validations}.get(step)
        parallel.share_buffers(trainer.models[0])
        return origin

    def _evaluate(self, loader: Iterable[Any]) -> Evaluation:
        trainer = self._trainer
        loss = trainer.val_loss
        if loss is None:
            loss = trainer.objective.validation_loss()
            if loss == "sigmoid" and not self._selection.by_task:
                loss = "vqa"
        try:
            with trainer.autocast():
                return evaluate(
                    trainer.objective.models[0],
                    loader,
                    unpack=trainer.unpack,
                    group_names=self._group_names,
                    loss=loss,
                    ignore_index=trainer.objective.ignore_index,
                )
        except ValueError as error:
            if "loss=" in str(error):
                error.add_note("Trainer takes evaluate's loss= as val_loss=.")
            raise

    def _figures_of(self, result: Evaluation) -> Validation:
        figures = {name: getattr(result, name) for name in FIGURES}
        accuracies = result.group_accuracy.tolist()
        return Validation(self.history.steps, group_accuracy=accuracies, **figures)

    def _check_schedule(self, steps_per_epoch: float) -> None:
        trainer, epochs = self._trainer, self._epochs
        if trainer.scheduler is not None and trainer.scheduler_interval is None:
            if trainer.patience or self._swad:
                epochs = min(epochs, _MOST_LIKELY_EPOCHS)
            steps = min(self._steps, steps_per_epoch * epochs)
            check_counts_steps(trainer.scheduler, steps, steps_per_epoch)

    def _check_imbalance(self) -> None:
        trainer, cpu = self._trainer, torch.device("cpu")
        if imbalance.may_correct_twice(self._sampler, trainer.objective.criterion):
            with ranks.failing_together(), self.stream.preview() as loader:
                batches = (read_batch(batch, trainer.unpack, cpu) for batch in loader)
                imbalance.check_corrected_once(self._sampler, trainer.objective.criterion, batches)

    def _refresh_batch_norm(self) -> None:
        trainer, device = self._trainer, self._trainer.objective.device
        if self._one_pass or trainer.batch_norm_batches == 0:
            return

        def forward(model: nn.Module, batch: Any) -> None:
            with trainer.autocast():
                predict(model, read_batch(batch, trainer.unpack, device).input, device)

        batches = itertools.islice(self.stream.next_epoch_batches(), trainer.batch_norm_batches)
        update_batch_norm(self._model, batches, forward=forward)
        parallel.reshard(self._model)

    def _step_of(self, update: int, num_updates: int) -> int:
        """The step that made the averager's update of this number, counted from 0."""
        history = self.history
        step = update + 1 - (num_updates - history.steps + len(history.skipped_steps))
        for skipped in history.skipped_steps:
            step += skipped <= step
        return step
