"""What people do with a criterion without having read the manual."""

import copy
import json
import math
import pickle
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import robustops as ro
from tests.support.every_loss import CRITERIA, Batch, each, value_and_gradient
from tests.support.processes import run_on_ranks

Z, Y = torch.arange(12.0).sin().view(4, 3), torch.tensor([0, 1, 2, 0])


@pytest.mark.parametrize("option", ["is_binary", "logit_scale", "lable_smoothing"])
@pytest.mark.parametrize(
    "call",
    [
        lambda **o: ro.CrossEntropyLoss()(Z, Y, **o),
        lambda **o: ro.GroupDROLoss(3)(Z, Y, Y, **o),
        lambda **o: ro.GGDLoss()(Z, Y, Z, **o),
        lambda **o: ro.group_cross_entropy(Z, Y, Y, 3, **o),
        lambda **o: ro.debiased_cross_entropy(Z, Y, Z, **o),
        lambda **o: ro.GroupCVaRLoss([1, 2], **o),
        lambda **o: ro.ImportanceWeightedLoss([1, 2], **o),
        lambda **o: ro.PairwiseMarginLoss.balanced([1, 2], **o),
    ],
)
def test_an_unknown_option_is_a_type_error(call, option):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{option}'"):
        call(**{option: True})


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("options", [(None, 1, None, "sum", 0.1), (False,), (None, -100, False)])
def test_torchs_positional_options(options):
    weight = torch.tensor([1.0, 2, 3])
    criteria = ro.CrossEntropyLoss(weight, *options), nn.CrossEntropyLoss(weight, *options)
    assert_close(*(criterion(Z, Y) for criterion in criteria))


def test_what_torch_accepts_and_refuses():
    assert_close(ro.cross_entropy(Z[0], Y[1:2]), F.cross_entropy(Z[0], Y[1:2]))
    with pytest.raises(ValueError, match="ignore_index=1 names a class id"):
        ro.cross_entropy(Z, Z.softmax(1), ignore_index=1)


def test_class_weights_changed_in_place_are_followed(device):
    weight = torch.ones(3)
    criterion, input, target = ro.CrossEntropyLoss(weight), Z.to(device), Y.to(device)
    criterion(input, target)
    weight[0] = 5
    assert_close(criterion(input, target).cpu(), F.cross_entropy(Z, Y, weight))


def test_counts_keyed_by_text_are_read_as_ids():
    counts = Counter({label: label + 1 for label in range(12)})
    as_json = json.loads(json.dumps(counts, sort_keys=True))
    expected = ro.prior_offset(range(1, 13))
    assert_close(ro.prior_offset(dict(sorted(as_json.items()))), expected)


@each(CRITERIA)
def test_a_criterion_built_in_inference_mode_trains(loss):
    batch = Batch.random("cpu")
    with torch.inference_mode():
        call = loss.make(batch)
    assert_close(value_and_gradient(call, batch), value_and_gradient(loss.make(batch), batch))


def test_criteria_in_a_model_that_from_pretrained_builds(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.head = nn.Linear(3, 3)
            self.weighted = ro.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))
            self.grouped = ro.GroupDROLoss(3, step_size=1)
            self.post_init()

        def forward(self):
            return self.weighted(self.head(Z), Y) + self.grouped(self.head(Z), Y, Y // 2)

    model = Model(transformers.PretrainedConfig())
    model()
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path).train()
    assert len(list(loaded.parameters())) == 2
    assert_close((loaded(), loaded.state_dict()), (model(), model.state_dict()))

    # As version 0.2.0 stored it.
    older = {key: value for key, value in model.state_dict().items() if "absence" not in key}
    model.save_pretrained(tmp_path, state_dict=older)
    model.grouped.absence.zero_()
    loaded = Model.from_pretrained(tmp_path).train()
    assert len(list(loaded.parameters())) == 2
    assert_close((loaded(), loaded.state_dict()), (model(), model.state_dict()))


def test_a_subclass_with_its_own_loss_accumulates():
    class Hinge(ro.Criterion):
        def forward(self, input, target):
            return F.multi_margin_loss(input, target)

    with ro.accumulate(Hinge(), Y.split([1, 3])) as share:
        assert_close(share(Z[:1], Y[:1]) + share(Z[1:], Y[1:]), Hinge()(Z, Y))


