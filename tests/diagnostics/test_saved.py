"""Version 0.2.0 wrote the file, with what each object gave. Never regenerate it."""

import io
import lzma
import pickle
from pathlib import Path

import torch


def test_subspaces_and_results_that_were_saved_whole_open():
    content = lzma.decompress(Path(__file__).with_name("saved_0_2_0.pt.xz").read_bytes())
    stored = torch.load(io.BytesIO(content))
    models, (gap, plane) = pickle.loads(stored["pickle"])
    for model, output in zip(models, stored["outputs"], strict=True):
        torch.testing.assert_close(
            [model(stored["input"]), model.merged()(stored["input"])], [output] * 2
        )
    assert str(plane) == stored["tables"][1]
    assert [f"{loss:.3f}" for loss in gap.test.loss] == [
        line.split()[-2] for line in stored["tables"][0].splitlines()[2:]
    ]
