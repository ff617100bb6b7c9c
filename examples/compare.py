"""Compare search algorithms, a hybrid and two controls on equal work, and write a report.

python examples/compare.py [--quick] [--out FOLDER]
"""

import argparse

import distopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, without Ray or a report")
parser.add_argument("--out", help="the comparison's folder; give it again to go on")
options = parser.parse_args()

algorithms = [
    "pso",
    {"algorithm": distopt.PSO(inertia=0.3), "label": "pso, low inertia"},
    "ga",
    "pso+adam",
    "random",
    "gradient",
]
settings = {"algorithms": algorithms, "seeds": 3, "examples": 5_000_000, "out": options.out}
if options.quick:
    settings = {"algorithms": ["pso", "random"], "seeds": 2, "examples": 500_000}
    settings |= {"layers": "last", "actors": 0, "out": options.out or False}

comparison = distopt.compare("cnn-small", "sample", progress=not options.quick, **settings)

print(comparison.caption)
for row in comparison.summary:
    print(f"{row.label:18} {row.mean:.1%} ({row.low:.1%} to {row.high:.1%}), rank {row.rank:.1f}")
print(*comparison.notes, sep="\n")
if comparison.out:
    print(f"The report is {comparison.out}/report.html")
