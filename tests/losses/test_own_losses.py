"""A user's function, torch loss or subclass as the loss of a row."""

import copy
import inspect
import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import robustops as ro
from tests.support.processes import run_on_ranks

BINARY = partial(F.binary_cross_entropy_with_logits, reduction="none")
Z, Y = torch.arange(24.0).sin().view(8, 3), torch.tensor([0, 1, 2, 0, -100, 1, 0, 0])
G = torch.zeros(8, dtype=torch.long)


def both(call, input):
    input = input.clone().requires_grad_()
    loss = call(input)
    return loss, torch.autograd.grad(loss, input)[0]


def balanced(z, y):
    return BINARY(z[:, 0], y) * torch.where(y > 0, 1 - y.mean(), y.mean())


COLUMN_LOSSES = {
    "batch statistics": (balanced, balanced),
    "squeezing": (lambda z, y: (z.squeeze() - y) ** 2, lambda z, y: (z[:, 0] - y) ** 2),
    "broadcasting": (lambda z, y: (z - y).abs().mean(1), lambda z, y: (z[:, 0] - y).abs()),
    "converting": (lambda z, y: BINARY(z, y.type_as(z)), lambda z, y: BINARY(z[:, 0], y)),
}


@pytest.mark.parametrize("name", COLUMN_LOSSES)
def test_a_function_sees_the_whole_of_a_column(name):
    function, meant = COLUMN_LOSSES[name]
    criterion, target = ro.GroupDROLoss(1, loss=function), (Y > 0).float()
    torch.compiler.reset()
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for call, size in ((criterion, 8), (criterion, 1), (compiled, 8)):
        z, y = Z[:size, :1], target[:size]
        expected = both(lambda x, y=y: meant(x, y).mean(), z)
        assert_close(both(partial(call, target=y, group=G[:size]), z), expected)


def test_a_column_takes_no_square_of_memory():
    values, group = torch.ones(2**20), torch.zeros(2**20, dtype=torch.long)
    assert ro.GroupDROLoss(1, loss=lambda z, y: z - y)(values[:, None], values, group) == 0


@pytest.mark.parametrize(
    ("function", "target"),
    [(lambda z, y: (z - y.flatten()).mean(1), Z[:, 1]), (lambda z, y: z[:, 0] - y, Z[:, 1:2])],
)
def test_a_function_that_insists_on_broadcasting_is_refused(function, target):
    with pytest.raises(ValueError, match=r"broadcasts an output|one value per row"):
        ro.GroupDROLoss(1, loss=function)(Z[:, :1], target, G)


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), nn.BCELoss()], ids=str)
def test_a_missing_label_is_ignored_under_torchs_binary_losses(loss):
    criterion, input, target = ro.GroupDROLoss(1, loss=loss), Z[:, 0].abs(), Y.clamp(max=1).float()
    expected = both(lambda z: loss(z[Y >= 0], target[Y >= 0]), input)
    assert_close(both(lambda z: criterion(z, target, G), input), expected)
    with criterion.accumulate(target.split(3), G.split(3)):
        split = sum(map(criterion, input.split(3), target.split(3), G.split(3)))
    assert_close(split, expected[0])


@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda z, y: (z - y) ** 2])
def test_a_masked_nan_target_leaves_the_gradient_finite(loss):
    criterion, target = ro.GroupDROLoss(1, loss=loss), Z[:, 1].masked_fill(Y < 0, math.nan)
    actual = both(lambda z: criterion(z, target, G, mask=~target.isnan()), Z[:, 0])
    assert_close(actual, both(lambda z: F.mse_loss(z[Y >= 0], target[Y >= 0]), Z[:, 0]))


def test_torchs_regression_losses_ignore_no_integer():
    criterion, expected = ro.GroupDROLoss(1, loss=nn.MSELoss()), F.mse_loss(Z[:, 0], Y.float())
    assert_close(criterion(Z[:, 0], Y, G), expected)
    with criterion.accumulate(Y, G):
        assert_close(criterion(Z[:, 0], Y, G), expected)


@pytest.mark.parametrize("target", [torch.ones(()), torch.ones(1)])
def test_a_squeezed_last_batch_of_one(target):
    input = torch.zeros((), requires_grad=True)
    loss = ro.LogitAdjustedLoss([3, 1], loss="sigmoid")(input, target)
    assert loss.item() == pytest.approx(math.log(4))
    assert ro.GroupDROLoss(1, loss=nn.MSELoss())(input, target, G[:1]) == 1


def test_a_loss_without_parentheses_is_refused():
    with pytest.raises(TypeError, match=r"pass MSELoss\(\)"):
        ro.GroupDROLoss(1, loss=nn.MSELoss)


