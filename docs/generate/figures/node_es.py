"""`node-es`, beside Adam and the best peer."""

from statistics import fmean

from docs.generate.markdown import code, mean_and_range, span, table
from docs.generate.records import succeeded

NETWORKS = {
    "cnn-small": "`cnn-small`",
    "lenet5": "`lenet5`",
    "resnet8": "ResNet-8",
    "binary-cnn": "Binary CNN, sign activations",
    "ternary-cnn": "Ternary CNN, sign activations",
    "spiking": "Spiking perceptron, 10 steps",
}
UNSEEN = {
    "spiking-cnn": "Spiking CNN, 4 steps",
    "mobile": "Inverted residuals, as in MobileNetV2",
    "mixer": "MLP-Mixer",
}


def networks(record, unseen=False):
    rows = []
    for model, title in (UNSEEN if unseen else NETWORKS).items():
        ours, adam = (_values(record, model, part) for part in ("node-es", "adam"))
        gap = f"{100 * (fmean(ours) - fmean(adam)):+.1f}"
        rows.append([title, mean_and_range(ours, ".1%"), mean_and_range(adam, ".1%"), gap])
    return table(["Network", "`node-es`", "Tuned Adam", "Difference, in points"], rows)


def longer(record):
    found = {model: _values(record, model, "node-es", 600) for model in NETWORKS}
    return [
        f"{NETWORKS[it]} reaches {mean_and_range(found[it], '.1%')}" for it in found if found[it]
    ]


def speed_ups(record):
    found = {model: _values(record, model, "speed-up", key="ratio") for model in NETWORKS}
    return [f"{mean_and_range(found[it], '.2f')} on {NETWORKS[it]}" for it in found if found[it]]


def headline(record, small_peer):
    """`small_peer` is the best peer's cell for `cnn-small`, which has a record of its own."""
    titles = {
        "cnn-small": "A small CNN",
        "resnet8": "ResNet-8",
        "binary-cnn": "A binary CNN, which has no gradient",
    }
    rows = []
    for model, title in titles.items():
        ours, peer, adam = (_values(record, model, it) for it in ("node-es", "evox", "adam"))
        stand_in = ", straight-through" * (model == "binary-cnn")
        peer = f"{fmean(peer):.1%} (EvoX OpenES, compiled)" if peer else small_peer
        rows.append([title, f"{fmean(ours):.1%}", peer, f"{fmean(adam):.1%}{stand_in}"])
    gaps = [
        100 * (fmean(_values(record, it, "adam")) - fmean(_values(record, it, "node-es")))
        for it in ("mobile", "mixer")
    ]
    header = ["Network", f"distopt {code('node-es')}", "The best peer", "Tuned Adam"]
    return {"table": table(header, rows), "gaps": span(gaps, ".0f")}


def peer(record):
    found = {model: _values(record, model, "evox") for model in NETWORKS}
    return [f"{fmean(found[it]):.1%} ({NETWORKS[it]})" for it in found if found[it]]


def _values(record, model, part, seconds=60, key="test_accuracy"):
    return [
        it[key] for it in succeeded(record.figures.get(f"{model}/{part}/{seconds}", {})).values()
    ]
