"""Each path through the Triton step against the reference, with limits lowered to reach it."""

import math
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from robustops.kernels.interface import Cvar, Dro, Elements, Keep, Output, Rows, Share, Total
from robustops.kernels.reference import steps as reference
from tests.support.samples import LAYOUTS

pytest.importorskip("triton")
from robustops.kernels.triton import scheduling, steps, tiling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64, device=DEVICE)


def rows(shape, num_groups=1, features="", layout="dense", dtype=torch.float32):
    has, row_shape = features.split().__contains__, (shape[0], *shape[2:])

    def matrix(values):
        return LAYOUTS[layout](values.to(DEVICE, dtype))

    target = torch.randint(shape[1], row_shape, device=DEVICE)
    # The edges of a row are read apart from its body.
    target.view(-1)[1:3] = target.new_tensor([0, shape[1] - 1])[: target.numel() - 1]
    if has("ignored"):
        target.view(-1)[3::4] = -100
    group_shape = row_shape[:1] if has("sample_groups") else row_shape
    return Rows(
        matrix(3 * torch.randn(shape)),
        matrix(torch.rand(shape) / shape[1]) if has("soft") else target,
        torch.randint(num_groups, group_shape, device=DEVICE) if num_groups > 1 else None,
        weight=rand(shape[1]).float() if has("weight") else None,
        logit_offset=rand(shape[1]) if has("offset") else None,
        target_margin=rand(shape[1]) if has("margin") else None,
        bias_logits=(matrix(torch.randn(shape)),) if has("bias") else (),
        num_groups=num_groups,
        label_smoothing=0.1 * has("smoothing"),
        is_binary=has("binary"),
        counts_weights=True,
        host_curriculum=0.7 if has("bias") else None,
    )


def elements(size, num_groups=1, is_sigmoid=True):
    target = rand(size, 3).float()
    return Elements(
        3 * torch.randn_like(target),
        torch.randint(num_groups, (size,), device=DEVICE) if num_groups > 1 else None,
        target=target,
        sample_weight=rand(size),
        pos_weight=rand(3) if is_sigmoid else None,
        num_groups=num_groups,
        is_sigmoid=is_sigmoid,
        sample_weight_repeat=3,
    )


def constants(size):
    return torch.stack([(9 * rand(size) + 1).round(), rand(size), rand(size)])


def dro(size, **changes):
    state = rand(size).log_softmax(0), rand(2), rand(size), None
    return Dro(constants(size), *state, True, False, 2.0, 0.3, 0.0, False, True)._replace(**changes)


def cvar(size, **changes):
    state = rand(size), rand(size).round()
    return Cvar(constants(size), *state, True, False, 2.0, 0.4)._replace(**changes)


HEADS = {
    "totals": lambda size: Output.TOTALS,
    "groups": lambda size: Output.GROUPS,
    "mean": lambda size: Total(True, rand(size) if size > 1 else None),
    "sum": lambda size: Total(False, rand(size) if size > 1 else None),
    "share": lambda size: Share(rand(size), rand(), rand(1, 2, size)),
    "dro": dro,
    "lagged dro": lambda size: dro(size, lagged=True, normalize=True, smoothing=0.1, scale=rand(1)),
    "relative dro": lambda size: dro(size, absence=None, absent_at_level=False, scale=rand(1)),
    "evaluated dro": lambda size: dro(size, is_training=False, scale=rand(1)),
    "cvar": cvar,
    "lagged cvar": lambda size: cvar(size, lagged=True),
}


def tensors_of(head):
    return [] if isinstance(head, Output) else [x for x in head if isinstance(x, torch.Tensor)]


def check_step(batch, head):
    """Returns the plan, and all that its backward pass takes but the upstream gradient."""
    twin = head
    if not isinstance(head, Output):
        twin = head._make(x.clone() if isinstance(x, torch.Tensor) else x for x in head)
    plan = steps.plan(batch)
    result, saved, coefficient, early = plan.forward(batch, head, Keep.GRADIENT)
    exact = batch._replace(input=batch.input.double())
    expected, _, wanted, _ = reference.plan(exact).forward(exact, twin, Keep.NOTHING)
    close = {"rtol": 4e-6, "atol": 1e-7, "check_dtype": False}
    assert_close(
        (result, coefficient, tensors_of(head)), (expected, wanted, tensors_of(twin)), **close
    )
    upstream = rand(*result.shape if head is Output.ROWS else ()).float() + 2
    gradient = plan.backward(batch, saved, upstream, coefficient)
    expected = reference.gradient_of(exact, upstream, wanted)
    close["atol"] = 4e-6 * expected.abs().max().item()
    close["rtol"] = torch.finfo(gradient.dtype).eps
    assert_close(gradient, expected, **close)
    return plan, saved, coefficient, early


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILES", ((math.inf, 512, 2),))


@pytest.fixture
def always_early(monkeypatch, small_tiles):
    monkeypatch.setattr(scheduling, "LEAST_EARLY_BYTES", 0)


@pytest.mark.parametrize("size", [3, 300, 1100])
@pytest.mark.parametrize("name", HEADS)
def test_every_head_in_one_block_in_several_and_in_several_programs(name, size):
    check_step(rows((24, 2), size, "ignored"), HEADS[name](size))


@pytest.mark.parametrize(("size", "num_groups"), [(1100, 40), (600, 1)])
def test_parts_are_added_as_a_tree(monkeypatch, small_tiles, size, num_groups):
    """The last node of each level has fewer children than the others."""
    monkeypatch.setattr(tiling, "_MOST_ROWS", 32)
    check_step(rows((size, 2), num_groups, "ignored weight"), HEADS["mean"](num_groups))


