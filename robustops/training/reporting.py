"""Feeds the history, the progress bar and the user's logger without waiting for the device."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from robustops.evaluation.results import Evaluation
from robustops.support import ranks
from robustops.support.dtypes import total_type
from robustops.training.history import FIGURES, History
from robustops.training.objective import Objective

type Log = Callable[[dict[str, float], int], object]


class Reporter:
    """Sums the loss on the device. A logged figure is read once its copy to the host is done."""

    checkpoint_kind = "Reporter"

    def __init__(
        self,
        history: History,
        optimizer: torch.optim.Optimizer,
        objective: Objective,
        log: Log | None,
    ) -> None:
        self._history, self._optimizer, self._weighting = history, optimizer, objective.weighting
        self._log = log if ranks.rank() == 0 else None
        self._loss = torch.zeros(1, dtype=total_type(objective.device), device=objective.device)
        self._count = 0
        self._in_flight: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()
        self._shown: dict[str, str] = {}

    @contextmanager
    def opened(self, total: int | None, progress: bool) -> Iterator[None]:
        from tqdm.auto import tqdm

        hidden = not progress or ranks.rank() != 0
        with tqdm(
            total=total, initial=self._history.steps, unit="step", mininterval=0.5, disable=hidden
        ) as self._bar:
            yield

    def add(self, loss: Tensor | None) -> None:
        """Take a step's loss, or None if it was skipped."""
        if loss is not None:
            self._loss += loss
            self._count += 1
        self._bar.update()

    def record(self) -> None:
        """Log the steps since the last call."""
        if self._count == 0:
            return
        loss = self._loss / (self._count * ranks.world_size())
        if ranks.world_size() > 1:
            dist.all_reduce(loss)
        rate = self._optimizer.param_groups[0]["lr"]
        parts = [
            loss,
            rate.to(loss, non_blocking=True)
            if isinstance(rate, Tensor)
            else loss.new_full((), rate),
        ]
        if self._weighting is not None:
            parts.append(self._weighting.group_weights.to(loss))
        figures = torch.hstack(parts).to("cpu", non_blocking=loss.is_cuda)
        copied = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        self._in_flight.append((self._history.steps, figures, copied))
        self._loss.zero_()
        self._count = 0
        self.deliver(wait=False)

    def deliver(self, wait: bool = True) -> None:
        while self._in_flight:
            step, figures, copied = self._in_flight[0]
            if copied is not None and not copied.query():
                if not wait:
                    return
                copied.synchronize()
            self._in_flight.popleft()
            loss, rate, *weights = figures.tolist()
            self._history.train_loss.append(step, loss)
            if weights:
                self._history.group_weights.append(step, weights)
            self._show(loss=f"{loss:.4g}")
            if self._log is not None:
                by_group = self._by_group("group_weight", weights)
                self._log({"train/loss": loss, "train/learning_rate": rate, **by_group}, step)

    def validation(self, result: Evaluation) -> None:
        self.deliver()
        figures = {f"val/{name}": getattr(result, name) for name in FIGURES}
        figures |= self._by_group("val_accuracy", result.group_accuracy.tolist())
        figures = {name: value for name, value in figures.items() if value == value}
        for name in ("accuracy", "worst_group_accuracy"):
            if f"val/{name}" in figures:
                self._show(**{name: f"{getattr(result, name):.1%}"})
        if self._log is not None:
            self._log({"val/loss": result.loss, **figures}, self._history.steps)

    def conclude(self) -> None:
        """Say which weights the model holds, and how they did on validation."""
        history, shown = self._history, []
        for name in FIGURES if history.result else ():
            if not math.isnan(value := getattr(history.result, name)) or name == "loss":
                style = ".1%" if name.endswith("accuracy") else ".4g"
                shown.append(f"{name.replace('_', ' ')} {value:{style}}")
        origin = f", from step {history.best_step}" if history.weights == "best" else ""
        if history.weights == "averaged" and (window := history.swad_window):
            origin = f" of steps {window[0]} to {window[1]}"
        line = f"The model holds the {history.weights} weights{origin}."
        line += f" On validation: {', '.join(shown)}." if shown else ""
        line += f" Steps skipped: {len(history.skipped_steps)}." if history.skipped_steps else ""
        self.say(line)

    def say(self, message: str) -> None:
        if not self._bar.disable:
            self._bar.write(message, file=sys.stderr)

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self._loss, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss.copy_(state["loss"])
        self._count = state["count"]

    def _show(self, **figures: str) -> None:
        self._shown |= figures
        self._bar.set_postfix_str(", ".join(map("=".join, self._shown.items())), refresh=False)

    def _by_group(self, prefix: str, values: list[float]) -> dict[str, float]:
        names = self._history.group_names
        return {f"{prefix}/{name}": value for name, value in zip(names, values, strict=False)}
