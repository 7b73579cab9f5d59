"""Values, layouts and autograd uses that have broken other fused losses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import robustops
from robustops import cross_entropy, group_cross_entropy, group_reduce
from tests.support import oracle

NARROW_AND_WIDE = pytest.mark.parametrize("classes", [3, 70])


def batch(device, rows=12, classes=5, dtype=torch.float32):
    logits = torch.randn(rows, classes, device=device, dtype=dtype).requires_grad_()
    return logits, torch.randint(classes, (rows,), device=device)


def value_and_gradient(function, logits, *args, **kwargs):
    loss = function(logits, *args, **kwargs)
    return loss, torch.autograd.grad(loss.sum(), logits)[0]


def assert_as_torch(logits, target, **options):
    assert_close(
        value_and_gradient(cross_entropy, logits, target, **options),
        value_and_gradient(F.cross_entropy, logits, target, **options),
        equal_nan=True,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_edge_shapes_match_torch(device, reduction):
    logits, target = batch(device, classes=3)
    assert_as_torch(
        logits, torch.where(target == 0, 255, target), ignore_index=255, reduction=reduction
    )
    assert_as_torch(logits, torch.full_like(target, -100), reduction=reduction)
    assert_as_torch(logits[:0], target[:0], reduction=reduction)
    assert_as_torch(logits[0], target[0], reduction=reduction)
    assert_as_torch(logits[0], logits[1].detach().softmax(0), reduction=reduction)
    assert_as_torch(logits[:1].expand(6, 3), target[::2], reduction=reduction)
    assert_as_torch(logits.view(2, 3, 2, 3), target.view(2, 2, 3), reduction=reduction)


def test_groups_without_rows_are_zero(device):
    logits, target = batch(device)
    for rows, labels in ((logits, torch.full_like(target, -100)), (logits[:0], target[:0])):
        result = group_cross_entropy(rows, labels, torch.full_like(labels, 99), 3)
        assert [values.tolist() for values in result] == [[0, 0, 0]] * 3
        assert not torch.autograd.grad(result.mean.sum(), logits)[0].any()


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint64]
)
def test_any_integer_type(device, dtype):
    logits, target = batch(device, classes=200)
    # As a byte, 156 has the bits of the ignore index, -100.
    target = torch.full_like(target, 100 if dtype == torch.int8 else 156)
    group = torch.arange(12, device=device) % 2
    expected = group_cross_entropy(logits, target, group, 2)
    assert_close(group_cross_entropy(logits, target.to(dtype), group.to(dtype), 2), expected)
    assert_close(group_cross_entropy(logits, target, group.bool(), 2), expected)


def test_masked_classes(device):
    logits, _ = batch(device, 3, 9000)
    target = torch.tensor([8999, 8990, 8995], device=device)
    mask = torch.where(torch.arange(9000, device=device) < 8990, -math.inf, 0)
    assert_as_torch(logits + mask, target)
    loss, gradient = value_and_gradient(cross_entropy, logits, target, logit_offset=mask)
    assert_close(loss, F.cross_entropy(logits[:, 8990:], target - 8990))
    assert not gradient[:, :8990].any()


@NARROW_AND_WIDE
@pytest.mark.parametrize(
    "function", [robustops.debiased_cross_entropy, robustops.debiased_binary_cross_entropy]
)
def test_zero_soft_target_on_a_masked_logit(device, classes, function):
    logits, _ = batch(device, 4, classes)
    scores, bias = torch.rand_like(logits), torch.randn_like(logits)
    mask = torch.zeros_like(scores)
    mask[:, 0] = mask[0] = -math.inf
    bias[:, 0] = -math.inf
    options = {"curriculum": 0.5, "reduction": "sum"}
    assert_close(
        value_and_gradient(
            lambda z: function(z + mask, scores * mask.exp(), bias, **options), logits
        ),
        value_and_gradient(
            lambda z: function(z[1:, 1:], scores[1:, 1:], bias[1:, 1:], **options), logits
        ),
    )


@NARROW_AND_WIDE
def test_nan_in_an_ignored_row(device, classes):
    logits, target = batch(device, classes=classes)
    target[3] = -100
    poison = torch.zeros(12, 1, device=device).index_fill(0, target.new_tensor([3]), math.nan)
    options = {"sample_weight": 1 + poison[:, 0], "label_smoothing": 0.1}
    assert_close(
        value_and_gradient(lambda z: cross_entropy(z + poison, target, **options), logits),
        value_and_gradient(F.cross_entropy, logits, target, label_smoothing=0.1),
    )


@NARROW_AND_WIDE
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("num_groups", [2, 20, 2000])
def test_a_non_finite_loss_stays_in_its_group(device, classes, value, num_groups):
    logits, target = batch(device, classes=classes)
    group = torch.arange(12, device=device) % 2
    clean = group_cross_entropy(logits, target, group, num_groups).sum
    logits = logits.detach().clone()
    logits[0, target[0]] = value
    result = group_cross_entropy(logits, target, group, num_groups).sum
    assert_close(result[0], F.cross_entropy(logits[::2], target[::2]), equal_nan=True)
    assert torch.equal(result[1:], clean[1:])


@NARROW_AND_WIDE
@pytest.mark.parametrize("kind", ["large", "confident"])
def test_no_less_accurate_than_torch(device, classes, kind):
    logits, target = batch(device, 64, classes)
    shift = 1e4 if kind == "large" else (17 + math.log(classes)) * F.one_hot(target, classes)
    logits = (logits + shift).detach().requires_grad_()
    exact = value_and_gradient(F.cross_entropy, logits.double(), target, reduction="none")
    ours, theirs = (
        value_and_gradient(function, logits, target, reduction="none")
        for function in (cross_entropy, F.cross_entropy)
    )
    for mine, torchs, right in zip(ours, theirs, exact, strict=True):
        last_place = torch.finfo(torch.float32).eps * right.abs().max()
        assert (mine - right).abs().max() <= (torchs - right).abs().max() + last_place


def test_changing_the_logits_before_backward_is_caught(device):
    source, target = batch(device)
    logits = source * 1
    loss = cross_entropy(logits, target)
    logits.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_every_tensor_argument_gets_its_gradient(device):
    logits, target = batch(device, 3, 4, torch.float64)
    scores, vectors = torch.rand_like(logits), torch.rand(4, 4, dtype=torch.float64, device=device)

    def losses(logits, scores, vectors):
        weight, offset, margin, rows = vectors
        options = {"logit_offset": offset, "target_margin": margin, "sample_weight": rows[:3]}
        return cross_entropy(logits, target, weight, **options), cross_entropy(logits, scores)

    assert torch.autograd.gradcheck(
        losses, (logits, scores.requires_grad_(), vectors.requires_grad_())
    )


def test_function_transforms(device):
    logits, target = batch(device, 4, 3)

    def transformed(function):
        per_row = torch.func.vmap(torch.func.grad(function))(logits, target)
        hessian = torch.func.hessian(function)(logits, target)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(logits.detach(), logits.detach())
            tangent = torch.autograd.forward_ad.unpack_dual(function(dual, target)).tangent
        rows = function(logits, target, reduction="none")
        batched = torch.autograd.grad(
            rows, logits, torch.eye(4, device=device), is_grads_batched=True
        )
        return per_row, hessian, tangent, batched

    assert_close(transformed(cross_entropy), transformed(F.cross_entropy))
    jacobian = torch.func.jacrev(lambda x: group_reduce(x, target, 3).sum)(logits[:, 0])
    assert_close(jacobian, F.one_hot(target, 3).T.float())


def test_vmap_where_ids_cannot_be_read():
    logits, target = batch("meta")
    assert torch.func.vmap(torch.func.grad(cross_entropy))(logits, target).shape == logits.shape


def test_subclasses_and_lazily_negated_tensors(device):
    class Tagged(torch.Tensor):
        pass

    logits, target = batch(device)
    loss, gradient = value_and_gradient(cross_entropy, logits, target.as_subclass(Tagged))
    expected = value_and_gradient(F.cross_entropy, logits, target)
    assert_close((loss.as_subclass(torch.Tensor), gradient.as_subclass(torch.Tensor)), expected)
    negated = torch.complex(logits, -logits).conj().imag
    assert_close(cross_entropy(negated, target), expected[0])
    assert cross_entropy(logits.to("meta"), target.to("meta"), reduction="none").shape == (12,)


def test_group_reduce_ignores_masked_rows(device):
    values = torch.tensor([[1, math.nan], [2, 4], [math.inf, 0]], device=device).requires_grad_()
    mask = torch.tensor([[1, 0], [1, 1], [0, 0]], device=device)
    result = group_reduce(values, torch.tensor([0, 1, -7], device=device), 3, mask=mask)
    assert [x.tolist() for x in result] == [[1, 6, 0], [1, 2, 0], [1, 3, 0]]
    (gradient,) = torch.autograd.grad(result.mean.sum(), values)
    assert gradient.tolist() == [[1, 0], [0.5, 0.5], [0, 0]]


def test_a_dominant_group_among_many(device):
    group = torch.randint(3000, (20000,), device=device) * (torch.rand(20000, device=device) < 0.1)
    values = torch.rand(20000, device=device)
    result = group_reduce(values, group, 3000)
    assert torch.equal(result.count, group.bincount(minlength=3000))
    assert_close(result.sum, group.bincount(values.double(), minlength=3000).float())


@NARROW_AND_WIDE
@pytest.mark.parametrize("curriculum", [None, 0.5])
def test_sparse_soft_scores(device, classes, curriculum):
    logits, _ = batch(device, 40, classes)
    scores, bias = torch.rand_like(logits), torch.randn_like(logits)
    scores *= torch.rand_like(logits) < 0.03
    labels = oracle.pseudo_labels(logits, scores, [bias], curriculum=curriculum).float()
    assert_close(
        value_and_gradient(
            robustops.debiased_cross_entropy, logits, scores, bias, curriculum=curriculum
        ),
        value_and_gradient(F.cross_entropy, logits, labels),
    )


def test_span_heads_with_masked_positions(device):
    """Start and end logits are strided views, and answers outside the window have id T."""
    heads = torch.randn(4, 20, 2, device=device, requires_grad=True)
    is_padding = torch.arange(20, device=device) >= torch.tensor(
        [[20], [9], [5], [12]], device=device
    )
    masked = heads.masked_fill(is_padding.unsqueeze(2), -math.inf)
    start, biased = masked.unbind(2)
    answer = torch.tensor([19, 20, 0, 3], device=device)
    loss = robustops.debiased_cross_entropy(start, answer, biased, ignore_index=20)
    options = {"ignore_index": 20, "reduction": "none"}
    kept = 1 - (-F.cross_entropy(biased.detach(), answer, **options)).exp()
    expected = (kept * F.cross_entropy(start, answer, **options)).sum() / 3
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(x, heads, retain_graph=True) for x in (loss, expected)))


def test_smoothing_points_at_nothing_once_the_bias_explains_the_whole_target(device):
    with device:
        logits = torch.full((2, 6), -torch.inf, requires_grad=True)
        target, bias = torch.full((2, 6), 0.1), torch.zeros(2, 6)
    loss = robustops.debiased_cross_entropy(logits, target, bias, label_smoothing=0.1)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()
