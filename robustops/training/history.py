"""The record of a training run, as plain data."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

import torch
from torch import Tensor

from robustops.evaluation.results import Evaluation

FIGURES = ("loss", "accuracy", "balanced_accuracy", "worst_group_accuracy", "worst_group_loss")
_MAX_POINTS = 512
_MAX_NUMBERS = 1 << 20


@dataclass
class Curve:
    """Values over steps. A long curve thins itself evenly, and always ends at the latest step."""

    steps: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    _offered: int = field(default=0, repr=False)
    _stride: int = field(default=1, repr=False)

    def append(self, step: int, value: float | list[float]) -> None:
        if (self._offered - 1) % self._stride:
            # The last point was off the stride, and kept only for being the latest.
            del self.steps[-1], self.values[-1]
        width = len(value) if isinstance(value, list) else 1
        if len(self.steps) >= min(_MAX_POINTS, max(8, _MAX_NUMBERS // width)):
            del self.steps[1::2], self.values[1::2]
            self._stride *= 2
        self.steps.append(step)
        self.values.append(value)
        self._offered += 1


@dataclass
class Validation:
    """The figures of some weights on the validation data, after `step` steps.

    A figure that does not exist, such as an empty group's accuracy, is NaN.
    """

    step: int
    loss: float
    accuracy: float
    balanced_accuracy: float
    worst_group_accuracy: float
    group_accuracy: list[float]
    worst_group_loss: float = math.nan

    @classmethod
    def of(cls, result: Evaluation, step: int) -> Self:
        figures = {name: getattr(result, name) for name in FIGURES}
        return cls(step, group_accuracy=result.group_accuracy.tolist(), **figures)


class _Packer:
    """Stores rows of numbers as one tensor, since pickling them one by one soon outlasts an epoch.

    Each row is converted once, however often it is saved.
    """

    def __init__(self) -> None:
        self._rows: dict[int, tuple[list[float], Tensor]] = {}

    def pack(self, rows: list[list[float]]) -> dict[str, Any]:
        # Holding a row keeps its id from being given to another.
        self._rows = {id(row): self._rows.get(id(row)) or (row, _tensor(row)) for row in rows}
        numbers = torch.cat([_tensor([]), *(self._rows[id(row)][1] for row in rows)])
        return {"numbers": numbers, "lengths": list(map(len, rows))}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packer, ()


def _tensor(row: list[float]) -> Tensor:
    return torch.tensor(row, dtype=torch.float64, device="cpu")


def _unpacked(rows: Any) -> list[list[float]]:
    if isinstance(rows, list):  # as 0.2 stored them
        return rows
    return [row.tolist() for row in rows["numbers"].split(rows["lengths"])]


@dataclass
class History:
    """What `Trainer.fit` returns.

    Attributes:
        steps, epochs: how many were completed.
        skipped_steps: the steps, counting from 1, that were not finite and moved nothing.
        train_loss: at each logged step, the criterion's mean since the one before.
        group_weights: at each logged step, a group criterion's q as a list.
        validations: one for each validation of the weights in training, in order.
        result: the validation figures of the weights that were left in the model.
        group_names: one for each entry of `group_accuracy` and of q.
        best_step: the step of the best validation.
        swad_window: the first and the last step in SWAD's average, counting from 1.
        weights: which were left in the model.
        stopped_by: what ended the run.

    >>> history = History(steps=8, epochs=2)
    >>> (restored := History()).load_state_dict(history.state_dict())
    >>> restored == history
    True
    """

    checkpoint_kind = "History"

    steps: int = 0
    epochs: int = 0
    skipped_steps: list[int] = field(default_factory=list, repr=False)
    train_loss: Curve = field(default_factory=Curve, repr=False)
    group_weights: Curve = field(default_factory=Curve, repr=False)
    validations: list[Validation] = field(default_factory=list, repr=False)
    group_names: list[str] = field(default_factory=list, repr=False)
    best_step: int | None = None
    swad_window: tuple[int, int] | None = None
    weights: Literal["averaged", "best", "last"] = "last"
    stopped_by: Literal["epochs", "steps", "patience", "swad"] | None = None
    result: Validation | None = field(default=None, repr=False)

    def state_dict(self) -> dict[str, Any]:
        """The history as tensors and plain values, which is how a checkpoint holds it."""
        accuracies, weights = vars(self).setdefault("_packers", (_Packer(), _Packer()))
        curve = self.group_weights
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "train_loss": vars(self.train_loss),
            "group_weights": vars(curve) | {"values": weights.pack(curve.values)},
            "validations": [vars(each) | {"group_accuracy": None} for each in self.validations],
            "group_accuracy": accuracies.pack([each.group_accuracy for each in self.validations]),
            "result": self.result and vars(self.result),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a `state_dict()` of this release or an earlier one."""
        state, curve = dict(state), state["group_weights"]
        validations = [Validation(**each) for each in state["validations"]]
        if "group_accuracy" in state:
            for each, row in zip(validations, _unpacked(state.pop("group_accuracy")), strict=True):
                each.group_accuracy = row
        vars(self).update(
            state,
            train_loss=Curve(**state["train_loss"]),
            group_weights=Curve(**curve | {"values": _unpacked(curve["values"])}),
            validations=validations,
            result=state.get("result") and Validation(**state["result"]),
        )
