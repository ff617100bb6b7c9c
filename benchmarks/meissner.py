"""Table 4 of Meissner, Schmuker and Schneider 2006 (BMC Bioinformatics 7:125), run again.

Each figure is the mean error of swarms of 20 particles after 1,000 iterations. For "optimised",
`opso` first searches PSO's settings on the function, and new seeds then judge those settings.
"opso" is that algorithm at its defaults, tuning as it goes within the same 20 by 1,000.
"""

import argparse
from statistics import mean

import record

import distopt
from distopt import functions

PUBLISHED = {
    "schaffer_f6": (0.0042, 0.0048, 0.0030),
    "griewank": (0.827, 0.148, 0.024),
    "rastrigin": (99.5, 86.2, 46.5),
    "rosenbrock": (91.5, 32.2, 37.4),
    "sphere": (4.14, 0.0035, 6.17e-8),
}
PARTICLES, ITERATIONS = 20, 1000
STANDARD = distopt.PSO(inertia=0.9, final_inertia=0.4, c1=2, c2=2, speed_limit=1, scouts=0)
CONSTRICTION = distopt.PSO(constriction=True, c1=2.05, c2=2.05, speed_limit=1, scouts=0)


def tune(f, swarms, rounds, seed):
    opso = distopt.OPSO(restart=True, swarms=swarms, span=ITERATIONS, spread=0.3, scouts=0)
    size = {"population": swarms * PARTICLES, "generations": rounds * ITERATIONS}
    return distopt.minimize(f, f.bounds(), algorithm=opso, seed=seed, **size).findings


def errors(f, algorithm, seeds):
    size = {"population": PARTICLES, "generations": ITERATIONS}
    return [
        distopt.minimize(f, f.bounds(), algorithm=algorithm, seed=seed, **size).loss
        for seed in range(seeds)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--swarms", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()

    print("| Function | Standard | Constriction | Optimised | `opso` |\n" + "|---" * 5 + "|")
    figures, met = {"settings": vars(args)}, {"optimised": 0, "opso": 0}
    for name, published in PUBLISHED.items():
        f = getattr(functions, name)
        tuned = tune(f, args.swarms, args.rounds, seed=args.seeds)
        columns = {
            "standard": STANDARD,
            "constriction": CONSTRICTION,
            "optimised": distopt.PSO(scouts=0, **tuned),
            "opso": distopt.OPSO(),
        }
        found = {title: errors(f, algorithm, args.seeds) for title, algorithm in columns.items()}
        figures[name] = {"published": published, "tuned": tuned, "errors": found}
        notes = [*(f" ({figure:g})" for figure in published), ""]
        cells = [f"{mean(e):.3g}{note} |" for e, note in zip(found.values(), notes, strict=True)]
        print(f"| `{name}` |", *cells, flush=True)
        for title in met:
            met[title] += mean(found[title]) <= published[1]
    print("\nThe published figures are in brackets.")
    for title, count in met.items():
        print(f"{title}: at or below the published constriction figure on {count} of 5 functions")
    record.save("meissner", figures)


if __name__ == "__main__":
    main()
