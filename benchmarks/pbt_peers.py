"""`pbt` and `memetic` beside Ray Tune's PBT and a grid of Adam's rates, on the same cores.

All train `cnn-small` on Fashion-MNIST from the same weights, choose a model on held-out training
images, and are scored once on the test images. Start-up is not counted for anyone.

    python benchmarks/pbt_peers.py --contenders pbt memetic adam-grid --seconds 5 10
    python benchmarks/pbt_peers.py --contenders tune --seconds 5 10 20

Ray Tune starts a Ray of its own, which by default listens on every interface and probes cloud
metadata addresses. So `tune` runs only where loopback is the sole network (docs/pbt.md says how).
"""

import argparse
import copy
import os
import random
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import record
import torch
import torch.nn.functional as F
from speed.harness import keep_freed_memory

import distopt
from distopt.data import load_data
from distopt.models import build_model
from distopt.runtime.session import open_cluster

POPULATION, BATCH = 4, 64
RATES = (3e-4, 1e-3, 3e-3, 1e-2)
GRACE = 1.0  # seconds in which Tune's last rounds end
JUDGED = 512  # validation images that Tune's scheduler sees after a round


def accuracy(model, source):
    with torch.no_grad():
        hits = sum(int((model(x).argmax(1) == y).sum()) for x, y in source.chunks(250))
    return hits / source.size


def run_distopt(algorithm, args, data, seed):
    given = {"seed": seed, "actors": args.cores, "out": False, "progress": False}
    for seconds in args.seconds:
        result = distopt.fit("cnn-small", args.data, algorithm=algorithm, seconds=seconds, **given)
        yield seconds, result.test_accuracy, result.gradient_steps


def run_adam_grid(args, data, seed):
    """The rates run one after another, each on all the cores and for its share of the time."""
    given = {"algorithm": "gradient", "seed": seed, "actors": 0, "out": False, "progress": False}
    torch.set_num_threads(args.cores)
    for seconds in args.seconds:
        fit = partial(distopt.fit, "cnn-small", args.data, seconds=seconds / len(RATES), **given)
        results = [fit(refiner=distopt.Refiner("adam", lr=rate)) for rate in RATES]
        best = min(results, key=lambda result: result.val_loss)
        yield seconds, best.test_accuracy, sum(result.gradient_steps for result in results)


def run_tune(args, data, seed):
    """One run, whose leader is taken at each of the times. Its actors are reused,
    and share the cores so that no trial has to be paused."""
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining

    start, steps = build_model("cnn-small", data.schema, seed), args.tune_steps

    class Trial(tune.Trainable):
        def setup(self, config, train, judged, gate):
            torch.set_num_threads(1)
            self.train_data, self.judged = train, judged.batch(0, 0, JUDGED)
            self.reset_config(config)
            Path(gate, str(os.getpid())).touch()
            while len(os.listdir(gate)) < POPULATION:  # the clock waits for every trial's start-up
                time.sleep(0.01)

        def reset_config(self, config):
            self.config = config
            self.model = copy.deepcopy(start).to(memory_format=torch.channels_last)
            self.optimizer = torch.optim.Adam(self.model.parameters())
            return True

        def step(self):
            began, order = time.time(), int(self.config["lr"] * 1e9) + self.iteration
            self.optimizer.param_groups[0]["lr"] = self.config["lr"]
            for step in range(steps):
                x, y = self.train_data.batch(order, step * BATCH, BATCH)
                self.optimizer.zero_grad()
                F.cross_entropy(self.model(x), y).backward()
                self.optimizer.step()
            with torch.no_grad():
                loss = F.cross_entropy(self.model(self.judged.inputs), self.judged.targets)
            weights = torch.cat([p.detach().flatten() for p in self.model.parameters()])
            return {"loss": loss.item(), "began": began, "weights": weights.numpy().tobytes()}

        def save_checkpoint(self, folder):
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state, Path(folder, "state.pt"))

        def load_checkpoint(self, folder):
            state = torch.load(Path(folder, "state.pt"), weights_only=True)
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])

    rounds = []

    class Clock(tune.Stopper):
        """It starts with the first round."""

        def __call__(self, trial_id, result):
            rounds.append({key: result[key] for key in ("loss", "began", "weights")})
            return False

        def stop_all(self):
            return bool(rounds) and time.time() - rounds[0]["began"] > max(args.seconds) + GRACE

    np.random.seed(seed)
    random.seed(seed)
    rates = tune.loguniform(2e-3 / distopt.PBT().spread, 2e-3 * distopt.PBT().spread)
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"lr": rates},
        quantile_fraction=0.25,
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as gate:
        shared = {"train": data.train, "judged": data.val.head(JUDGED), "gate": gate}
        trial = tune.with_parameters(Trial, **shared)
        tune.Tuner(
            tune.with_resources(trial, {"cpu": args.cores / POPULATION}),
            param_space={"lr": rates},
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                scheduler=scheduler,
                num_samples=POPULATION,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=folder, stop=Clock(), verbose=0),
        ).fit()
    for seconds in args.seconds:
        # As in distopt, a round that has begun in time is finished.
        done = [each for each in rounds if each["began"] - rounds[0]["began"] <= seconds]
        weights = np.frombuffer(min(done, key=lambda each: each["loss"])["weights"], np.float32)
        model = copy.deepcopy(start)
        torch.nn.utils.vector_to_parameters(torch.tensor(weights), model.parameters())
        yield seconds, accuracy(model, data.test), steps * len(done)


CONTENDERS = {
    "pbt": partial(run_distopt, "pbt"),
    "memetic": partial(run_distopt, "memetic"),
    "adam-grid": run_adam_grid,
    "tune": run_tune,
}


def start_ray(name, cores, stack):
    if name in ("tune", "adam-grid"):
        keep_freed_memory()  # as distopt's actors do
    if name == "tune":
        if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
            raise SystemExit("Run `tune` in a network namespace that has only loopback.")
        os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
        import ray

        ray.init(address="local", num_cpus=cores, include_dashboard=False, log_to_driver=False)
        stack.callback(ray.shutdown)
    elif name != "adam-grid":
        stack.enter_context(open_cluster(None))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=["pbt", "adam-grid"])
    parser.add_argument("--seconds", nargs="+", type=float, default=[10.0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--tune-steps", type=int, default=50, help="in a round of Ray Tune's")
    args = parser.parse_args()
    if "tune" in args.contenders and len(args.contenders) > 1:
        parser.error("Run `tune` alone: its Ray is not distopt's.")

    figures = record.load("pbt_peers") or {}
    for name in args.contenders:
        with ExitStack() as stack:
            start_ray(name, args.cores, stack)
            for seed in args.seeds:
                data = load_data(args.data, seed=seed) if name == "tune" else None
                for seconds, score, steps in CONTENDERS[name](args, data, seed):
                    runs = figures.setdefault(f"{name}, {seconds:g} s", {})
                    runs[str(seed)] = {"test_accuracy": score, "gradient_steps": steps}
                record.save("pbt_peers", figures)
    for title, runs in figures.items():
        scores = [run["test_accuracy"] for run in runs.values()]
        steps = statistics.mean(run["gradient_steps"] for run in runs.values())
        print(
            f"{title:<18} {statistics.mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%}, "
            f"{len(scores)} seeds), {steps:,.0f} steps"
        )


if __name__ == "__main__":
    main()
