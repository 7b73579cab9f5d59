import base64
import json

import numpy as np
import pytest
import torch

# For each question, its commonest answer in training and its commonest in the test.
ANSWERS = {"What colour is it?": ("red", "blue"), "Is it wet?": ("yes", "no")}


@pytest.fixture
def folder(tmp_path):
    """Both layouts. An image shows an answer half the time, and the test flips a 70% prior."""
    random, lines = np.random.default_rng(0), []
    for is_test, (split, coco) in enumerate((("train", "train"), ("test", "val"))):
        questions, annotations = [], []
        for _ in range(500):
            image, regions = len(lines), np.zeros((3, 4), np.float32)
            for kind, (question, answers) in enumerate(ANSWERS.items()):
                right = int(random.random() < 0.3) ^ is_test
                regions[kind, 2 * kind + right] = 3 * (random.random() < 0.5)
                ids = {"image_id": image, "question_id": 2 * image + kind}
                votes = [answers[right]] * 8 + ["unsure"] * 2
                questions.insert(0, {**ids, "question": question})
                annotations.append(
                    {
                        **ids,
                        "question_type": question.split()[0].lower(),
                        "multiple_choice_answer": answers[right],
                        "answers": [{"answer": vote} for vote in votes],
                    }
                )
            lines.append(f"{image}\t64\t48\t3\tAAAA\t{base64.b64encode(regions).decode()}\r\n")
        files = {
            f"vqacp_v2_{split}_questions": questions,
            f"vqacp_v2_{split}_annotations": annotations,
            f"v2_OpenEnded_mscoco_{coco}2014_questions": {"questions": questions},
            f"v2_mscoco_{coco}2014_annotations": {"annotations": annotations},
        }
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (tmp_path / "trainval_resnet101_faster_rcnn_genome_36.tsv").write_text("".join(lines))
    return tmp_path


def test_both_layouts_read_alike(example, folder):
    rows = example("vqa").read_questions(folder, "vqacp")
    assert rows.equals(example("vqa").read_questions(folder, "vqa"))
    assert list(rows["words"][:2]) == [["what", "colour", "is", "it"], ["is", "it", "wet"]]


def test_scores_are_soft_and_the_prior_comes_from_training_rows(example, folder):
    script = example("vqa")
    rows = script.read_questions(folder, "vqacp")
    rows.at[1000, "answers"] = ["red"] * 3 + ["blue"] + ["unsure"] * 6
    regions = script.read_regions(folder / script.FEATURES, set(rows["image"]))
    questions = script.Questions(rows, regions, torch.arange(1000))
    batch = questions.batch(torch.tensor([1000]))
    columns = questions.answers.get_indexer(["red", "blue", "yes", "no"])
    red = (rows["commonest"][:1000] == "red").sum() / 500
    assert batch.target[0, columns].tolist() == pytest.approx([0.9, 0.3, 0, 0])
    assert batch.prior[0, columns].tolist() == pytest.approx([red, 1 - red, 0, 0])


def test_a_missing_image_is_named(example, folder):
    script = example("vqa")
    with pytest.raises(ValueError, match="lacks 1 of the images, such as 5000"):
        script.read_regions(folder / script.FEATURES, {3, 5000})


def test_ggd_does_not_fall_back_on_the_prior(run, folder):
    table = run("vqa", folder, "--seeds=0", "--steps=150", "--width=16", "--learning-rate=0.02")
    assert table["ERM"]["In distribution"] > 80
    for method in ("GGD_gs", "GGD_cr"):
        # No rule that ignores the image passes 100 over the two priors together.
        assert table[method]["Test"] > table["ERM"]["Test"] + 10
        assert table[method]["Test"] + table[method]["In distribution"] > 140
