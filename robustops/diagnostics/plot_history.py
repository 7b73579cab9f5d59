"""Plots of a training run."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from robustops.diagnostics.helpers.display import plain, pyplot
from robustops.training import History

# Matplotlib's colours repeat after this many lines, and a legend then misleads.
_MAX_NAMED_GROUPS = 10


def plot_history(history: History) -> Figure:
    """Draw what `Trainer.fit` recorded: the losses with SWAD's window, accuracy by group, and q.

    Args:
        history: what `Trainer.fit` returned.

    Returns:
        A figure with those of the three panels for which the run has numbers.

    >>> history = History()
    >>> history.train_loss.append(10, 0.5)
    >>> len(plot_history(history).axes)
    1
    """
    if not history.train_loss.steps and not history.validations:
        raise ValueError("the history holds no logged step and no validation")
    panels = [_losses]
    if any(not math.isnan(validation.accuracy) for validation in history.validations):
        panels.append(_accuracies)
    if history.group_weights.steps:
        panels.append(_group_weights)
    figure: Figure = pyplot().figure(figsize=(7, 2.4 * len(panels)), layout="constrained")
    figure.subplots(len(panels), sharex=True)
    for panel, ax in zip(panels, figure.axes, strict=True):
        panel(ax, history)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    ax.set_xlabel("step")
    return figure


def _losses(ax: Axes, history: History) -> None:
    ax.set_ylabel("loss")
    ax.plot(history.train_loss.steps, history.train_loss.values, color="silver", label="training")
    if history.validations:
        ax.plot(*_validated(history, "loss"), ".-", color="black", label="validation")
    if history.swad_window is not None:
        ax.axvspan(*history.swad_window, color="gold", alpha=0.25, label="SWAD window")
    if history.weights == "best" and history.best_step is not None:
        ax.axvline(history.best_step, color="grey", linestyle=":", label="selected")


def _accuracies(ax: Axes, history: History) -> None:
    ax.set_ylabel("validation accuracy")
    _by_group(ax, *_validated(history, "group_accuracy"), history.group_names, ".-")
    ax.plot(*_validated(history, "accuracy"), ".--", color="black", label="all rows")


def _group_weights(ax: Axes, history: History) -> None:
    ax.set_ylabel("group weight q")
    _by_group(ax, history.group_weights.steps, history.group_weights.values, history.group_names)


def _validated(history: History, figure: str) -> tuple[list[int], list[Any]]:
    validations = history.validations
    return [each.step for each in validations], [getattr(each, figure) for each in validations]


def _by_group(
    ax: Axes,
    steps: Sequence[int],
    rows: Sequence[Sequence[float]],
    names: Sequence[str],
    style: str = "-",
) -> None:
    curves = list(itertools.zip_longest(*rows, fillvalue=math.nan))
    for group, values in enumerate(curves):
        name = plain(names[group] if group < len(names) else group)
        ax.plot(steps, values, style, label=name if len(curves) <= _MAX_NAMED_GROUPS else None)
