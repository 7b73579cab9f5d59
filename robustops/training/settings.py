"""What a run is given: its options, and the parts that learn. Both are fixed when it begins."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from robustops.averaging import SWAD, Averager
from robustops.data.batches import Unpack
from robustops.data.groups import Names
from robustops.evaluation.scoring import RowLoss
from robustops.support import parallel
from robustops.training.objective import Objective
from robustops.training.reporting import Log
from robustops.training.selection import SelectBy


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The options of `Trainer`, which describes them, checked one against another."""

    scheduler_interval: Literal["step", "epoch"] | None
    unpack: Unpack | None
    precision: torch.dtype
    accumulation_steps: int
    max_grad_norm: float | None
    skip_non_finite: bool | None
    val_every: int | None
    val_loss: RowLoss | None
    select_by: SelectBy
    patience: int | None
    group_names: Names | None
    batch_norm_batches: int
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None
    log: Log | None
    log_every: int
    progress: bool

    def __post_init__(self) -> None:
        for name in ("accumulation_steps", "log_every"):
            check_count(name, getattr(self, name))
        for name in ("val_every", "patience", "checkpoint_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("batch_norm_batches", self.batch_norm_batches, least=0)
        if self.precision not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                "precision must be torch.float32, torch.bfloat16 or torch.float16, "
                f"got {self.precision!r}"
            )
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, got {self.max_grad_norm}")
        if self.scheduler_interval not in (None, "step", "epoch"):
            raise ValueError(
                f'scheduler_interval must be "step" or "epoch", got {self.scheduler_interval!r}'
            )
        if self.skip_non_finite is False and self.precision == torch.float16:
            raise ValueError(
                "float16 needs skip_non_finite, since its loss scale overflows by design"
            )


@dataclass(frozen=True, kw_only=True)
class Learner:
    """The parts that a step moves, and the calls that drive them.

    Attributes:
        models: the model and then the biased models, under DDP where they need it.
        step, backward, autocast: the methods of `Trainer`, or those of a user's subclass.
    """

    models: Sequence[nn.Module]
    objective: Objective
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler | None
    scaler: torch.GradScaler
    averager: Averager | None
    step: Callable[[list[Any]], Tensor | None]
    backward: Callable[[list[Any]], Tensor]
    autocast: Callable[[], AbstractContextManager[object]]

    @property
    def model(self) -> nn.Module:
        """The model without its wrappers."""
        return parallel.unwrap(self.models[0])

    @property
    def swad(self) -> SWAD | None:
        return self.averager if isinstance(self.averager, SWAD) else None


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
