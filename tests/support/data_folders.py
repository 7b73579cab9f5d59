import gzip
import itertools
import struct

import numpy as np
from PIL import Image

# An untrained backbone of timm's, so that nothing is downloaded.
TINY = (
    "--backbone",
    "test_resnet",
    "--no-pretrained",
    "--size",
    32,
    "--batch-size",
    8,
    "--seeds",
    0,
)


def write_image(path, color, size=(20, 24)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(path)


def write_idx(folder, training_copies, compress):
    """MNIST's four files. An image of class k is blank but for the k-th band of rows."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, copies in (("train", training_copies), ("t10k", 10)):
        labels = np.tile(np.arange(10, dtype=np.uint8), copies)
        images = np.repeat(np.arange(28) // 2 == labels[:, None], 28, 1).astype(np.uint8) * 255
        files = {
            "images-idx3": struct.pack(">4i", 2051, len(labels), 28, 28) + images.tobytes(),
            "labels-idx1": struct.pack(">2i", 2049, len(labels)) + labels.tobytes(),
        }
        for name, data in files.items():
            path = folder / f"{split}-{name}-ubyte{'.gz' * compress}"
            path.write_bytes(gzip.compress(data) if compress else data)


def write_adult(folder):
    """Age and education decide the income. The test file has a country that training lacks."""

    def lines(copies, country, ending):
        people = itertools.product(range(copies), (0, 1), ("Male", "Female"), ("White", "Other"))
        return "".join(
            f"{25 + 30 * rich + n}, ?, 77516, {('11th', 'Masters')[rich]}, {7 + 7 * rich}, "
            f"Divorced, Sales, Unmarried, {race}, {sex}, {n}, {n % 2}, {40 + n % 3}, {country}, "
            f"{('<=50K', '>50K')[rich]}{ending}\n"
            for n, rich, sex, race in people
        )

    (folder / "adult.data").write_text(lines(10, "Peru", "") + "\n")
    (folder / "adult.test").write_text("|1x3 Cross validator\n" + lines(3, "Laos", ".") + "\n")
