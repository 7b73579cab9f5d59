"""Parts of a run that are each right, and wrong together."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from robustops.data import BalancedSampler
from robustops.losses import (
    GGDLoss,
    GroupDROLoss,
    LogitAdjustedLoss,
    PairwiseMarginLoss,
    accumulate,
    prior_offset,
)
from robustops.training import ImportanceWeightedLoss
from tests.support.problems import make_data, split
from tests.support.trainers import BATCHES, build, weights_of

COUNTS = [340, 50, 10]
LABELS = torch.arange(3).repeat_interleave(torch.tensor(COUNTS))
DOMAINS = (torch.arange(400) % 10 == 0).long()
LONG_TAIL = TensorDataset(make_data(400)[0], LABELS, LABELS)
WEIGHT = torch.tensor([1.0, 1.0, 3.0])


@pytest.mark.parametrize(
    "criterion",
    [
        lambda: LogitAdjustedLoss(COUNTS),
        lambda: ImportanceWeightedLoss(COUNTS),
        lambda: PairwiseMarginLoss.balanced(COUNTS),
        lambda: GGDLoss(base=LogitAdjustedLoss(COUNTS)),
        lambda: GroupDROLoss(3, logit_offset=prior_offset(COUNTS)),
        lambda: GroupDROLoss(3, loss=LogitAdjustedLoss(COUNTS)),
    ],
)
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: BalancedSampler(LABELS),
        lambda: BalancedSampler(2 * LABELS + DOMAINS),
        lambda: WeightedRandomSampler(1 / torch.tensor(COUNTS)[LABELS], 400),
    ],
)
def test_an_imbalance_corrected_twice_is_refused_before_any_step(criterion, sampler):
    trainer = build(criterion=criterion())
    before = weights_of(trainer)
    with pytest.raises(ValueError, match="a second time"):
        trainer.fit(DataLoader(LONG_TAIL, 32, sampler=sampler()), epochs=1)
    assert torch.equal(weights_of(trainer), before)


@pytest.mark.parametrize(
    ("criterion", "ids"),
    [
        (lambda: LogitAdjustedLoss(COUNTS), DOMAINS),
        (lambda: ImportanceWeightedLoss(COUNTS), DOMAINS),
        (lambda: LogitAdjustedLoss(COUNTS, tau=0), LABELS),
        (lambda: LogitAdjustedLoss([5, 5, 5]), LABELS),
        (lambda: PairwiseMarginLoss.ldam(COUNTS, scale=1), LABELS),
    ],
)
def test_an_imbalance_corrected_once_trains_on_the_same_draws(criterion, ids):
    checked, plain = build(criterion=criterion()), build(criterion=criterion())
    checked.fit(DataLoader(LONG_TAIL, 100, sampler=BalancedSampler(ids)), epochs=1)
    plain.fit(list(DataLoader(LONG_TAIL, 100, sampler=BalancedSampler(ids))), epochs=1)
    assert torch.equal(weights_of(checked), weights_of(plain))


class Weighted(nn.CrossEntropyLoss):
    def forward(self, input, target):
        return 2 * super().forward(input, target)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "criterion",
    [
        lambda z, y: F.cross_entropy(z, y, WEIGHT),
        lambda z, y: F.cross_entropy(z, y, reduction="sum"),
        Weighted(WEIGHT),
    ],
)
def test_a_function_that_is_no_mean_is_refused_before_any_step(criterion, rows):
    trainer = build(criterion=criterion, accumulation_steps=16 // rows)
    nn.init.zeros_(trainer.model[-1].weight)  # every row then has the same loss
    before = weights_of(trainer)
    with pytest.raises(ValueError, match="not a plain mean"):
        trainer.fit(split(BATCHES[0], rows), epochs=1)
    assert torch.equal(weights_of(trainer), before)
    build(criterion=criterion).fit(BATCHES, epochs=1)


@pytest.mark.parametrize(
    "criterion",
    [
        lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1) + 1,
        lambda z, y: F.cross_entropy(z, y, WEIGHT, reduction="none").mean(),
        lambda z, y: F.cross_entropy(z, y) + z.square().mean(),
        functools.partial(F.cross_entropy, weight=WEIGHT),
    ],
)
def test_a_function_that_is_a_mean_equals_the_unsplit_step(criterion):
    whole, in_parts = build(criterion=criterion), build(criterion=criterion)
    assert_close(in_parts.step(split(BATCHES[0], [1, 6, 9])), whole.step(BATCHES[:1]))
    assert_close(weights_of(in_parts), weights_of(whole))


def test_a_function_that_draws_noise_draws_the_same_as_untried():
    def losses(split_as_mean):
        def noisy(z, y):
            return F.cross_entropy(z + torch.randn_like(z), y)

        noisy.split_as_mean = split_as_mean
        return build(criterion=noisy, accumulation_steps=2).fit(BATCHES, epochs=1).train_loss

    assert losses(False) == losses(True)


def test_a_trial_leaves_a_modules_state_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.scale = 0, nn.Parameter(torch.ones(()))
            self.register_buffer("rows", torch.zeros(()))

        def forward(self, z, y):
            self.calls += 1
            self.rows += len(y)
            return F.cross_entropy(z * self.scale, y)

    criterion = Counting()
    build(criterion=criterion, accumulation_steps=2).fit(BATCHES, epochs=1)
    assert (criterion.calls, criterion.rows) == (4, 64)


def test_a_scheduler_of_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="another optimizer"):
        build(scheduler=lr_scheduler.StepLR(build().optimizer, 100))


def test_a_loss_of_the_whole_batch_may_be_averaged_on_request():
    def spread(z, y):
        return z.std()

    logits, target = BATCHES[0][:2]
    with pytest.raises(ValueError, match="split_as_mean"), accumulate(spread, [target]) as share:
        share(logits, target)
    spread.split_as_mean = True
    with accumulate(spread, [target]) as share:
        assert_close(share(logits, target), logits.std())


def scheduled(schedule, **options):
    trainer = build(**options)
    trainer.scheduler = schedule(trainer.optimizer)
    return trainer


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 3]),
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.1, 4),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / 5),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer,
            [lr_scheduler.ConstantLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 4)],
            [1],
        ),
    ],
)
def test_a_schedule_in_epochs_is_refused_or_stepped_by_the_epoch(schedule):
    with pytest.raises(ValueError, match='scheduler_interval="epoch"'):
        scheduled(schedule).fit(BATCHES * 2, epochs=4)
    trainer, by_hand = scheduled(schedule, scheduler_interval="epoch"), scheduled(schedule)
    trainer.fit(BATCHES * 2, epochs=4)
    for _ in range(4):
        by_hand.optimizer.step()
        by_hand.scheduler.step()
    assert trainer.scheduler.get_last_lr() == by_hand.scheduler.get_last_lr()


def test_a_streams_schedule_is_checked_once_its_length_is_known():
    class Stream:
        def __iter__(self):
            return iter(BATCHES * 2)

    with pytest.raises(ValueError, match="half of the 32 steps"):
        scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 2)).fit(Stream(), epochs=4)


@pytest.mark.parametrize(
    ("schedule", "interval"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 8), None),
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=3), None),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 32), None),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 32), None),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 2), "step"),
    ],
)
def test_a_schedule_in_steps_runs(schedule, interval):
    trainer = scheduled(schedule, scheduler_interval=interval)
    trainer.fit(BATCHES * 2, epochs=4)
    assert trainer.scheduler.last_epoch == 32
