"""Candidates per second, the cost of the update rules, and a GPU's sizes."""

from docs.generate.markdown import code, listed, span, table
from docs.generate.records import succeeded

OURS = ("distopt-pso", "distopt-ga", "distopt-es")
COLUMNS = {
    "distopt `pso`": ["distopt-pso"],
    "`ga`": ["distopt-ga"],
    "`es`": ["distopt-es"],
    "`es`, bfloat16": ["distopt-es-bfloat16"],
    "EvoX, compiled": ["evox-compiled"],
    "EvoX": ["evox"],
    "EvoTorch": ["evotorch", "evotorch-actors"],
    "Plain loop": ["loop"],
    "`vmap`": ["vmap", "vmap-compiled"],
    "Channels-last loop": ["loop-channels-last"],
}
"""Each shows the fastest of its contenders."""
PEERS = ("evox-compiled", "evox", "evotorch", "evotorch-actors")
GROWTH = ("ga", "pso", "es", "wolf")


def throughput(record):
    peaks = record.figures["peak"]["float32"]
    peak = max(peaks["matmul"], peaks["convolution"])
    rates, ratios, sizes, models = [], [], set(), {}
    for model, entries in record.figures.items():
        if not (found := _comparable(entries)):
            continue
        first, models[model] = next(iter(found.values())), found
        sizes.add(first["batch"])
        cells = (_cell(found, entries, names) for names in COLUMNS.values())
        rates.append([code(model), first["population"], *cells])
        share = span((rate * entries["model"]["flops"] / peak for rate in _ours(found)), ".0%")
        ratios.append([code(model), _over(found, PEERS), _over(found, ["loop"]), share])

    def beaten_by(names):
        slower = (model for model, it in models.items() if _fastest(it, names) > max(_ours(it)))
        return listed(map(code, slower)) or "none of the models"

    return {
        "table": table(["Model", "Agents", *COLUMNS], rates),
        "ratios": table(["Model", "Over the fastest peer", "Over the loop", "Of the peak"], ratios),
        "batch": listed(sorted(sizes)),
        "peak": f"{peak / 1e9:,.0f}",
        "device": peaks["device"],
        "peer_wins": beaten_by(PEERS),
        "hand_wins": beaten_by(["loop-channels-last"]),
        "over_evotorch": _over(models.get("cnn-small", {}), COLUMNS["EvoTorch"]),
        "over_evox": _over(models.get("cnn-small", {}), ["evox-compiled"]),
    }


def rules(record):
    outside = [it["outside"] for it in succeeded(record.figures["overhead"]).values()]
    cases = succeeded(record.figures["weights"] | record.figures["agents"])
    sizes = {tuple(map(int, case.split("/")[1:])) for case in cases}
    rows = []
    for agents, weights in sorted(sizes, key=lambda size: size[::-1]):
        found = {name: cases.get(f"{name}/{agents}/{weights}") for name in GROWTH}
        times = [
            f"{1e9 * it['seconds'] / agents / it['weights']:.1f}" if it else ""
            for it in found.values()
        ]
        pso = found["pso"]
        memory = [f"{pso[key] / 1e6:,.0f}" if pso else "" for key in ("state_bytes", "peak_bytes")]
        rows.append([f"{agents:,}", f"{weights:,}", *times, *memory])
    header = ["Agents", "Weights", *map(code, GROWTH), "`pso`'s rows, MB", "Its peak memory, MB"]
    return {"table": table(header, rows), "count": len(outside), "outside": span(outside, ".0%")}


def sizes_learning(record):
    rows = [
        [code(name), *_learnt(it, "gpu", 1), *_learnt(it, "cpu", 5)]
        for name, it in succeeded(record.figures.get("learning", {})).items()
    ]
    header = ["Algorithm", "A GPU's sizes: generations", "Loss", "Accuracy"]
    return rows and table([*header, "A CPU's sizes: generations", "Loss", "Accuracy"], rows)


def sizes_counts(record):
    rows = [
        [
            code(group.removeprefix("counts ")),
            code(name),
            it["generations"],
            f"{it['median_syncs']:g}, {it['mean_syncs']:.1f}",
            f"{it['mflop_a_kernel']:,.0f}",
            *(f"{it[key] / 1e6:,.0f}" for key in ("peak_bytes", "estimate_bytes")),
        ]
        for group, entries in record.figures.items()
        if group.startswith("counts ")
        for name, it in succeeded(entries).items()
    ]
    header = ["Model", "Algorithm", "Generations", "Host syncs per generation: median, mean"]
    return rows and table([*header, "MFLOP per kernel", "Peak memory, MB", "Estimated, MB"], rows)


def _learnt(entry, sizes, multiple):
    loss, accuracy = entry[f"{sizes}_val_loss"], entry[f"{sizes}_val_accuracy"]
    return multiple * entry["generations"], f"{loss:.3f}", f"{accuracy:.1%}"


def _comparable(entries):
    """The contenders that ran with distopt's population and batch."""
    timed = {name: it for name, it in entries.items() if "rate" in it}
    sizes = {name: (it["population"], it["batch"]) for name, it in timed.items()}
    ours = next((sizes[name] for name in OURS if name in sizes), None)
    return {name: it for name, it in timed.items() if sizes[name] == ours}


def _ours(found):
    return [found[name]["rate"] for name in OURS if name in found]


def _fastest(found, names):
    return max((found[name]["rate"] for name in names if name in found), default=0)


def _over(found, names):
    rival = _fastest(found, names)
    return span((rate / rival for rate in _ours(found)), ".1f") if rival else ""


def _cell(found, entries, names):
    """A rate. One from other sizes than distopt's says so."""
    timed = [found[name] for name in names if name in found]
    others = [entries[name] for name in names if "rate" in entries.get(name, {})]
    if not (best := max(timed or others, key=lambda it: it["rate"], default=None)):
        return ""
    rate = f"{best['rate']:,.{0 if best['rate'] >= 100 else 1}f}"
    return rate if timed else f"{rate} ({best['population']} x {best['batch']})"
