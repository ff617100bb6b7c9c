"""What distopt learns in a given time, beside the curves that `peers` has saved."""

import statistics
import tempfile
from pathlib import Path

import record
import torch
from speed.harness import merge, table
from speed.work import MODELS
from torch import nn

import distopt
from distopt.cli.words import read_words
from distopt.runtime.session import open_cluster

PICTURE = Path(__file__).parent.parent / "docs" / "images" / "learning.png"
FIVE = [f"algorithm={name}" for name in ("ga", "pso", "wolf", "elephant", "annealing")]


def add_arguments(parser):
    parser.add_argument(
        "runs",
        nargs="*",
        default=FIVE,
        help="each is quoted key=value settings, such as 'algorithm=es layers=last'. The models "
        f"include linear and {', '.join(MODELS)}; the data, digits",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        nargs="+",
        default=[60.0],
        help="with several, one run is tested at each and then resumed",
    )
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--plot", action="store_true", help="draw the docs' picture afterwards")


def main(args):
    with open_cluster(None):
        for seed in args.seeds:
            for words in args.runs:
                train(words, seed, args.seconds)
    saved = record.load("learning") or {}
    rows = [
        [group, len(runs), *(summary(runs, f"{split}_accuracy") for split in ("val", "test"))]
        for group, runs in sorted(saved.items())
    ]
    table("Means and ranges", ["run", "seeds", "validation accuracy", "test accuracy"], rows)
    if args.plot:
        plot(saved, (record.load("peers") or {}).get("fashion-mnist/60", {}))


def train(words, seed, budgets):
    settings = {"model": "cnn-small", "data": "fashion-mnist"} | read_words(words.split())
    settings["model"] = (MODELS | {"linear": linear}).get(settings["model"], settings["model"])
    if settings["data"] == "digits":
        settings["data"], settings["test"] = digits()
    with tempfile.TemporaryDirectory() as out:
        for seconds in budgets:
            given = settings | {"seed": seed, "seconds": seconds, "progress": False}
            first = seconds == budgets[0]
            result = distopt.fit(out=out, **given) if first else distopt.resume(out, **given)
            curve = [
                [round(line["seconds"], 2), round(line["validation"]["accuracy"], 4)]
                for line in result.history
                if "validation" in line
            ]
            group = f"{words} seconds={seconds:g}"
            merge("learning", group, str(seed), result.figures() | {"curve": curve})
            print(f"{group} seed={seed}: validation {result.val_accuracy:.2%}", flush=True)


def linear():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(10))


def digits():
    """scikit-learn's copy of the UCI handwritten digits: 1,400 to train on and 397 to test."""
    from sklearn.datasets import load_digits

    found = load_digits()
    x, y = torch.tensor(found.images / 16).float()[:, None], torch.tensor(found.target)
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


def summary(runs, figure):
    values = [run[figure] for run in runs.values()]
    spread = f" ({min(values):.2%} to {max(values):.2%})" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2%}{spread}"


def plot(ours, peers):
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter, ScalarFormatter

    def draw(axes, points, label, **style):
        seconds, accuracies = zip(*(point for point in points if point[0] >= 0.3), strict=True)
        axes.plot(seconds, accuracies, label=label, linewidth=1.6, **style)

    figure = Figure((11, 4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    for words in [*FIVE, "algorithm=es"]:
        draw(left, ours[f"{words} seconds=60"]["0"]["curve"], f"distopt {words.split('=')[1]}")
    greys = {"evox-openes": ("EvoX OpenES", "--"), "evotorch-pgpe": ("EvoTorch PGPE", "-.")}
    for name, (label, dashes) in (greys | {"adam": ("Adam (has gradients)", ":")}).items():
        points = [(p["seconds"], p["accuracy"]) for p in peers[name]["runs"][0]["curve"]]
        draw(left, points, label, color="0.25", linestyle=dashes)
    for words, label in (
        ("algorithm=es seconds=600", "layers=auto"),
        ("algorithm=es layers=last seconds=240", "layers=last"),
    ):
        draw(right, ours[words]["0"]["curve"], label)
    left.set(title="A minute on two cores", ylim=(0.4, 0.92), ylabel="validation accuracy")
    right.set(title="distopt es: what the convolutions add", ylim=(0.83, 0.9), xlim=(5, 650))
    for axes in (left, right):
        axes.set(xscale="log", xlabel="seconds (Fashion-MNIST, cnn-small)")
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.grid(alpha=0.25)
    figure.legend(*left.get_legend_handles_labels(), loc="outside left center", fontsize=8)
    right.legend(fontsize=8, loc="lower right")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE)
