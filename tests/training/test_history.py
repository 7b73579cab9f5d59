import itertools

import pytest
import torch

from robustops.checkpoint import load_checkpoint, save_checkpoint
from robustops.support.trees import leaves
from robustops.training.history import Curve, History, Validation


@pytest.mark.parametrize("width", [1, 100_000, 90_000])
def test_a_long_curve_stays_small_even_and_current(width):
    curve, value = Curve(), [0.0] * width
    for step in range(1, 20_000):
        curve.append(step, value)
        assert len(curve.values) == len(curve.steps) <= min(512, 2**20 // width)
        assert (curve.steps[0], curve.steps[-1]) == (1, step)
        if step % 97 == 0:
            assert len({b - a for a, b in itertools.pairwise(curve.steps[:-1])}) == 1
    assert len(curve.steps) >= min(512, 2**20 // width) // 2


def long_history(epochs, groups):
    history = History(steps=epochs)
    for step, row in enumerate(torch.rand(epochs, groups, dtype=torch.float64).tolist(), 1):
        history.validations.append(Validation(step, 1, 0.5, 0.5, 0.1, row[: groups - step % 2], 2))
        history.group_weights.append(step, row)
    return history


def test_the_stored_form_holds_no_python_number_for_each_group():
    few, many = (len(leaves(long_history(60, groups).state_dict())) for groups in (2, 2000))
    assert few == many


@pytest.mark.parametrize("epochs", [0, 5])
def test_the_stored_form_gives_the_history_back(epochs, tmp_path):
    history, loaded = long_history(epochs, 7), History()
    history.state_dict()
    history.group_weights.append(9, [0.25] * 7)
    history.result = Validation(9, 1, 0.5, 0.5, 0.1, [0.5], 2)
    save_checkpoint(tmp_path / "run.pt", history=history)
    load_checkpoint(tmp_path / "run.pt", history=loaded)
    assert loaded == history
