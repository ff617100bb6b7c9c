"""An open Ray cluster: what it offers, and who gets it."""

import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ray

from distopt import devices
from distopt.errors import InputError
from distopt.runtime import placement, tasks
from distopt.runtime.gpus import Gpus
from distopt.runtime.placement import Allocation, Node, ResourceRequest, wants_gpus
from distopt.runtime.reservation import demand

PROBE_SECONDS = 1.5
"""A node that takes longer to accept a connection counts as cut off."""

RELEASE_SECONDS = 8.0
"""How long resources may take to come back. Ray gives a stopped process five seconds."""

GROWTH_SECONDS = 2.0
"""The least time between two looks for new nodes."""


class Cluster:
    """The cluster that this process is connected to. Get one from `open_cluster`."""

    def __init__(self, alias: str | None, actor_variables: dict[str, str | None]) -> None:
        if ray.util.client.ray.is_connected():
            raise InputError(
                "Ray Client (ray://) cannot drive a run. Start it with `ray job submit`."
            )
        context = ray.get_runtime_context()
        self.private = alias == "local"
        self.actor_variables = actor_variables
        """What an actor must set in its environment. None removes a variable."""
        self.users = 0
        self.cleanup = ExitStack()
        """What `close` undoes."""
        self.address: str = context.gcs_address
        self.driver_node: str = context.get_node_id()
        self.gpus = Gpus(self._give_back)
        self._alias = alias
        self._lock = threading.Lock()
        # By thread. Ray learns of an allocation too late to keep another thread off its cores.
        self._claims: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
        self._next_look = 0.0

    @cached_property
    def autoscaling(self) -> bool:
        """Whether it adds nodes on demand. Only its head's host can tell."""
        if self.private:
            return False
        here = tasks.runs_autoscaler()
        return any(self._ask_each(tasks.runs_autoscaler).values()) if here is None else here

    def answers_to(self, address: str) -> bool:
        """Whether an address means this cluster."""
        if address in (self._alias, self.address, "auto"):
            return True
        host, _, port = address.rpartition(":")
        with suppress(OSError):
            own = self.address.rpartition(":")[0]
            found = socket.gethostbyname(host)
            return self.address == f"{own if found.startswith('127.') else found}:{port}"
        return False

    def nodes(self) -> list[Node]:
        """The nodes that Ray calls alive, the driver's first, less the GPUs that have failed."""
        free = _free_resources()
        nodes = [self._node(it, free.get(it["NodeID"], {})) for it in ray.nodes() if it["Alive"]]
        return sorted(nodes, key=lambda node: (node.id != self.driver_node, node.host, node.id))

    def versions(self) -> dict[str, dict[str, Any] | None]:
        """By node id and then package. None for a node that is silent."""
        return self._ask_each(tasks.versions)

    def reachable(self, nodes: Collection[str], seconds: float = PROBE_SECONDS) -> set[str]:
        """The nodes that accept a connection. Ray calls a lost one alive for up to a minute."""

        def id_if_open(record: dict[str, Any]) -> str | None:
            address = record["NodeManagerAddress"], record["NodeManagerPort"]
            with suppress(OSError), socket.create_connection(address, seconds):
                return record["NodeID"]
            return None

        records = [each for each in ray.nodes() if each["Alive"] and each["NodeID"] in nodes]
        with ThreadPoolExecutor(64) as pool:
            return set(filter(None, pool.map(id_if_open, records)))

    def uses_gpus(
        self,
        request: ResourceRequest,
        notify: Callable[[str], None],
        on_wait: Callable[[], None] = lambda: None,
    ) -> bool:
        """Whether a run would go on GPUs. `notify` hears of each that turns out not to work."""
        used = wants_gpus(self.nodes(), request)
        if used:
            with self._locked(on_wait):
                used = wants_gpus(self._offered(request, notify, on_wait), request)
        if not used and request.device == "auto" and request.gpus is None and self.gpus.faults:
            notify("No GPU of the cluster works, so the run uses its CPUs.")
        return used

    def place(
        self,
        request: ResourceRequest,
        notify: Callable[[str], None] = lambda _: None,
        deadline: float = 600.0,
        lenient: bool = False,
        on_wait: Callable[[], None] = lambda: None,
        queued: bool = False,
    ) -> Allocation:
        """Allocate from the nodes that answer. `lenient` settles for fewer actors than asked.

        Waits up to `deadline` seconds for an autoscaler, for this process's other runs or, if
        `queued`, for any job, and tells `notify` why. `on_wait` is called often meanwhile, and may
        raise to end the wait. Anything else that cannot be met is an InputError within seconds.
        """
        start, told = time.monotonic(), None
        with ExitStack() as demanded:
            while True:
                with self._locked(on_wait):
                    self._claims.pop(threading.get_ident(), None)
                    nodes, shared = self._offered(request, notify, on_wait), bool(self._claims)
                    found = _allocate(nodes, request, lenient)
                    if isinstance(found, Allocation):
                        if told is not None and self.autoscaling:
                            demanded.close()  # its tasks may have been on the new nodes just now
                            told = None
                            continue
                        self._claims[threading.get_ident()] = found
                        return found
                busy = isinstance(_allocate(list(map(_idle, nodes)), request, lenient), Allocation)
                limit = min(deadline, RELEASE_SECONDS) if busy else 0
                queued = queued or (busy and self.gpus.checked_elsewhere())
                if self.autoscaling or (busy and (shared or queued)):
                    limit = deadline
                waited = time.monotonic() - start
                if not limit or (told is not None and waited >= limit):
                    self.gpus.cards.clear()  # a GPU's memory may be free by the next try
                    ending = [f"Waited {waited:.0f} s."] if limit else []
                    raise InputError(" ".join([found, *self.gpus.faults, *ending]))
                if told is None or waited - told >= 30:
                    notify(f"Waiting up to {limit:.0f} s for the cluster. {found}")
                    told = waited
                    if self.autoscaling:
                        demanded.close()
                        demanded.enter_context(demand(nodes, request))
                on_wait()
                time.sleep(0.25)

    @contextmanager
    def growing(self, held: Allocation, request: ResourceRequest) -> Iterator[Callable[[], bool]]:
        """While a run holds an allocation, ask any autoscaler for the rest. Gives `has_grown`."""
        with demand(held.nodes, request) if self.autoscaling else nullcontext():
            yield partial(self.has_grown, held, request)

    def has_grown(self, held: Allocation, request: ResourceRequest) -> bool:
        """Whether nodes have joined that would get agents now. Cheap to call often."""
        if self.private or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + GROWTH_SECONDS
        known, nodes = {node.id: node for node in held.nodes}, self.nodes()
        joined = {node.id for node in nodes} - known.keys()
        if not joined or not (joined := self.reachable(joined, seconds=0.1)):
            return False
        # The old nodes count as they were before this run took its part of them.
        offered = [known.get(node.id, node) for node in nodes if node.id in joined | known.keys()]
        found = _allocate(offered, request, lenient=True)
        return isinstance(found, Allocation) and any(it.node in joined for it in found.placements)

    def release(self, allocation: Allocation, stop: Callable[[], None], held: bool = True) -> None:
        """Stop an allocation's actors, and wait until the next can count on what they `held`."""
        self._give_back(allocation if held else replace(allocation, placements=[]), stop)
        with self._lock:
            for thread in [thread for thread, it in self._claims.items() if it is allocation]:
                del self._claims[thread]

    def close(self) -> None:
        """Give back what was held beside the runs' actors, and disconnect."""
        with self.cleanup:
            self.gpus.close()

    @contextmanager
    def _locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """The lock, which another thread may keep for as long as it checks GPUs."""
        while not self._lock.acquire(timeout=0.25):
            on_wait()
        try:
            yield
        finally:
            self._lock.release()

    def _offered(
        self, request: ResourceRequest, notify: Callable[[str], None], on_wait: Callable[[], None]
    ) -> list[Node]:
        """The nodes that answer, less other threads' claims. GPUs that may be wanted are tried."""

        def answering() -> list[Node]:
            nodes, claims = self.nodes(), list(self._claims.values())
            alive = self.reachable({node.id for node in nodes})
            return [_without(node, claims) for node in nodes if node.id in alive]

        nodes = answering()
        if not wants_gpus(nodes, request):
            return nodes
        self.gpus.check(nodes, self.reachable, notify, on_wait)
        known = {node.id for node in nodes}  # one that has just joined is taken up as growth
        return [  # GPUs that came free during the check have not been tried
            replace(node, free_gpus=min(node.free_gpus, self.gpus.passed(node)))
            for node in answering()
            if node.id in known
        ]

    def _node(self, record: dict[str, Any], free: dict[str, float]) -> Node:
        total, store = record["Resources"], record["Resources"].get("object_store_memory", 0)
        memory, free_memory = (int(it.get("memory", 0) + store) for it in (total, free))
        if record["NodeID"] == self.driver_node:
            memory = min(memory, devices.total_memory())
            free_memory = min(free_memory, devices.free_memory(devices.device_of("cpu")))
        cpus, gpus = ((total.get(name, 0), free.get(name, 0)) for name in ("CPU", "GPU"))
        names = record["NodeID"], record["NodeManagerHostname"]
        return self.gpus.usable(Node(*names, *cpus, *gpus, memory, free_memory))

    def _ask_each(self, function: Callable[[], Any], seconds: float = 60) -> dict[str, Any]:
        """What a function of `tasks` gives on each node, by id. None for a node that is silent."""
        answers: dict[str, Any] = dict.fromkeys(node.id for node in self.nodes())
        asked = {node: tasks.task(function, node).remote() for node in self.reachable(answers)}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=seconds)
        for node, answer in asked.items():
            try:
                answers[node] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError:
                ray.cancel(answer, force=True)
        return answers

    def _give_back(self, allocation: Allocation, stop: Callable[[], None]) -> None:
        before = {node.id: node for node in allocation.nodes}
        due: dict[str, tuple[float, float]] = {}  # the cores and GPUs that will be free again

        def owes(node: Node) -> bool:
            cpus, gpus = due.get(node.id, (0, 0))
            return node.free_cpus < cpus - 1e-6 or node.free_gpus < gpus

        try:
            for node in self.nodes():
                cpus, gpus = allocation.taken(node.id)
                if node.id in before and (cpus or gpus):
                    due[node.id] = (
                        min(before[node.id].free_cpus, node.free_cpus + cpus),
                        min(before[node.id].free_gpus, node.free_gpus + gpus, node.gpus),
                    )
        finally:
            stop()
        start = time.monotonic()
        while due and (waited := time.monotonic() - start) < RELEASE_SECONDS:
            time.sleep(0.01 if waited < 0.3 else 0.1)
            owing = {node.id for node in self.nodes() if owes(node)}
            due = {it: due[it] for it in (owing if waited < 0.3 else self.reachable(owing, 0.3))}


def _free_resources() -> dict[str, dict[str, float]]:
    """By node id. Ray's public API gives only their sum."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def _without(node: Node, claims: list[Allocation]) -> Node:
    taken = [claim.taken(node.id) for claim in claims]
    return replace(
        node,
        free_cpus=max(0, min(node.free_cpus, node.cpus - sum(cpus for cpus, _ in taken))),
        free_gpus=max(0, min(node.free_gpus, node.gpus - sum(gpus for _, gpus in taken))),
    )


def _idle(node: Node) -> Node:
    return replace(node, free_cpus=node.cpus, free_gpus=node.gpus, free_memory=node.memory)


def _allocate(nodes: list[Node], request: ResourceRequest, lenient: bool) -> Allocation | str:
    """The allocation, or why there is none."""
    try:
        return placement.plan(nodes, request, lenient)
    except InputError as shortage:
        return str(shortage)
