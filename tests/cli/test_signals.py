"""A real process, on its own private Ray, that is signalled or killed."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import distopt
from tests.helpers import TRAIN, same_weights

SETTINGS = {"model": "mlp", "evaluator": "loop", "population": 4, "batch_size": 16, "layers": "all"}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_a_run_that_resumes_exactly(number, status, tmp_path):
    data, out = tmp_path / "data.npz", tmp_path / "run"
    np.savez(data, x=TRAIN[0].numpy(), y=TRAIN[1].numpy())
    words = {**SETTINGS, "data": data, "out": out, "seconds": 120}
    words["actors"] = 1 if number == signal.SIGINT else 0
    process = subprocess.Popen(
        [sys.executable, "-m", "distopt", "train", *(f"{k}={v}" for k, v in words.items())],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    if words["actors"]:
        assert "4 agents on 1 actor, with 1 of" in process.stderr.readline()
    assert "generation 1:" in process.stderr.readline()
    time.sleep(0.05)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    rest = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == status
    assert [line for line in rest if "generation" not in line] == [
        f"Stopped and saved. To go on: distopt resume {out}"
    ]

    stopped = json.loads((out / "result.json").read_text())
    assert stopped["stopped_by"] == "signal"
    quiet = {"generations": stopped["generations"] + 5, "actors": 0, "progress": False}
    resumed = distopt.resume(out, **quiet)
    unbroken = distopt.fit(data=data, out=False, **SETTINGS, **quiet)
    assert same_weights(resumed.model, unbroken.model)
    assert [line["best"] for line in resumed.history] == [line["best"] for line in unbroken.history]
