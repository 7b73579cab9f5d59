import copy
import pickle

import pytest
import torch
from torch import nn

from robustops.averaging import freeze_batch_norm, update_batch_norm
from tests.support.averaged_models import assert_identical, perturb, small_model, weights

BATCHES = [torch.randn(size, 2, 2, 2) for size in (4, 4, 3)]


@pytest.mark.parametrize(
    ("pack", "forward"),
    [
        (lambda x: x, None),
        (lambda x: (x, "label"), None),
        (lambda x: {"input": x}, None),
        (lambda x: ("label", x), lambda model, batch: model(batch[1])),
    ],
)
def test_the_statistics_are_torchs_with_dropout_off_and_modes_kept(pack, forward):
    expected = small_model()
    perturb(expected)
    model = nn.Sequential(nn.Dropout(), copy.deepcopy(expected))
    model[1][3].eval()
    modes = [module.training for module in model.modules()]
    torch.optim.swa_utils.update_bn(BATCHES, expected)
    update_batch_norm(model, map(pack, BATCHES), forward=forward)
    torch.testing.assert_close(weights(model[1]), weights(expected))
    assert [module.training for module in model.modules()] == modes
    assert model[1][1].momentum == 0.1


@pytest.mark.parametrize(
    ("loader", "message"), [([], "no batch"), ([BATCHES[0], torch.ones(1)], "conv2d")]
)
def test_a_failure_keeps_the_old_statistics(loader, message):
    model = small_model()
    before = perturb(model)
    with pytest.raises((ValueError, RuntimeError), match=message):
        update_batch_norm(model, loader)
    assert_identical(weights(model), before)
    assert model.training


def test_torchs_order_of_arguments_is_named():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got a list"):
        update_batch_norm(BATCHES, small_model())


def test_late_batches_count_in_half_precision():
    model = nn.BatchNorm1d(1).bfloat16()
    update_batch_norm(model, (torch.full((2, 1), x).bfloat16() for x in [1] * 400 + [1.5] * 400))
    assert (model.running_mean.item(), model.num_batches_tracked.item()) == (1.25, 800)


def test_frozen_and_unreached_layers_keep_their_statistics():
    model = nn.ModuleList(nn.BatchNorm2d(2) for _ in range(3))
    perturb(model)
    before = weights(model[1:])
    freeze_batch_norm(model[1])
    update_batch_norm(model, BATCHES, forward=lambda model, batch: model[1](model[0](batch)))
    assert model[0].num_batches_tracked == 3
    assert_identical(weights(model[1:]), before)


@pytest.mark.parametrize(
    "duplicate",
    [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
)
def test_freezing_outlasts_train_and_can_be_undone(duplicate):
    model = small_model()
    freeze_batch_norm(model)
    model = duplicate(model)
    before = weights(model)
    model.train()(BATCHES[0]).sum().backward()
    assert_identical(weights(model), before)
    assert model[1].weight.grad.any()
    freeze_batch_norm(model, frozen=False)
    model(BATCHES[0])
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_freezing_outlasts_conversion_to_sync_batch_norm(duplicate):
    model = nn.Sequential(small_model(), nn.BatchNorm1d(5))
    freeze_batch_norm(model[0])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(duplicate(model)).train()
    assert isinstance(model[0][1], nn.SyncBatchNorm)
    assert (model[0][1].training, model[1].training) == (False, True)
    model[0][1] = nn.BatchNorm2d(3)
    assert model.train()[0][1].training


def test_a_layer_in_eval_mode_is_frozen_unless_the_whole_model_is():
    model = nn.Sequential(nn.BatchNorm2d(2).eval(), nn.BatchNorm2d(2))
    update_batch_norm(model, BATCHES)
    assert [layer.num_batches_tracked for layer in model] == [0, 3]
    update_batch_norm(model.eval(), BATCHES[:2])
    assert [layer.num_batches_tracked for layer in model] == [2, 2]


def test_a_batch_that_is_not_finite_is_left_out():
    model, spoilt = small_model(), BATCHES[0] * torch.nan
    expected = copy.deepcopy(model)
    update_batch_norm(expected, BATCHES)
    update_batch_norm(model, [BATCHES[0], spoilt, *BATCHES[1:]])
    assert_identical(weights(model), weights(expected))
    with pytest.raises(ValueError, match="no batch gave finite statistics"):
        update_batch_norm(model, [spoilt])
    assert_identical(weights(model), weights(expected))
