"""One call of `Trainer.fit`: what happens between the steps, and after the last."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robustops.averaging import SWAD, update_batch_norm
from robustops.training import parallel, ranks
from robustops.training.batches import predict, read_batch
from robustops.training.checkpoint import load_checkpoint, replace_part, save_checkpoint
from robustops.training.checks import check_run
from robustops.training.configuration import Configuration
from robustops.training.evaluation import evaluate
from robustops.training.groups import as_names
from robustops.training.history import FIGURES, History, Validation
from robustops.training.reporting import Reporter
from robustops.training.selection import Selection
from robustops.training.stream import StepStream

if TYPE_CHECKING:
    from robustops.training.trainer import Trainer


class LastWeights:
    """The weights to resume from, once a checkpoint's model is the run's result; else None."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.are_in_file = model, False

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.are_in_file = state is not None
        if state is not None:
            self._model.load_state_dict(state)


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
        if trainer.checkpoint is not None:
            self._configuration = Configuration(trainer, train_loader, val_loader)
        self._last_weights = LastWeights(self._model)
        self._saved_at: tuple[int, int] | None = None

    def __enter__(self) -> Self:
        trainer = self._trainer
        for model in trainer.models:
            model.train(parallel.is_trainable(model))
        if isinstance(trainer.objective.criterion, nn.Module):
            trainer.objective.criterion.train()
        self._resume()
        if self._swad and self._swad.should_stop and not self._saved_at:
            raise ValueError("this SWAD has already ended a run; build a new one to train further")
        total = min(self._steps, self.stream.steps_per_epoch * self._epochs)
        self.reporter.open(None if total == math.inf else int(total), trainer.progress)
        if self._saved_at:
            self.reporter.say(f"Resumed from {trainer.checkpoint} at step {self.history.steps}.")
        return self

    def __exit__(self, *error: object) -> None:
        self._trainer.epochs_begun = self.stream.epochs_begun
        self.reporter.close()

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
        now = (self.history.steps, self.history.epochs)
        if self._trainer.checkpoint is not None and now != self._saved_at:
            self.reporter.deliver()
            save_checkpoint(self._trainer.checkpoint, **self._parts())
            self._saved_at, self._last_weights.are_in_file = now, False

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
        path = self._trainer.checkpoint
        if path is not None and history.weights != "last" and not self._last_weights.are_in_file:
            replace_part(path, "model", self._model, keep_as="last_weights")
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

    def _resume(self) -> None:
        trainer = self._trainer
        if trainer.checkpoint is None:
            return
        path = Path(trainer.checkpoint)
        with ranks.failing_together():
            (folder := path.resolve().parent).mkdir(parents=True, exist_ok=True)
            if ranks.rank() == 0 and not path.exists():  # fail now, not an epoch from now
                tempfile.TemporaryFile(dir=folder).close()
        if not any(ranks.from_all_ranks(path.exists())):
            return
        load_checkpoint(path, **self._parts())
        if ranks.world_size() > 2 and not self.should_stop():
            # DDP regroups its buckets after one backward pass, which changes the order of a sum
            # over three or more ranks. The run that saved had taken that pass.
            trainer.backward(list(itertools.islice(self.stream.next_epoch_batches(), 1)))
            load_checkpoint(path, **self._parts())
        self._saved_at = (self.history.steps, self.history.epochs)

    def _parts(self) -> dict[str, Any]:
        """What a checkpoint holds. A part that is absent is None, and must be so on resuming.

        These keys, and the parts' class names and states, are the format in docs/training.md.
        """
        trainer = self._trainer
        criterion = trainer.objective.criterion
        return {
            "configuration": self._configuration,
            "model": self._model,
            "last_weights": self._last_weights,  # after the model, which it overwrites
            "biased_models": nn.ModuleList(map(parallel.unwrap, trainer.models[1:])),
            "optimizer": trainer.optimizer,
            "scheduler": trainer.scheduler,
            "scaler": trainer.scaler,
            "criterion": criterion if isinstance(criterion, nn.Module) else None,
            "averager": trainer.averager,
            "data": self.stream,
            "selection": self._selection,
            "history": self.history,
            "reporter": self.reporter,
        }
