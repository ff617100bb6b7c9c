"""What passes between actors: the coordinator's commands, replies, and lent rows."""

import os
import pickle
import socket
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from distopt.errors import DistoptError, RunError
from distopt.population.workers import Command, Device, Exports
from distopt.runtime import output
from distopt.runtime.executor import GpuLostError, WorkerLostError, explain
from distopt.runtime.output import Output

INLINE_BYTES = 2048
"""Between hosts, larger exports go through the object store and not the coordinator."""


class RayWorkerGroup:
    """The coordinator's side of the `AgentActor`s. The driver keeps the deadlines."""

    def __init__(
        self, run_id: str, actors: Sequence[Any], devices: Sequence[Device], spread: bool
    ) -> None:
        self._run_id, self.devices = run_id, devices
        self.size, self._actors, self._spread = len(actors), actors, spread
        self._sent = [0] * self.size
        self._latest: dict[int, Any] = {}

    def send(
        self, rank: int, commands: Sequence[Command], refs: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        message = encode(self._sent[rank], commands, lends and self._spread)
        self._sent[rank] += 1
        if lends:
            reply, exports = self._actors[rank].run_and_lend.remote(self._run_id, message, *refs)
        else:
            reply, exports = self._actors[rank].run.remote(self._run_id, message, *refs), None
        self._latest[rank] = reply
        return (rank, reply), exports

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        replies = _get([reply for _, reply in tickets])
        for rank, reply in tickets:
            if self._latest.get(rank) is reply:
                del self._latest[rank]
        return decode(replies, output.relay)

    def drain(self) -> None:
        """Wait for commands that nobody collected, or the driver's could overtake them."""
        if self._latest:
            self.collect(list(self._latest.items()))


def encode(*values: Any) -> bytes:
    """Pickle inside an actor, where a name from the driver's `__main__` fails the fast way."""
    try:
        return pickle.dumps(values, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(values, pickle.HIGHEST_PROTOCOL)


def answer(work: Callable[[], Any]) -> bytes:
    """A reply: the value or the error of `work`, and what has been printed since the last."""
    try:
        return encode(work(), None, output.take())
    except (Exception, SystemExit) as error:
        return failure(error)


def failure(error: BaseException) -> bytes:
    return encode(None, portable(error), output.take())


def decode(replies: Sequence[bytes], show: Callable[[list[Output]], None]) -> list[Any]:
    """The replies' values. All that they have printed is shown before any error is raised."""
    values, errors, outputs = zip(*map(pickle.loads, replies), strict=True)
    show([each for printed in outputs for each in printed])
    for error in filter(None, errors):
        raise error
    return list(values)


def portable(error: BaseException) -> DistoptError:
    """An error in an actor as the driver is to see it. Its `host` is where it began."""
    from distopt.devices import first_line, is_gpu_failure

    explained, host = explain(error), vars(error).get("host", socket.gethostname())
    if is_gpu_failure(error):
        explained = GpuLostError(f"A GPU on {host} has failed: {first_line(error)}.")
        explained.node = ray.get_runtime_context().get_node_id()
        explained.gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    try:
        pickle.loads(encode(explained))
    except Exception:  # a subclass that does not survive pickling
        explained = RunError(str(explained))
    vars(explained)["host"] = host
    return explained


def from_ray(error: RayError) -> DistoptError:
    """One of Ray's errors as ours."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if not isinstance(cause, RayError):
        return RunError(f"An actor could not load distopt or a library that it needs.\n{error}")
    return WorkerLostError(f"An actor, its host or a row on it was lost ({type(cause).__name__}).")


def by_reference(exports: Exports) -> Any:
    """Large exports as a list of one object ref, which Ray passes on without fetching it."""
    return [ray.put(exports)] if _size(exports) > INLINE_BYTES else exports


def join_imports(imports: Sequence[Any]) -> Exports:
    """Other actors' exports, in whichever form they came, as one."""
    joined: dict[int, Any] = {}
    for exports in imports:
        if isinstance(exports, bytes):
            decode([exports], output.relay)  # raises what went wrong at the lender
        joined.update(_get(exports)[0] if isinstance(exports, list) else exports)
    return joined


def _get(refs: list[Any]) -> list[Any]:
    try:
        return ray.get(refs)
    except RayError as error:
        raise from_ray(error) from None


def _size(tree: Any) -> int:
    if isinstance(tree, dict | list | tuple):
        return sum(map(_size, tree.values() if isinstance(tree, dict) else tree))
    return _size(vars(tree)) if hasattr(tree, "__dict__") else getattr(tree, "nbytes", 0)
