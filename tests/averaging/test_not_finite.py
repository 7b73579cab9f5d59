import pytest
import torch
from torch import nn

from robustops import SWAD, WeightAverage
from tests.support.averaged_models import (
    assert_identical,
    averaged,
    each_averager,
    holding,
    small_model,
    step,
    weights,
)


@each_averager
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["3.bias", "1.running_var"])
def test_a_spoilt_average_is_not_written_over_good_weights(kind, value, name):
    model = small_model()
    average = kind(model)
    good = step(model, average)
    model.state_dict()[name][0] = value
    average.update()
    model.load_state_dict(good)
    for read in (average.copy_to, lambda: averaged(average)):
        with pytest.raises(RuntimeError, match=f"the average of '{name}' is not finite"):
            read()
        assert_identical(weights(model), good)


def test_a_spoilt_buffer_is_refused_until_the_next_update():
    model = holding(torch.tensor([torch.nan]), buffer=True)
    average = WeightAverage(model)
    average.update()
    model.weight.zero_()
    with pytest.raises(RuntimeError, match="not finite"):
        average.copy_to()
    average.update()
    assert averaged(average)["weight"] == 0


@each_averager
def test_masks_placeholders_and_huge_weights_are_not_spoilt(kind):
    model, other = holding(torch.tensor([-torch.inf, 3e38, 3e38])), holding(torch.zeros(3))
    for each in (model, other):
        each.register_buffer("best", torch.tensor([torch.nan, torch.inf]))
    average = kind(model)
    for _ in range(3):
        average.update()
    average.copy_to(other)
    assert_identical(weights(other), weights(model))


def test_swad_gives_its_valley_after_training_has_diverged():
    model = nn.Linear(1, 1)
    swad = SWAD(model, 1)
    good = step(model, swad)
    swad.observe(1.0)
    nn.init.constant_(model.weight, torch.nan)
    swad.update()
    swad.observe(torch.nan)
    assert_identical(averaged(swad), good)
