"""What a run must keep if it is to resume: its settings and its data."""

import inspect
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robustops.checkpoint.settings import (
    SCHEDULER_SETTINGS,
    Settings,
    described,
    first_difference,
    fixed_tensors,
    found_in,
    options_of,
    undone_by_loading,
)
from robustops.data.fingerprints import differences, fingerprint
from robustops.data.loaders import length_of, sampler_of
from robustops.losses.criterion import Criterion
from robustops.support import ranks
from robustops.training.settings import Learner, RunSettings

_VALLEY = ("n_converge", "n_tolerance", "tolerance_ratio", "restart")
_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_ADVICE = "restore that to resume, or name another file to start afresh"


class Configuration:
    """A part of a checkpoint that restores nothing, and refuses a file made for another run.

    Fixed settings are those that loading would undo, or that the saved progress depends on.
    Adjustable ones apply to the steps that are left. Whatever the run itself is seen to move is
    state, and is compared no more. Only what the file names is compared, so a later release can
    guard more and still read it.
    """

    checkpoint_kind = "Configuration"

    def __init__(
        self,
        options: RunSettings,
        learner: Learner,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None,
    ) -> None:
        self._options, self._learner = options, learner
        self._loaders = {"training": train_loader, "validation": val_loader}
        self._fixed = _shape_of_run(options, learner, train_loader, val_loader)
        self._fixed |= _overwritten(learner)
        self._adjustable = _adjustable(options, learner)
        self._data = {name: fingerprint(loader) for name, loader in self._loaders.items()}
        self._earlier: dict[str, list[Any]] = {}
        self._moved: set[str] = set()
        self._has_saved = False

    def forget_what_moved(self) -> None:
        """Call before saving. A schedule may move a momentum, and a data set may fill a cache."""
        at_first = self._fixed | self._adjustable
        now = _overwritten(self._learner) | _adjustable(self._options, self._learner)
        self._moved |= {name for name, value in now.items() if at_first.get(name, value) != value}
        if not self._has_saved:
            for use, loader in self._loaders.items():
                changed = differences(self._data[use], fingerprint(loader))
                self._moved |= {f"{use} {table}{column}" for table, column in changed}
        self._has_saved = True

    def check_applies(self, is_over: bool) -> None:
        """Call after loading: a run that takes no step would pass off an old result as new."""
        for name, values in self._earlier.items():
            given = self._adjustable.get(name, values[-1])
            if is_over and given not in values and name not in self._moved:
                raise ValueError(
                    f"its run has ended, and had {name} {values[-1]}, not {given}; {_ADVICE}"
                )

    def state_dict(self) -> dict[str, Any]:
        adjustable = {}
        for name, value in self._adjustable.items():
            earlier = self._earlier.get(name, [])
            adjustable[name] = earlier if value in earlier else [*earlier, value]
        fixed = {name: value for name, value in self._fixed.items() if name not in self._moved}
        return fixed | {"adjustable": adjustable, "data": self._data, "moved": sorted(self._moved)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if difference := first_difference(state, {"validation": None} | self._fixed):
            raise ValueError(f"it was saved with {difference}; {_ADVICE}")
        moved = set(state.get("moved", ()))
        for use, saved in state.get("data", {}).items():
            changed = [table + column for table, column in differences(saved, self._data[use])]
            if names := [name for name in changed if f"{use} {name}" not in moved]:
                raise ValueError(
                    f"it was saved with other {use} data, in {', '.join(names)}; name another "
                    "file to start afresh. If these are the same data, give the data set an "
                    "attribute data_version, which is then compared in their place"
                )
        self._earlier, self._moved = state.get("adjustable", {}), moved


def _shape_of_run(
    options: RunSettings,
    learner: Learner,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any] | None,
) -> Settings:
    base = getattr(learner.objective.criterion, "base", None)
    settings = {
        "world_size": ranks.world_size(),
        "accumulation_steps": options.accumulation_steps,
        "batch_size": getattr(train_loader, "batch_size", None),
        "batches_per_epoch": length_of(train_loader),
        "sampler": type(sampler_of(train_loader)).__name__,
        "training set of length": _dataset_length(train_loader),
        "precision": str(options.precision),
        "select_by": "a function" if callable(options.select_by) else options.select_by,
        "base criterion": None if base is None else type(base).__name__,
        "scheduler_interval": options.scheduler_interval or "step",
    }
    if val_loader is not None:  # scores on other data could not be compared with the best
        settings |= {"validation": "on", "validation set of length": _dataset_length(val_loader)}
    if learner.swad is not None:
        settings |= dict(found_in(learner.swad.state_dict(), _VALLEY, "averager."))
    return settings


