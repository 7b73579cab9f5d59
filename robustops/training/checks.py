"""Refuses parts and limits that would fail late in a run, or do nothing without saying so."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from robustops.averaging import Averager
from robustops.support import ranks
from robustops.support.parallel import is_trainable
from robustops.training.settings import Learner, RunSettings, check_count

_ALIKE_ON_ALL_RANKS = (
    *("skip_non_finite", "accumulation_steps", "val_every"),
    *("patience", "checkpoint_every", "log_every"),
)


def check_parts(
    models: Sequence[nn.Module],
    optimizer: Optimizer,
    scheduler: LRScheduler | None,
    averager: Averager | None,
) -> None:
    """Raise unless each was built on the others."""
    if averager and set(averager.model.parameters()).isdisjoint(models[0].parameters()):
        raise ValueError("the averager was built on another model than the one to be trained")
    optimized = {p for group in optimizer.param_groups for p in group["params"]}
    for number, model in enumerate(models):
        if optimized.isdisjoint(model.parameters()) and (number == 0 or is_trainable(model)):
            raise ValueError(
                f"the optimizer holds no parameter of biased model {number - 1}; "
                "add them to it, or freeze that model with requires_grad_(False)"
                if number
                else "the optimizer holds no parameter of the model; "
                "with FSDP, build it after fully_shard"
            )
    scheduled = getattr(scheduler, "optimizer", optimizer)
    if set(map(id, scheduled.param_groups)).isdisjoint(map(id, optimizer.param_groups)):
        raise ValueError("the scheduler was built on another optimizer than the one that trains")
    strays = optimized.difference(*(model.parameters() for model in models))
    if ranks.world_size() > 1 and any(parameter.requires_grad for parameter in strays):
        raise ValueError(
            "the optimizer holds parameters outside the models, which each rank would train "
            "apart; make them, or the criterion that owns them, part of the model"
        )


def check_run(
    settings: RunSettings,
    learner: Learner,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any] | None,
    epochs: int | None,
    steps: int | None,
) -> None:
    _check_ranks_agree(
        {
            "epochs": epochs,
            "steps": steps,
            "a val_loader": val_loader is not None,
            "a checkpoint": settings.checkpoint is not None,
            "an averager": learner.averager is not None,
            **{name: getattr(settings, name) for name in _ALIKE_ON_ALL_RANKS},
        }
    )
    if epochs is None and steps is None:
        raise ValueError("fit needs epochs=, steps= or both")
    for name, count in (("epochs", epochs), ("steps", steps)):
        if count is not None:
            check_count(name, count)
    if isinstance(train_loader, Iterator) and (epochs or 1) > 1:
        raise TypeError("train_loader can be read only once; several epochs need a DataLoader")
    if isinstance(val_loader, Iterator):
        raise TypeError("val_loader can be read only once; pass a DataLoader or a list of batches")
    names, num_groups = settings.group_names, learner.objective.num_groups or 0
    if names is not None and len(names) < num_groups:
        raise ValueError(f"group_names has {len(names)} names for {num_groups} groups")
    needs_validation = {
        "SWAD": learner.swad is not None,
        "ReduceLROnPlateau": isinstance(learner.scheduler, ReduceLROnPlateau),
        "patience": settings.patience is not None,
        "select_by": settings.select_by not in (None, "last"),
    }
    for name, needed in needs_validation.items():
        if needed and val_loader is None:
            raise ValueError(f"{name} needs a val_loader")


def _check_ranks_agree(own: dict[str, object]) -> None:
    """Each of these decides when a collective runs, so a rank that differs would hang the rest."""
    everyone = ranks.from_all_ranks(own)
    for name in own:
        values = [each[name] for each in everyone]
        if values.count(values[0]) < len(values):
            raise ValueError(f"all ranks must agree on {name}, but they have {values}")
