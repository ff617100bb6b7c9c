import signal

import pytest

from distopt.comparison.parallel import run_all
from distopt.runtime import signals
from tests.engine.hazards import stalling
from tests.helpers import fit


def test_a_signal_abandons_a_long_generation_in_another_thread(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.2)
    loss = stalling(lambda out, _: float(out.mean()), signal.SIGTERM, 20, lambda _, y: len(y) == 32)

    def task(callbacks):
        fit(loss=loss, actors=1, callbacks=callbacks, out=tmp_path)

    with pytest.raises(SystemExit, match="143"):
        run_all([task], lanes=2)
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / ".lease").exists()
