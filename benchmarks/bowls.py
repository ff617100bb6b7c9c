"""Every search algorithm at its defaults, beside random search, on shifted and scaled bowls."""

import argparse
from statistics import median

import record

import distopt
from distopt.algorithms import ALGORITHMS
from distopt.functions import bowl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[10, 20, 30])
    parser.add_argument("--evaluations", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    def losses(name, dimensions):
        bowls = [bowl(dimensions, seed) for seed in range(args.seeds)]
        return [
            distopt.minimize(
                f, f.bounds(), algorithm=name, evaluations=args.evaluations, seed=seed
            ).loss
            for seed, f in enumerate(bowls)
        ]

    names = [name for name, kind in ALGORITHMS.items() if not kind.refiner]
    found = {name: {d: losses(name, d) for d in args.dimensions} for name in names}
    print("| Algorithm |", *(f"{d}-D |" for d in args.dimensions), "Least lead over `random` |")
    print("|---" * (len(args.dimensions) + 2) + "|")
    for name, runs in found.items():
        pairs = [pair for d in runs for pair in zip(found["random"][d], runs[d], strict=True)]
        lead = 1 / max(own / chance for chance, own in pairs)
        print(
            f"| `{name}` |", *(f"{median(each):.2g} |" for each in runs.values()), f"{lead:.2g} |"
        )
    record.save("bowls", {"settings": vars(args), "losses": found})


if __name__ == "__main__":
    main()
