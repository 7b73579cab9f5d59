"""A run that version 0.2.0 saved with its defaults, under DataParallel. Never write it again.

checkpoint_v1_defaults.pt.xz is `xz -9e` of what that version left after `train(path, 5, ...)`,
with `nn.DataParallel` and an average; checkpoint_v1_best.pt.xz is the same without the average.
"""

import lzma
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops import GroupDROLoss, Trainer, WeightAverage, load_checkpoint

ROWS = torch.arange(24)
DATA = TensorDataset((1.7 * torch.arange(48.0)).sin().view(24, 2), ROWS % 2, ROWS % 7 % 3)


def make_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    nn.utils.vector_to_parameters(torch.arange(10.0).cos(), model.parameters())
    return model


def train(path, steps, wrap, is_averaged):
    model, biased = wrap(make_model()), wrap(make_model())
    trainer = Trainer(
        model,
        torch.optim.SGD([*model.parameters(), *biased.parameters()], 0.1, momentum=0.9),
        GroupDROLoss(3),
        biased_models=biased,
        averager=WeightAverage(model, 0.9) if is_averaged else None,
        val_every=2,
        select_by=lambda result: result.loss,  # not the last
        checkpoint=path,
        device="cpu",
        progress=False,
    )
    return trainer.fit(DataLoader(DATA, 6), [DATA[:]], steps=steps), model


@pytest.fixture(params=["defaults", "best"])
def path(tmp_path, request):
    stored = Path(__file__).with_name(f"checkpoint_v1_{request.param}.pt.xz").read_bytes()
    (path := tmp_path / f"{request.param}.pt").write_bytes(lzma.decompress(stored))
    return path


def stored_result(path):
    state = torch.load(path, weights_only=True)["ranks"][0]["model"]
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


def test_the_plain_model_loads(path):
    load_checkpoint(path, model=(model := make_model()))
    assert_close(model.state_dict(), stored_result(path), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel would move to the GPU")
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: model])
def test_it_gives_its_result_and_goes_further_though_the_defaults_have_changed(path, wrap):
    expected, is_averaged = stored_result(path), path.stem == "defaults"
    history, model = train(path, 5, wrap, is_averaged)
    assert history.steps == 5
    assert_close(list(model.state_dict().values()), list(expected.values()))
    for steps in (7, 7, 9):
        history, _ = train(path, steps, wrap, is_averaged)
        assert history.steps == steps
    assert [validation.step for validation in history.validations] == [2, 4, 6, 8, 9]
