import sys

import numpy as np
import pytest
import torch


def read(example, monkeypatch, *arguments):
    settings = example("settings")
    monkeypatch.setattr(sys, "argv", ["recipe", "data", *arguments])
    cpu = {"steps": 10, "batch_size": 40, "workers": 0, "rates": [0.1], "pretrained": True}
    paper = {"steps": 99, "rates": [0.2, 0.3], "pretrained": False}
    return settings.read_setting(settings.setting_options("", cpu), lambda _: paper)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", (10, [0.1], True)),
        ("--paper", (99, [0.2, 0.3], False)),
        ("--steps 10 --paper --pretrained", (10, [0.2, 0.3], True)),
    ],
)
def test_a_given_option_holds_in_either_setting(example, monkeypatch, arguments, expected):
    setting = read(example, monkeypatch, *arguments.split())
    assert (setting.steps, setting.rates, setting.pretrained) == expected


@pytest.mark.parametrize(("balanced", "share"), [(False, 0.1), (True, 0.5)])
def test_training_batches_last_the_whole_run(example, monkeypatch, balanced, share):
    torch.manual_seed(0)
    groups = (torch.arange(50) < 5).long()
    rows = np.zeros((50, 2, 2, 3), np.uint8), 1 - groups, groups
    setting = read(example, monkeypatch)
    batches = list(example("images").training_batches(setting, rows, [], balanced=balanced))
    images, labels, drawn = map(torch.cat, zip(*batches, strict=True))
    assert (len(batches), images.shape) == (10, (400, 3, 2, 2))
    assert labels.equal(1 - drawn)
    assert drawn.float().mean() == pytest.approx(share, abs=0.07)
