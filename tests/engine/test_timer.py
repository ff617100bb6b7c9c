from types import SimpleNamespace
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from distopt.engine import snapshot


@settings(derandomize=True, deadline=None)
@given(cost=st.floats(1e-3, 100), generation=st.floats(0.01, 1000), faults=st.integers(0, 50))
def test_checkpoints_come_as_often_as_their_share_allows(cost, generation, faults):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    with mock.patch.object(snapshot, "time", clock):
        timer, spent, unsaved = snapshot.CheckpointTimer(int(cost * snapshot.SPEED)), 0.0, 0.0
        for _ in range(1000):
            timer.start()  # as each new executor does
            clock.now += generation
            unsaved += generation
            if timer.due(faults):
                with timer.saving():
                    clock.now += cost
                spent, unsaved = spent + cost, 0.0
            assert spent < 0.05 * (clock.now - 1)
            assert unsaved < 1.01 * max(snapshot.PAUSE / (1 + faults), cost / snapshot.OVERHEAD)
