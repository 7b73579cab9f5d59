"""GroupDROTrainer's precision, its skipped steps, frozen layers and resuming with changes."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers import TrainerCallback

from robustops import CheckpointError, GroupCVaRLoss, GroupDROLoss, freeze_batch_norm
from robustops.integrations.transformers.checkpoints import CRITERION_FILE
from tests.support.transformers_runs import (
    BAMBA,
    NAMES,
    SMALL,
    VOCABULARY,
    Classifier,
    build,
    examples,
    feature_rows,
    make_trainer,
    named,
    run,
    unsplit_run,
)

STORED = Path(__file__).parent / "stored"
EACH_STEP = {"save_strategy": "steps", "save_steps": 1}
UNSPLIT = {"gradient_accumulation_steps": 1}


@pytest.fixture
def bfloat16(monkeypatch):
    """Settings for the GPU if there is one. Accelerate keeps the choice for the whole process."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    yield {"bf16": True, "use_cpu": not torch.cuda.is_available()}
    AcceleratorState._reset_state(reset_partial_state=True)


def on_one_device(trainer):
    trainer.args._n_gpu = min(trainer.args.n_gpu, 1)
    trainer._train_batch_size = trainer.args.train_batch_size
    return trainer


@pytest.mark.parametrize("evaluates_first", [False, True])
def test_gpu_bfloat16_logits_reach_the_criterion_uncopied(tmp_path, bfloat16, evaluates_first):
    model, seen = build("LlamaForCausalLM", SMALL).float(), []
    _, losses, weights = unsplit_run(build("LlamaForCausalLM", SMALL), examples(11), 8)
    trainer = on_one_device(make_trainer(tmp_path, model, examples(11), bfloat16))
    if evaluates_first:
        trainer.evaluate(examples(2))
    trainer.criterion.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model.register_forward_pre_hook(lambda _, __, keys: seen.append(set(keys)), with_kwargs=True)
    taken = run(trainer)
    inputs, logits = seen[-2:]
    assert inputs == {"input_ids"}
    assert (logits.dtype, logits.device.type) == (torch.bfloat16, trainer.args.device.type)
    assert taken[1] == pytest.approx(losses, rel=0.02)
    torch.testing.assert_close(taken[2].cpu(), weights, rtol=0.05, atol=0)
    assert trainer.predict(examples(2)).predictions.dtype == "float32"
    tokens = torch.tensor([[3, 4]], device=trainer.args.device)
    assert model(input_ids=tokens).logits.dtype == torch.float32


def test_gpu_a_small_z_loss_is_kept_in_bfloat16(tmp_path, bfloat16):
    losses = []
    for coefficient in (0.0, 1e-4):
        model = build("BambaForCausalLM", {**BAMBA, "z_loss_coefficient": coefficient}).float()
        losses += run(on_one_device(make_trainer(tmp_path, model, examples(8), bfloat16)))[1]
    # The logsumexp of the logits is at least log(VOCABULARY) plus their mean.
    assert 0.5 < (losses[1] - losses[0]) / (1e-4 * math.log(VOCABULARY) ** 2) < 5


def with_nan(rows, *places):
    for place in places:
        rows[place]["features"] = [math.nan] * 3
    return rows


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_step_on_a_nan_input_leaves_no_trace(tmp_path, accumulation):
    settings = {"gradient_accumulation_steps": accumulation, "optim": "adamw_torch"}
    rows, size = feature_rows(12), 2 * accumulation
    kept = rows[:size] + rows[2 * size :]
    clean = make_trainer(tmp_path, Classifier(), kept, settings, criterion=GroupDROLoss(3))
    clean.train()
    rows = with_nan(rows, 2 * size - 1)
    trainer = make_trainer(tmp_path, Classifier(), rows, settings, criterion=GroupDROLoss(3))
    with pytest.warns(RuntimeWarning, match="step 2 had a non-finite gradient"):
        trainer.train()
    for part in ("model", "criterion"):
        states = (getattr(each, part).state_dict() for each in (trainer, clean))
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:step .* was skipped")
def test_a_run_that_cannot_step_says_so(tmp_path):
    with pytest.raises(FloatingPointError, match="NaN on the first batch"):
        make_trainer(tmp_path, Classifier(), with_nan(feature_rows(4), 0)).train()
    with pytest.raises(FloatingPointError, match="steps 1 to 1 all had"):
        make_trainer(tmp_path, Classifier(), with_nan(feature_rows(4), 3)).train()
    rows = with_nan(feature_rows(70), *range(2, 70))
    with pytest.raises(FloatingPointError, match="steps 2 to 33 all had"):
        make_trainer(tmp_path, Classifier(), rows, UNSPLIT).train()


