"""SA-CNN with 10, 20 and 50 neighbours beside plain SGD, at equal time, after Rere and others.

All train Rere's 6c-2s-12c-2s network on the bundled sample, with the same SGD.
"""

import sys

import distopt

SECONDS = 0.3 if "--quick" in sys.argv else 10
methods = {"SGD": distopt.Gradient()} | {
    f"SA-CNN, {count} neighbours": distopt.SACNN(neighbours=count) for count in (10, 20, 50)
}
common = {"refiner": distopt.Refiner("sgd", lr=0.1, steps=100), "seconds": SECONDS}
common |= {"actors": 0, "out": False, "progress": False}
print(f"{f'After {SECONDS} s':24}{'accuracy':>9}{'loss':>8}{'gradient steps':>16}{'scored':>8}")
for title, algorithm in methods.items():
    run = distopt.fit("rere", "sample", algorithm=algorithm, **common)
    print(
        f"{title:24}{run.val_accuracy:>9.1%}{run.val_loss:>8.3f}"
        f"{run.gradient_steps:>16}{run.evaluations:>8}"
    )
