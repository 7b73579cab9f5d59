import copy
import datetime
import fractions
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from robustops.averaging import WeightAverage
from robustops.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from robustops.data import BalancedSampler, make_groups
from robustops.losses import CrossEntropyLoss, GroupDROLoss


def build(width=3, optimizer_class=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width))
    optimizer = optimizer_class(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.exp(-step))
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def tensors_of(parts):
    return copy.deepcopy([parts["model"].state_dict(), parts["optimizer"].state_dict()["state"]])


def draw():
    return random.gauss(), np.random.randn(), torch.rand(()).item()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "run.pt"


def test_round_trip(path):
    saved, loaded = build(), build()
    save_checkpoint(path, **saved, step=7, notes={"a": [1.5]})
    expected = draw()
    assert load_checkpoint(path, **loaded) == {"step": 7, "notes": {"a": [1.5]}}
    assert draw() == expected
    assert_close(tensors_of(loaded), tensors_of(saved), rtol=0, atol=0)
    assert loaded["scheduler"].state_dict() == saved["scheduler"].state_dict()
    assert list(path.parent.iterdir()) == [path]
    assert torch.load(path, weights_only=True)["robustops_checkpoint"] == 1


def test_a_compiled_models_file_loads_into_a_plain_one(path):
    saved, loaded = build(), build()
    save_checkpoint(path, **saved | {"model": torch.compile(saved["model"], backend="eager")})
    load_checkpoint(path, model=loaded["model"])
    assert_close(loaded["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    save_checkpoint(path, step=1)
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        save_checkpoint(path, step=fractions.Fraction(2))

    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(path, step=3)
    assert load_checkpoint(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


def test_no_damage_goes_unnoticed(path):
    saved, loaded = build(), build()
    save_checkpoint(path, **saved)
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="damaged"):
            load_checkpoint(path, **loaded)
    refused = 0
    # The archive's directory, at its end, has no checksum of its own.
    for position in [*range(0, len(whole), 211), *range(len(whole) - 1200, len(whole) - 1050)]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            load_checkpoint(path, **loaded)
        except CheckpointError:
            refused += 1
        else:  # padding, a date or the like
            assert_close(tensors_of(loaded), tensors_of(saved), rtol=0, atol=0)
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": torch.ones(1)}, "not a robustops checkpoint"),
        ({"robustops_checkpoint": 2}, "format version 2"),
        ({"robustops_checkpoint": 1, "code": fractions.Fraction(1)}, "not a checkpoint"),
    ],
)
def test_foreign_files(tmp_path, content, message):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"model": build(width=4)["model"]}, "size mismatch for 1.weight"),
        (lambda: {"optimizer": build(width=4)["optimizer"]}, "parameter shapes"),
        (lambda: build(optimizer_class=torch.optim.SGD), "Adam .*, not SGD"),
        (lambda: {"extra": nn.Identity()}, "holds no extra"),
        (lambda: {"batch_size": 64}, "batch_size 32, not 64"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(path, change, message):
    save_checkpoint(path, **build(), batch_size=32)
    parts = dict(reversed((build() | change()).items()))
    before, random_state = tensors_of(parts), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(path, **parts)
    assert_close(tensors_of(parts), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_mismatch_undoes_an_averagers_loading(path):
    def averaged(**options):
        parts = build(**options)
        parts["averager"] = WeightAverage(parts["model"])
        parts["averager"].update()
        return parts

    save_checkpoint(path, **averaged(), head=nn.Linear(1, 1))
    parts = averaged()
    before = parts["averager"].state_dict()["means"], tensors_of(parts)
    with pytest.raises(CheckpointError, match="the head in"):
        load_checkpoint(path, **parts, head=nn.Linear(1, 2))
    after = parts["averager"].state_dict()["means"], tensors_of(parts)
    assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "given", "restore", "is_restored"),
    [
        ("model", "model", None, False),
        ("model optimizer", "model", None, False),
        ("model averager", "model averager", None, False),
        ("model optimizer criterion", "model criterion", None, False),
        ("model optimizer scheduler", "model optimizer", None, True),
        ("model criterion sampler", "model criterion sampler", None, True),
        ("model criterion", "model criterion", None, True),
        ("model", "model", True, True),
        ("model optimizer", "model optimizer", False, False),
    ],
)
def test_only_resuming_restores_the_random_state(path, saved, given, restore, is_restored):
    parts = build() | {"criterion": GroupDROLoss(2), "sampler": BalancedSampler([0, 1])}
    parts["averager"] = WeightAverage(parts["model"])
    save_checkpoint(path, **{name: parts[name] for name in saved.split()}, step=1)
    resumed = draw()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(5)
    seeded = draw()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(5)
    loaded = {name: parts[name] for name in given.split()}
    load_checkpoint(path, restore_random_state=restore, **loaded)
    assert draw() == (resumed if is_restored else seeded)


