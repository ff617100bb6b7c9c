"""A run's TensorBoard page: its events, and the points that reports become.

torch's `SummaryWriter` cannot go back to an earlier step or write to every fsspec URL, so only
its summaries are used, and `Board` keeps the file.
"""

import math
import statistics
import struct
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import custom_scalars, histogram, image

from distopt.errors import RunError
from distopt.report import Report, Summaries, sign
from distopt.runs.folder import EVENTS
from distopt.runs.storage import Journal, Storage, to_json

_REWRITTEN = ("_hparams_/", "custom_scalars__config__", "result/")
"""Tags that a resumed run writes anew."""
_LAYOUT = {
    "Is the search alive?": {
        "Loss: best, median and worst agent": ("Multiline", ["^loss/"]),
        "Validation loss": ("Multiline", ["^validation/loss$"]),
        "Validation accuracy and metrics": ("Multiline", ["^validation/(?!loss$)"]),
        "Share of moves that improve": ("Multiline", [r"^moves/\w+_success"]),
        "Diversity and step size": ("Multiline", ["^search/(diversity|step)"]),
    },
    "Moves and refiner": {
        "Moves tried a generation": ("Multiline", [r"^moves/\w+_tried"]),
        "Loss before and after the refiner": ("Multiline", ["^refiner/(before|after)"]),
        "Gain of each hand-over": ("Multiline", ["^refiner/gain"]),
    },
    "Islands": {
        "Best loss of each island": ("Multiline", ["^islands/loss/"]),
        "Gain of a merge": ("Multiline", ["^islands/merge_gain"]),
    },
    "Speed": {
        "Candidates a second": ("Multiline", ["^speed/candidates_per_second"]),
        "Seconds a generation, by actor": ("Multiline", ["^speed/actor_seconds/"]),
        "Share of the time that each actor is busy": ("Multiline", ["^speed/busy/"]),
    },
}
_NAMED_ACTORS = 4
_NAMED_DEVICES = 64
_MOST_PICTURES = 64
_PICTURE_PIXELS = 48


class Board:
    """Writes nothing until `rewind` has said where the run stands."""

    def __init__(self, storage: Storage, settings: Mapping[str, Any]) -> None:
        self._storage = storage
        parent, _, name = storage.location.rpartition("/")  # the table shows an id's start only
        self._hparams = hparams_pb(dict(_flattened(settings)), trial_id=f"{name} in {parent}")
        self._sign = sign(bool(settings.get("maximize")))
        self._journal: Journal | None = None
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
        with storage.writing("events.out.tfevents.*"):
            sizes = storage.sizes()
            earlier = sorted(name for name, size in sizes.items() if size and _stamp(name))
            stamp = max([int(time.time()), *(_stamp(name) + 1 for name in sizes)])
            self._journal = Journal(storage, f"events.out.tfevents.{stamp}.distopt")
            self._add(0, file_version="brain.Event:2")
            self._add(0, session_log=SessionLog(status=SessionLog.START))
            self._add(0, summary=custom_scalars(_LAYOUT))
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

    def plot(self, reports: list[Report], previous: Report) -> None:
        """One point for the reports that have come since the `previous` point."""
        last = reports[-1]
        point = _latest(reports) | _moves(reports) | _islands(reports)
        means = _actor_seconds(reports)
        point |= _by_actor("speed/actor_seconds", means, _NAMED_ACTORS, "fastest", "slowest")
        point |= {f"validation/{name}": value for name, value in last.validation.items()}
        if turn := last.handover:
            point |= {f"refiner/{name}": value for name, value in vars(turn).items()}
            point["refiner/gain"] = self._sign * (turn.before - turn.after)
        if (seconds := last.seconds - previous.seconds) > 0:
            scored = last.evaluations - previous.evaluations
            point["speed/candidates_per_second"] = scored / seconds
            busy = [min(1.0, it * len(reports) / seconds) for it in means]
            point |= _by_actor("speed/busy", busy, _NAMED_DEVICES, "least", "most")
        self.scalars(last.generation, point)

    def summaries(self, generation: int, summaries: Summaries) -> None:
        for name, array in summaries.histograms.items():
            if (values := array[np.isfinite(array)].astype(float)).size:
                margin = 1e-6 * (np.abs(values).max() or 1)  # equal values need buckets too
                edges = np.linspace(values.min() - margin, values.max() + margin, 31)
                self._add(generation, summary=histogram(_grouped(name), values, edges))
        for name, pictures in summaries.images.items():
            if pictures.size:
                self._add(generation, summary=image(_grouped(name), _legible(pictures)))

    def publish(self) -> None:
        """A failed upload is made up for by the next one, and never ends a run."""
        if not self._journal:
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
        if self._journal:
            self._journal.close()
        self._journal = None

    def _add(self, step: int, **content: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **content)
        RecordWriter(self._journal).write(event.SerializeToString())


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


def _latest(reports: list[Report]) -> dict[str, float]:
    """The last value of each metric, since not every generation measures every one."""
    point = {f"search/{name}": value for each in reports for name, value in each.extra.items()}
    for tag in ("loss/best", "loss/median", "loss/worst", "search/diversity", "search/step"):
        values = (getattr(each, tag.partition("/")[2]) for each in reversed(reports))
        if (value := next((each for each in values if each is not None), None)) is not None:
            point[tag] = value
    return point


def _moves(reports: list[Report]) -> dict[str, float]:
    point = {}
    for kind in ("exploration", "intensification"):
        moves = [getattr(each, kind) for each in reports]
        if tried := sum(each.tried for each in moves):
            point[f"moves/{kind}_tried"] = tried / len(reports)
            point[f"moves/{kind}_success"] = sum(each.improved for each in moves) / tried
    return point


def _islands(reports: list[Report]) -> dict[str, float]:
    losses = enumerate(reports[-1].islands)
    point = {f"islands/loss/{at}": loss for at, loss in losses if loss is not None}
    if gains := [each.merge_gain for each in reports if each.merge_gain is not None]:
        point["islands/merge_gain"] = sum(gains) / len(gains)
    return point


def _actor_seconds(reports: list[Report]) -> list[float]:
    """Each actor's, as a mean over the generations."""
    count = len(reports[-1].actor_seconds)
    rows = [each.actor_seconds for each in reports if len(each.actor_seconds) == count]
    return [sum(column) / len(rows) for column in zip(*rows, strict=True)]


def _by_actor(tag: str, values: list[float], most: int, low: str, high: str) -> dict[str, float]:
    """A curve for each of at most `most` actors, and for more, three."""
    named = {str(index): value for index, value in enumerate(values)}
    if len(values) > most:
        named = {low: min(values), "median": statistics.median(values), high: max(values)}
    return {f"{tag}/{name}": value for name, value in named.items()}


def _grouped(name: str) -> str:
    return name if "/" in name else f"weights/{name}"


def _legible(pictures: np.ndarray) -> np.ndarray:
    """`[count, channels, height, width]`, each stretched to full contrast, enlarged and framed."""
    tiles = np.nan_to_num(pictures[:_MOST_PICTURES].astype(float), posinf=0, neginf=0)
    if tiles.shape[1] != 3:
        tiles = tiles.mean(1, keepdims=True)
    tiles -= tiles.min((1, 2, 3), keepdims=True)
    tiles /= tiles.max((1, 2, 3), keepdims=True).clip(1e-30)
    zoom = max(1, _PICTURE_PIXELS // max(tiles.shape[2:]))  # a browser would blur a small one
    return np.pad(tiles.repeat(zoom, 2).repeat(zoom, 3), [(0, 0), (0, 0), (2, 2), (2, 2)])
