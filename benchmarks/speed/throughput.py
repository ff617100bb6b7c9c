"""Candidates a second: distopt through `fit`, the peers, and plain PyTorch."""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from networks import NETWORKS

from speed import ours
from speed.harness import Figures, contender, cores, isolated, keep_freed_memory, merge, table
from speed.peak import matrix_peak, model_size, synchronize
from speed.work import Work

MODELS = ("cnn-small", "lenet5", "vgg-small", "resnet18", *NETWORKS)
SLOW = ("vgg-small", "resnet18")
"""They get few agents by default, which is harder on distopt: it has a cost for each generation."""
POPULATION, SLOW_POPULATION = 64, 8
CHUNK, COMPILED_CHUNK = 4, 2
"""Candidates in one vmap on a CPU. On cnn-small and one core, EvoX scored 60, 64 and 68 a second
with chunks of 2, 4 and 16, and compiled 216, 184 and 218. Small chunks suit the large models too.
"""
BEHIND = 0.6
"""A contender below this share of the fastest peer's rate gets one short round."""
SKIPPED = {
    "evox": (SLOW, "uncompiled vmap is no faster than the loop on cnn-small"),
    "vmap": (SLOW, "as for evox"),
    "distopt-ga": ((*SLOW, *NETWORKS), "on cnn-small its rate lies between pso's and es's"),
    "distopt-es-bfloat16": (tuple(NETWORKS), "the built-in models show its gain"),
}
"""The models on which a contender is left out of a default run on a CPU, and why."""


class Entry(NamedTuple):
    """A row of the table."""

    role: str
    reference: str | None
    """`module.function` of this package; None is distopt."""
    options: dict[str, Any]


