"""Population-based training of a small CNN, and the schedule that its winner followed."""

import argparse

import distopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few short rounds, without Ray")
quick = parser.parse_args().quick

for algorithm in ("pbt", "memetic"):
    result = distopt.fit(
        "cnn-small",
        "sample",
        algorithm=algorithm,
        refiner=distopt.Refiner("adam", steps=5 if quick else 50),
        generations=3 if quick else 12,
        actors=0 if quick else "auto",
        out=False,
    )
    print(f"{algorithm}: validation accuracy {result.val_accuracy:.1%}")
    for genes in result.findings["schedule"]:
        print(f"  from round {genes['generation']}: {genes['optimizer']} at {genes['lr']:.2g}")
