"""What more actors gain and cost, and what faults cost."""

from statistics import linear_regression, median

from docs.generate.markdown import code, span, table

# These three are those of benchmarks/traffic.py.
ROW_BYTES = 4 * 11_274
GPUS_A_HOST = 8
LINK_SPEED = 10e9 / 8
PEER = "evotorch-ga"
WORK_SECONDS = (0.1, 1, 10)


def two_actors(record):
    rates = {
        name: (it["1"]["rate"], it["2"]["rate"])
        for name, it in record.figures["actors"].items()
        if "rate" in it["1"] and "rate" in it["2"]
    }
    rows = [
        [code(name), f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}"]
        for name, (one, two) in rates.items()
    ]
    return {"table": table(["Algorithm", "One actor", "Two actors", "Ratio"], rows)}


def footprint(record):
    rows = [
        [
            code(model),
            it["actors"],
            f"{it['peak_bytes'] / 1e9:.1f} GB",
            f"{it['coordinator_bytes'] / 1e6:.0f} MB",
            *(f"{1e3 * it[key]:,.0f} ms" for key in ("coordinator_seconds", "generation_seconds")),
        ]
        for model, it in _footprints(record)
    ]
    header = ["Model", "Actors", "Memory of all processes", "The coordinator's own"]
    return {"table": table([*header, "Its CPU time per generation", "A generation"], rows)}


def links(record):
    cases, rows = record.figures["links"], []
    for case, it in sorted(cases.items(), key=lambda item: item[1]["bytes"]):
        name, layers, agents = case.split("/")
        title = "EvoTorch's GA, with actors" if name == PEER else code(name)
        busiest = f"{max(it['received']) / ROW_BYTES:.1f}" if layers == "all" else ""
        rows.append([title, code(layers), agents, f"{it['bytes'] / 1e3:,.0f}", busiest])
    header = ["Algorithm", "`layers`", "Agents", "kB on all links", "Rows into the busiest host"]
    return {"table": table(header, rows), "row": f"{ROW_BYTES / 1e3:.0f} kB"}


def recovery(record):
    run, saves = record.figures["kills, refiner=adam"], record.figures["checkpoints, cnn-small"]
    times = {}
    for kill in run["kills"]:
        times.setdefault(kill["role"], []).append(kill["seconds"])
    rows = [
        [f"The {role}", len(each), f"{median(each):.1f} s", f"{max(each):.1f} s"]
        for role, each in sorted(times.items())
    ]
    return {
        "table": table(["Killed", "Times", "Median", "Longest"], rows),
        "kills": len(run["kills"]),
        "exact": run["exact"],
        "size": f"{saves['bytes'] / 1e6:.0f} MB",
        "cost": span(saves["costs"], ".2f"),
        "share": f"{saves['share']:.1%}",
    }


def sends(hosts):
    """That follow one another when each host passes a row to two others."""
    return min(hosts - 1, 2 * (hosts.bit_length() - 1))


def projection(record):
    runs = _footprints(record)
    small = [(it["actors"], it["coordinator_seconds"]) for name, it in runs if name == "cnn-small"]
    each, fixed = linear_regression(*zip(*small, strict=True))
    rows = []
    for model, weights in {model: it["weights"] for model, it in runs}.items():
        for gpus in (8, 64, 512):
            waits = fixed + each * gpus, sends(gpus // GPUS_A_HOST) * 4 * weights / LINK_SPEED
            shares = (f"{work / (work + sum(waits)):.0%}" for work in WORK_SECONDS)
            rows.append([code(model), gpus, *(f"{1e3 * it:,.0f} ms" for it in waits), *shares])
    header = ["Model", "GPUs", "Coordinator", "Leader's row", *(f"{s:g} s" for s in WORK_SECONDS)]
    return {
        "table": table(header, rows),
        "fixed": f"{1e3 * fixed:.1f}",
        "each": f"{1e3 * each:.2f}",
    }


def _footprints(record):
    runs = [(case.split("/")[0], it) for case, it in record.figures["footprint"].items()]
    return sorted(runs, key=lambda run: (run[1]["weights"], run[1]["actors"]))
