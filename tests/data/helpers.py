"""Small data and comparisons that the data tests share."""

import gzip
import struct

import numpy as np
import torch
from PIL import Image

from distopt.api.inputs import load_model_and_data
from distopt.api.settings import Settings
from distopt.data import parts


def pictures(count=60, channels=1, side=8):
    """uint8 `[n, c, h, w]` images and three classes, sorted by class as a folder lists them."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, channels, side, side), np.uint8)
    return pixels, np.arange(count) * 3 // count


def for_model(data, outputs=None, **settings):
    """The data as a linear model with so many outputs gets it, or else a built-in one."""
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(outputs or 1))
    settings = {"model": model if outputs else "mlp", "data": data} | settings
    return load_model_and_data(Settings(**settings), None)[1]


def as_tensors(pixels, labels):
    return torch.tensor(pixels) / 255, torch.tensor(labels)


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    content += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_images(folder, pixels, labels, names=("ant", "bee", "cat")):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image.transpose(1, 2, 0).squeeze())
        picture.save(folder / names[label] / f"{number:03}.png")
    return folder


def equal(first, second):
    """Whether two batches hold the same bits in the same types."""
    tensors = [[*parts(batch.inputs), batch.targets] for batch in (first, second)]
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(*tensors, strict=True))


def whole(source):
    (batch,) = source.chunks(100_000)
    return batch


def assert_same_data(first, second):
    for start in (0, 16, 32, 48, 7):
        assert equal(first.train.batch(1, start, 16), second.train.batch(1, start, 16))
    assert equal(whole(first.val), whole(second.val))
