"""Users' code that misbehaves inside the actors. They import this file, so it is kept light."""

import os
import signal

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