def test_later_changes_to_the_loss_are_followed():
    class ByMode(nn.L1Loss):
        def forward(self, input, target):
            return super().forward(input, target) * self.training

    huber = nn.HuberLoss()
    criterion, input, target = ro.GroupDROLoss(1, loss=huber), Z[:, 0], Z[:, 1]
    huber.delta = 0.1
    assert_close(criterion(input, target, G), huber(input, target))
    criterion.loss = ByMode()
    assert_close(criterion(input, target, G), F.l1_loss(input, target))
    assert criterion.eval()(input, target, G) == 0


def test_importance_weights_with_torchs_weighted_cross_entropy():
    weight = torch.tensor([1.0, 4, 2])
    criterion = ro.ImportanceWeightedLoss([1], loss=nn.CrossEntropyLoss(weight))
    expected = both(lambda z: F.cross_entropy(z, Y, weight), Z)
    assert_close(both(lambda z: criterion(z, Y, G), Z), expected)
    with criterion.accumulate(Y.split(3), G.split(3)):
        assert_close(sum(map(criterion, Z.split(3), Y.split(3), G.split(3))), expected[0])


def test_integer_class_weights_changed_in_place_are_followed():
    criterion = ro.CrossEntropyLoss(weight := torch.tensor([1, 1, 1]))
    weight[0] = 5
    assert_close(criterion(Z, Y), F.cross_entropy(Z, Y, weight.float()))


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("dimension", [1, -1])
def test_a_positions_mask_must_say_where_its_outputs_are(length, dimension):
    criterion, mask = ro.GroupDROLoss(1, loss="squared"), torch.arange(length).expand(2, -1) > 0
    input = torch.randn(2, length, 3)
    expected, input = input[mask].square().mean(), input.movedim(-1, dimension)
    assert_close(criterion(input, 0 * input, G[:2], mask=mask.unsqueeze(dimension)), expected)
    with pytest.raises(ValueError, match="unsqueeze"):
        criterion(input, 0 * input, G[:2], mask=mask)


def test_a_loss_for_each_token_accumulates_by_token():
    input, target = torch.randn(2, 4, 3, 3)
    group = torch.arange(3).expand(4, 3).unsqueeze(-1)
    make = partial(ro.GroupDROLoss, 3, loss=lambda z, y: (z - y).abs().sum(-1), lagged=True)
    split, whole = make(), make()
    with split.accumulate(target.split(3), group.split(3)):
        loss = sum(map(split, input.split(3), target.split(3), group.split(3)))
    assert_close((loss, split.state_dict()), (whole(input, target, group), whole.state_dict()))


def test_an_offset_with_its_own_dimensions_stays_where_it_is():
    input, offset = torch.randn(2, 3, 3), torch.randn(1, 1, 3)
    loss = ro.GroupDROLoss(1, loss="sigmoid")(input, 0 * input, G[:2], logit_offset=offset)
    assert_close(loss, BINARY(input + offset, 0 * input).mean())


class Focal(ro.Criterion):
    def row_losses(self, input, target):
        losses = F.cross_entropy(input, target, reduction="none")
        return (1 - (-losses).exp()) ** 2 * losses


def focal_shares(parts):
    criterion = Focal()
    with ro.accumulate(criterion, [Y[part] for part in parts]) as share:
        return both(lambda z: sum(share(z[part], Y[part]) for part in parts), Z)


def focal_on_rank(rank):
    return focal_shares([slice(4, 5), slice(5, 8)] if rank else [slice(4)])


def test_a_subclass_with_row_losses_is_exact_however_it_is_split(tmp_path):
    expected = both(lambda z: Focal().row_losses(z, Y)[Y >= 0].mean(), Z)
    for criterion in (Focal(), copy.deepcopy(Focal()), pickle.loads(pickle.dumps(Focal()))):
        assert_close(both(partial(criterion, target=Y), Z), expected)
    assert_close(focal_shares([slice(4), slice(4, 5), slice(5, 8)]), expected)
    first, second = run_on_ranks(focal_on_rank, tmp_path)
    assert_close([(a + b) / 2 for a, b in zip(first, second, strict=True)], list(expected))


def test_a_subclass_with_row_losses_trains_and_validates(tmp_path):
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = ro.Trainer(model, optimizer, Focal(), checkpoint=tmp_path / "run.pt")
    history = trainer.fit([(Z, Y)], [(Z, Y)], epochs=1)
    assert history.result.loss == pytest.approx(Focal()(model(Z), Y).item())


def test_a_group_criterion_takes_row_losses_and_refuses_a_method_named_loss():
    class Grouped(ro.GroupDROLoss):
        row_losses = Focal.row_losses

    class Shadowed(ro.GroupDROLoss):
        loss = Focal.row_losses

    assert_close(Grouped(1)(Z, Y, G), Focal()(Z, Y))
    with pytest.raises(TypeError, match="rename the method"):
        Shadowed(1)


def test_named_constructors_show_their_keywords():
    parameters = inspect.signature(ro.PairwiseMarginLoss.ldam).parameters
    assert (parameters["scale"].default, parameters["reduction"].default) == (30, "mean")