@pytest.mark.parametrize("how", ["eval", "eval, then evaluated", "freeze_batch_norm", "all eval"])
def test_batch_norm_in_eval_mode_stays_frozen_unless_the_whole_model_is(tmp_path, how):
    model = Classifier()
    if how == "freeze_batch_norm":
        freeze_batch_norm(model)
    (model if how == "all eval" else model.norm).eval()
    settings = {**UNSPLIT, "eval_strategy": "steps"}
    trainer = make_trainer(tmp_path, model, feature_rows(6), settings, eval_dataset=feature_rows(2))
    if how == "eval, then evaluated":
        trainer.evaluate()
    trainer.train()
    assert model.norm.num_batches_tracked == (3 if how == "all eval" else 0)
    assert model.train().norm.training == (how != "freeze_batch_norm")


def first_step(folder, **keywords):
    trainer = make_trainer(folder, build().float(), named(examples(20)), EACH_STEP, **keywords)
    trainer.args.max_steps = 1
    return trainer


def test_a_changed_criterion_applies_on_resuming(tmp_path):
    first = first_step(tmp_path, criterion=GroupDROLoss(3, weight=[1.0] * 11), group_names=NAMES)
    first.train()
    weight = torch.linspace(1, 2, 11)
    for changed in (
        GroupDROLoss(3, weight=weight.clone(), step_size=0),
        GroupDROLoss(3, step_size=0),
    ):
        resumed = first_step(tmp_path, criterion=changed, group_names=NAMES)
        resumed.args.max_steps = 2
        resumed.train(str(tmp_path / "checkpoint-1"))
        assert changed.weight is None or torch.equal(changed.weight, weight)
        torch.testing.assert_close(changed.log_weights, first.criterion.log_weights)
    with pytest.raises(CheckpointError, match=r"groups are in the order \['web', 'code'"):
        first_step(tmp_path, group_names=sorted(NAMES)).train(True)


def test_a_second_run_in_the_same_folder_is_refused(tmp_path):
    class StartAnother(TrainerCallback):
        def on_step_end(self, args, state, control, **keywords):
            first_step(tmp_path, group_names=NAMES).train()

    with pytest.raises(CheckpointError, match="in use by another run"):
        first_step(tmp_path, group_names=NAMES, callbacks=[StartAnother()]).train()
    first_step(tmp_path, group_names=NAMES).train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    first_step("~/run", group_names=NAMES).train()
    resumed = first_step("~/run", group_names=NAMES)
    resumed.train("~/run/checkpoint-1")
    resumed.save_model("~/final")
    assert {path.name for path in tmp_path.iterdir()} == {"run", "final"}
    assert (tmp_path / "final" / CRITERION_FILE).exists()


@pytest.mark.parametrize(
    ("name", "criterion"),
    [
        ("dro", lambda: GroupDROLoss(3, step_size=0.5, weight=torch.linspace(1, 2, 11))),
        ("cvar", lambda: GroupCVaRLoss([5, 4, 2], alpha=0.5)),
    ],
)
def test_resumes_the_criterion_that_0_2_0_stored(tmp_path, name, criterion):
    first_step(tmp_path, group_names=NAMES).train()
    stored = STORED / f"{name}-0.2.0.safetensors"
    shutil.copy(stored, tmp_path / "checkpoint-1" / CRITERION_FILE)
    resumed, states = first_step(tmp_path, criterion=criterion(), group_names=NAMES), []
    resumed.args.max_steps = 2
    resumed.criterion.register_forward_pre_hook(
        lambda own, _: states.append({key: each.clone() for key, each in own.state_dict().items()})
    )
    resumed.train(True)
    for key, value in load_file(stored).items():
        assert torch.equal(states[0][key], value)
    assert resumed.state.global_step == 2
