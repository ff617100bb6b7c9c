"""Users' code that misbehaves inside the actors. They import this file, so it is kept light."""

import os
import signal
import time

import torch
from torch import nn


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


def stumble():
    return {}["label"]


class Trap(nn.Module):
    """Passes its input on, and calls `action` in the `call`th pass that it makes in an actor.

    With `learning`, only passes that take a gradient count. With a `marker`, a path that does not
    exist yet, it acts once in the whole run.
    """

    def __init__(self, action, call, marker=None, learning=False):
        super().__init__()
        self.action, self.left, self.marker, self.learning = action, call, marker, learning
        self.driver = os.getpid()

    def forward(self, x):
        if os.getpid() != self.driver and x.requires_grad == self.learning:
            self.left -= 1
            if self.left == 0 and not (self.marker and self.marker.exists()):
                if self.marker:
                    self.marker.touch()
                self.action()
        return x


def sign(folder):
    (folder / str(os.getpid())).write_text(str(torch.get_num_threads()))


def stalling(function, number, call, counts=lambda *_: True):
    """`function`, which in one of its calls signals this process and then stalls."""
    driver, left = os.getpid(), iter(range(call, -1, -1))

    def stalls(*args):
        if counts(*args) and not next(left, 0):
            os.kill(driver, number)
            time.sleep(600)
            raise AssertionError("The run waited for the generation.")
        return function(*args)

    return stalls


class SlowToLoad(nn.Identity):
    """In an actor, it signals the driver and never finishes loading."""

    def __init__(self, number):
        super().__init__()
        self.driver, self.number = os.getpid(), number

    def __setstate__(self, state):
        super().__setstate__(state)
        if os.getpid() != self.driver:
            os.kill(self.driver, self.number)
            time.sleep(600)


class Files(torch.utils.data.Dataset):
    """Examples that are read one by one, and that pass through `elsewhere` in other processes."""

    def __init__(self, inputs, labels, elsewhere):
        self.inputs, self.labels, self.elsewhere = inputs, labels, elsewhere
        self.driver = os.getpid()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        example = self.inputs[row], self.labels[row]
        return example if os.getpid() == self.driver else self.elsewhere(row, *example)
