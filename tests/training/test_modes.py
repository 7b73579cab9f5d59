import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from robustops.averaging import WeightAverage
from tests.support.problems import CLASSES, FEATURES, make_model
from tests.support.trainers import BATCHES, VALIDATION, build


def backbone_and_head():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(FEATURES, 7), nn.BatchNorm1d(7))
    return nn.Sequential(backbone, nn.BatchNorm1d(7), nn.Linear(7, CLASSES))


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("is_root_in_eval", [False, True])
def test_a_backbone_in_eval_mode_stays_frozen(averaged, is_root_in_eval, capsys):
    model = backbone_and_head()
    if is_root_in_eval:
        model.eval()[1:].train()
    model[0].eval()
    before = copy.deepcopy(dict(model[0].named_buffers()))
    trainer = build(model, averager=WeightAverage(model) if averaged else None, progress=True)
    for _ in range(2):
        trainer.fit(BATCHES, VALIDATION, epochs=2)
        assert_close(dict(model[0].named_buffers()), before, rtol=0, atol=0)
        assert model[1].running_mean.any()
        assert "Left in eval mode: 0." in capsys.readouterr().err
        model.eval()  # as for a test between two runs


def test_a_model_wholly_in_eval_mode_trains():
    trained, loaded = backbone_and_head(), backbone_and_head().eval()
    for model in (trained, loaded):
        build(model).fit(BATCHES, VALIDATION, epochs=2)
    assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


class MergingAdapter(nn.Linear):
    """Folds its adapter into the frozen weight in eval mode, as loralib does."""

    def __init__(self):
        super().__init__(7, 7)
        self.weight.requires_grad_(False)
        self.adapter, self.is_merged = nn.Parameter(torch.zeros(7, 7)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, input):
        return super().forward(input) + (0 if self.is_merged else input @ self.adapter.T)


@pytest.mark.parametrize("averaged", [False, True])
def test_validation_does_not_disturb_an_adapter_that_merges(averaged):
    def train(validation):
        torch.manual_seed(0)
        model = make_model(MergingAdapter()).eval()
        options = {"averager": WeightAverage(model)} if averaged else {"select_by": "last"}
        build(model, **options).fit(BATCHES, validation, epochs=3)
        return model.state_dict()

    assert train(None)["1.adapter"].any()
    assert_close(train(VALIDATION), train(None), rtol=0, atol=0)
