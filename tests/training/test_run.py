"""What a run takes from its trainer, and when."""

import pytest
import torch
import torch.nn.functional as F

from robustops import Trainer
from tests.support.problems import make_model
from tests.support.trainers import BATCHES, VALIDATION, build, spoilt, weights_of


def test_each_fit_reads_the_attributes_as_it_begins():
    trainer = build(val_every=2, log=lambda *_: setattr(trainer, "val_every", 1))
    for expected in ([2, 4], [1, 2, 3, 4]):
        history = trainer.fit(BATCHES, VALIDATION, epochs=1)
        assert [each.step for each in history.validations] == expected
    trainer.val_every = 0
    with pytest.raises(ValueError, match="val_every must be a whole number"):
        trainer.fit(BATCHES, VALIDATION, epochs=1)


def test_a_subclass_may_take_its_own_steps_and_the_run_numbers_them():
    class Twice(Trainer):
        def step(self, batches):
            super().step(batches)
            return super().step(batches)

    model, plain = make_model(), build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    twice = Twice(model, optimizer, F.cross_entropy, device="cpu", progress=False)
    with pytest.warns(RuntimeWarning, match="step 3 was skipped"):
        history = twice.fit([*BATCHES[:2], spoilt(BATCHES[0]), *BATCHES[2:]], epochs=1)
    assert (history.steps, history.skipped_steps) == (5, [3])
    plain.fit([batch for batch in BATCHES for _ in range(2)], epochs=1)
    assert torch.equal(weights_of(twice), weights_of(plain))


def test_steps_by_hand_are_guarded_and_leave_a_runs_history_alone():
    trainer = build()
    history = trainer.fit(BATCHES, epochs=1)
    assert trainer.step(BATCHES[:1]).isfinite()
    with pytest.warns(RuntimeWarning, match="step 2 was skipped"):
        assert trainer.step([spoilt(BATCHES[0])]) is None
    assert (history.steps, history.skipped_steps) == (4, [])
    assert weights_of(trainer).isfinite().all()
