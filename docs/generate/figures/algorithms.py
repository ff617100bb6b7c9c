"""Test functions, hyperparameter search, population-based training and RBMs."""

from statistics import fmean, median

from scipy import stats

from docs.generate.markdown import code, lead, listed, mean_and_range, span, table

SWARMS = {
    "standard": "Standard",
    "constriction": "Constriction",
    "optimised": "Optimised",
    "opso": "`opso`",
}
TUNERS = {
    "search": "`search` (`pso`, 6 agents, guided)",
    "unguided": "`guided=false`",
    "random": "Random search",
    "tpe": "Optuna's TPE, at its defaults",
}
TRAINERS = {
    "pbt": "`pbt`",
    "memetic": "`memetic`",
    "tune": "Ray Tune's PBT",
    "adam-grid": "Adam with a grid of 4 rates",
}


def bowls(record):
    settings, losses = record.figures["settings"], record.figures["losses"]
    sizes, rows = [str(size) for size in settings["dimensions"]], []
    for name, runs in losses.items():
        pairs = (pair for d in sizes for pair in zip(losses["random"][d], runs[d], strict=True))
        least = min(chance / own if own else float("inf") for chance, own in pairs)
        rows.append([code(name), *(f"{median(runs[d]):.2g}" for d in sizes), f"{least:.2g}"])
    lowest = sorted(losses, key=lambda name: median(losses[name][sizes[-1]]))[:3]
    return settings | {
        "table": table(["Algorithm", *(f"{d}-D" for d in sizes), "Least lead over `random`"], rows),
        "lowest": listed(map(code, lowest)),
    }


def meissner(record):
    functions = {name: it for name, it in record.figures.items() if name != "settings"}
    rows, means = [], {name: [] for name in SWARMS}
    for function, it in functions.items():
        for name, column in means.items():
            column.append(fmean(it["errors"][name]))
        notes = [*(f" ({figure:g})" for figure in it["published"]), ""]
        cells = (f"{it[-1]:.3g}{note}" for it, note in zip(means.values(), notes, strict=True))
        rows.append([code(function), *cells])
    published = [it["published"][1] for it in functions.values()]

    def below(others):
        """On how many functions each column is lower, as far as the table shows."""
        return {
            name: sum(
                float(f"{a:.3g}") < float(f"{b:.3g}") for a, b in zip(it, others, strict=True)
            )
            for name, it in means.items()
        }

    return record.figures["settings"] | {
        "table": table(["Function", *SWARMS.values()], rows),
        "count": len(functions),
        "below_published": below(published),
        "below_measured": below(means["constriction"]),
    }


def search(record):
    seeds, rows, verdicts = record.figures["seeds"], [], {}
    for name, title in TUNERS.items():
        losses = [seed[name]["loss"] for seed in seeds]
        accuracy = fmean(seed[name]["accuracy"] for seed in seeds)
        versus = ["", ""]
        if name != "search":
            gaps = [seed[name]["loss"] - seed["search"]["loss"] for seed in seeds]
            versus = [_interval(gaps), f"{sum(gap > 0 for gap in gaps)} of {len(gaps)}"]
            verdicts[name] = _verdict(gaps)
        rows.append([title, _interval(losses), f"{accuracy:.1%}", *versus])
    header = ["Method", "Best validation loss", "Its accuracy", "Its loss less `search`'s"]
    return {
        "table": table([*header, "`search` wins"], rows),
        "trials": record.figures["trials"],
        "seeds": len(seeds),
        "verdicts": verdicts,
    }


def pbt(record):
    budgets = {title.split(", ")[1] for title in record.figures if title.startswith("pbt, ")}
    budgets = sorted(budgets, key=lambda budget: float(budget.split()[0]))

    def values(name, budget, metric="test_accuracy"):
        return [run[metric] for run in record.figures.get(f"{name}, {budget}", {}).values()]

    rows = []
    for name, title in TRAINERS.items():
        cells = (mean_and_range(it, ".1%") if (it := values(name, at)) else "" for at in budgets)
        steps = values(name, budgets[-1], "gradient_steps")
        rows.append([title, *cells, f"{fmean(steps):,.0f}" if steps else ""])
    means = {name: fmean(values(name, budgets[-1])) for name in ("pbt", "tune", "adam-grid")}
    return {
        "table": table(["Method", *budgets, f"Gradient steps in {budgets[-1]}"], rows),
        "seconds": " ".join(budget.split()[0] for budget in budgets),
        "longest": budgets[-1],
        "seeds": span(map(len, record.figures.values()), "d"),
        "over_tune": lead(means["pbt"], means["tune"]),
        "over_grid": lead(means["pbt"], means["adam-grid"]),
    }


def rbm(record):
    entries = []
    for title, runs in record.figures.items():
        name, hidden, seconds = (part.split()[0] for part in title.split(", "))
        scores, *counts = (
            [run[key] for run in runs.values()]
            for key in ("log_likelihood", "evaluations", "gradient_steps")
        )
        row = [code(name), hidden, seconds, mean_and_range(scores, ".1f")]
        row += [f"{fmean(count):,.0f}" for count in counts]
        entries.append((int(hidden), float(seconds), -fmean(scores), row))
    header = ["Training", "Hidden units", "Seconds", "Log-likelihood", "Candidates"]
    return {
        "table": table([*header, "Gradient steps"], [entry[-1] for entry in sorted(entries)]),
        "hidden": " ".join(map(str, sorted({entry[0] for entry in entries}))),
        "seconds": f"{max(entry[1] for entry in entries):g}",
        "seeds": span(map(len, record.figures.values()), "d"),
    }


def _half_width(values):
    """Of the 95% Student's t interval of their mean."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def _interval(values):
    return f"{fmean(values):.3f} ± {_half_width(values):.3f}"


def _verdict(gaps):
    if abs(fmean(gaps)) > _half_width(gaps):
        return "better than" if fmean(gaps) > 0 else "worse than"
    return "not distinguishable from"
