"""Image files, loose or in a folder for each class."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from distopt.data import source
from distopt.data.examples import Examples, ReadOptions
from distopt.data.lazy import on_demand
from distopt.devices import total_memory
from distopt.errors import InputError

# Pillow knows more formats, but opens some of them (EPS) by running them.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LONGEST_SIDE = 256
_THREADS = 8
_THREADED_PIXELS = 1 << 14  # smaller images are decoded faster than threads take turns
_BATCH = 256
_UNDECODED = "[\udc80-\udcff]"


def visible(folder: Path) -> list[Path]:
    """What `folder` holds, in order, without what operating systems and editors leave there."""
    names = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in names if path.name not in ("__MACOSX", "@eaDir"))


def find_images(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """The image files in `folder` and below."""
    if (real := folder.resolve()) in above:  # A link that leads in a circle.
        return []
    found = []
    for path in visible(folder):
        if path.is_dir():
            found += find_images(path, (*above, real))
        elif path.suffix.lower() in SUFFIXES:
            found.append(path)
    return found


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.") from error


def _header(path: str) -> tuple[int, int, int, bool]:
    """Channels, height and width of the upright image, and whether it has 16 bits."""
    with _opened(path) as image:
        channels = 1 if Image.getmodebase(image.mode) == "L" else 3
        # A PNG would be decoded just to look for its orientation.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return channels, *(image.size if turned else image.size[::-1]), image.mode.startswith("I")


def _brightest(path: str) -> int:
    with _opened(path) as image:
        return int(np.asarray(image).max())


def _white(paths: list[str], deep: np.ndarray) -> int:
    """Cameras and scanners fill only some of 16 bits. All of a data set is scaled alike."""
    with ThreadPoolExecutor(_THREADS) as pool:
        bits = max(pool.map(_brightest, compress(paths, deep)), default=65535).bit_length()
    if bits > 12 and not deep.all():  # beside 8-bit files, these are ordinary dark pictures
        bits = 16
    return 2 ** min(max(bits, 8), 16) - 1


@dataclass(frozen=True)
class _ImageFiles:
    """Like an array of uint8 pixels: upright, on white where transparent, stretched to `shape`."""

    paths: Sequence[str]
    shape: tuple[int, ...]
    white: int
    threaded: bool

    def __getitem__(self, rows: Sequence[int]) -> np.ndarray:
        with ThreadPoolExecutor(_THREADS) as pool:  # Pillow decodes outside Python's lock
            images = pool.map(self._decode, rows) if self.threaded else map(self._decode, rows)
            return np.fromiter(images, np.dtype((np.uint8, self.shape)), len(rows))

    def _decode(self, row: int) -> np.ndarray:
        channels, height, width = self.shape
        with _opened(self.paths[row]) as image:
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip.
                levels = np.asarray(image).clip(0, self.white).astype(np.int32) * 255 // self.white
                image = Image.fromarray(levels.astype(np.uint8))
            elif image.mode == "F":
                raise ValueError("its pixels are floats of no known range; pass them as an array")
            if image.has_transparency_data and channels != 4:
                paper = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(paper, image.convert("RGBA"))
            image = image.convert(_MODES[channels])
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _target_shape(headers: np.ndarray, options: ReadOptions) -> tuple[int, ...]:
    """The model's or the user's shape; else the median size, in colour if any image is."""
    shape = (options.schema and options.schema.input_shape) or options.image_shape
    if not shape:
        sides = np.sort(headers[:, 1:3], axis=0)[len(headers) // 2]
        sides = np.maximum(np.round(sides * min(1, LONGEST_SIDE / sides.max())), 1)
        return int(headers[:, 0].max()), int(sides[0]), int(sides[1])
    shape = (1, *shape) if len(shape) == 2 else tuple(shape)
    if len(shape) != 3 or shape[0] not in _MODES or min(shape) < 1:
        raise InputError(
            f"Image files cannot be brought to the shape {shape}. It must be (channels, height, "
            "width), with 1, 3 or 4 channels."
        )
    if (need := 4 * _BATCH * math.prod(shape)) > total_memory():
        raise InputError(
            f"image_shape={shape} is too large: a batch of {_BATCH} such images needs "
            f"{need // 10**9:,} GB, more than this machine's memory."
        )
    return shape


def read_images(files: Sequence[Path], options: ReadOptions, labels: Any = None) -> Examples:
    """The images in `files`, decoded now if they fit in memory."""
    paths, size = [str(file.absolute()) for file in files], len(files)
    headers = np.array([_header(path) for path in paths])
    shape = _target_shape(headers, options)
    white = options.schema.white if options.schema else _white(paths, headers[:, 3])
    large = np.median(headers[:, 1] * headers[:, 2]) >= _THREADED_PIXELS
    pixels = _ImageFiles(paths, shape, white, bool(large))
    fits = size * math.prod(shape) <= source.MEMORY_LIMIT
    examples = Examples(pixels[range(size)], labels) if fits else on_demand(pixels, labels, size)
    return replace(examples, facts={"white": white}, origins=[str(file) for file in files])


def read_image_folder(folder: Path, options: ReadOptions) -> Examples:
    """Images labelled by the name of the subfolder that holds them."""
    if options.labelled:
        files = [file for sub in visible(folder) if sub.is_dir() for file in find_images(sub)]
    else:
        files = find_images(folder)
    if not files:
        raise InputError(
            f"{folder} holds no data set. Expected IDX files, or a subfolder of images for each "
            "class, such as cat/1.png and dog/2.jpg."
        )
    names = [unicodedata.normalize("NFC", file.relative_to(folder).parts[0]) for file in files]
    if options.labelled and (odd := [name for name in set(names) if re.search(_UNDECODED, name)]):
        raise InputError(f"The name of the class folder {odd[0]!a} is not UTF-8. Rename it.")
    if options.labelled and options.schema is None and len(set(names)) == 1:
        raise InputError(
            f"{folder} has images in only one subfolder, {names[0]!r}, and each subfolder is a "
            "class. Give the folder that holds one subfolder for each class."
        )
    examples = read_images(files, options, np.array(names) if options.labelled else None)
    return replace(examples, files=[file.relative_to(folder).as_posix() for file in files])