def entries(device: str, chunk: int | None = None) -> dict[str, Entry]:
    """The likely fastest peer comes first, as the measure of those that are far behind."""
    cpu = device == "cpu"
    eager = {"chunk": chunk or (CHUNK if cpu else None)}
    compiled = {"chunk": chunk or (COMPILED_CHUNK if cpu else None), "compiled": True}
    listed = {
        "evox-compiled": Entry("peer", "with_evox.open_es", compiled),
        "evox": Entry("peer", "with_evox.open_es", eager),
        "evotorch": Entry("peer", "with_evotorch.pgpe", {}),
        "evotorch-actors": Entry("peer", "with_evotorch.pgpe", {"actors": cores()}),
        "loop": Entry("baseline", "plain.loop", {}),
        "vmap": Entry("baseline", "plain.vmap", eager),
        "vmap-compiled": Entry("baseline", "plain.vmap", compiled),
        "loop-channels-last": Entry("hand-optimised", "plain.channels_last", {}),
    }
    del listed["vmap-compiled" if cpu else "evotorch-actors"]
    for name in ("pso", "ga", "es"):
        listed[f"distopt-{name}"] = Entry("distopt", None, {"algorithm": name})
    halved = {"algorithm": "es", "precision": "bfloat16"}
    return listed | {"distopt-es-bfloat16": Entry("distopt", None, halved)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(entries("cpu") | entries("cuda"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--contenders", nargs="+", choices=names)
    parser.add_argument("--seconds", type=float, default=1.5, help="timed for each contender")
    parser.add_argument("--rounds", type=int, default=2, help="each contender's best one counts")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--population",
        type=int,
        help=f"even; by default {POPULATION}, and {SLOW_POPULATION} for slow models on a CPU",
    )
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--chunk", type=int, help="candidates in one vmap, at least 2")
    parser.add_argument("--actors", type=int, help="distopt's; by default it chooses")
    parser.add_argument("--thorough", action="store_true", help="skip none, and cut none short")


def main(args: argparse.Namespace) -> None:
    name = "throughput" if args.device == "cpu" else "throughput-cuda"
    peaks = isolated(matrix_peak, args.device, args.seconds / 4)
    if "error" in peaks:
        raise SystemExit(f"Cannot compute on {args.device}: {peaks['error']}")
    merge(name, "peak", "float32", peaks)
    matmul, convolution = peaks["matmul"], peaks["convolution"]
    print(f"Matrix peak, GFLOP/s: matmul {matmul / 1e9:.0f}, convolution {convolution / 1e9:.0f}")
    for model in args.models:
        slow = model in SLOW and args.device == "cpu"
        population = args.population or (SLOW_POPULATION if slow else POPULATION)
        work = Work(model, population=population, batch=args.batch, device=args.device)
        saved = merge(name, model, "model", isolated(model_size, work))
        notes = []
        if slow and not args.population:
            notes.append(f"{population} agents: a generation of {POPULATION} takes many seconds.")
        brief = args.device == "cpu" and not (args.thorough or args.contenders)
        chosen = {}
        for label, entry in entries(args.device, args.chunk).items():
            models, reason = SKIPPED.get(label, ((), ""))
            if brief and model in models:
                notes.append(f"Skipped {label} (--thorough runs it): {reason}.")
            elif entry.reference and not contender(entry.reference):
                notes.append(f"Skipped {label}: it is not installed.")
            elif not args.contenders or label in args.contenders:
                chosen[label] = entry
        best: dict[str, float] = {}
        for label, entry in [*chosen.items()] * args.rounds:
            enough = 0 if args.thorough else BEHIND * _fastest_peer(saved, work)
            if best.get(label, math.inf) >= enough or not entry.reference:
                figures = _measure(entry, work, args, enough)
                if figures.get("rate", 0) > best.get(label, -1):
                    best[label] = figures.get("rate", 0)
                    saved = merge(name, model, label, figures)
        _show(work, saved, max(matmul, convolution))
        print("", *notes, sep="\n")


def _measure(entry: Entry, work: Work, args: argparse.Namespace, enough: float) -> Figures:
    began = time.perf_counter()
    if entry.reference is None:
        actors = {} if args.actors is None else {"actors": args.actors}
        seconds = 0 if work.model in SLOW and work.device == "cpu" else args.seconds
        figures = isolated(ours.rate, work, seconds, **entry.options | actors)
    else:
        start = contender(entry.reference)
        figures = isolated(_rate, start, work, args.seconds, enough, **entry.options)
    sizes = {"population": work.population, "batch": work.batch}
    return figures | sizes | {"role": entry.role, "wall_seconds": time.perf_counter() - began}


def _rate(
    start: Callable[..., Any], work: Work, seconds: float, enough: float, **options: Any
) -> Figures:
    """Whole generations, after those that start actors, compile and warm the caches."""
    keep_freed_memory()
    with start(work, **options) as search:
        for _ in range(2 if options.get("compiled") else 1):  # The second may compile again.
            search.step()
        synchronize(work.device)
        began, candidates, generations = time.perf_counter(), 0, 0
        elapsed, rate = 0.0, math.inf
        while not generations or elapsed < (seconds if rate >= enough else seconds / 4):
            candidates += search.step()
            generations += 1
            synchronize(work.device)
            elapsed = time.perf_counter() - began
            rate = candidates / elapsed
    note = "far behind: stopped early" if elapsed < seconds else ""
    return {"rate": rate, "generations": generations, "options": options, "note": note}


def _comparable(saved: Figures, work: Work) -> Figures:
    sizes = work.population, work.batch
    return {k: v for k, v in saved.items() if (v.get("population"), v.get("batch")) == sizes}


def _fastest_peer(saved: Figures, work: Work) -> float:
    rows = _comparable(saved, work).values()
    return max((row.get("rate", 0) for row in rows if row["role"] == "peer"), default=0)


def _show(work: Work, saved: Figures, peak: float) -> None:
    """This run's rows, and those that earlier runs of the same size saved."""
    size, rows = saved["model"], []
    if "error" in size:
        raise SystemExit(f"Cannot run {work.model}: {size['error']}")
    comparable = _comparable(saved, work)
    rivals = _fastest_peer(saved, work), comparable.get("loop", {}).get("rate")
    for label, row in comparable.items():
        if "error" in row:
            rows.append([label, row["role"], "failed", *[""] * 4, row["error"].splitlines()[0]])
            continue
        rate = row["rate"]
        ratios = (f"{rate / rival:.2f}x" if rival else "" for rival in rivals)
        share = f"{rate * size['flops'] / peak:.0%}"
        rows.append(
            [label, row["role"], f"{rate:.1f}", *ratios, share, row["generations"], row["note"]]
        )
    header = ["contender", "role", "candidates/s", "of best peer", "of loop", "of peak"]
    table(
        f"{work.model}: {size['weights']:,} weights, {size['flops'] / 1e9:.2f} GFLOP a candidate, "
        f"{work.population} agents, batch {work.batch}",
        [*header, "generations", "note"],
        rows,
    )
