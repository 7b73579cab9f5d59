import gzip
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
