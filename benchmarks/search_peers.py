"""distopt.search beside random search and Optuna's TPE on a small CNN task, at equal trials.

The task is the ready CNN space on the bundled sample at half size: 1,500 training images of 14x14,
two epochs a trial. All methods call the same objective. Needs `pip install optuna`.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import optuna
import record
import torch
from scipy import stats

import distopt
from distopt.data import load_data
from distopt.tune.cnn import CNNTrial, cnn_space

FAILED = 10.0  # the loss that a diverged trial counts as


def task(seed):
    sample = load_data("sample")
    splits = []
    for source, count in ((sample.train, 1500), (sample.val, 1000)):
        [batch] = source.head(count).chunks(count)
        splits.append((torch.nn.functional.avg_pool2d(batch.inputs, 2), batch.targets))
    data = load_data(*splits)
    trial = CNNTrial(data.train, data.val, data.schema, epochs=2, batch_size=64, seed=seed)
    known = {}

    def objective(**params):
        key = tuple(sorted(params.items()))
        if key not in known:
            outcome = trial(**params)
            known[key] = {"loss": np.fmin(outcome.loss, FAILED), **outcome.metrics}
        return known[key]

    return objective, cnn_space({}, data.schema).parameters


def ours(objective, space, trials, seed, **settings):
    settings |= {"actors": 0, "out": False, "progress": False}
    found = distopt.search(objective, space, evaluations=trials, seed=seed, **settings)
    return [{"loss": trial.loss, **trial.metrics} for trial in found.trials]


def tpe(objective, space, trials, seed):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, outcomes = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
    for _ in range(trials):
        trial, params = study.ask(), {}
        for name, each in space.items():
            if each.when and params["depth"] not in each.when["depth"]:
                continue
            if isinstance(each, distopt.Choice):
                params[name] = trial.suggest_categorical(name, each.values)
            else:
                suggest = trial.suggest_int if type(each) is distopt.Int else trial.suggest_float
                params[name] = suggest(name, each.low, each.high, log=each.log)
        outcomes.append(objective(**params))
        study.tell(trial, outcomes[-1]["loss"])
    return outcomes


def contest(seed, trials):
    """Each method's best trial."""
    torch.set_num_threads(1)
    given = *task(seed), trials, seed
    runs = {"search": ours(*given), "unguided": ours(*given, guided=False)}
    runs |= {"random": ours(*given, algorithm="random"), "tpe": tpe(*given)}
    return {name: min(run, key=lambda outcome: outcome["loss"]) for name, run in runs.items()}


def interval(values):
    return f"{np.mean(values):.3f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.3f}"


def show(seeds):
    print("| Method | Best validation loss | Its accuracy | Loss less search's | Search wins |")
    print("|---|---|---|---|---|")
    own = np.array([seed["search"]["loss"] for seed in seeds])
    for name in seeds[0]:
        losses = np.array([seed[name]["loss"] for seed in seeds])
        accuracy = np.mean([seed[name]["accuracy"] for seed in seeds])
        versus = f"{interval(losses - own)} | {(own < losses).sum()} of {len(own)}"
        versus = " | " if name == "search" else versus
        print(f"| {name} | {interval(losses)} | {accuracy:.1%} | {versus} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=1, help="seeds that run side by side")
    args = parser.parse_args()
    seeds = []
    with ProcessPoolExecutor(args.jobs) as pool:
        for bests in pool.map(contest, range(args.seeds), [args.trials] * args.seeds):
            seeds.append(bests)
            record.save("search_peers", {"trials": args.trials, "seeds": seeds})
    show(seeds)


if __name__ == "__main__":
    main()