def _dataset_length(loader: Iterable[Any]) -> int | None:
    return length_of(getattr(loader, "dataset", loader))


def _overwritten(learner: Learner) -> Settings:
    """The settings that sit in state dicts."""
    settings = dict(_optimizer_settings(learner))
    if (scheduler := learner.scheduler) is not None:
        arguments = inspect.signature(type(scheduler)).parameters.keys()
        names = {*SCHEDULER_SETTINGS, *arguments} - {"last_epoch", "optimizer"}
        settings.update(found_in(scheduler.state_dict(), names, "scheduler."))
    for name in ("decay", "warmup"):
        if hasattr(learner.averager, name):
            settings[f"averager.{name}"] = getattr(learner.averager, name)
    for prefix, criterion in _criteria(learner):
        if isinstance(criterion, Criterion):  # its other tensors are state
            own = undone_by_loading(criterion)
        elif isinstance(criterion, nn.Module):
            tensors = fixed_tensors(criterion)
            own = {name: described(tensors[name]) for name in tensors if "." not in name}
        else:
            continue
        settings |= {f"{prefix}.{name}": value for name, value in own.items()}
    return settings


def _optimizer_settings(learner: Learner) -> Iterator[tuple[str, Any]]:
    optimizer = learner.optimizer
    for number, group in enumerate(optimizer.param_groups):
        # Every scheduler but this one keeps the rate that it began with.
        source = optimizer.defaults if isinstance(learner.scheduler, ReduceLROnPlateau) else group
        rate = group.get("max_lr", group.get("initial_lr", source["lr"]))
        yield f"optimizer.{number}.lr", None if rate is None else float(rate)
        options = options_of(group)
        del options["lr"]
        if "max_momentum" in group:  # a cyclic schedule moves the momentum, or the first beta
            options.pop("momentum", None)
            options["betas"] = options.get("betas", [])[1:]
        yield from ((f"optimizer.{number}.{name}", value) for name, value in options.items())


def _adjustable(options: RunSettings, learner: Learner) -> Settings:
    """The settings that change the result, and that loading leaves as they are given."""
    names = ("max_grad_norm", "val_every", "val_loss", "batch_norm_batches")
    settings = {name: getattr(options, name) for name in names}
    settings["the function select_by"] = options.select_by
    settings["scheduler.lr_lambdas"] = getattr(learner.scheduler, "lr_lambdas", None)
    for prefix, criterion in _criteria(learner):
        settings[prefix] = criterion
        if isinstance(criterion, Criterion):
            own = criterion.settings()
        else:
            own = _public_values(criterion) if isinstance(criterion, nn.Module) else {}
        settings |= {f"{prefix}.{name}": value for name, value in own.items()}
    model = learner.model
    settings["frozen parameters"] = sum(not each.requires_grad for each in model.parameters())
    layers = [layer for layer in model.modules() if next(layer.children(), None) is None]
    settings["layers"] = [type(layer).__name__.removeprefix("FSDP") for layer in layers]
    settings["dropout"] = [layer.p for layer in layers if isinstance(layer, _DROPOUT)]
    return {name: described(value) for name, value in settings.items()}


def _criteria(learner: Learner) -> Iterator[tuple[str, Any]]:
    criterion = learner.objective.criterion
    yield "criterion", criterion
    if (base := getattr(criterion, "base", None)) is not None:
        yield "criterion.base", base
    owner = criterion if base is None else base
    if isinstance(owner, Criterion) and callable(owner.loss):
        yield "criterion.loss", owner.loss


def _public_values(module: nn.Module) -> Settings:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Real | str | None) and name[0] != "_" and name != "training"
    }
