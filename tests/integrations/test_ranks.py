"""Both adapters on two gloo ranks. They share the processes, whose imports are the main cost."""

import os

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, TensorDataset
from transformers import DataCollatorWithFlattening

from robustops import BalancedSampler
from tests.support import lightning_runs
from tests.support.lightning_runs import Module, fit
from tests.support.processes import run_on_ranks
from tests.support.transformers_runs import (
    NAMES,
    assert_has,
    assert_same_run,
    build,
    examples,
    expected_metrics,
    make_trainer,
    pad,
    run,
    unsplit_run,
)

# The last batch then has repeats on both ranks, on one and on none.
EVALUATION_SIZES = (5, 7, 8)
GROUPS = [0] * 20 + [1] * 4


def run_transformers(folder):
    results = {}
    for accumulation in (4, 1):
        settings = {"gradient_accumulation_steps": accumulation, "ddp_backend": "gloo"}
        trainer = make_trainer(folder, build(), examples(40), settings, group_names=NAMES)
        results[accumulation] = run(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    results["metrics"] = [trainer.evaluate(examples(size)) for size in EVALUATION_SIZES]
    flat = make_trainer(folder, build(), None, settings, data_collator=DataCollatorWithFlattening())
    rows = [{"input_ids": row["input_ids"]} for row in examples(5)]
    results["ungrouped"] = flat.evaluate(rows)["eval_loss"]
    return results


def transformers_draws(folder):
    def collate(rows):
        drawn.extend(row["index"] for row in rows)
        return pad([{key: row[key] for key in row.keys() - {"index"}} for row in rows])

    drawn, rows = [], [{**row, "index": index} for index, row in enumerate(examples(24))]
    settings = {"ddp_backend": "gloo", "remove_unused_columns": False, "num_train_epochs": 2}
    trainer = make_trainer(folder, build(), rows, settings, data_collator=collate)
    trainer._get_train_sampler = lambda dataset: BalancedSampler(GROUPS)
    trainer.train()
    return drawn


def lightning_draws():
    class Recording(Module):
        def training_step(self, batch, index):
            drawn.extend(batch[2].tolist())
            return super().training_step(batch[:2], index)

    drawn, rows = [], TensorDataset(torch.randn(24, 3), torch.tensor(GROUPS), torch.arange(24))
    trainer = lightning_runs.make_trainer(None, Callback(), 2, strategy="ddp", devices=2)
    trainer.fit(Recording(), DataLoader(rows, 2, sampler=BalancedSampler(GROUPS)))
    return drawn


def run_lightning(rank, folder):
    class Disagreeing(Module):
        def log(self, name, value):
            # Neither rank's own losses give the valley that their mean gives.
            super().log(name, value + (-1) ** rank * self.current_epoch)

    module = Disagreeing(batch_norm=True)
    _, callback = fit(module, folder, strategy="ddp", devices=2)
    return {
        "state": module.state_dict(),
        "valley": module.mean_of_epochs(1, 2, 3),
        "path": callback.checkpoint_path,
    }


def work(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    results = run_transformers(folder / "transformers")
    results["transformers draws"] = transformers_draws(folder / "transformers")
    return (
        results | run_lightning(rank, folder / "lightning") | {"lightning draws": lightning_draws()}
    )


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return run_on_ranks(work, folder, folder)


def test_transformers_with_four_micro_batches_and_a_short_last_window(ranks):
    expected = unsplit_run(build(), examples(40), 16)  # Steps of 16, 16 and 8 rows.
    for results in ranks:
        assert_same_run(results[4], expected)


def test_transformers_without_accumulation_is_not_lagged_and_evaluates_no_repeat(ranks):
    model = build()
    expected = unsplit_run(model, examples(40), 4, lagged=False)
    for results in ranks:
        assert_same_run(results[1], expected)
        for size, metrics in zip(EVALUATION_SIZES, results["metrics"], strict=True):
            assert_has(metrics, expected_metrics(model, examples(size)))


def test_transformers_evaluates_no_repeat_in_a_flattened_batch_without_groups(ranks):
    expected = expected_metrics(build(), examples(5))["eval_loss"]
    assert [results["ungrouped"] for results in ranks] == pytest.approx([expected] * 2, rel=1e-9)


@pytest.mark.parametrize("adapter", ["transformers", "lightning"])
def test_the_ranks_share_whole_epochs_of_a_balanced_sampler(ranks, adapter):
    sampler = BalancedSampler(GROUPS)
    for epoch in (slice(12), slice(12, None)):
        drawn = [row for results in ranks for row in results[f"{adapter} draws"][epoch]]
        assert sorted(drawn) == sorted(sampler)


def test_lightning_ends_with_one_average(ranks):
    saved = torch.load(ranks[0]["path"])["state_dict"]
    for results in ranks:
        torch.testing.assert_close(results["state"], saved, rtol=0, atol=0)
        torch.testing.assert_close(results["valley"], saved["net.0.weight"])
