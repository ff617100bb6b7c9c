"""Runs on the head: a hybrid run's islands lose a host and gain one. Prints what it saw."""

import json
import time
from itertools import groupby

import torch

import distopt
from tests.engine.watch import saving_every, watching
from tests.hosts.harness import hostctl


def main():
    torch.set_num_threads(1)
    script, seen, turns = [(3, ("kill", 3)), (2, ("join", 4)), (3, None)], [], {}

    def disturb(report):
        seen.append(len(report.islands))
        if report.handover:
            turns[seen[-1]] = report.handover.steps
        count, event = script[0]
        if seen[-1] != count:
            time.sleep(0.5)
        elif seen[-5:] == [count] * 5 and event:
            hostctl(*script.pop(0)[1])
        return not event and seen[-5:] == [count] * 5

    refiner = distopt.Refiner(when=4, steps=12)
    with watching() as executors, saving_every(3):
        result = distopt.fit(
            "cnn-small", "sample", refiner=refiner, generations=200, out=False, callbacks=disturb
        )
    return {
        "islands": [count for count, _ in groupby(seen)],
        "hosts": sorted(it.process.host for it in executors[-1].workers),
        "steps": sorted(turns.items()),
        "accuracy": result.val_accuracy,
    }


if __name__ == "__main__":
    print(json.dumps(main()))
