"""Reads a logged validation figure as the loss that SWAD's rule needs."""

import re
from typing import Literal

from torch import Tensor

type Mode = Literal["min", "max"]

_LOSSES = re.compile(
    r"loss|entropy|perplexity|\b(err(or)?s?|nll|ppl|bpc|b?ce|xent|r?mse|mae|mape|[wc]er|ece|kl)\b"
)
_SCORES = re.compile(
    r"accuracy|precision|recall|jaccard|f1|\b(b?acc|top|auc|auroc|m?ap|m?iou|dice|mcc)\b"
)


def mode_of(monitor: str, mode: Mode | None) -> Mode:
    if mode is not None:
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", got {mode!r}')
        return mode
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})|_", " ", monitor).lower()
    words = f"{spaced} {re.sub(r'[0-9]+', ' ', spaced)}"
    # A loss first: "dice_loss" and "top1_error" name a score too.
    if _LOSSES.search(words):
        return "min"
    if _SCORES.search(words):
        return "max"
    raise ValueError(
        f'the name {monitor!r} does not say which way is better: pass mode="min" for a loss, or '
        'mode="max" for a score of at most 1'
    )


def as_loss(value: Tensor, monitor: str, mode: Mode) -> Tensor:
    """SWAD's thresholds are shares of the loss, so a score becomes an error and is not negated."""
    if mode == "min":
        return value
    if (value > 1).any():
        raise ValueError(
            f"{monitor!r} is read as a score of at most 1, but is {value.max():.4g}; log it as a "
            'fraction, or monitor a loss with mode="min"'
        )
    return 1 - value
