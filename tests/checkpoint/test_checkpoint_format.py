"""A stored file of each format version must open whole and resume. Never write one again.

checkpoint_v1.pt.xz is `xz -9e` of the file that `train(path, steps=SAVED_STEPS)` left.
"""

import dataclasses
import lzma
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from robustops.averaging import SWAD
from robustops.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from robustops.checkpoint.parts import restore_parts
from robustops.data import BalancedSampler
from robustops.losses import GGDLoss, GroupDROLoss
from robustops.training import History, Trainer

# Mid-epoch, between two logged steps, with a segment open in a valley that has started.
SAVED_STEPS, ALL_STEPS = 7, 12
ROWS = torch.arange(24)
DATA = TensorDataset((1.7 * torch.arange(48.0)).sin().view(24, 2), ROWS % 2, ROWS % 7 % 3)


def train(path, steps):
    """Nothing here draws from torch's generator, whose stream a new torch may change."""
    model, biased = nn.Linear(2, 2), nn.Linear(2, 2)
    parameters = [*model.parameters(), *biased.parameters()]
    nn.utils.vector_to_parameters(torch.arange(12.0).cos(), parameters)
    optimizer = torch.optim.Adam(parameters, 0.1)
    criterion = GGDLoss(ALL_STEPS, base=GroupDROLoss(3, step_size=0.5, absent="baseline"))
    history = Trainer(
        model,
        optimizer,
        criterion,
        biased_models=biased,
        averager=SWAD(model, n_converge=1, tolerance_ratio=10, restart=False),
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        val_every=3,
        log_every=2,
        group_names=["a", "b", "c"],
        checkpoint=path,
        device="cpu",
        progress=False,
    ).fit(DataLoader(DATA, 6, sampler=BalancedSampler(DATA.tensors[2])), [DATA[:]], steps=steps)
    return parameters, criterion.state_dict(), dataclasses.asdict(history)


def assert_holds(found, expected, **tolerance):
    """`found` may have further keys, as the states of a later torch may."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, **tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair, **tolerance)
    elif isinstance(expected, torch.Tensor | float):
        assert_close(found, expected, equal_nan=True, **tolerance)
    else:
        assert found == expected


@pytest.fixture
def path(tmp_path):
    stored = Path(__file__).with_name("checkpoint_v1.pt.xz").read_bytes()
    (tmp_path / "run.pt").write_bytes(lzma.decompress(stored))
    return tmp_path / "run.pt"


def test_version_1_opens_whole(path, monkeypatch):
    stored = torch.load(path, weights_only=True)
    assert stored["robustops_checkpoint"] == 1
    assert stored["ranks"][0]["history"]["steps"] == SAVED_STEPS

    def load_and_save_again(path, content, parts, **options):
        restore_parts(path, content, parts, **options)
        save_checkpoint(path.with_name("again.pt"), **parts)

    monkeypatch.setattr("robustops.training.resuming.restore_parts", load_and_save_again)
    train(path, SAVED_STEPS)
    again = torch.load(path.with_name("again.pt"), weights_only=True)
    # The run had finished, so what it resumed from is not the model of its file.
    state = stored["ranks"][0]
    assert not torch.equal(state["model"]["weight"], state["last_weights"]["weight"])
    state["model"], state["last_weights"] = state["last_weights"], None
    state["averager"]["version"] = 2  # SWAD's state is otherwise the same
    for content in (stored, again):
        del content["ranks"][0]["random state"]["cuda"]  # set if another test has used a GPU
        for moment in ("now", "epoch_start"):
            del content["ranks"][0]["data"][moment]["random"]["cuda"]
        history = History()  # its stored form has become more compact
        history.load_state_dict(content["ranks"][0]["history"])
        content["ranks"][0]["history"] = dataclasses.asdict(history)
    assert_holds(again["ranks"], stored["ranks"], rtol=0, atol=0)


def test_version_1_gives_its_result(path):
    model = nn.Linear(2, 2)
    load_checkpoint(path, model=model)
    assert_close(list(model.parameters()), train(None, SAVED_STEPS)[0][:2], rtol=1e-4, atol=1e-5)


def test_version_1_resumes_as_if_never_stopped(path):
    resumed, expected = train(path, ALL_STEPS), train(None, ALL_STEPS)
    for validation in expected[2]["validations"]:
        validation.pop("worst_group_loss", None)  # the file's validations predate it
    assert_holds(resumed, expected, rtol=1e-4, atol=1e-5)


def test_a_renamed_class_opens_its_files_by_its_declared_kind(tmp_path):
    class Before(nn.Linear):
        pass

    class After(nn.Linear):
        checkpoint_kind = "Before"

    class Child(After):
        pass

    save_checkpoint(tmp_path / "run.pt", model=(saved := Before(1, 1)))
    load_checkpoint(tmp_path / "run.pt", model=(loaded := After(1, 1)))
    assert torch.equal(loaded.weight, saved.weight)
    with pytest.raises(CheckpointError, match="model Before, not Child"):
        load_checkpoint(tmp_path / "run.pt", model=Child(1, 1))
