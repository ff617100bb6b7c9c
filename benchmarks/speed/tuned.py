"""The settings for the learning curves, and the trials on validation data behind them."""

from typing import Any, NamedTuple

from speed.harness import cores


class Method(NamedTuple):
    reference: str
    """`module.function` of this package."""
    population: int
    batch: int
    options: dict[str, Any]


def methods(seconds: float) -> dict[str, Method]:
    return {
        "evox-openes": Method(
            "with_evox.open_es",
            512,
            16,
            {"compiled": True, "chunk": 16, "stdev": 0.005, "rate": 0.003},
        ),
        "evotorch-pgpe": Method(
            "with_evotorch.pgpe", 256, 16, {"actors": cores(), "stdev": 0.01, "rate": 0.01}
        ),
        "evotorch-ga": Method("with_evotorch.ga", 32, 64, {"stdev": 0.01}),
        "evox-pso": Method("with_evox.pso", 64, 256, {"compiled": True, "chunk": 4}),
        "adam": Method("plain.adam", 1, 64, {}),
        "adam-tuned": Method("plain.adam", 1, 128, {"rate": 0.005, "anneal": seconds}),
    }
