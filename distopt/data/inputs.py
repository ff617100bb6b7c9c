"""New files to predict on."""

import math
import os
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distopt.data import idx, images
from distopt.data.arrays import ArraySource
from distopt.data.batch import parts
from distopt.data.examples import Request, check_fits
from distopt.data.prepare import to_source
from distopt.data.read import is_frame, read, read_path
from distopt.data.schema import Schema
from distopt.data.source import Source
from distopt.errors import InputError


def load_inputs(paths: Any, schema: Schema) -> tuple[list[str], Source]:
    """A name for each example in some files and folders, or in a DataFrame, and the examples.

    Labels are passed over, and the targets are zeros.
    """
    request = Request(schema, labelled=False, label=schema.label)
    if is_frame(paths):
        return list(map(str, paths.index)), to_source(read(paths, request), schema)
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in paths for file in _expand(Path(path).expanduser())]
    if not files:
        raise InputError("Name at least one file or folder to predict on.")
    names: list[str] = []
    sources = []
    for is_image, run in groupby(files, lambda file: file.suffix.lower() in images.SUFFIXES):
        for group in [list(run)] if is_image else [[file] for file in run]:
            if is_image:
                examples = images.read_images(group, None, request)
            else:
                examples = read_path(group[0], request)
                examples = examples.test(request) if examples.test else examples
            sources.append(to_source(examples, schema))
            names += examples.origins or (f"{group[0]}[{n}]" for n in range(len(examples.inputs)))
    return names, sources[0] if len(sources) == 1 else _joined(sources, len(names), schema)


def _expand(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder at {path}.")
    if not path.is_dir() or idx.image_files(path):
        return [path]
    if found := images.find_images(path):
        return found
    raise InputError(f"{path} holds no images.")


def _joined(sources: list[Source], size: int, schema: Schema) -> Source:
    check_fits(4 * size * math.prod(schema.input_shape or ()), "This mix of files")
    chunks = [parts(batch.inputs)[0] for source in sources for batch in source.chunks(1024)]
    if len(shapes := {tuple(chunk.shape[1:]) for chunk in chunks}) > 1:
        raise InputError(f"The files hold examples of different shapes: {sorted(shapes)}.")
    return ArraySource(torch.cat(chunks).numpy(), np.zeros(size, np.int64))
