"""Starts the workers of a private Ray as forks of one process that has Ray and torch loaded.

The keeper calls `serve`. Ray runs this file as its worker program, which asks for a fork and
stands in for it until it ends. A fork is ready at once and shares the libraries' memory.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys

DOOR = "DISTOPT_FORK_SOCKET"
WORKER = "ray._private.workers.default_worker"


def serve(folder: str) -> None:
    """Fork off the server. The caller must not have started threads or CUDA."""
    with socket.socket(socket.AF_UNIX) as door:
        os.environ[DOOR] = os.path.join(folder, "forks")
        door.bind(os.environ[DOOR])
        door.listen(socket.SOMAXCONN)
        if os.fork():
            return
        try:
            _serve(door)
        finally:
            os._exit(1)


def _serve(door: socket.socket) -> None:
    from ray._private.utils import set_kill_on_parent_death_linux

    set_kill_on_parent_death_linux()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with open(os.devnull, "r+b") as nowhere:  # The keeper's pipes must end with the keeper.
        os.dup2(nowhere.fileno(), 0)
        os.dup2(nowhere.fileno(), 1)
    gc.disable()
    for name in ("torch", "numpy.random", "pydantic.main", WORKER):
        importlib.import_module(name)
    gc.freeze()  # Collections in a fork then leave the shared pages alone.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with door.accept()[0] as line:
            if not os.fork():
                door.close()
                _become_worker(line)
                os._exit(0)


def _become_worker(line: socket.socket) -> None:
    import runpy

    import numpy as np
    import torch
    from ray._raylet import Config  # type: ignore[attr-defined]

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray kills a worker's whole process group.
    with line.makefile() as lines:
        sys.argv, variables = json.loads(lines.readline())
    os.environ.clear()
    os.environ.update(variables)
    Config.initialize("")  # Reads the new variables.
    np.random.seed()
    torch.default_generator.seed()
    runpy.run_path(str(sys.modules[WORKER].__file__), run_name="__main__")


def _stand_in() -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
        line.connect(os.environ[DOOR])
        line.sendall(json.dumps([sys.argv, dict(os.environ)]).encode() + b"\n")
        line.recv(1)
        return
    os.execv(sys.executable, [sys.executable, "-P", "-m", WORKER, *sys.argv[1:]])  # No server.


if __name__ == "__main__":
    _stand_in()
