"""Layers that act in train(): they merge an adapter, cache a bias or swap their graph."""

import pytest
import torch
from torch import nn

from robustops.averaging.modules import preserved_modes
from tests.averaging.models import Merging, assert_identical, weights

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
