"""The gap by group, and the plot of a run by group."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustops.averaging import SWAD
from robustops.diagnostics import group_gap, plot_history
from robustops.losses import GroupDROLoss
from robustops.training import History, Trainer
from tests.support.diagnostic_tasks import blobs, mlp

NAMES = [r"$\oops{$", "_hidden", "two\nlines"]


def test_gap_is_held_out_minus_training():
    right, wrong = math.log(1 + math.exp(-1)), math.log(1 + math.e)
    seen = torch.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 1], [0, 0, 1, 2]
    unseen = torch.eye(2)[[0, 1, 1]], [0, 1, 0], [0, 1, 1]
    result = group_gap(nn.Identity(), seen, unseen)
    assert result.accuracy_gap.tolist() == pytest.approx([0, -0.5, math.nan], nan_ok=True)
    assert result.loss_gap[:2].tolist() == pytest.approx([0, (wrong - right) / 2])
    assert (result.train.counts.tolist(), result.test.counts.tolist()) == ([2, 1, 1], [1, 2, 0])
    assert str(result).splitlines()[-1].split() == ["2", "1", "100.0%", "-", "-", "0.313", "-", "-"]
    assert group_gap(nn.Identity(), seen[:2], unseen[:2]).accuracy_gap.tolist() == [-0.5, 0]
    with pytest.raises(ValueError, match="both have groups"):
        group_gap(nn.Identity(), seen, unseen[:2])


def test_a_regression_gap_plots_its_loss():
    seen, unseen = ((torch.zeros(2), targets, [0, 1]) for targets in ([0.0, 1.0], [2.0, 1.0]))
    result = group_gap(
        nn.Identity(), seen, unseen, loss=lambda *pair: F.mse_loss(*pair, reduction="none")
    )
    assert result.loss_gap.tolist() == [4, 0]
    assert [bar.get_width() for bar in result.plot().patches] == [0, 1, 4, 1]


def test_names_stay_text_in_the_gap():
    inputs, targets = blobs()
    data = inputs, targets, targets
    result = group_gap(mlp(), data, data, group_names=NAMES)
    assert len(str(result).splitlines()) == 5
    result.plot().figure.canvas.draw()  # As mathtext, the first name fails to draw.


def test_history_shows_each_group_its_weight_and_the_window():
    model, (inputs, targets) = mlp(), blobs()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    averager = SWAD(model, n_converge=1, restart=False)
    trainer = Trainer(
        model, optimizer, GroupDROLoss(3), averager=averager, group_names=NAMES, log_every=1
    )
    batches = [(inputs, targets, targets)]
    history = trainer.fit(batches, batches, epochs=5)
    figure = plot_history(history)
    figure.canvas.draw()
    losses, accuracies, weights = figure.axes
    assert list(losses.lines[1].get_ydata()) == [each.loss for each in history.validations]
    window = losses.patches[0].get_bbox()
    assert (window.x0, window.x1) == history.swad_window
    for group in range(3):
        expected = [each.group_accuracy[group] for each in history.validations]
        assert list(accuracies.lines[group].get_ydata()) == expected
        expected = [q[group] for q in history.group_weights.values]
        assert list(weights.lines[group].get_ydata()) == expected
    assert len(weights.get_legend().get_texts()) == 3
    assert len(set(weights.lines[0].get_ydata())) == 5


def test_history_leaves_out_what_was_not_recorded():
    history = History()
    with pytest.raises(ValueError, match="no logged step"):
        plot_history(history)
    history.train_loss.append(10, 0.5)
    assert len(plot_history(history).axes) == 1


def test_a_long_name_stays_inside_the_figure():
    data = blobs()
    ax = group_gap(mlp(), data, data, class_names=["a", "b", "a long name " * 10]).plot()
    ax.figure.draw_without_rendering()
    assert ax.get_yticklabels()[2].get_window_extent().x0 >= 0
    assert ax.get_legend().get_window_extent().x1 <= ax.figure.bbox.x1
