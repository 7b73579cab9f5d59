"""Puts the models in training mode, but for the parts that the user holds in eval mode."""

from collections.abc import Sequence

from torch import nn

from robustops.support import parallel
from robustops.support.modes import modes_of, set_modes


class TrainingModes:
    """Remembers the modes of the last run, since `model.eval()` between two runs erases them."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        self._last: dict[nn.Module, bool] = {}

    def enter(self) -> None:
        for model in self._models:
            inner = parallel.unwrap(model)
            modes = modes_of(inner)
            if not parallel.is_trainable(model):
                model.eval()
            elif not any(is_training for _, is_training in modes):
                model.train()
                set_modes([(each, self._last.get(each, each.training)) for each, _ in modes])
            else:
                set_modes([(inner, True), *modes[1:]])
            self._last.update(modes_of(inner))


def held_in_eval(model: nn.Module) -> list[str]:
    """The names of the outermost submodules that are in eval mode."""
    names: list[str] = []
    for name, module in model.named_modules():
        if name and not module.training and not any(name.startswith(f"{each}.") for each in names):
            names.append(name)
    return names