def test_a_program_takes_several_tiles_across_samples(monkeypatch, small_tiles):
    monkeypatch.setattr(scheduling, "_MANY_PROGRAMS", 3)
    check_step(rows((5, 16, 40), 3, "ignored sample_groups"), dro(3))


@pytest.mark.parametrize(
    ("features", "num_groups"),
    [
        ("ignored", 1),
        ("bias margin offset weight smoothing", 3),
        ("soft weight smoothing", 1),
        ("soft bias smoothing", 1),
        ("soft bias binary", 0),
    ],
)
def test_few_wide_rows_of_an_odd_size(small_tiles, features, num_groups):
    batch = rows((4, 1601), num_groups, features, dtype=torch.bfloat16)
    check_step(batch, HEADS["mean"](num_groups) if num_groups else Output.ROWS)


@pytest.mark.parametrize("layout", ["dense", "padded_rows", "odd_offset", "shifted_tokens"])
def test_rows_start_at_every_alignment(small_tiles, layout):
    shape = (3, 131, 3) if layout == "shifted_tokens" else (9, 131)
    check_step(rows(shape, 1, "bias", layout, torch.bfloat16), Total(True))


@pytest.mark.parametrize("layout", ["transposed", "every_other"])
def test_an_odd_size_beside_matrices_whose_classes_lie_apart(layout):
    batch, relay = rows((9, 137), 1, "soft bias"), LAYOUTS[layout]
    others = {"target": relay(batch.target), "bias_logits": (relay(batch.bias_logits[0]),)}
    check_step(batch._replace(**others), Total(True))


@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_elements(is_sigmoid):
    check_step(elements(400, 5, is_sigmoid), dro(5))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: rows((5, 601), 1, "ignored weight"), "mean"),
        (lambda: rows((5, 601), 3, "ignored"), "lagged dro"),
        (lambda: rows((2, 601, 2), 3, "sample_groups", "classes_last"), "lagged cvar"),
        (lambda: rows((70, 3), 3), "mean"),
        (lambda: rows((9, 20), 3, "soft bias", dtype=torch.bfloat16), "share"),
        (lambda: elements(50), "sum"),
    ],
)
def test_an_early_gradient_is_kept_only_for_an_upstream_gradient_of_one(always_early, make, name):
    batch = make()
    plan, saved, coefficient, early = check_step(batch, HEADS[name](batch.num_groups))
    one = torch.ones((), device=DEVICE)
    expected = plan.backward(batch, saved, one, coefficient)
    assert_close(early[0], expected, rtol=0, atol=0)
    early[0].fill_(7)
    assert plan.backward(batch, saved, one, coefficient, early).eq(7).all()
    scaled = (plan.backward(batch, saved, 3 * one, coefficient, given) for given in (early, None))
    assert_close(*scaled, rtol=0, atol=0)


def test_a_wrong_guess_at_the_count_is_made_good(always_early):
    batch, one = rows((70, 3), 1, "ignored"), torch.ones((), device=DEVICE)
    plan, saved, coefficient, early = check_step(batch, Total(True))
    expected = plan.backward(batch, saved, one, coefficient)
    assert not torch.equal(early[0], expected)
    assert torch.equal(plan.backward(batch, saved, one, coefficient, early), expected)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "sum"), (torch.float32, "dro")])
def test_no_early_gradient_when_it_would_be_thrown_away(always_early, dtype, name):
    batch = rows((3, 601), 3, dtype=dtype)
    assert steps.plan(batch).forward(batch, HEADS[name](3), Keep.GRADIENT)[3] is None


def test_a_counter_starts_from_whatever_a_failed_launch_left(monkeypatch, small_tiles):
    batch, empty, half_counted = rows((700, 2), 3), torch.empty, steps.new_tag() + 1

    def used_memory(*shape, **options):
        memory = empty(*shape, **options)
        if memory.dtype is torch.float64:
            memory.view(torch.int64).fill_(half_counted)
        return memory

    monkeypatch.setattr(torch, "empty", used_memory)
    check_step(batch, Total(True, rand(3)))


def test_a_launch_can_be_replayed_on_its_own_memory(small_tiles):
    """As a CUDA graph does: with the same tag, and with what the last replay left."""
    batch, launcher = rows((700, 2), 3), steps.Launcher
    with mock.patch.object(
        launcher, "__call__", autospec=True, side_effect=launcher.__call__
    ) as spy:
        totals = steps.plan(batch).forward(batch, Output.TOTALS, Keep.NOTHING)[0]
    expected = totals.clone()
    totals.zero_()
    launcher.__call__(*spy.call_args.args)
    assert torch.equal(totals, expected)


def test_float64_class_vectors_are_narrowed_once_for_a_large_batch(monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_NARROWED_LOGITS", 0)
    check_step(rows((9, 20), 1, "offset"), Total(True))


@pytest.mark.parametrize("classes", [4, 32])
def test_a_margin_in_float64(classes):
    check_step(rows((9, classes), 1, "margin", dtype=torch.float64), Total(True))


@pytest.mark.parametrize("size", [1.0, 1e7])
def test_a_confident_scaled_row_has_no_negative_loss(size):
    logits = size * (torch.rand(256, 10, device=DEVICE) - 1)
    logits[:, 0] += 3 * size
    batch = Rows(logits, logits.argmax(1), target_margin=rand(10).float(), logit_scale=30.0)
    losses = steps.plan(batch).forward(batch, Output.ROWS, Keep.NOTHING)[0]
    assert ((losses >= 0) & (losses < 1e-9)).all()
