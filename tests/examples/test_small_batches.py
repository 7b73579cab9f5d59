from argparse import Namespace

import pytest
import torch

import robustops
from tests.support.data_folders import write_adult, write_idx
from tests.support.encoders import write_encoder


def test_the_rules_agree_on_an_easy_task(run, tmp_path):
    write_adult(tmp_path)
    table = run("small_batches", tmp_path, "--seeds", 0, "--steps", 20)
    assert [row["16 x 4"] for row in table.values()] == [100] * 3


@pytest.mark.parametrize("dataset", ["mnist", "mnli"])
def test_the_other_sets_fill_the_table(run, tmp_path, dataset):
    write_idx(tmp_path / "MNIST/raw", training_copies=300, compress=False)
    labels = ("contradiction", "entailment", "neutral")
    pairs = [f"red w{n}\t{('never', 'red')[n % 2]}\t{labels[n % 3]}" for n in range(60)]
    (tmp_path / "dev.tsv").write_text("\n".join(["sentence1\tsentence2\tgold_label", *pairs]))
    encoder = write_encoder(tmp_path / "encoder", "red never")
    options = ("--dataset", dataset, encoder, "--seeds", 0, "--steps", 1)
    table = run("small_batches", tmp_path, *options)
    assert [0 <= cell <= 100 for row in table.values() for cell in row.values()] == [True] * 15


def test_compensation_keeps_the_rare_groups_through_a_split(example):
    script, generator = example("small_batches"), torch.Generator().manual_seed(0)

    def gaussians(agreement):
        labels = torch.arange(4000) % 2
        shortcut = labels ^ (torch.rand(4000, generator=generator) > agreement)
        noise = torch.randn(4000, 2, generator=generator) * torch.tensor([1.0, 0.3])
        return 2 * torch.stack([labels, shortcut], 1) - 1 + noise, labels, 2 * labels + shortcut

    train, test = gaussians(0.95), gaussians(0.5)
    task, args = script.Task(list, 0.05, 0.0), Namespace(steps=80, device=torch.device("cpu"))

    def worst_group(absent, regime):
        model = script.fit(task, train, absent, script.REGIMES[regime], 0, args)
        return robustops.evaluate(model, [test]).worst_group_accuracy

    split = worst_group("compensated", "16 x 4")
    assert split > worst_group("compensated", "Batch 64") - 0.03
    assert split > worst_group("baseline", "16 x 4") + 0.1
