"""Binary, multi-label and regression losses, and a user's own, against torch's."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import robustops as ro
from tests.support import oracle
from tests.support.comparisons import assert_agree
from tests.support.processes import run_on_ranks
from tests.support.samples import FLOAT_TYPES
from tests.support.strategies import SEEDS, SIZES, SPECIALS, lenient, plant

TORCH = {"sigmoid": F.binary_cross_entropy_with_logits, "squared": F.mse_loss}
ONE_GROUP = {
    "dro": partial(ro.GroupDROLoss, 1),
    "cvar": partial(ro.GroupCVaRLoss, [5]),
    "importance": partial(ro.ImportanceWeightedLoss, [5]),
}
each_loss = pytest.mark.parametrize("loss", TORCH)


def both(loss, input):
    return loss, torch.autograd.grad(loss.sum(), input)[0]


@each_loss
@pytest.mark.parametrize("name", ONE_GROUP)
@pytest.mark.parametrize(
    ("shape", "target_shape"),
    [((9,), (9,)), ((9, 1), (9,)), ((9,), (9, 1)), ((9, 5), (9, 5)), ((2, 1, 4, 3), (2, 4, 3))],
    ids=str,
)
def test_one_group_equals_torch(device, loss, name, shape, target_shape):
    input = torch.randn(shape, device=device, requires_grad=True)
    group = torch.zeros(shape[0], dtype=torch.long, device=device)
    target = torch.rand(target_shape, device=device)
    for labels in (target, target > 0.5, (target > 0.5).long(), target.double()):
        expected = TORCH[loss](input, labels.float().view(shape))
        actual = ONE_GROUP[name](loss=loss)(input, labels, group)
        assert_close(both(actual, input), both(expected, input))


@pytest.mark.parametrize(
    ("shape", "weights"),
    [((300, 3), (3,)), ((300,), ()), ((3, 4, 5, 6), (4, 1, 1)), ((3, 4, 5), (3, 1, 5))],
    ids=str,
)
def test_weights_broadcast_as_in_torch(device, shape, weights):
    with device:
        input, target = torch.randn(shape, requires_grad=True), torch.rand(shape)
        options = {"pos_weight": 5 * torch.rand(weights), "weight": torch.rand(weights)}
        group = torch.zeros(shape[0], dtype=torch.long)
    expected = both(TORCH["sigmoid"](input, target, **options), input)
    built, plain = ro.GroupDROLoss(1, loss="sigmoid", **options), ro.GroupDROLoss(1, loss="sigmoid")
    assert_close(both(built(input, target, group), input), expected)
    assert_close(both(plain(input, target, group, **options), input), expected)


@each_loss
@pytest.mark.parametrize("group_shape", [(6,), (6, 1), (6, 1, 4), (6, 3, 4)], ids=str)
def test_groups_by_sample_position_or_element(device, loss, group_shape):
    input = torch.randn(6, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    target, mask = torch.rand_like(input), torch.rand_like(input) < 0.8
    group = torch.randint(3, group_shape, device=device)
    sample_weight = torch.rand(6, device=device)
    rows = TORCH[loss](input, target, reduction="none") * sample_weight.view(6, 1, 1)
    ids = (group.view(6, -1, group_shape[-1]) if group.ndim > 1 else group).cpu()
    totals = oracle.group_totals(rows.cpu(), mask.cpu(), ids, 3)
    options = {"step_size": 1.0, "relative": loss == "squared", "smoothing": 0.0}
    actual = ro.GroupDROLoss(3, loss=loss, **options)(
        input, target, group, mask=mask, sample_weight=sample_weight
    )
    assert_close(
        both(actual, input), both(oracle.GroupDRO(3, **options)(*totals).to(device), input)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_ignored_labels_and_infinite_logits(device, dtype):
    input = torch.tensor([math.nan, math.inf, -math.inf, 0.5, -90], device=device).requires_grad_()
    target = torch.tensor([-100, 1, 0, 1, 0], device=device, dtype=dtype)
    loss, gradient = both(ro.LogitAdjustedLoss([1, 1], loss="sigmoid")(input, target), input)
    assert loss.item() == pytest.approx(math.log1p(math.exp(-0.5)) / 4)
    assert gradient.tolist() == pytest.approx([0, 0, 0, -0.25 / (1 + math.exp(0.5)), 0])


def test_a_regression_ignores_no_value():
    criterion = ro.GroupDROLoss(1, loss="squared")
    assert criterion(torch.zeros(1), torch.tensor([-100]), torch.tensor([0])) == 10_000


@each_loss
def test_first_and_second_derivatives(device, loss):
    input = torch.randn(4, 2, dtype=torch.float64, device=device, requires_grad=True)
    target, group = torch.rand_like(input), torch.arange(4, device=device) % 2
    criterion = ro.ImportanceWeightedLoss([3, 1], loss=loss)
    assert gradgradcheck(lambda x: criterion(x, target, group), input, fast_mode=True)
    learned = (input, target.clamp(0.1, 0.9).requires_grad_())
    assert gradcheck(lambda x, y: criterion(x, y, group), learned, fast_mode=True)


@lenient
@given(
    shape=st.one_of(st.tuples(st.integers(0, 20_000)), st.tuples(st.integers(0, 300), SIZES)),
    groups=st.sampled_from([1, 2, 9, 256, 1025]),
    dtype=st.sampled_from(FLOAT_TYPES),
    target_type=st.sampled_from([torch.float32, torch.float16, torch.bool, torch.int64]),
    options=st.sets(st.sampled_from(["pos_weight", "logit_offset", "sample_weight", "mask"])),
    is_sigmoid=st.booleans(),
    reduction=st.sampled_from(["sum", "none"]),
    special=SPECIALS,
    seed=SEEDS,
)
def test_back_ends_agree(
    kernel_device, shape, groups, dtype, target_type, options, is_sigmoid, reduction, special, seed
):
    torch.manual_seed(seed)
    with kernel_device:
        input = (3 * torch.randn(shape)).to(dtype).requires_grad_()
        target, group = (1.5 * torch.rand(shape)).clamp(max=1), torch.randint(groups, shape[:1])
        values = {
            "pos_weight": torch.rand(shape[1:]) + 1,
            "logit_offset": torch.randn(shape[1:] or 1),
            "sample_weight": torch.rand(shape[0]),
            "mask": torch.rand(shape) < 0.7,
        }
    options = {k: values[k] for k in options if is_sigmoid or k in ("sample_weight", "mask")}
    plant(input, special)
    criterion = ro.ImportanceWeightedLoss(
        range(1, groups + 1), loss="sigmoid" if is_sigmoid else "squared", reduction=reduction
    )

    def run(input):
        return both(criterion(input, target.to(target_type), group, **options) / 1024, input)

    assert_agree(run, input, kernel_device)


@pytest.mark.parametrize(
    ("loss", "shape", "make_target"),
    [
        (nn.L1Loss(), (8, 1), lambda: torch.randn(8)),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), (8, 1), lambda: torch.rand(8) < 0.5),
        (F.huber_loss, (8, 3), lambda: torch.randn(8, 3)),
        (nn.CrossEntropyLoss(ignore_index=2), (8, 3), lambda: torch.arange(8) % 3),
    ],
    ids=["l1", "bce", "huber", "cross_entropy"],
)
def test_a_torch_loss_with_any_reduction(loss, shape, make_target):
    input, target = torch.randn(shape, requires_grad=True), make_target()
    fitted = target.float().view(shape) if target.numel() == input.numel() else target
    actual = ro.GroupDROLoss(1, loss=loss)(input, target, torch.zeros(8, dtype=torch.long))
    assert_close(both(actual, input), both(loss(input, fitted), input))


@pytest.mark.parametrize(
    "function", [lambda z, y: (z - y) ** 2, lambda z, y: (z.squeeze(1) - y) ** 2]
)
def test_a_column_never_broadcasts_in_a_function(function):
    target = torch.randn(8)
    criterion = ro.GroupDROLoss(2, loss=function)
    assert criterion(target.view(8, 1), target, torch.arange(8) % 2) == 0


SPLIT = {
    "sigmoid": lambda **o: ro.GroupDROLoss(3, loss="sigmoid", step_size=1, **o),
    "squared": lambda **o: ro.GroupDROLoss(
        3, loss="squared", step_size=1, group_counts=[5, 2, 1], adjustment=1, **o
    ),
    "cvar": lambda **o: ro.GroupCVaRLoss([5, 2, 1], loss="sigmoid", **o),
    "importance": lambda **_: ro.ImportanceWeightedLoss([5, 2, 1], loss="squared"),
    "adjusted": lambda **_: ro.LogitAdjustedLoss([[5, 1], [2, 3]], loss="sigmoid"),
    "by sample": lambda **o: ro.GroupDROLoss(3, loss=lambda z, y: (z * y).sum(1), **o),
    "torch": lambda **o: ro.GroupDROLoss(3, loss=nn.HuberLoss(), **o),
}


def train(name, parts, is_split, wrap=lambda criterion: criterion):
    criterion, generator = SPLIT[name](lagged=True), torch.Generator().manual_seed(0)
    call, losses, gradients = wrap(criterion), [], []
    for _ in range(3):
        input, target = torch.rand(2, 8, 2, dtype=torch.float64, generator=generator)
        target[3, 1] = -100
        labels = [target, *[torch.randint(3, (8,), generator=generator)] * criterion.uses_groups]
        input.requires_grad_()
        if is_split:
            with criterion.accumulate(*([x[part] for part in parts] for x in labels)):
                loss = sum(call(input[part], *(x[part] for x in labels)) for part in parts)
        else:
            loss = call(input, *labels)
        losses.append(loss.detach())
        gradients.append(torch.autograd.grad(loss, input)[0])
    return torch.stack(losses), torch.stack(gradients), dict(criterion.state_dict())


@pytest.mark.parametrize("name", SPLIT)
def test_micro_batches_and_compiling(name):
    torch.compiler.reset()
    expected = train(name, None, False)
    assert_close(train(name, [slice(1), slice(1, 8)], True), expected)
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_close(train(name, None, False, compiled), expected)


def train_on_rank(rank):
    return {name: train(name, [slice(3, 8) if rank else slice(3)], True) for name in SPLIT}


def test_two_ranks(tmp_path):
    first, second = run_on_ranks(train_on_rank, tmp_path)
    for name, mine in first.items():
        averaged = [(a + b) / 2 for a, b in zip(mine[:2], second[name][:2], strict=True)]
        assert_close((*averaged, mine[2]), train(name, None, False))


@pytest.mark.parametrize("loss", ["squared", nn.L1Loss()], ids=str)
def test_a_regression_does_not_depend_on_its_units(device, loss):
    criteria = [
        ro.GroupDROLoss(3, loss=loss, group_counts=[9, 4, 1], adjustment=1) for _ in range(2)
    ]
    for _ in range(20):
        group = torch.randint(3, (4,), device=device)
        input, target = torch.randn(2, 4, dtype=torch.float64, device=device) * (1 + group)
        for criterion, unit in zip(criteria, (1e-3, 1e4), strict=True):
            criterion(unit * input, unit * target, group)
    assert_close(criteria[0].group_weights, criteria[1].group_weights)
    assert criteria[0].group_weights.argmax() == 2


def test_sigmoid_logit_adjustment(device):
    counts = torch.tensor([[90.0, 10], [50, 50], [99, 1]])
    input = torch.randn(4, 3, 5, device=device, requires_grad=True)
    target = torch.rand_like(input) < 0.3
    offset = (0.5 * (counts[:, 1] / counts[:, 0]).log()).view(3, 1).to(device)
    actual = ro.LogitAdjustedLoss(counts, loss="sigmoid", tau=0.5)(input, target)
    expected = TORCH["sigmoid"](input + offset, target.float())
    assert_close(both(actual, input), both(expected, input))
    assert_close(ro.adjust_logits(input, counts, 0.5, loss="sigmoid"), input - offset)
    model = ro.AdjustedModel(nn.Identity(), {1: 10, 0: 90}, loss="sigmoid")
    assert_close(model(input[:, 0, 0]), input[:, 0, 0] + math.log(9))


def test_tau_for_one_logit_reaches_the_bayes_error():
    target = torch.rand(100_000) < 0.05
    logits = 2 * (torch.randn(100_000) * 2**0.5 + 2 * (2 * target - 1)) + math.log(0.05 / 0.95)
    search = ro.choose_tau(logits.unsqueeze(1), target, [95, 5], loss="sigmoid")
    assert search.tau == pytest.approx(1, abs=0.2)
    assert search.score == pytest.approx(1 - 0.07865, abs=0.005)


def test_debiasing_one_logit(device):
    logits = torch.randn(2, 8, 1, device=device, requires_grad=True)
    (base, biased), target = logits, torch.arange(8, device=device) % 2
    labels = (target.view(8, 1) - biased.detach().sigmoid()).clamp(0, 1)
    expected = TORCH["sigmoid"](base, labels) + TORCH["sigmoid"](biased, target.view(8, 1).float())
    expected = torch.autograd.grad(expected, logits, retain_graph=True)
    grouped = partial(ro.GGDLoss(base=ro.GroupDROLoss(1, loss="sigmoid")), group=0 * target)
    for criterion in (ro.GGDLoss(activation="sigmoid"), grouped):
        loss = criterion(base, target, biased)
        assert_close(torch.autograd.grad(loss, logits, retain_graph=True), expected)


@pytest.mark.parametrize("missing", [-100.0, -100, 255])
def test_debiasing_ignores_missing_labels_beside_a_sigmoid_base(device, missing):
    logits = torch.randn(2, 4, 3, device=device, requires_grad=True)
    (base, biased), target = logits, torch.arange(12, device=device).view(4, 3) % 2
    is_known = torch.arange(12, device=device).view(4, 3) % 5 > 0
    labels = (target - biased.detach().sigmoid()).clamp(0, 1)
    expected = TORCH["sigmoid"](base[is_known], labels[is_known])
    of_biased = TORCH["sigmoid"](biased[is_known], target[is_known].float(), reduction="sum") / 4
    criterion = ro.GGDLoss(
        base=ro.LogitAdjustedLoss([1, 1], loss="sigmoid", ignore_index=int(missing))
    )
    target = torch.where(is_known, target, missing)
    expected = both(expected + of_biased, logits)
    assert_close(both(criterion(base, target, biased), logits), expected)
    with criterion.accumulate(target):
        assert_close(both(criterion(base, target, biased), logits), expected)


Z, G = torch.zeros(4, 2), torch.zeros(4, dtype=torch.long)
SIGMOID, SQUARED = (partial(ro.GroupDROLoss, 1, loss=loss) for loss in TORCH)
REFUSED = {
    "loss must be": lambda: ro.GroupDROLoss(2, loss="bce"),
    r"must lie in \[0, 1\]": lambda: SIGMOID()(Z, Z - 1, G),
    r"be ignore_index; for a regression": lambda: SIGMOID()(Z[:, 0], G + 2, G),
    "one value for each of the input's": lambda: SQUARED()(Z, Z[:, 0], G),
    "pos_weight does not apply when the loss is softmax": lambda: ro.GroupDROLoss(1, pos_weight=2),
    "label_smoothing does not apply": lambda: SIGMOID(label_smoothing=0.1),
    "ignore_index does not apply": lambda: SQUARED(ignore_index=0),
    "pos_weight of shape": lambda: SIGMOID()(Z, Z, G, pos_weight=[1, 2, 3]),
    'pass loss="sigmoid"': lambda: ro.GroupDROLoss(1)(Z[:, 0], Z[:, 0], G),
    "one class is constant": lambda: ro.GroupDROLoss(1, loss=F.cross_entropy)(Z[:, :1], G, G),
    "one value per row": lambda: ro.GroupDROLoss(1, loss=lambda z, y: z.sum())(Z, Z, G),
    r"\(negatives, positives\)": lambda: ro.LogitAdjustedLoss([1, 2, 3], loss="sigmoid"),
    "class_counts has length 3": lambda: ro.LogitAdjustedLoss([[1, 1]] * 3, loss="sigmoid")(Z, Z),
    "for one logit": lambda: ro.adjust_logits(Z[:, :1], [9, 1]),
    "To ignore missing labels": lambda: ro.GGDLoss(activation="sigmoid")(Z, Z - 100, Z),
    "must hold scores": lambda: ro.GGDLoss(base=SIGMOID())(Z, Z + 255, Z, group=G),
    r"scores in \[0, 1\]": lambda: ro.debiased_binary_cross_entropy(Z, Z - 100, Z),
    "cannot be de-biased": lambda: ro.GGDLoss(base=SQUARED()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
