import io
import json
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from distopt.report import Handover, Moves, Report, Summaries
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog


def report(generation, **fields):
    usual = {
        "gradient_steps": 0,
        "best": 1 / generation,
        "progress": 0.0,
        "seconds": generation / 1000,
    }
    return Report(generation, 10 * generation, **(usual | fields))


def opened(folder, settings, generation):
    log = RunLog(folder, settings)
    log.rewind(generation)
    return log


def event_file(folder):
    (name,) = (name for name, size in folder.storage.sizes().items() if size and "tfevents" in name)
    return name


@pytest.fixture
def events(folder, tmp_path):
    """Reads `{tag: {step: value}}` with TensorBoard's reader, and checks that steps increase."""

    def read():
        (tmp_path / "copy").write_bytes(folder.storage.read(event_file(folder)))
        tags = defaultdict(dict)
        for event in LegacyEventFileLoader(str(tmp_path / "copy")).Load():
            for value in event.summary.value:
                assert event.step > next(reversed(tags[value.tag]), -1)
                is_scalar = value.HasField("simple_value")
                tags[value.tag][event.step] = value.simple_value if is_scalar else value
        return dict(tags)

    return read


def hparams(tags):
    content = tags["_hparams_/session_start_info"][0].metadata.plugin_data.content
    values = parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}


def test_a_line_holds_what_was_measured_in_strict_json(folder):
    with opened(folder, {}, 0) as log:
        figures = {"loss": float("nan")}
        log.write(report(1, best=np.float32(0), exploration=Moves(4, 0), validation=figures))
        history = list(log.history())
    assert history == [json.loads(folder.storage.read("metrics.jsonl"))]
    assert history[0] == {
        "generation": 1,
        "evaluations": 10,
        "gradient_steps": 0,
        "examples": 0,
        "seconds": 0.001,
        "progress": 0,
        "best": 0,
        "validation": {"loss": None},
        "exploration": {"tried": 4, "improved": 0},
    }


def test_fast_generations_are_thinned_and_averaged(folder, events):
    with opened(folder, {"maximize": True}, 0) as log:
        for generation in range(1, 1001):
            odd = generation % 2
            log.write(
                report(
                    generation,
                    exploration=Moves(30 if odd else 10, 4 * odd),
                    actor_seconds=[actor * (1 + odd) for actor in range(1, 200)],
                    diversity=0.5 if odd else None,
                    validation={"accuracy": 0.75} if generation == 778 else {},
                    handover=Handover(5, 0.5, 0.75) if generation == 112 else None,
                )
            )
        assert len(list(log.history())) == 1000
    tags = events()
    assert len(tags["loss/best"]) < 110 and len(tags) < 20
    assert tags["loss/best"][1000] == pytest.approx(0.001)
    assert tags["validation/accuracy"] == {778: 0.75}
    assert tags["refiner/gain"] == {112: 0.25}
    assert {tag: points[112] for tag, points in tags.items() if tag[0] in "ms"} == pytest.approx(
        {
            "moves/exploration_tried": 20,
            "moves/exploration_success": 0.1,
            "search/diversity": 0.5,
            "speed/candidates_per_second": 10_000,
            **dict.fromkeys(["speed/busy/least", "speed/busy/median", "speed/busy/most"], 1),
            "speed/actor_seconds/fastest": 1.5,
            "speed/actor_seconds/median": 150,
            "speed/actor_seconds/slowest": 298.5,
        }
    )


def test_a_short_run_has_a_full_curve(folder, events):
    with opened(folder, {}, 0) as log:
        for generation in range(1, 151):
            log.write(report(generation, progress=generation / 150))
    assert list(events()["loss/best"]) == list(range(1, 151))


def test_the_page_is_live_before_any_flush(folder, events):
    with opened(folder, {}, 0) as log:
        log.write(report(1))
        assert events()["loss/best"] == {1: 1}


def test_steps_only_increase_through_rollbacks_and_a_resume_after_a_crash(folder, events):
    with opened(folder, {"seconds": 1}, 0) as log:
        for generation in range(1, 9):
            log.write(report(generation, validation={"loss": 1.0} if generation == 7 else {}))
        log.rewind(5)
        for generation in (6, 7, 8, 8):
            log.write(report(generation, best=2.0))
        log.finish({"val_loss": 3.0})
    for name in ("metrics.jsonl", event_file(folder)):
        data = folder.storage.read(name)
        folder.storage.write(name, data + data[:20])
    with opened(folder, {"seconds": 2}, 8) as log:
        log.write(report(9, best=4.0))
        log.finish({"val_loss": 5.0, "test_loss": None, "stopped_by": "seconds"})
        assert [line["generation"] for line in list(log.history())] == list(range(1, 10))
    tags = events()
    assert list(tags["loss/best"].items())[4:] == [
        (5, np.float32(0.2)),
        (6, 2),
        (7, 2),
        (8, 2),
        (9, 4),
    ]
    assert "validation/loss" not in tags
    assert tags["result/val_loss"] == {9: 5}
    assert hparams(tags) == {"seconds": 2}
    assert len(folder.storage.read("metrics.jsonl").splitlines()) == 9


def test_settings_of_any_kind_reach_hparams(folder, events):
    settings = {"algorithm": {"name": "pso", "inertia": 0.5}, "layers": ["a"], "seed": 2**60}
    opened(folder, settings | {"refiner": None, "maximize": False}, 0).close()
    assert hparams(events()) == {
        "algorithm.name": "pso",
        "algorithm.inertia": 0.5,
        "maximize": False,
        "layers": '["a"]',
        "seed": str(2**60),
    }


def test_summaries_take_any_values(folder, events):
    histograms = {"lost": np.full(3, np.nan), "flat": np.array([1e30, 1e30, np.inf])}
    images = {f"filters/{c}": np.arange(c * 72.0).reshape(8, c, 3, 3) for c in (1, 3, 5)}
    with opened(folder, {}, 0) as log:
        log.summaries(3, Summaries(histograms, images | {"blank": np.full((1, 1, 2, 2), np.nan)}))
    tags = events()
    assert "weights/lost" not in tags
    assert sum(tags["weights/flat"][3].histo.bucket) == 2
    for tag in images:
        sheet = Image.open(io.BytesIO(tags[tag][3].image.encoded_image_string))
        assert sheet.getextrema()[0][0] == 0 and sheet.getextrema()[2][1] == 255


def test_a_temporary_folder_has_a_history_and_no_events():
    with RunFolder.temporary() as folder, opened(folder, {}, 0) as log:
        log.write(report(1))
        log.finish({"val_loss": 1.0})
        assert len(list(log.history())) == 1
        assert list(folder.storage.sizes()) == ["metrics.jsonl"]
