"""Refuses settings that would fail late in a run, or do nothing without saying so."""

from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robustops.averaging import SWAD
from robustops.support import ranks
from robustops.support.parallel import is_trainable

if TYPE_CHECKING:
    from robustops.training.trainer import Trainer


def check_settings(trainer: "Trainer") -> None:
    for name in ("accumulation_steps", "log_every"):
        _check_count(name, getattr(trainer, name))
    for name in ("val_every", "patience", "checkpoint_every"):
        if getattr(trainer, name) is not None:
            _check_count(name, getattr(trainer, name))
    _check_count("batch_norm_batches", trainer.batch_norm_batches, least=0)
    if trainer.precision not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(
            "precision must be torch.float32, torch.bfloat16 or torch.float16, "
            f"got {trainer.precision!r}"
        )
    if trainer.max_grad_norm is not None and not trainer.max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be positive, got {trainer.max_grad_norm}")
    if trainer.scheduler_interval not in (None, "step", "epoch"):
        raise ValueError(
            f'scheduler_interval must be "step" or "epoch", got {trainer.scheduler_interval!r}'
        )
    if trainer.skip_non_finite is False and trainer.precision == torch.float16:
        raise ValueError("float16 needs skip_non_finite, since its loss scale overflows by design")
    averager = trainer.averager
    if averager and set(averager.model.parameters()).isdisjoint(trainer.model.parameters()):
        raise ValueError("the averager was built on another model than the one to be trained")
    if trainer.checkpoint_every is not None and trainer.checkpoint is None:
        raise ValueError("checkpoint_every needs checkpoint=, the file to save to")


def check_optimizer(trainer: "Trainer") -> None:
    optimized = {p for group in trainer.optimizer.param_groups for p in group["params"]}
    for number, model in enumerate(trainer.models):
        if optimized.isdisjoint(model.parameters()) and (number == 0 or is_trainable(model)):
            raise ValueError(
                f"the optimizer holds no parameter of biased model {number - 1}; "
                "add them to it, or freeze that model with requires_grad_(False)"
                if number
                else "the optimizer holds no parameter of the model; "
                "with FSDP, build it after fully_shard"
            )
    scheduled = getattr(trainer.scheduler, "optimizer", trainer.optimizer)
    if set(map(id, scheduled.param_groups)).isdisjoint(map(id, trainer.optimizer.param_groups)):
        raise ValueError("the scheduler was built on another optimizer than the one that trains")
    strays = optimized.difference(*(model.parameters() for model in trainer.models))
    if ranks.world_size() > 1 and any(parameter.requires_grad for parameter in strays):
        raise ValueError(
            "the optimizer holds parameters outside the models, which each rank would train "
            "apart; make them, or the criterion that owns them, part of the model"
        )


def check_run(
    trainer: "Trainer", train_loader: Any, val_loader: Any, epochs: int | None, steps: int | None
) -> None:
    _check_ranks_agree(
        trainer,
        {
            "epochs": epochs,
            "steps": steps,
            "a val_loader": val_loader is not None,
            "a checkpoint": trainer.checkpoint is not None,
            "an averager": trainer.averager is not None,
            "skip_non_finite": trainer.skip_non_finite,
        },
    )
    if epochs is None and steps is None:
        raise ValueError("fit needs epochs=, steps= or both")
    for name, count in (("epochs", epochs), ("steps", steps)):
        if count is not None:
            _check_count(name, count)
    if isinstance(train_loader, Iterator) and (epochs or 1) > 1:
        raise TypeError("train_loader can be read only once; several epochs need a DataLoader")
    if isinstance(val_loader, Iterator):
        raise TypeError("val_loader can be read only once; pass a DataLoader or a list of batches")
    names, num_groups = trainer.group_names, trainer.objective.num_groups or 0
    if names is not None and len(names) < num_groups:
        raise ValueError(f"group_names has {len(names)} names for {num_groups} groups")
    needs_validation = {
        "SWAD": isinstance(trainer.averager, SWAD),
        "ReduceLROnPlateau": isinstance(trainer.scheduler, ReduceLROnPlateau),
        "patience": trainer.patience is not None,
        "select_by": trainer.select_by not in (None, "last"),
    }
    for name, needed in needs_validation.items():
        if needed and val_loader is None:
            raise ValueError(f"{name} needs a val_loader")


def _check_ranks_agree(trainer: "Trainer", settings: dict[str, Any]) -> None:
    """Each of these decides when a collective runs, so a rank that differs would hang the rest."""
    counts = ("accumulation_steps", "val_every", "patience", "checkpoint_every", "log_every")
    everyone = ranks.from_all_ranks(settings | {name: getattr(trainer, name) for name in counts})
    for name in everyone[0]:
        values = [each[name] for each in everyone]
        if values.count(values[0]) < len(values):
            raise ValueError(f"all ranks must agree on {name}, but they have {values}")


def _check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
