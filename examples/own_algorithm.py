"""A new algorithm in about 20 lines: checked, and then run on a function and on a network."""

import sys

from pydantic import Field

import distopt
from distopt.functions import rosenbrock
from distopt.testing import check_algorithm


class Flock(distopt.Algorithm):
    """Agents step toward the mean of the better half, and now and then jump far."""

    pull: float = Field(0.8, ge=0, le=1)
    """The share of the way to the mean that a step covers."""

    def explore(self, pop):
        jumpers = pop.rng.random(pop.size) < 0.1
        pop.move("trial", lambda rows: rows.x + rows.noise("levy"), jumpers)
        pop.explored(pop.keep_better("trial", "x", jumpers))

    def intensify(self, pop):
        better = pop.standing("x").argsort().argsort() < pop.size // 2
        pop.move("trial", self.approach, mean=pop.mix("x", better / better.sum()))
        pop.intensified(pop.keep_better("trial", "x"))

    def approach(self, rows, mean):
        return rows.x + self.pull * (mean - rows.x) + rows.noise()


if __name__ == "__main__":
    quick = "--quick" in sys.argv
    check_algorithm(Flock)
    print("Flock passes every check.")
    for algorithm in (Flock(), distopt.Random()):
        found = distopt.minimize(
            rosenbrock,
            rosenbrock.bounds(10),
            algorithm=algorithm,
            evaluations=2000 if quick else 20_000,
        )
        print(f"Rosenbrock in 10 dimensions, {type(algorithm).__name__}: {found.loss:.3g}")
    budget = {"generations": 3, "actors": 0} if quick else {"seconds": 10}
    result = distopt.fit("cnn-small", "sample", algorithm=Flock(), out=False, **budget)
    print(f"cnn-small on the sample: {result.val_accuracy:.1%} of the validation images")
