"""The file that a run saves to and resumes from."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from robustops.checkpoint.file import claimed, located, read
from robustops.checkpoint.parts import replace_part, restore_parts, write_parts
from robustops.data.stream import StepStream
from robustops.support import parallel, ranks
from robustops.training.configuration import Configuration
from robustops.training.history import History
from robustops.training.reporting import Reporter
from robustops.training.selection import Selection
from robustops.training.settings import Learner, RunSettings


class LastWeights:
    """The weights to resume from, once a checkpoint's model is the run's result; else None."""

    checkpoint_kind = "LastWeights"

    def __init__(self, model: nn.Module) -> None:
        self._model, self.are_in_file = model, False

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self.are_in_file = state is not None
        if state is not None:
            self._model.load_state_dict(state)


class RunFile:
    """A run's checkpoint. Each method does nothing if the run has none."""

    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None,
        *,
        stream: StepStream,
        selection: Selection,
        history: History,
        reporter: Reporter,
    ) -> None:
        self._learner, self._model = learner, learner.model
        self._stream, self._selection = stream, selection
        self._history, self._reporter = history, reporter
        self._path = None if settings.checkpoint is None else located(settings.checkpoint)
        if self._path is not None:
            self._configuration = Configuration(settings, learner, train_loader, val_loader)
        self._last_weights = LastWeights(self._model)
        self._saved_at: tuple[int, int] | None = None

    def held(self) -> AbstractContextManager[None]:
        """Claims the file for this run, so that an unwritable folder is also refused at once."""
        return nullcontext() if self._path is None else claimed(self._path)

    def resume(self, is_over: Callable[[], bool]) -> bool:
        """Restore the run if the file exists, and say whether it does."""
        if self._path is None or not any(ranks.from_all_ranks(self._path.exists())):
            return False
        self._restore(self._path, is_over)
        is_replicated = any(map(parallel.is_replicated, self._learner.models))
        if ranks.world_size() > 2 and is_replicated and not is_over():
            # DDP regroups its buckets after one backward pass, which changes the order of a sum
            # over three or more ranks. The run that saved had taken that pass.
            self._learner.optimizer.state.clear()  # or it would be held twice
            self._learner.backward(list(itertools.islice(self._stream.next_epoch_batches(), 1)))
            self._learner.optimizer.zero_grad()
            self._restore(self._path, is_over)
        self._saved_at = (self._history.steps, self._history.epochs)
        return True

    def save(self) -> None:
        now = (self._history.steps, self._history.epochs)
        if self._path is not None and now != self._saved_at:
            self._reporter.deliver()
            with ranks.failing_together():
                self._configuration.forget_what_moved()
            write_parts(self._path, self._parts())
            self._saved_at, self._last_weights.are_in_file = now, False

    def store_result(self) -> None:
        """Make the model, which now holds the run's result, the file's model."""
        is_new = self._history.weights != "last" and not self._last_weights.are_in_file
        if self._path is not None and is_new:
            replace_part(self._path, "model", self._model, keep_as="last_weights")

    def _restore(self, path: Path, is_over: Callable[[], bool]) -> None:
        with ranks.failing_together():
            content = read(path)
        restore_parts(
            path, content, self._parts(), check=lambda: self._configuration.check_applies(is_over())
        )

    def _parts(self) -> dict[str, Any]:
        """What a checkpoint holds. A part that is absent is None, and must be so on resuming.

        These keys, and the parts' kinds and states, are the format in docs/checkpoints.md.
        """
        learner = self._learner
        criterion = learner.objective.criterion
        return {
            "configuration": self._configuration,
            "model": self._model,
            "last_weights": self._last_weights,  # after the model, which it overwrites
            "biased_models": nn.ModuleList(map(parallel.unwrap, learner.models[1:])),
            "optimizer": learner.optimizer,
            "scheduler": learner.scheduler,
            "scaler": learner.scaler,
            "criterion": criterion if isinstance(criterion, nn.Module) else None,
            "averager": learner.averager,
            "data": self._stream,
            "selection": self._selection,
            "history": self._history,
            "reporter": self._reporter,
        }
