"""Search a CNN's depth, filters, kernels, optimiser, rate and weight decay, and keep the best."""

import sys

import distopt

quick = {"evaluations": 3, "epochs": 0.3, "actors": 0, "out": False}
settings = quick if "--quick" in sys.argv else {"evaluations": 30, "epochs": 3}
found = distopt.search(data="sample", trial_seconds=120, **settings)

print(f"{found.evaluations} trials in {found.seconds:.0f} s, of which {found.failures} failed.")
print(f"The best is {found.model_name}: {found.best_params}")
print(f"Validation accuracy {found.best_metrics['accuracy']:.1%}")
print(found.model)
if found.out:
    print(f"tensorboard --logdir {found.out}")
