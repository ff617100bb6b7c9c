"""Lift a trained CNN's worst class, by searching on that class's recall itself.

python examples/worst_class.py [--quick] [--data fashion-mnist] [--seconds 60]
"""

import argparse

import distopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, without Ray")
parser.add_argument("--data", default="sample")
parser.add_argument("--seconds", type=float, default=20)
options = parser.parse_args()

common = {"metrics": ["worst-class-recall"], "out": False, "progress": not options.quick}
seconds = 1 if options.quick else options.seconds
if options.quick:
    common["actors"] = 0

trained = distopt.fit(
    "cnn-small", options.data, algorithm="gradient", seconds=seconds / 2, **common
)
lifted = distopt.fit(
    trained.model, options.data, loss="worst-class-recall", seconds=seconds, **common
)

for name, result in (("Adam", trained), ("then the search", lifted)):
    split, figures = (
        ("test", result.test_metrics) if result.test_metrics else ("val", result.val_metrics)
    )
    recall, accuracy = figures["worst-class-recall"], figures["accuracy"]
    print(f"{name:16} {split} accuracy {accuracy:.1%}, worst class's recall {recall:.1%}")
