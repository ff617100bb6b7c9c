"""A run's one stream of TensorBoard events."""

import io
import math
import struct
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as layout_metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from distopt.errors import RunError
from distopt.report import Summaries
from distopt.runs.curves import LAYOUT
from distopt.runs.folder import EVENTS
from distopt.runs.journal import Journal
from distopt.runs.storage import Storage, to_json

_PREFIX = "events.out.tfevents."
_REWRITTEN = ("_hparams_/", layout_metadata.CONFIG_SUMMARY_TAG, "result/")
_MOST_PICTURES = 64
_SHEET_PIXELS = 280


class Board:
    """Writes nothing until `rewind` has said where the run stands."""

    _journal: Journal

    def __init__(self, storage: Storage, settings: Mapping[str, Any]) -> None:
        self._storage = storage
        parent, _, name = storage.location.rpartition("/")  # the table shows an id's start only
        self._hparams = hparams_pb(dict(_flattened(settings)), trial_id=f"{name} in {parent}")
        self._is_open = False
        self._superseded: list[str] = []
        """Files to empty, once the one that has their events is stored."""

    def rewind(self, generation: int) -> None:
        """Moves the events up to `generation` to a new file, and empties the old one.

        TensorBoard's readers disagree about markers that purge steps, so the steps really go.
        A server that is already running follows a new file, but not one that shrinks, and with
        `--load_fast=false` it stalls for good if the file that it was reading disappears.
        """
        storage = self._storage
        self.publish()
        self.close()
        with storage.writing(_PREFIX):
            sizes = storage.sizes()
            earlier = sorted(name for name, size in sizes.items() if size and _stamp(name))
            stamp = max([int(time.time()), *(_stamp(name) + 1 for name in sizes)])
            self._journal, self._is_open = Journal(storage, f"{_PREFIX}{stamp}.distopt"), True
            self._add(0, file_version="brain.Event:2")
            self._add(0, session_log=SessionLog(status=SessionLog.START))
            self._add(0, summary=_layout())
            self._add(0, summary=self._hparams)
            # There are two only if a move was cut short, and then the first is the whole one.
            for name in earlier[:1]:
                with storage.fs.open(storage.path(name), "rb") as file:
                    self._journal.file.writelines(_records(file, generation))
        self._superseded = earlier
        self.publish()

    def scalars(self, generation: int, point: Mapping[str, float]) -> None:
        summary = Summary()
        for tag, value in point.items():
            if value is not None and math.isfinite(value):
                summary.value.add(tag=tag, simple_value=value)
        if summary.value:
            self._add(generation, summary=summary)

    def summaries(self, generation: int, summaries: Summaries) -> None:
        summary = Summary()
        for name, array in summaries.histograms.items():
            values = np.asarray(array, dtype=np.float64)
            if (values := values[np.isfinite(values)]).size:
                summary.value.add(tag=_grouped(name), histo=_histogram(values))
        for name, pictures in summaries.images.items():
            if pictures.size:
                summary.value.add(tag=_grouped(name), image=_sheet(pictures))
        if summary.value:
            self._add(generation, summary=summary)

    def finish(self, generation: int, figures: Mapping[str, Any]) -> None:
        scores = {
            f"result/{name}": value
            for name, value in figures.items()
            if name.startswith(("val_", "test_")) and isinstance(value, int | float)
        }
        self.scalars(generation, scores)

    def publish(self) -> None:
        """A failed upload is made up for by the next one, and never ends a run."""
        if not self._is_open:
            return
        try:
            self._journal.publish(durably=bool(self._superseded))
            while self._superseded:
                self._storage.write(self._superseded[-1], b"")
                self._superseded.pop()
        except RunError as error:
            if self._storage.local or self._storage.refusal:
                raise
            warnings.warn(f"TensorBoard's page may lag behind. {error}", stacklevel=1)

    def close(self) -> None:
        if self._is_open:
            self._journal.close()
        self._is_open = False

    def _add(self, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        with self._storage.writing(self._journal.name):
            RecordWriter(self._journal.file).write(event.SerializeToString())


def _stamp(name: str) -> int:
    """The number in the name of one of distopt's event files; 0 for any other file."""
    return int(match[1]) if (match := EVENTS.fullmatch(name)) else 0


def _records(file: IO[bytes], generation: int) -> Iterator[bytes]:
    """The measurements up to `generation`, as they are stored, until one that a crash tore.

    TensorBoard's own reader checks every byte in Python, which is too slow for a recovery.
    """
    while len(header := file.read(12)) == 12:  # a length and its checksum
        (length,) = struct.unpack("<Q4x", header)
        body = file.read(min(length, 2**28) + 4)  # the event and its checksum
        if len(body) != length + 4:
            return
        try:
            event = Event.FromString(body[:-4])
        except DecodeError:
            continue
        values = event.summary.value
        if values and event.step <= generation and not values[0].tag.startswith(_REWRITTEN):
            yield header + body


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Settings as HParams takes them: dotted names, and only numbers, booleans and text."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**53):
            yield f"{prefix}{name}", value
        elif value is not None:
            yield f"{prefix}{name}", to_json(value).decode().strip('"\n')[:200]


def _layout() -> Summary:
    layout = layout_pb2.Layout()
    for title, charts in LAYOUT.items():
        category = layout.category.add(title=title)
        for name, pattern in charts.items():
            category.chart.add(title=name).multiline.tag.append(f"^{pattern}")
    summary = Summary()
    value = summary.value.add(
        tag=layout_metadata.CONFIG_SUMMARY_TAG, metadata=layout_metadata.create_summary_metadata()
    )
    value.tensor.dtype = "DT_STRING"
    value.tensor.string_val.append(layout.SerializeToString())
    return summary


def _grouped(name: str) -> str:
    return name if "/" in name else f"weights/{name}"


def _histogram(values: np.ndarray) -> HistogramProto:
    low, high = values.min(), values.max()
    margin = 1e-6 * (max(abs(low), abs(high)) or 1)  # equal values need buckets too
    counts, edges = np.histogram(values, bins=30, range=(low - margin, high + margin))
    return HistogramProto(
        min=low,
        max=high,
        num=values.size,
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )


def _sheet(pictures: np.ndarray) -> Summary.Image:
    """`[count, channels, height, width]` as one grid, each picture stretched to full contrast."""
    tiles = np.nan_to_num(pictures[:_MOST_PICTURES].astype(np.float64), posinf=0, neginf=0)
    if tiles.shape[1] != 3:
        tiles = tiles.mean(1, keepdims=True).repeat(3, 1)
    tiles -= tiles.min((1, 2, 3), keepdims=True)
    tiles *= 255 / tiles.max((1, 2, 3), keepdims=True).clip(1e-30)
    count, _, height, width = tiles.shape
    columns = min(count, 2 ** math.ceil(math.log2(count) / 2))
    rows = math.ceil(count / columns)
    sheet = Image.new("RGB", (columns * (width + 1) + 1, rows * (height + 1) + 1), "steelblue")
    for index, tile in enumerate(tiles.round().astype(np.uint8).transpose(0, 2, 3, 1)):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(tile), (column * (width + 1) + 1, row * (height + 1) + 1))
    zoom = max(1, _SHEET_PIXELS // max(sheet.size))  # a browser would blur a small one
    sheet = sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
    sheet.save(png := io.BytesIO(), "PNG")
    return Summary.Image(
        height=sheet.height, width=sheet.width, colorspace=3, encoded_image_string=png.getvalue()
    )
