"""The uniform (SWA) and exponential (EMA) running averages."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from robustops.averaging.averager import Averager
from robustops.averaging.mean import Mean


class WeightAverage(Averager):
    """A running average of a model's trained parameters and running statistics, in one copy.

    The first `update()` copies the weights w. Update n then sets `a += (w - a) / n`, the uniform
    mean of stochastic weight averaging (Izmailov et al., UAI 2018, arXiv 1803.05407), or with a
    decay `a = decay * a + (1 - decay) * w`.

    Args:
        model: The model to follow. It may be compiled, wrapped in DDP or sharded with FSDP2.
        decay: From 0 to 1 for an exponential average, or None for the uniform mean. The
            attribute of this name may be changed between updates.
        warmup: The update after n earlier ones uses `min(decay, (1 + n) / (10 + n))`, so that a
            short run does not end near its first weights. False gives torch's and timm's rule.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(1, 1)
        >>> average = WeightAverage(model)
        >>> for value in (1.0, 2.0, 6.0):
        ...     _ = torch.nn.init.constant_(model.weight, value)
        ...     average.update()
        >>> with average.applied():
        ...     model.weight.item()
        3.0
    """

    _KIND = "WeightAverage"
    _most_means = 1

    def __init__(
        self, model: nn.Module, decay: float | None = None, *, warmup: bool = True
    ) -> None:
        super().__init__(model)
        self.decay = decay
        self.warmup = warmup

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"warmup": False, **state})

    @property
    def decay(self) -> float | None:
        """From 0 to 1, or None for the uniform mean."""
        return self._decay

    @decay.setter
    def decay(self, decay: float | None) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, or None, got {decay}")
        self._decay = None if decay is None else float(decay)

    def _weight(self) -> float:
        earlier = self._open.updates
        if self._decay is None or earlier == 0:
            return 1 / (earlier + 1)
        return max(1 - self._decay, 9 / (10 + earlier)) if self.warmup else 1 - self._decay

    def _result(self) -> list[Mean]:
        return [self._open]

    def _get_progress(self) -> dict[str, Any]:
        # Under one key, since torch.distributed.checkpoint refuses a file that lacks any.
        return {"decay": (self._decay, bool(self.warmup))}

    def _set_progress(self, state: Mapping[str, Any], means: list[Mean]) -> None:
        if [mean.updates for mean in means] != [state["num_updates"]]:
            raise ValueError("the state's count of updates does not agree with its average")
        self.decay, self.warmup = (
            (state["decay"], False) if state["version"] == 1 else state["decay"]
        )