def test_a_hand_written_loop_resumes_to_the_same_bits(path):
    def train(steps, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        parts = {"model": model, "optimizer": optimizer, "criterion": GroupDROLoss(2)}
        first = load_checkpoint(path, **parts)["step"] if path.exists() else 0
        for step in range(first, steps):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)  # moved by hand, and so state
            optimizer.zero_grad()
            parts["criterion"](model(torch.randn(8, 4)), *torch.randint(2, (2, 8))).backward()
            optimizer.step()
        save_checkpoint(path, **parts, step=steps)
        return model.state_dict()

    expected = train(6, seed=0)
    path.unlink()
    train(3, seed=0)
    assert_close(train(6, seed=1), expected, rtol=0, atol=0)


def sgd(**options):
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n: sgd(lr=n / 10), "lr 0.1, not 0.2"),
        (lambda n: sgd(momentum=n / 10), "momentum 0.1, not 0.2"),
        (lambda n: torch.optim.lr_scheduler.MultiStepLR(sgd(), [n, 9]), "[1, 9], not [2, 9]"),
        (lambda n: nn.CrossEntropyLoss(torch.tensor([1.0, n])), "[1.0, 1.0], not [1.0, 2.0]"),
        (lambda n: CrossEntropyLoss(torch.tensor([1.0, n])), "[1.0, 1.0], not [1.0, 2.0]"),
    ],
)
def test_loading_does_not_undo_a_new_setting(path, make, message):
    save_checkpoint(path, part=make(1))
    load_checkpoint(path, part=make(1))
    with pytest.raises(CheckpointError) as error:
        load_checkpoint(path, part=make(2))
    assert message in str(error.value)


def test_groups_come_back_as_groups(path):
    days = [datetime.date(2020, 1, day) for day in (2, 1, 2)]
    groups = make_groups(place=["land", "water", "land"], day=days)
    save_checkpoint(path, groups=groups, splits={"train": groups})
    loaded = load_checkpoint(path, groups=groups)
    for each in (loaded["groups"], loaded["splits"]["train"]):
        assert (each.names, each.values) == (groups.names, groups.values)
        assert_close((each.ids, each.counts), (groups.ids, groups.counts))
        assert each.encode(place=["water"], day=days[:1]).tolist() == [3]
    with pytest.raises(CheckpointError, match="saved with groups"):
        load_checkpoint(path, groups=make_groups(place=["water", "land", "land"], day=days))


@pytest.mark.parametrize("is_saved_wrapped", [True, False])
def test_data_parallel_adds_nothing_to_a_file(path, is_saved_wrapped):
    saved, loaded = build()["model"], build()["model"]
    save_checkpoint(path, model=nn.DataParallel(saved) if is_saved_wrapped else saved)
    load_checkpoint(path, model=loaded if is_saved_wrapped else nn.DataParallel(loaded))
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("0.weight", math.nan),
        ("0.weight", -math.inf),
        ("1.running_mean", math.nan),
        ("1.running_var", math.inf),
    ],
)
def test_a_diverged_model_does_not_replace_a_good_file(path, name, value):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    save_checkpoint(path, model=model)
    good = path.read_bytes()
    model.state_dict()[name][0] = value
    with pytest.raises(CheckpointError, match=f"{name} of the model is no longer finite"):
        save_checkpoint(path, model=model)
    assert path.read_bytes() == good
    save_checkpoint(path.with_name("for debugging.pt"), model=model)


def test_a_poisoned_optimizer_does_not_replace_a_good_file(path):
    parts = build()
    save_checkpoint(path, **parts)
    parts["optimizer"].state[parts["model"][0].bias]["exp_avg"].fill_(math.nan)
    with pytest.raises(CheckpointError, match="exp_avg of the optimizer"):
        save_checkpoint(path, **parts)


def test_masks_and_sentinels_are_saved(path):
    model, criterion = nn.Linear(2, 2).half(), GroupDROLoss(2)
    nn.init.constant_(model.weight, 6e4)  # finite, unlike its sum
    model.mask = nn.Buffer(torch.zeros(2))
    model.lowest = nn.Buffer(torch.tensor([math.inf, math.nan]))
    model.fixed_mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    save_checkpoint(path, model=model, criterion=criterion, loss=torch.tensor(1.0), step=1)
    model.mask[0] = criterion.state_dict()["log_weights"][0] = -math.inf
    save_checkpoint(path, model=model, criterion=criterion, loss=torch.tensor(math.nan), step=2)
    assert load_checkpoint(path)["step"] == 2
