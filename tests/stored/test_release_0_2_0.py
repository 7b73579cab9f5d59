"""What version 0.2.0 stored opens whole, and carries on as it did there.

That release wrote the file, with the results of its own next steps. Never regenerate it.
"""

import io
import lzma
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import robustops as ro

CLASSES, GROUPS = [50, 30, 20], [40, 30, 20, 10]
CRITERIA = {
    "cross_entropy": lambda: ro.CrossEntropyLoss([1.0, 1.0, 1.1], label_smoothing=0.1),
    "dro": lambda: ro.GroupDROLoss(
        4,
        step_size=0.3,
        group_counts=GROUPS,
        adjustment=1.0,
        absent="baseline",
        weight=[1.0, 1.0, 1.0],
        logit_offset=ro.prior_offset(CLASSES),
    ),
    "dro_zero": lambda: ro.GroupDROLoss(
        4, step_size=0.3, absent="zero", normalize=True, lagged=True, smoothing=0.01
    ),
    "cvar": lambda: ro.GroupCVaRLoss(GROUPS, alpha=0.4),
    "importance": lambda: ro.ImportanceWeightedLoss(GROUPS),
    "adjusted": lambda: ro.LogitAdjustedLoss(CLASSES, tau=0.7),
    "margin": lambda: ro.PairwiseMarginLoss.consistent(CLASSES, [1.0, 2.0, 3.0]),
    "ldam": lambda: ro.PairwiseMarginLoss.ldam(CLASSES, scale=3),
    "ggd": lambda: ro.GGDLoss(10, start=0.2),
    "ggd_sigmoid": lambda: ro.GGDLoss(activation="sigmoid"),
    "ggd_dro": lambda: ro.GGDLoss(10, base=ro.GroupDROLoss(4, step_size=0.3, absent="baseline")),
}
AVERAGERS = {
    "swa": ro.WeightAverage,
    "ema": lambda model: ro.WeightAverage(model, 0.9),
    "swad": ro.SWAD,
}
each_form = pytest.mark.parametrize("form", ["whole", "state"])


def opened(content, weights_only=True):
    return torch.load(io.BytesIO(content), weights_only=weights_only)


@pytest.fixture(scope="module")
def stored():
    return opened(lzma.decompress(Path(__file__).with_name("release_0_2_0.pt.xz").read_bytes()))


def call(criterion, logits, target, group, bias_logits):
    if isinstance(criterion, ro.GGDLoss):
        return criterion(
            logits, target, bias_logits, group=group if criterion.uses_groups else None
        )
    return criterion(logits, target, group) if criterion.uses_groups else criterion(logits, target)


@each_form
@pytest.mark.parametrize("name", CRITERIA)
def test_a_criterion(stored, name, form):
    entry = stored["criteria"][name]
    if form == "whole":
        criterion = opened(entry["whole"], weights_only=False)
    else:
        criterion = CRITERIA[name]()
        criterion.load_state_dict(opened(entry["state"]))
    assert_close([call(criterion, *batch) for batch in stored["batches"]], entry["losses"])
    CRITERIA[name]().load_state_dict(criterion.state_dict())


@each_form
@pytest.mark.parametrize("name", AVERAGERS)
def test_an_averager(stored, name, form):
    entry = stored["averagers"][name]
    if form == "whole":
        averager = opened(entry["whole"], weights_only=False)
    else:
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        model.load_state_dict(opened(entry["model"]))
        averager = AVERAGERS[name](model)
        averager.load_state_dict(opened(entry["state"]))
    for parameter in averager.model.parameters():
        parameter.detach().add_(1)
    averager.update()
    if name == "swad":
        averager.observe(0.5)
    averager.copy_to()
    assert_close(dict(averager.model.state_dict()), entry["average"])


def test_a_model_that_holds_our_modules(stored):
    model = opened(stored["model"]["whole"], weights_only=False).train()
    input, target, group, _ = stored["batches"][0]
    assert not model.adjusted.model[1].training
    assert_close(model.adjusted(input), stored["model"]["output"])
    loss = model.criterion(model.adjusted.model(input), target, group)
    assert_close(loss, stored["model"]["loss"])
