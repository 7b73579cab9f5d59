import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from robustops.checkpoint import load_checkpoint
from tests.support.problems import make_data, make_model, split
from tests.support.trainers import (
    BATCHES,
    VALIDATION,
    build,
    needs_cuda,
    spoilt,
    state_of,
    stateful_trainer,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:step .* was skipped")


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("parts", "value"), [(1, math.nan), (2, math.inf)])
def test_a_bad_input_leaves_no_trace(precision, device, parts, value):
    options = {"precision": precision, "accumulation_steps": parts, "device": device}
    clean, hit = (stateful_trainer(skip_non_finite=True, **options) for _ in range(2))
    expected = clean.fit(BATCHES * 2, VALIDATION, epochs=1)
    bad_step = [*BATCHES[: parts - 1], spoilt(BATCHES[1], value)]
    with pytest.warns(RuntimeWarning, match=f"step {4 // parts + 1} was skipped"):
        history = hit.fit([*BATCHES, *bad_step, *BATCHES], VALIDATION, epochs=1)
    assert history.skipped_steps == [4 // parts + 1]
    assert history.train_loss.values == expected.train_loss.values
    assert_close(state_of(hit), state_of(clean), rtol=0, atol=0)


@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_a_bad_gradient_under_a_finite_loss_leaves_no_trace(value):
    clean, hit = stateful_trainer(), stateful_trainer()
    factors = iter([1, 1, value])
    hit.model[0].weight.register_hook(lambda grad: grad * next(factors, 1))
    clean.fit(BATCHES, epochs=1)
    assert hit.fit([*BATCHES[:2], BATCHES[0], *BATCHES[2:]], epochs=1).skipped_steps == [3]
    assert_close(state_of(hit), state_of(clean), rtol=0, atol=0)


def test_a_lazy_layers_statistics_are_kept_once_they_exist():
    clean, hit = (make_model(nn.LazyBatchNorm1d()) for _ in range(2))
    build(clean).fit(BATCHES, epochs=1)
    build(hit).fit([*BATCHES[:2], spoilt(BATCHES[0]), *BATCHES[2:]], epochs=1)
    assert_close(hit.state_dict(), clean.state_dict(), rtol=0, atol=0)


def test_sparse_gradients_are_judged():
    model = nn.Embedding(4, 3, sparse=True)
    factors = iter([1, math.nan])
    trainer = build(model, lambda z, y: F.cross_entropy(z * next(factors, 1), y))
    assert trainer.fit([(g, y) for _, y, g in BATCHES], epochs=1).skipped_steps == [2]
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(
    ("bad_steps", "message"),
    [
        (range(5, 21), "every step from 5 to 14"),
        (range(17, 21), "every step from 17 to 20"),
        ([step for step in range(1, 21) if step % 3], "14 of 20 steps were skipped"),
    ],
)
def test_a_run_that_keeps_diverging_is_an_error(bad_steps, message):
    batches = [spoilt(BATCHES[0]) if step in bad_steps else BATCHES[1] for step in range(1, 21)]
    trainer = build()
    with pytest.raises(FloatingPointError, match=message):
        trainer.fit(batches, epochs=1)
    assert weights_of(trainer).isfinite().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("saves", [True, False])
def test_without_skipping_a_later_error_names_the_step(tmp_path, device, saves):
    batches = BATCHES * 40
    batches[44] = spoilt(batches[44])
    options = {"checkpoint": tmp_path / "run.pt", "checkpoint_every": 20} if saves else {}
    trainer = stateful_trainer(skip_non_finite=False, device=device, **options)
    trainer.scheduler.gamma = 0.99
    with pytest.raises(FloatingPointError, match="step 45 was not finite"):
        trainer.fit(batches, epochs=1)
    assert trainer.averager.num_updates == (60 if saves else 63)  # step 64 brings the news
    if saves:
        load_checkpoint(tmp_path / "run.pt", model=trainer.model)
        assert weights_of(trainer).isfinite().all()
        again = stateful_trainer(skip_non_finite=True, device=device, **options)
        again.scheduler.gamma = 0.99
        assert again.fit(batches, steps=50).skipped_steps == [45]


def test_weights_that_the_optimizer_spoils_are_neither_saved_nor_returned(tmp_path):
    trainer = build(checkpoint=tmp_path / "run.pt")
    trainer.fit(BATCHES[:1], epochs=1)
    saved = (tmp_path / "run.pt").read_bytes()
    trainer.optimizer.register_step_post_hook(lambda *_: trainer.model[0].bias.data.div_(0))
    with pytest.raises(FloatingPointError, match=r"0\.bias is not finite after step 2"):
        trainer.fit(BATCHES[:1], epochs=2)
    assert (tmp_path / "run.pt").read_bytes() == saved


def test_a_bad_input_stays_out_of_the_averages_batch_norm():
    trainer = stateful_trainer(batch_norm_batches=500)
    history = trainer.fit([*BATCHES, spoilt(BATCHES[0]), *BATCHES], VALIDATION, epochs=1)
    assert trainer.model[1].running_var.isfinite().all()
    assert math.isfinite(history.result.loss)


def test_a_selection_among_nans_is_an_error():
    with pytest.raises(FloatingPointError, match="every validation gave NaN"):
        build().fit(BATCHES, [spoilt(VALIDATION[0])], epochs=2)


def test_the_loss_scale_finds_its_level_without_a_warning():
    trainer = build(
        criterion=nn.CrossEntropyLoss(reduction="sum"), lr=1e-3, precision=torch.float16
    )
    with warnings.catch_warnings(action="error"):
        history = trainer.fit(split(make_data(512), 512), epochs=12)
    assert history.skipped_steps[:4] == [1, 2, 3, 4]
    assert len(history.skipped_steps) < 12
