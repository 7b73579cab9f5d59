"""One call of `Trainer.fit`: what happens between the steps, and after the last."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robustops.averaging import SWAD, update_batch_norm
from robustops.training import parallel
from robustops.training.batches import predict, read_batch
from robustops.training.checks import check_run
from robustops.training.evaluation import evaluate
from robustops.training.groups import as_names
from robustops.training.history import FIGURES, History, Validation
from robustops.training.reporting import Reporter
from robustops.training.resuming import RunFile
from robustops.training.selection import Selection
from robustops.training.stream import StepStream

if TYPE_CHECKING:
    from robustops.training.trainer import Trainer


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
        self._model = parallel.unwrap(trainer.models[0])
        self._one_pass = isinstance(train_loader, Iterator)
        self._epochs, self._steps = (1 if self._one_pass else epochs) or math.inf, steps or math.inf
        names = trainer.group_names
        if names is None and trainer.objective.num_groups is not None:
            names = range(trainer.objective.num_groups)
        self._group_names = None if names is None else as_names(names)
        self.history = History(group_names=self._group_names or [])
        self.stream = StepStream(
            train_loader,
            trainer.accumulation_steps,
            epoch=trainer.epochs_begun,
            resumable=trainer.checkpoint is not None,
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
        for model in trainer.models:
            model.train(parallel.is_trainable(model))
        if isinstance(trainer.objective.criterion, nn.Module):
            trainer.objective.criterion.train()
        with ExitStack() as stack:
            stack.enter_context(self._file.held())
            resumed = self._file.resume(self.should_stop)
            if self._swad and self._swad.should_stop and not resumed:
                raise ValueError(
                    "this SWAD has already ended a run; build a new one to train further"
                )
            total = min(self._steps, self.stream.steps_per_epoch * self._epochs)
            self.reporter.open(None if total == math.inf else int(total), trainer.progress)
            stack.callback(self.reporter.close)
            if resumed:
                step = self.history.steps
                self.reporter.say(f"Resumed from {trainer.checkpoint} at step {step}.")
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

    def validate(self) -> None:
        trainer, history = self._trainer, self.history
        if self._val_loader is None:
            return
        self.reporter.record()
        with trainer.autocast():
            result = evaluate(
                trainer.objective.models[0],
                self._val_loader,
                unpack=trainer.unpack,
                group_names=self._group_names,
                loss=trainer.val_loss or trainer.objective.validation_loss(),
                ignore_index=trainer.objective.ignore_index,
            )
        figures = {name: getattr(result, name) for name in FIGURES}
        accuracies = result.group_accuracy.tolist()
        history.validations.append(Validation(history.steps, group_accuracy=accuracies, **figures))
        history.group_names = result.group_names or history.group_names
        if self._selection.offer(result):
            history.best_step = history.steps
        if self._swad:
            self._swad.observe(result.loss)
        if isinstance(plateau := trainer.scheduler, ReduceLROnPlateau):
            plateau.step(result.loss if plateau.mode == "min" else self._selection.score(result))
        self.reporter.validation(result)

    def save(self) -> None:
        self._file.save()

    def finish(self) -> History:
        """Leave the run's result in the model, and in the checkpoint."""
        history, averager = self.history, self._trainer.averager
        # Saved first, so that a run that is given more epochs goes on as if it had never ended.
        self.save()
        history.epochs += self.stream.is_at_epoch_end
        if not history.validations or history.validations[-1].step != history.steps:
            self.validate()
        self.reporter.record()
        self.reporter.deliver()
        self._trainer.optimizer.zero_grad()
        if averager is not None and self._trainer.select_by != "last":
            averager.copy_to()
            self._refresh_batch_norm()
            history.weights, origin = "averaged", ""
            if self._swad and (window := self._swad.window):
                first = self._step_of(window.first_update, averager.num_updates)
                last = self._step_of(window.last_update, averager.num_updates)
                history.swad_window, origin = (first, last), f" of steps {first} to {last}"
        elif self._selection.weights is not None:
            self._model.load_state_dict(self._selection.weights)
            history.weights, origin = "best", f", from step {history.best_step}"
        else:
            history.weights, origin = "last", ""
        parallel.share_buffers(self._trainer.models[0])
        self._file.store_result()
        self.reporter.say(f"The model holds the {history.weights} weights{origin}.")
        return history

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