def test_importance_weights_with_class_weights_accumulate():
    criterion = ro.ImportanceWeightedLoss([1, 2, 5], weight=[1.0, 4, 2])
    rows = F.cross_entropy(Z, Y, criterion.weight, reduction="none") * criterion.importance[Y]
    with criterion.accumulate(Y.split([1, 3]), Y.split([1, 3])):
        split = criterion(Z[:1], Y[:1], Y[:1]) + criterion(Z[1:], Y[1:], Y[1:])
    assert_close([split, criterion(Z, Y, Y)], [rows.sum().float() / 8] * 2)


@pytest.mark.parametrize("calls", [1, 4])
def test_the_curriculum_counts_optimiser_steps(calls):
    model, criterion = nn.Linear(3, 3), ro.GGDLoss(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        for call in range(calls):
            if step or not call:  # How many calls make a step is known after the first.
                assert criterion.curriculum == pytest.approx(math.sin(math.pi * step / 16))
            (criterion(model(Z), Y, Z) / calls).backward()
        optimizer.step()
        assert criterion.state_dict()["step"] == step + 1


@pytest.mark.parametrize("calls", [1, 4])
def test_a_step_count_set_by_hand_is_kept(calls):
    criterion = ro.GGDLoss(100)
    optimizer = torch.optim.SGD(nn.Linear(3, 3).parameters(), 0.1)
    for start in (50, 80, 0):
        criterion.step.fill_(start)
        assert criterion.curriculum == pytest.approx(math.sin(math.pi * start / 200))
        for _ in range(calls):
            criterion(Z, Y, Z)
        optimizer.step()
        assert criterion.step == start + 1


def test_a_compiled_optimiser_moves_the_curriculum():
    model, criterion = nn.Linear(3, 3), ro.GGDLoss(8)
    step = torch.compile(torch.optim.SGD(model.parameters(), 0.1).step, backend="eager")
    for _ in range(3):
        for _ in range(2):
            criterion(model(Z), Y, Z).backward()
        step()
    assert criterion.step == 3


def test_a_rare_group_keeps_its_weight_in_small_batches():
    """With q held at 1/2, each group should get half of all the gradient."""
    criterion, received = ro.GroupDROLoss(2, step_size=0), torch.zeros(2)
    for group in (torch.rand(2000, 4) < 0.05).long():
        losses = torch.ones(4, requires_grad=True)
        criterion.reduce(losses, group).backward()
        received.index_add_(0, group, losses.grad)
    assert (received / received.sum()).tolist() == pytest.approx([0.5, 0.5], abs=0.04)


def test_a_state_without_the_rate_of_absence_starts_it_afresh():
    criterion, older = ro.GroupDROLoss(3), ro.GroupDROLoss(3, absent="baseline")
    for each_criterion in (criterion, older):
        each_criterion(Z, Y, Y // 2)
    older.load_state_dict(criterion.state_dict())
    criterion.load_state_dict(older.state_dict())
    assert not criterion.absence.any()


def on_two_ranks(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    own = [dist.new_group([each]) for each in range(2)][rank]
    criterion = ro.GroupDROLoss(3, process_group=own)
    for twin in (copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))):
        alone = ro.GroupDROLoss(3, synchronize=False)
        assert_close(twin(Z * rank, Y, Y), alone(Z * rank, Y, Y))

    mesh, batch = init_device_mesh("cpu", (2,)), (Z[:3], Y[:3])
    calls = [
        lambda z, y: ro.cross_entropy(z, y, torch.tensor([1.0, 2, 5])),
        lambda z, y: ro.cross_entropy(z, y, reduction="none"),
        lambda z, y: ro.group_cross_entropy(z, y, y, 3).mean,
        lambda z, y: ro.GroupDROLoss(3, step_size=1)(z, y, y),
        lambda z, y: ro.GroupDROLoss(3, loss="sigmoid")(z, z.detach() > 0, y),
    ]
    for call in calls:
        whole = batch[0].clone().requires_grad_()
        expected = call(whole, batch[1])
        expected.sum().backward()
        for placement in (Replicate(), Shard(0), Shard(1)):
            logits = distribute_tensor(batch[0], mesh, [placement]).requires_grad_()
            by_row = Shard(0) if placement == Shard(0) else Replicate()
            loss = call(logits, distribute_tensor(batch[1], mesh, [by_row]))
            loss.sum().backward()
            assert_close((loss.full_tensor(), logits.grad.full_tensor()), (expected, whole.grad))
    return True


def test_process_groups_and_dtensors(tmp_path):
    assert run_on_ranks(on_two_ranks, tmp_path) == [True, True]
