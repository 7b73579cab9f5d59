"""Group DRO and CVaR: worked values, long runs against the oracle, and their state."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import robustops
from robustops import GroupCVaRLoss, GroupDROLoss
from tests.support import oracle
from tests.support.samples import Sample

COUNTS = [100, 25, 4, 16]
CRITERIA = pytest.mark.parametrize(
    "make",
    [
        lambda **options: GroupDROLoss(
            4, step_size=0.3, group_counts=COUNTS, adjustment=1, **options
        ),
        lambda **options: GroupCVaRLoss(COUNTS, alpha=0.5, **options),
    ],
    ids=["dro", "cvar"],
)


def step(criterion, losses, groups, device="cpu"):
    losses = torch.tensor(losses, dtype=torch.float32, device=device)
    return criterion.reduce(losses, torch.tensor(groups, dtype=torch.long, device=device))


def assert_step_as(expected, criterion, losses, group, device):
    totals = oracle.group_totals(losses.double(), losses >= 0, group, criterion.num_groups)
    loss = criterion.reduce(losses.to(device), group.to(device))
    assert_close(loss.cpu(), expected(*totals).float(), rtol=1e-6, atol=1e-7)
    assert_close(criterion.group_weights.cpu(), expected.q.float(), rtol=0, atol=1e-7)


def snapshot(criterion):
    return {name: value.cpu().clone() for name, value in criterion.state_dict().items()}


@pytest.mark.parametrize(
    ("options", "steps", "loss", "weights"),
    [
        ({}, 1, 1.784853, [0.243967, 0.209984, 0.297982, 0.248067]),
        ({"absent": "baseline"}, 2, 1.949035, [0.233761, 0.173175, 0.348731, 0.244333]),
        ({"absent": "zero"}, 1, 1.875484, [0.256355, 0.220647, 0.313113, 0.209886]),
        ({"absent": "zero"}, 2, 2.136251, [0.256216, 0.189809, 0.382229, 0.171746]),
        (
            {"absent": "zero", "adjustment": 2},
            1,
            2.479120,
            [0.247226, 0.217088, 0.327111, 0.208575],
        ),
        (
            {"absent": "zero", "normalize": True},
            1,
            1.662484,
            [0.251374, 0.24564, 0.259229, 0.243757],
        ),
        (None, 1, 2.275862, [0.862069, 0, 0.137931, 0]),
    ],
)
def test_worked_values(device, options, steps, loss, weights):
    criterion = GroupCVaRLoss(COUNTS)
    if options is not None:
        criterion = GroupDROLoss(4, step_size=0.1, group_counts=COUNTS, **options)
    for _ in range(steps):
        returned = step(criterion, [1, 3, 0.5, 4], [0, 0, 1, 2], device)
    assert returned.item() == pytest.approx(loss, abs=1e-6)
    assert criterion.group_weights.tolist() == pytest.approx(weights, abs=1e-6)


@pytest.mark.parametrize(
    ("num_groups", "options"),
    [
        (1, {}),
        (11, {"lagged": True, "smoothing": 0.1}),
        (5, {"group_counts": [9, 4, 1, 7, 0], "adjustment": [1, 0, 2, 3, 4], "normalize": True}),
        (3, {"absent": "zero", "reference_loss": [0.5, 2.0, 1.0], "smoothing": 0.2}),
        (1500, {"normalize": True}),
    ],
)
def test_dro_follows_the_oracle(device, num_groups, options):
    criterion = GroupDROLoss(num_groups, step_size=0.4, **options)
    expected = oracle.GroupDRO(num_groups, step_size=0.4, **options)
    for _ in range(4):
        sample = Sample((9, 6), "ignored", num_groups=int(expected.trained.sum()))
        inputs = sample.build(device, torch.float64)
        rows = inputs.expected_rows(inputs.logits)
        totals = oracle.group_totals(rows, inputs.counted(), inputs.group, num_groups)
        wanted = expected(*(x.cpu() for x in totals)).to(device)
        loss = criterion(inputs.logits, inputs.target, inputs.group)
        assert_close(loss, wanted, rtol=1e-12, atol=0)
        gradients = (torch.autograd.grad(3 * x, inputs.logits) for x in (loss, wanted))
        assert_close(*gradients, rtol=1e-11, atol=1e-15)
        assert_close(criterion.group_weights.cpu(), expected.q.float())


@pytest.mark.parametrize(("size", "alpha"), [(7, 0.3), (7, 1.0), (7, 1e-4), (70, 0.5), (1100, 0.1)])
@pytest.mark.parametrize("lagged", [False, True])
def test_cvar_follows_the_greedy_rule(device, size, alpha, lagged):
    counts = torch.randint(1, 50, (size,)).tolist()
    options = {"alpha": alpha, "adjustment": 0.5, "lagged": lagged}
    criterion, expected = GroupCVaRLoss(counts, **options), oracle.GroupCVaR(counts, **options)
    for _ in range(3):
        assert_step_as(expected, criterion, torch.rand(4), torch.randperm(size)[:4], device)


@pytest.mark.parametrize("kind", ["GroupDRO", "GroupCVaR"])
def test_empty_groups_and_a_zero_among_the_adjustments(device, kind):
    counts = torch.randint(1, 50, (100,)).index_fill(0, torch.randperm(100)[:27], 0)
    trained = counts.nonzero().flatten()
    adjustment = torch.full((100,), 2.0).index_fill(0, trained[0], 0)
    options = {"group_counts": counts.tolist(), "adjustment": adjustment.tolist()}
    options |= {"num_groups": 100, "step_size": 0.5} if kind == "GroupDRO" else {"alpha": 0.3}
    criterion = getattr(robustops, f"{kind}Loss")(**options)
    expected = getattr(oracle, kind)(**options)
    for _ in range(2):
        assert_step_as(expected, criterion, torch.rand(10), trained[:10], device)
    assert not criterion.group_weights.cpu()[counts == 0].any()


def test_cvar_recovers_from_a_huge_loss(device):
    criterion = GroupCVaRLoss([1, 1], alpha=0.5)
    step(criterion, [1000, 0], [0, 1], device)
    step(criterion, [0, 8000], [0, 1], device)
    assert criterion.group_weights.tolist() == [1, 0]
    step(criterion, [0, 1000], [0, 1], device)
    assert criterion.group_weights.tolist() == [0, 1]


def test_weights_recover_from_a_huge_loss(device):
    criterion = GroupDROLoss(2, step_size=1.0)
    step(criterion, [1000, 0], [0, 1], device)
    assert criterion.group_weights.tolist() == [1, 0]
    step(criterion, [0, 1000], [0, 1], device)
    assert criterion.group_weights.tolist() == pytest.approx([0.5, 0.5])


def test_normalize_with_all_losses_zero(device):
    criterion = GroupDROLoss(2, normalize=True)
    assert step(criterion, [0, 0], [0, 1], device) == 0
    assert criterion.group_weights.tolist() == [0.5, 0.5]


@CRITERIA
def test_steps_that_leave_the_state_alone(device, make):
    criterion = make()
    step(criterion, [1, 2], [0, 1], device)
    before = snapshot(criterion)
    assert step(criterion, [math.inf, 2], [0, 1], device) == math.inf
    assert step(criterion, [math.nan, 2], [3, 1], device).isnan()
    assert step(criterion, [], [], device) == 0
    with torch.no_grad():
        validation = step(criterion, [5, 2], [0, 1], device)
    with torch.inference_mode():
        assert step(criterion, [5, 2], [0, 1], device) == validation
    assert step(criterion.eval(), [5, 2], [0, 1], device) == validation
    assert_close(snapshot(criterion), before, rtol=0, atol=0)


def test_a_row_from_a_group_without_training_examples(device):
    if robustops.backend_name() == "triton":
        pytest.skip("a device-side assertion; see test_gpu.py")
    for criterion in (GroupDROLoss(3, group_counts=[5, 0, 5]), GroupCVaRLoss([5, 0, 5])):
        before = snapshot(criterion)
        with pytest.raises(ValueError, match="group holds 1, but group_counts"):
            step(criterion, [1, 2], [0, 1])
        assert_close(snapshot(criterion), before)
        assert step(criterion.eval(), [0, 2], [0, 1]) == 0


@CRITERIA
def test_padded_row_losses_equal_the_fused_call(device, make):
    inputs = Sample((5, 7, 6), "ignored sample_groups", num_groups=4).build(device, torch.float32)
    fused = make()(inputs.logits, inputs.target, inputs.group)
    reduced = make().reduce(inputs.loss("none"), inputs.group, inputs.counted())
    assert_close(fused, reduced)
    assert_close(*(torch.autograd.grad(x, inputs.logits) for x in (fused, reduced)))


@CRITERIA
def test_second_derivatives(device, make):
    inputs = Sample((4, 3), num_groups=4).build(device, torch.float64)
    criterion = make()
    criterion(inputs.logits, inputs.target, inputs.group)
    criterion.eval()
    assert torch.autograd.gradgradcheck(
        lambda z: criterion(z, inputs.target, inputs.group), inputs.logits, fast_mode=True
    )


@CRITERIA
def test_state_survives_saving_copying_and_casting(device, make):
    criterion = make(weight=[1, 2])
    step(criterion, [1, 2, 3], [0, 1, 2], device)
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(criterion).half().state_dict(), file)
    file.seek(0)
    resumed = torch.nn.Sequential(make(weight=[0, 0])).bfloat16()
    resumed.load_state_dict(torch.load(file, weights_only=True))
    twins = [resumed[0], copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))]
    expected = step(criterion, [3, 1], [3, 1], device)
    for twin in twins:
        assert step(twin, [3, 1], [3, 1], device) == expected
        assert_close(snapshot(twin), snapshot(criterion), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (GroupDROLoss(3).state_dict(), "size mismatch for log_weights"),
        (GroupDROLoss(2, group_counts=[1, 0]).state_dict(), "other empty groups"),
        ({"log_weights": torch.zeros(2), "level": torch.full((2,), math.nan)}, "level holds NaN"),
        ({"level": torch.ones(2)}, "Missing key.*log_weights"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(saved, message):
    criterion = GroupDROLoss(2)
    step(criterion, [1, 2], [0, 1])
    before = snapshot(criterion)
    with pytest.raises(RuntimeError, match=message):
        criterion.load_state_dict(saved)
    assert_close(snapshot(criterion), before, rtol=0, atol=0)


def test_replaced_state_is_checked_before_it_is_written():
    criterion, memory = GroupDROLoss(4), torch.zeros(8)
    criterion.log_weights = memory[:4]
    with pytest.raises(ValueError, match=r"log_weights must be of its usual type"):
        step(criterion, [1], [0])
    assert not memory.any()


def test_a_module_loaded_onto_another_device_does_not_trust_its_old_one():
    file = io.BytesIO()
    torch.save(GroupDROLoss(2), file)
    file.seek(0)
    criterion = torch.load(file, map_location="meta", weights_only=False)
    with pytest.raises(ValueError, match="on the meta device"):
        step(criterion, [1, 1], [0, 1])


def test_data_parallel_is_refused():
    assert callable(torch.nn.Module._replicate_for_data_parallel)
    with pytest.raises(RuntimeError, match="DataParallel would drop the state"):
        GroupDROLoss(2)._replicate_for_data_parallel()


def test_a_pre_hook_can_rename_saved_state():
    trained, fresh = GroupDROLoss(2, step_size=1), GroupDROLoss(2)
    step(trained, [1, 2], [0, 1])
    fresh.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update(log_weights=state.pop("old"))
    )
    fresh.load_state_dict({"old": trained.log_weights, "level": trained.level})
    assert torch.equal(fresh.group_weights, trained.group_weights)
