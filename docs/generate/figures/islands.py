"""What islands gain, from the record of benchmarks/islands.py."""

from collections import defaultdict
from statistics import mean

import numpy as np

from distopt.population.islands import expected_gain
from docs.generate.markdown import code, span, table

TITLES = {"resnet8": "ResNet-8"}


def _by_case(cases):
    """The runs of each seed, by model and algorithm."""
    grouped = defaultdict(list)
    for case, runs in cases.items():
        model, algorithm, _ = case.split("/")
        if not any("error" in run for run in runs.values()):
            grouped[TITLES.get(model, code(model)), code(algorithm)].append(runs)
    return grouped


def _reached(run, loss):
    """The generation by which its validation loss got there, interpolated on a logarithmic axis."""
    curve = np.array(run["curve"])
    best = np.minimum.accumulate(curve[:, 2])
    return float(np.exp(np.interp(-loss, -best, np.log(curve[:, 0]))))


def _gain(one, many):
    """How many times sooner `many` had the higher of the two final losses."""
    loss = max(min(point[2] for point in run["curve"]) for run in (one, many))
    return _reached(one, loss) / _reached(many, loss)


def _mean(seeds, name, figure):
    return mean(runs[name][figure] for runs in seeds)


def two_cores(record):
    rows = [
        [
            *case,
            len(seeds),
            f"{_mean(seeds, 'two', 'flops_a_second') / _mean(seeds, 'one', 'flops_a_second'):.2f}",
            f"{_mean(seeds, 'two', 'busy'):.0%}",
            *(
                f"{_mean(seeds, name, 'val_loss'):.3f} in {_mean(seeds, name, 'seconds'):.0f} s"
                for name in ("one", "two")
            ),
        ]
        for case, seeds in _by_case(record.figures["cores"]).items()
    ]
    header = ["Model", "Algorithm", "Seeds", "Work a second, two over one", "Busy"]
    return {"table": table([*header, "Loss on one core", "Loss on two"], rows)}


def ceiling(record):
    return span(record.figures["ceiling"]["cnn-small"]["ratios"], ".2f")


def generations(record):
    def cell(seeds, count):
        if not (seeds := [runs for runs in seeds if count in runs]):
            return ""
        loss, length = (_mean(seeds, count, it) for it in ("val_loss", "generations"))
        gain = mean(_gain(runs["1"], runs[count]) for runs in seeds)
        return f"{loss:.3f} in {length:.0f}" + f", **{gain:.1f}x**" * (count != "1")

    rows = [
        [*case, len(seeds), *(cell(seeds, count) for count in ("1", "8", "32"))]
        for case, seeds in sorted(_by_case(record.figures["generations"]).items(), reverse=True)
    ]
    header = ["Model", "Algorithm", "Seeds", "One island", "8 islands", "32 islands"]
    return {"table": table(header, rows)}


def simulation(record):
    runs = sorted(record.figures["simulation"].values(), key=lambda it: it["actors"])
    counts, waits = [it["actors"] for it in runs], [1 / it["scoring"] - 1 for it in runs]
    each, fixed = np.polyfit(counts, waits, 1)
    projected = []
    for gpus in (8, 64):
        share, gain = 1 / (1 + fixed + each * gpus), expected_gain(gpus)
        projected.append([gpus, f"{share:.0%}", f"{gain:.1f}", f"{gain * share * (1 + fixed):.1f}"])
    rows = [[it["actors"], f"{it['busy']:.0%}", f"{it['scoring']:.0%}"] for it in runs]
    header = ["GPUs", "Scoring", "Times fewer generations", "Times sooner than one GPU"]
    return {
        "table": table(["Actors", "Busy", "Scoring"], rows),
        "projection": table(header, projected),
    }
