"""What runs inside the actors: a worker, or the coordinator with its crew.

Errors travel as values, so Ray neither wraps nor prints them, and any error that Ray does raise
is a fault of the cluster.
"""

import os
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from distopt.errors import DistoptError, RunError
from distopt.runtime.faults import GpuLostError, WorkerLostError, explain
from distopt.runtime.heap import keep_freed_memory

INLINE_BYTES = 2048
"""Between hosts, a larger parcel goes through the object store and not the coordinator."""


def encode(value: Any) -> bytes:
    """Pickle inside an actor, where a name from the driver's `__main__` fails the fast way."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def decode(reply: bytes) -> Any:
    """The value of a reply, or the error that it carries, raised."""
    value, error = pickle.loads(reply)
    if error is not None:
        raise error
    return value


def fault(error: RayError) -> DistoptError:
    """One of Ray's errors as ours."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if not isinstance(cause, RayError):
        return RunError(f"An actor could not load distopt or a library that it needs.\n{error}")
    return WorkerLostError(f"An actor, its host or a row on it was lost ({type(cause).__name__}).")


def _get(refs: list[Any]) -> list[Any]:
    try:
        return ray.get(refs)
    except RayError as error:
        raise fault(error) from None


def _failed(error: BaseException) -> bytes:
    from distopt.devices import first_line, is_gpu_failure

    explained = explain(error)
    if is_gpu_failure(error):
        explained = GpuLostError(
            f"A GPU on {socket.gethostname()} has failed: {first_line(error)}."
        )
        explained.node = ray.get_runtime_context().get_node_id()
        explained.gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    vars(explained).setdefault("host", socket.gethostname())  # the first actor that it passes
    try:
        reply = encode((None, explained))
        pickle.loads(reply)
    except Exception:  # A subclass that does not survive pickling.
        plain = RunError(str(explained))
        vars(plain)["host"] = vars(explained)["host"]
        return encode((None, plain))
    return reply


def _answer(work: Callable[[], Any]) -> bytes:
    try:
        return encode((work(), None))
    except (Exception, SystemExit) as error:
        return _failed(error)


class RayWorkerGroup:
    """The coordinator's side of the agent actors. The driver keeps the deadlines."""

    def __init__(self, workers: Sequence[Any], spread: bool) -> None:
        self.size = len(workers)
        self._workers = workers
        self._spread = spread
        self._sent = [0] * self.size
        self._latest: dict[int, Any] = {}

    def send(
        self, worker: int, orders: Sequence[Any], parcels: Sequence[Any], lends: bool
    ) -> tuple[Any, Any]:
        message = encode((self._sent[worker], orders, lends, self._spread))
        self._sent[worker] += 1
        if lends:
            reply, parcel = self._workers[worker].lend.remote(message, *parcels)
        else:
            reply, parcel = self._workers[worker].run.remote(message, *parcels), None
        self._latest[worker] = reply
        return (worker, reply), parcel

    def collect(self, tickets: Sequence[Any]) -> list[Any]:
        replies = _get([reply for _, reply in tickets])
        for worker, reply in tickets:
            if self._latest.get(worker) is reply:
                del self._latest[worker]
        return [decode(reply) for reply in replies]

    def settle(self) -> None:
        """Wait for orders that nobody collected, or a call from the driver could overtake them."""
        if self._latest:
            self.collect(list(self._latest.items()))


class Member:
    """Holds the worker or the coordinator that an actor was started for."""

    def __init__(self) -> None:
        self._crew: RayWorkerGroup | None = None
        self._done = 0
        self._failure: bytes | None = None
        self._marker: Any = None
        self._used = 0.0

    def seconds_used(self) -> float:
        """CPU time, which stands still while a GPU does: waiting for one keeps a core busy."""
        with suppress(RuntimeError):  # a failed GPU is reported by the call that meets it
            if self._marker is not None:
                if not self._marker.query():
                    return self._used
                self._marker.record()
        self._used = time.process_time()
        return self._used

    def load(self, pickled: bytes, buffers: list[Any]) -> bytes:
        """Unpickle the factory, which imports all that it needs."""

        def work() -> None:
            self._make = pickle.loads(pickled, buffers=buffers)

        return _answer(work)

    def seat(self, pickled: bytes) -> bytes:
        """Become a worker."""

        def work() -> None:
            import torch

            from distopt import devices

            seat = pickle.loads(pickled)
            torch.set_num_threads(seat.threads)
            keep_freed_memory()
            self._held = self._make(seat)
            # A trial forks from its actor, which must then leave CUDA unstarted.
            if seat.device == "cuda" and devices.gpu().is_initialized():
                self._marker = devices.gpu().Event()

        return _answer(work)

    def lead(self, workers: list[Any], spread: bool) -> bytes:
        """Become the coordinator."""

        def work() -> None:
            self._crew = RayWorkerGroup(workers, spread)
            self._held = self._make(self._crew)
            self._crew.settle()

        return _answer(work)

    def call(self, message: bytes) -> bytes:
        """Call a method for the driver."""

        def work() -> Any:
            method, args = pickle.loads(message)
            value = getattr(self._held, method)(*args)
            if self._crew:
                self._crew.settle()
            return value

        return _answer(work)

    def run(self, message: bytes, parcels: Sequence[Any]) -> tuple[bytes, Any]:
        """Carry out orders. A failure answers all later orders too, and is lent as the parcel."""
        if self._failure is None:
            try:
                return self._run(message, parcels)
            except (Exception, SystemExit) as error:
                self._failure = _failed(error)
        return self._failure, self._failure

    def _run(self, message: bytes, parcels: Sequence[Any]) -> tuple[bytes, Any]:
        number, orders, lends, spread = pickle.loads(message)
        if number != self._done:  # Ray skips a call whose parcel is lost.
            raise WorkerLostError("A row was lost on its way to an actor.")
        self._done += 1
        imports = {}
        for parcel in parcels:
            if isinstance(parcel, bytes):
                decode(parcel)  # Raises what went wrong at the lender.
            imports.update(_get(parcel)[0] if isinstance(parcel, list) else parcel)
        reply, exports = self._held.run(orders, imports)
        if lends and spread and _size(exports) > INLINE_BYTES:
            exports = [ray.put(exports)]
        return encode((reply, None)), exports


def _size(tree: Any) -> int:
    if isinstance(tree, dict | list | tuple):
        return sum(map(_size, tree.values() if isinstance(tree, dict) else tree))
    return _size(vars(tree)) if hasattr(tree, "__dict__") else getattr(tree, "nbytes", 0)
