"""What networks learn in a given time."""

from statistics import fmean

from docs.generate.markdown import code, lead, listed, mean_and_range, span, table

SEARCHES = ("es", "ga", "pso", "wolf", "elephant", "annealing")
PEERS = {
    "evox-openes": "EvoX OpenES, compiled",
    "evotorch-pgpe": "EvoTorch PGPE, with actors",
    "evotorch-ga": "EvoTorch GA",
    "evox-pso": "EvoX PSO, compiled",
}
ADAMS = {"adam": "Plain Adam, rate 0.001", "adam-tuned": "Plain Adam, cosine decay from 0.01"}
ABLATIONS = {
    "algorithm=es": "`es` (`layers=auto`)",
    "algorithm=es layers=last": "`es layers=last`",
    "algorithm=es model=linear": "`es`, a linear classifier on the pixels",
    "algorithm=es layers=all": "`es layers=all`",
    "algorithm=es layers=all precision=bfloat16": "`es layers=all precision=bfloat16`",
    "algorithm=ga": "`ga`",
    "algorithm=ga algorithm.blend=0 algorithm.inherit=1": "`ga`, keeping only the leader's step",
}
WORST_CLASS = {
    "Adam": "Adam for 15 s",
    "then search": "Then 60 s of search on `worst-class-recall`, at the defaults",
    "then class-weighted Adam": "Or 15 s of Adam, with classes weighted by their validation errors",
}


def without_gradients(ours, peers):
    own = {name: _runs(ours, f"algorithm={name}") for name in SEARCHES}
    rivals = {title: runs for name, title in PEERS.items() if (runs := _peer_runs(peers, name))}
    best, peer = (max(each, key=lambda name: _mean(each[name])) for each in (own, rivals))
    target = fmean(run["val_accuracy"] for run in rivals[peer])
    times = {name: _time_to(target, runs) for name, runs in own.items()}
    entries = [(f"distopt `{name}`", runs, times[name]) for name, runs in own.items()]
    entries += [(title, runs, "") for title, runs in rivals.items()]
    entries.sort(key=lambda entry: -_mean(entry[1]))
    others = {name: _mean(runs) for name, runs in own.items() if name != best}
    return {
        "table": table(
            ["Method", "Test accuracy", "Seeds", "Time to the best peer's result"],
            [[title, _accuracy(runs), len(runs), time] for title, runs, time in entries],
        ),
        "best": code(best),
        "accuracy": f"{_mean(own[best]):.1%}",
        "seeds": len(own[best]),
        "others": ", ".join(map(code, others)),
        "others_accuracy": span(others.values(), ".1%"),
        "peer": peer,
        "peer_accuracy": f"{_mean(rivals[peer]):.1%}",
        "target": f"{target:.1%}",
        "lead": lead(_mean(own[best]), _mean(rivals[peer])),
        "error_ratio": f"{(1 - _mean(own[best])) / (1 - _mean(rivals[peer])):.2f}",
    }


def ablations(ours):
    found = {words: _by_seconds(ours, words) for words in ABLATIONS}
    budgets = sorted({seconds for runs in found.values() for seconds in runs})
    rows = [
        [ABLATIONS[words], *(f"{runs[at]:.1%}" if at in runs else "" for at in budgets)]
        for words, runs in found.items()
    ]
    every, last, whole = (
        found[f"algorithm=es{more}"] for more in ("", " layers=last", " layers=all")
    )
    return {
        "table": table(["Run", *map(_duration, budgets)], rows),
        "over_whole": lead(every[60], whole[60]),
        "over_last": listed(
            f"{lead(every[at], last[at])} `layers=last` at {_duration(at)}"
            for at in sorted(every.keys() & last.keys())
        ),
    }


def other_networks(ours):
    rows = [
        [code(words[1]), _accuracy(list(runs.values()))]
        for group, runs in ours.figures.items()
        if len(words := group.split()) == 3 and words[::2] == ["algorithm=es", "seconds=15"]
    ]
    return {"table": table(["Setting", "Test accuracy"], rows)}


