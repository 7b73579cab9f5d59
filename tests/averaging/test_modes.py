"""Layers that act in train(): they merge an adapter, cache a bias or swap their graph."""

import copy

import pytest
import torch
from torch import nn

from robustops import WeightAverage, update_batch_norm
from robustops.support.modes import preserved_modes
from tests.support.averaged_models import Merging, assert_identical, each_averager, mean_of, weights

INPUT = torch.linspace(-1, 1, 32).view(4, 8)


def flags(model):
    return [module.training for module in model.modules()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_preserved_modes_unmerges_and_leaves_every_bit(dtype):
    shared = nn.Dropout()
    model = nn.Sequential(shared, Merging(), Merging(), nn.Sequential(shared)).to(dtype)
    model[2].eval()
    shared.eval()
    before, modes = weights(model), flags(model)
    pending = model(INPUT.to(dtype).requires_grad_()).sum()
    with preserved_modes(model):
        model.eval()
    assert (model[1].is_merged, model[2].is_merged, flags(model)) == (False, True, modes)
    assert_identical(weights(model), before)
    pending.backward()


def test_preserved_modes_gives_a_feature_extractor_its_training_graph():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")

    class Noisy(nn.Linear):
        def forward(self, input):
            return nn.functional.dropout(super().forward(input), 1.0, self.training)

    model = extraction.create_feature_extractor(nn.Sequential(Noisy(8, 8)), {"0": "out"})
    with preserved_modes(model):
        assert model.eval()(INPUT)["out"].any()
    assert not model(INPUT)["out"].any()


@torch.no_grad()
def train(model, average, steps=3, before_update=lambda: None):
    """Return a model in training mode that holds the mean of the steps."""
    iterates = []
    for _ in range(steps):
        for parameter in model.train().parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter))
        iterates.append(weights(model))
        before_update()
        average.update()
    expected = copy.deepcopy(model).train()
    expected.load_state_dict(mean_of(iterates))
    return expected


def assert_same_function(actual, expected):
    torch.testing.assert_close(actual(INPUT), expected(INPUT), rtol=1e-4, atol=1e-4)


@each_averager
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_applied_merges_the_averaged_adapter_and_leaves_every_bit(kind, before, inside):
    model = nn.Sequential(Merging())
    average = kind(model)
    expected = train(model, average)
    untouched = copy.deepcopy(model.train(before)).train(inside)
    with average.applied():
        assert_same_function(model, expected)
        assert_same_function(model.train(not inside).train(inside), expected)
    assert flags(model) == flags(untouched)
    assert_identical(weights(model), weights(untouched))


@pytest.mark.parametrize("source_trains", [True, False])
@pytest.mark.parametrize("target_trains", [True, False])
def test_copy_to_merges_once(source_trains, target_trains):
    model, other = Merging(), Merging().train(target_trains)
    average = WeightAverage(model)
    expected = train(model, average)
    before = weights(model.train(source_trains))
    average.copy_to(other)
    assert_identical(weights(model), before)
    average.copy_to()
    for each, is_training in ((other, target_trains), (model, source_trains)):
        assert each.training == is_training
        assert_same_function(each, expected)
        assert_same_function(each.train(not is_training), expected)


@each_averager
def test_update_in_eval_mode_averages_the_bare_weight(kind):
    model = Merging().requires_grad_()
    average = kind(model)
    expected = train(model, average, before_update=model.eval)
    with average.applied():
        assert_same_function(model, expected)
    before = weights(model)
    average.update()
    assert_identical(weights(model), before)


def test_update_switches_a_layer_that_merges_nothing_only_once():
    class Counting(nn.Linear):
        calls = 0

        def train(self, mode=True):
            self.calls += mode
            return super().train(mode)

    model = Counting(1, 1).eval()
    average = WeightAverage(model)
    for _ in range(5):
        average.update()
    assert (model.calls, model.training) == (1, False)


def test_levits_cached_biases_follow_the_weights():
    levit = pytest.importorskip("timm.models.levit")
    model, input = levit.Attention(8, 4, num_heads=2, resolution=2), INPUT[None]
    average = WeightAverage(model)
    expected = train(model, average).eval()(input)
    own = model.eval()(input)
    with average.applied():
        torch.testing.assert_close(model(input), expected, rtol=1e-4, atol=1e-4)
    assert_identical(model(input), own)
    average.copy_to()
    torch.testing.assert_close(model(input), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_training", [True, False])
def test_update_batch_norm_leaves_an_adapter_as_it_was(is_training):
    model = nn.Sequential(Merging(), nn.BatchNorm1d(8)).train(is_training)
    before, expected = weights(model[0]), model[0](INPUT).mean(0)
    update_batch_norm(model, [INPUT])
    torch.testing.assert_close(model[1].running_mean, expected)
    assert model[0].is_merged != is_training
    assert_identical(weights(model[0]), before)
