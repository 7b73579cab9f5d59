import json
import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch

from tests.support.data_folders import TINY, write_image

COLORS = ("red", "green", "blue")
TRAIN, TEST = [0] * 9 + [1] * 3 + [2], [0, 1, 2]


def write_images(folder, prefix, labels):
    names = [f"{prefix}/n{label}/{number}.jpg" for number, label in enumerate(labels)]
    for name, label in zip(names, labels, strict=True):
        write_image(folder / name, COLORS[label])
    return list(zip(names, labels, strict=True))


def write_imagenet(folder):
    for split, prefix, labels in (("train", "train", TRAIN), ("test", "val", TEST)):
        lines = [f"{name} {label}\n" for name, label in write_images(folder, prefix, labels)]
        (folder / f"ImageNet_LT_{split}.txt").write_text("".join(lines))


def write_inaturalist(folder):
    for split, labels in (("train", TRAIN), ("val", TEST)):
        rows = list(enumerate(write_images(folder, f"train_val2018/{split}", labels), 7))
        index = {
            "images": [{"id": id, "file_name": name} for id, (name, _) in reversed(rows)],
            "annotations": [{"image_id": id, "category_id": label} for id, (_, label) in rows],
        }
        (folder / f"{split}2018.json").write_text(json.dumps(index))


def write_folder(folder, test=TEST):
    write_images(folder, "train", TRAIN)
    write_images(folder, "test", test)


WRITERS = {"imagenet": write_imagenet, "inaturalist": write_inaturalist, "folder": write_folder}


@pytest.mark.parametrize("dataset", WRITERS)
def test_reads_the_published_layout(example, tmp_path, dataset):
    WRITERS[dataset](tmp_path)
    splits = example("long_tail_images").load(Namespace(dataset=dataset, data=tmp_path))
    for (files, labels), expected in zip(splits, (TRAIN, TEST), strict=True):
        assert labels.tolist() == expected
        assert all(f"/n{label}/" in file for file, label in zip(files, expected, strict=True))


def test_a_test_folder_is_numbered_as_the_training_one(example, tmp_path):
    write_folder(tmp_path, test=[2])
    list_folder = example("long_tail_images").list_folder
    assert [label for _, label in list_folder(tmp_path)[1]] == [2]
    write_image(tmp_path / "test/new/0.jpg", "red")
    with pytest.raises(ValueError, match=r"no training images: \['new'\]"):
        list_folder(tmp_path)


def test_every_method_learns(run, tmp_path):
    write_imagenet(tmp_path)
    options = ("--dataset", "imagenet", *TINY, "--steps", 40, "--learning-rate", 0.02)
    table = run("long_tail_images", tmp_path, *options)
    assert [row["Balanced accuracy"] for row in table.values()] == [100, 100, 100]


def write_cifar(folder, monkeypatch, classes):
    # torchvision compares each file with the published checksum.
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    if classes == 10:
        root, meta, kind = folder / "cifar-10-batches-py", "batches.meta", ""
        copies = {f"data_batch_{number}": 1 for number in range(1, 6)} | {"test_batch": 1}
    else:
        root, meta, kind = folder / "cifar-100-python", "meta", "fine_"
        copies = {"train": 5, "test": 1}
    root.mkdir()
    (root / meta).write_bytes(pickle.dumps({f"{kind}label_names": list(map(str, range(classes)))}))
    for name, count in copies.items():
        labels = list(range(classes)) * count
        pixels = np.repeat(np.array(labels, np.uint8)[:, None], 3072, 1)
        (root / name).write_bytes(pickle.dumps({"data": pixels, f"{kind}labels": labels}))


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_is_cut_to_a_long_tail(example, tmp_path, monkeypatch, classes):
    write_cifar(tmp_path, monkeypatch, classes)
    setting = Namespace(dataset=f"cifar{classes}", data=tmp_path, imbalance=5)
    (pixels, labels), (_, test_labels) = example("long_tail_images").load(setting)
    assert labels.bincount()[[0, -1]].tolist() == [5, 1]
    assert pixels[:, 0, 0, 0].tolist() == labels.tolist()
    assert test_labels.tolist() == list(range(classes))


def test_cifar_in_the_papers_setting(run, tmp_path, monkeypatch):
    write_cifar(tmp_path, monkeypatch, 10)
    options = ("--imbalance", 5, "--steps", 2, "--batch-size", 4, "--workers", 0, "--seeds", 0)
    table = run("long_tail_images", tmp_path, "--dataset", "cifar10", "--paper", *options)
    assert list(table) == ["ERM", "Post-hoc adjustment", "Logit-adjusted loss"]


def test_resnet_32_has_its_depth(example):
    model = example("long_tail_images").resnet_32(10)
    assert sum(weight.shape[2:] == (3, 3) for weight in model.parameters()) == 31
    assert model(torch.zeros(2, 3, 32, 32, dtype=torch.uint8)).shape == (2, 10)


def test_the_cifar_schedule(example):
    schedule, setting = example("long_tail_images").schedule, Namespace(steps=6000, cosine=False)
    rates = [schedule(setting, step) for step in (49, 2900, 3000, 5000, 5999)]
    assert rates == pytest.approx([0.5, 1, 0.1, 0.01, 0.001])