def with_gradients(ours, peers):
    hybrids = {name: _runs(ours, f"algorithm={name} refiner=adam") for name in SEARCHES}
    hybrids = {name: runs for name, runs in hybrids.items() if runs}
    entries = {title: _peer_runs(peers, name) for name, title in ADAMS.items()}
    adam, alone = _mean(entries[ADAMS["adam"]]), _runs(ours, "algorithm=gradient")
    entries["`algorithm=gradient` (Adam at 0.002, and its weights' moving average)"] = alone
    entries |= {f"`{name}` with `refiner=adam`": runs for name, runs in hybrids.items()}
    search = max(_mean(_runs(ours, f"algorithm={name}")) for name in SEARCHES)
    return {
        "table": table(
            ["Method", "Test accuracy", "Seeds"],
            [[title, _accuracy(runs), len(runs)] for title, runs in entries.items() if runs],
        ),
        "adam_lead": lead(adam, search),
        "hybrids": span(map(_mean, hybrids.values()), ".1%"),
        "alone": f"{_mean(alone):.1%}",
    }


def worst_class(record):
    def means(metric):
        seeds = record.figures.values()
        return [fmean(seed[name][metric] for seed in seeds) for name in WORST_CLASS]

    accuracies, recalls = means("accuracy"), means("worst-class-recall")
    rows = [
        [title, f"{accuracy:.1%}", f"{recall:.1%}"]
        for title, accuracy, recall in zip(WORST_CLASS.values(), accuracies, recalls, strict=True)
    ]
    return {
        "table": table(["Training", "Test accuracy", "Worst class's test recall"], rows),
        "seeds": listed(record.figures),
        "recalls": [f"{recall:.0%}" for recall in recalls],
        "recall_lead": lead(recalls[2], recalls[1]),
        "accuracy_lead": lead(accuracies[2], accuracies[1]),
    }


def autoencoders(record):
    errors = {
        model: (runs["pso"]["test_loss"], runs["gradient"]["test_loss"])
        for model, runs in record.figures.items()
    }
    rows = [
        [code(model), f"{pso:.4f}", f"{adam:.4f}", f"{pso / adam:.2f}"]
        for model, (pso, adam) in errors.items()
    ]
    return {
        "table": table(["Model", "`pso`", "Adam", "`pso`'s error over Adam's"], rows),
        "seconds": span((runs["pso"]["seconds"] for runs in record.figures.values()), ".0f"),
        "adam_wins": f"{sum(adam < pso for pso, adam in errors.values())} of {len(errors)}",
    }


def on_a_gpu(record):
    rows = []
    for group, seeds in record.figures.items():
        if "device=cuda" in group.split():
            runs = list(seeds.values())
            rate = fmean(run["evaluations"] / run["seconds"] for run in runs)
            rows.append([code(group), _accuracy(runs), len(runs), f"{rate:,.0f}"])
    return {"table": table(["Settings", "Test accuracy", "Seeds", "Candidates per second"], rows)}


def block_rates(ours):
    """Candidates per second with `layers=auto`."""
    runs = [_runs(ours, f"algorithm={name}") for name in SEARCHES]
    rates = (fmean(run["evaluations"] / run["seconds"] for run in each) for each in runs)
    return span((round(rate, -2) for rate in rates), ",.0f")


def _runs(ours, words):
    return list(ours.figures.get(f"{words} seconds=60", {}).values())


def _peer_runs(peers, name):
    runs = peers.figures["fashion-mnist/60"].get(name, {}).get("runs", [])
    return [run for run in runs if "error" not in run]


def _by_seconds(ours, words):
    """Seed 0's test accuracy at each budget."""
    return {
        float(group.rpartition("=")[2]): runs["0"]["test_accuracy"]
        for group, runs in ours.figures.items()
        if group.rpartition(" seconds=")[0] == words and "0" in runs
    }


def _mean(runs):
    return fmean(run["test_accuracy"] for run in runs)


def _accuracy(runs):
    return mean_and_range([run["test_accuracy"] for run in runs], ".1%")


def _time_to(target, runs):
    times = [next((at for at, got in run["curve"] if got >= target), None) for run in runs]
    return "not reached" if None in times else f"{fmean(times):.1f} s"


def _duration(seconds):
    return f"{seconds / 60:g} min" if seconds >= 120 else f"{seconds:g} s"
