"""The settings for the learning curves, and the trials behind them.

Every figure is validation accuracy on Fashion-MNIST from one seed. `peers --trial` tries more.

Long ES runs were simulated: a generation's estimate was the batch's gradient plus the noise that
its population would add, for as many generations as 110 core-seconds allow.

    population, batch   rate: accuracy
    OpenES   512, 16    0.001: 74%   0.002: 74%   0.003: 77%   0.008: 70%
                        falling linearly to 0, from 0.003 or 0.006: 76%
             512, 8     0.002: 76%
             512, 32    0.003: 74%
             128, 64    0.001 or 0.003: 75%
             64, 256    0.003: 72%
    PGPE     256, 16    0.003: 68%   0.005: 69%   0.008: 70%   0.015: 67%
             128, 64    0.015: 68%

The rest are real runs of 5 to 8 core-seconds, which favour large steps.

    OpenES   256, 16    stdev 0.005: 58%   0.02: 60%   0.05: 57%
    PGPE     128, 16    stdev 0.01: 25%   0.04: 33%   0.02 with ClipUp at 0.15: 35%
    GA       32, 32     stdev 0.005: 16%   0.02: 26%
             32, 128    stdev 0.02: 22%
    PSO      64, 256    EvoX's default pulls: 27%   (0.8, 1, 1): 32%, and with spread 0.2: 13%
    Adam     batch 64   cosine from 0.003: 86%   0.01: 88%
             batch 128  cosine from 0.01: 87%   0.02: 88%
"""

from typing import Any, NamedTuple

from speed.harness import cores


class Method(NamedTuple):
    reference: str
    """`module.function` of this package."""
    population: int
    batch: int
    options: dict[str, Any]

    def changed(self, **settings: Any) -> "Method":
        sizes = settings.pop("population", self.population), settings.pop("batch", self.batch)
        return Method(self.reference, *sizes, self.options | settings)


def methods(seconds: float) -> dict[str, Method]:
    es = {"compiled": True, "chunk": 32, "stdev": 0.02, "rate": 0.003}
    pgpe = {"actors": cores(), "stdev": 0.04, "rate": 0.008}
    pso = {"compiled": True, "chunk": 4, "pulls": (0.8, 1.0, 1.0)}
    return {
        "evox-openes": Method("with_evox.open_es", 512, 16, es),
        "evotorch-pgpe": Method("with_evotorch.pgpe", 256, 16, pgpe),
        "evotorch-ga": Method("with_evotorch.ga", 32, 32, {"stdev": 0.02}),
        "evox-pso": Method("with_evox.pso", 64, 256, pso),
        "adam": Method("plain.adam", 1, 64, {}),
        "adam-tuned": Method("plain.adam", 1, 64, {"rate": 0.01, "anneal": seconds}),
    }
