"""A restricted Boltzmann machine: find its hyperparameters by search, and then train it."""

import argparse
from functools import partial

import distopt
from distopt.data import load_data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few short trials, without Ray")
quick = parser.parse_args().quick
steps = 50 if quick else 1000


def train(hidden, refiner, lr, **settings):
    return distopt.fit(
        partial(distopt.RBM, (1, 28, 28), hidden),
        "sample",
        algorithm="gradient",
        refiner=distopt.Refiner(refiner, lr=lr, steps=steps),
        actors=0,
        progress=False,
        **settings,
    )


def objective(**params):
    """Machines this small have the exact negative log-likelihood as their loss."""
    return train(**params, generations=1, out=False).val_loss


space = {
    "hidden": distopt.Int(4, 10),
    "refiner": distopt.Choice(["cd", "pcd"]),
    "lr": distopt.Float(0.01, 0.3, log=True),
}
found = distopt.search(
    objective, space, evaluations=4 if quick else 16, actors=0 if quick else "auto", out=False
)
print(f"Best of {len(found.trials)} trials: {found.best_params}, loss {found.best_loss:.1f}")

result = train(**found.best_params, generations=3, out=False if quick else None)
images = load_data("sample").val.batch(0, 0, 1000).inputs
rbm = result.model
exact = rbm.log_likelihood(images).mean()
annealed = rbm.log_likelihood(images, exact=False, temperatures=500 if quick else 5000).mean()
print(f"Held-out log-likelihood: {exact:.1f} nats, or by importance sampling {annealed:.1f}")
if result.out:
    print(f"Filters and samples: tensorboard --logdir {result.out}")
