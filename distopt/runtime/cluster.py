"""An open Ray cluster: what it offers, and who gets it."""

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ray

from distopt import devices
from distopt.errors import InputError
from distopt.runtime import placement, tasks
from distopt.runtime.demand import Demand
from distopt.runtime.gpus import Gpus
from distopt.runtime.placement import Allocation, Node, ResourceRequest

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
        self.cleanup = contextlib.ExitStack()
        """What `close` undoes."""
        self.address: str = context.gcs_address
        self.driver_node: str = context.get_node_id()
        self.gpus = Gpus(self._give_back)
        self._alias = alias
        self._lock = threading.Lock()
        # Each thread's last plan. Ray learns of it too late to keep another thread off its cores.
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
        with contextlib.suppress(OSError):
            own = self.address.rpartition(":")[0]
            found = socket.gethostbyname(host)
            return self.address == f"{own if found.startswith('127.') else found}:{port}"
        return False

    def nodes(self) -> list[Node]:
        """The nodes that Ray calls alive, the driver's first, less the GPUs that have failed."""
        available = _free_resources()
        nodes = []
        for record in ray.nodes():
            if not record["Alive"]:
                continue
            total, free = record["Resources"], available.get(record["NodeID"], {})
            store = total.get("object_store_memory", 0)
            memory, free_memory = (int(it.get("memory", 0) + store) for it in (total, free))
            if record["NodeID"] == self.driver_node:
                memory = min(memory, devices.total_memory())
                free_memory = min(free_memory, devices.free_memory(devices.device_of("cpu")))
            nodes.append(
                Node(
                    id=record["NodeID"],
                    host=record["NodeManagerHostname"],
                    cpus=total.get("CPU", 0),
                    free_cpus=free.get("CPU", 0),
                    gpus=total.get("GPU", 0),
                    free_gpus=free.get("GPU", 0),
                    memory=memory,
                    free_memory=free_memory,
                )
            )
        nodes = list(map(self.gpus.usable, nodes))
        return sorted(nodes, key=lambda node: (node.id != self.driver_node, node.host, node.id))

    def versions(self) -> dict[str, dict[str, Any] | None]:
        """By node id and then package. None for a node that is silent."""
        return self._ask_each(tasks.versions)

    def reachable(self, nodes: Collection[str], seconds: float = PROBE_SECONDS) -> set[str]:
        """The nodes that accept a connection. Ray calls a lost one alive for up to a minute."""

        def accepts(record: dict[str, Any]) -> bool:
            door = record["NodeManagerAddress"], record["NodeManagerPort"]
            with contextlib.suppress(OSError), socket.create_connection(door, seconds):
                return True
            return False

        records = [each for each in ray.nodes() if each["Alive"] and each["NodeID"] in nodes]
        with ThreadPoolExecutor(64) as pool:
            answers = zip(records, pool.map(accepts, records), strict=True)
            return {record["NodeID"] for record, accepted in answers if accepted}

    def uses_gpus(
        self,
        request: ResourceRequest,
        notify: Callable[[str], None],
        on_wait: Callable[[], None] = lambda: None,
    ) -> bool:
        """Whether a run would go on GPUs. `notify` hears of each that turns out not to work."""
        with self._turn(on_wait):
            used = placement.wants_gpus(self.nodes(), request) and placement.wants_gpus(
                self._offered(request, notify, on_wait), request
            )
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
        """Plan a run on the nodes that answer. `lenient` settles for fewer actors than asked.

        Waits up to `deadline` seconds for an autoscaler, for this process's other runs or, if
        `queued`, for any job, and tells `notify` why. `on_wait` is called often meanwhile, and may
        raise to end the wait. Anything else that cannot be met is an InputError within seconds.
        """
        start, told = time.monotonic(), None
        with Demand() as demand:
            while True:
                with self._turn(on_wait):
                    self._claims.pop(threading.get_ident(), None)
                    nodes, shared = self._offered(request, notify, on_wait), bool(self._claims)
                    try:
                        chosen = placement.plan(nodes, request, lenient)
                    except InputError as error:
                        shortage = str(error)
                    else:
                        if demand.withdraw():  # its tasks may have been on the new nodes just now
                            told = None
                            continue
                        self._claims[threading.get_ident()] = chosen
                        return chosen
                busy = _fits([_idle(node) for node in nodes], request, lenient)
                limit = min(deadline, RELEASE_SECONDS) if busy else 0
                queued = queued or (busy and self.gpus.checked_elsewhere())
                if self.autoscaling or (busy and (shared or queued)):
                    limit = deadline
                waited = time.monotonic() - start
                if not limit or (told is not None and waited >= limit):
                    for node in nodes:  # a GPU's memory may be free by the next try
                        self.gpus.forget(node.id)
                    ending = [f"Waited {waited:.0f} s."] if limit else []
                    raise InputError(" ".join([shortage, *self.gpus.faults, *ending]))
                if told is None or waited - told >= 30:
                    notify(f"Waiting up to {limit:.0f} s for the cluster. {shortage}")
                    told = waited
                    if self.autoscaling:
                        demand.ask(nodes, request)
                on_wait()
                time.sleep(0.25)

    @contextlib.contextmanager
    def growing(self, plan: Allocation, request: ResourceRequest) -> Iterator[Callable[[], bool]]:
        """While a team holds its plan, ask any autoscaler for the rest. Gives `has_grown`."""
        with Demand() as demand:
            if self.autoscaling:
                demand.ask(plan.nodes, request)
            yield partial(self.has_grown, plan, request)

    def has_grown(self, plan: Allocation, request: ResourceRequest) -> bool:
        """Whether nodes have joined that a new plan would give agents. Cheap to call often."""
        if self.private or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + GROWTH_SECONDS
        known = {node.id: node for node in plan.nodes}
        nodes = self.nodes()
        joined = {node.id for node in nodes} - known.keys()
        if not joined or not (joined := self.reachable(joined, seconds=0.1)):
            return False
        # The old nodes count as they were before this run took its share of them.
        offered = [known.get(node.id, node) for node in nodes if node.id in joined | known.keys()]
        with contextlib.suppress(InputError):
            return any(
                seat.node in joined for seat in placement.plan(offered, request, True).placements
            )
        return False

    def release(self, plan: Allocation, stop: Callable[[], None], held: bool = True) -> None:
        """Stop a plan's actors, and wait until the next plan can count on what they `held`."""
        self._give_back(plan if held else replace(plan, placements=[]), stop)
        with self._lock:
            for thread in [thread for thread, claim in self._claims.items() if claim is plan]:
                del self._claims[thread]

    def close(self) -> None:
        """Give back what was held beside the runs' actors, and disconnect."""
        with self.cleanup:
            self.gpus.close()

    @contextlib.contextmanager
    def _turn(self, on_wait: Callable[[], None]) -> Iterator[None]:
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
        """The nodes that answer, less other threads' plans. GPUs that may be wanted are tried."""

        def answering() -> list[Node]:
            nodes, claims = self.nodes(), list(self._claims.values())
            alive = self.reachable({node.id for node in nodes})
            return [_without(node, claims) for node in nodes if node.id in alive]

        nodes = answering()
        if not placement.wants_gpus(nodes, request):
            return nodes
        self.gpus.check(nodes, self.reachable, notify, on_wait)
        known = {node.id for node in nodes}  # one that has just joined is taken up as growth
        return [self.gpus.tried(node) for node in answering() if node.id in known]

    def _ask_each(self, function: Callable[[], Any], seconds: float = 60) -> dict[str, Any]:
        """What a function of `tasks` gives on each node, by id. None for a node that is silent."""
        answers: dict[str, Any] = dict.fromkeys(node.id for node in self.nodes())
        task = tasks.task(function)
        asked = {
            node: task.options(scheduling_strategy=tasks.on_node(node)).remote()
            for node in self.reachable(answers)
        }
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=seconds)
        for node, answer in asked.items():
            try:
                answers[node] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError:
                ray.cancel(answer, force=True)
        return answers

    def _give_back(self, plan: Allocation, stop: Callable[[], None]) -> None:
        before = {node.id: node for node in plan.nodes}
        due = {}
        try:
            for node in self.nodes():
                cpus, gpus = plan.taken(node.id)
                if node.id in before and (cpus or gpus):
                    due[node.id] = (
                        min(before[node.id].free_cpus, node.free_cpus + cpus) - 1e-6,
                        min(before[node.id].free_gpus, node.free_gpus + gpus, node.gpus),
                    )
        finally:
            stop()
        start = time.monotonic()
        while due and (waited := time.monotonic() - start) < RELEASE_SECONDS:
            time.sleep(0.01)
            owing = {
                node.id
                for node in self.nodes()
                if node.id in due
                and (node.free_cpus < due[node.id][0] or node.free_gpus < due[node.id][1])
            }
            if waited > 0.3:
                time.sleep(0.1)
                owing = self.reachable(owing, seconds=0.3)
            due = {node: due[node] for node in owing}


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


def _fits(nodes: list[Node], request: ResourceRequest, lenient: bool) -> bool:
    with contextlib.suppress(InputError):
        placement.plan(nodes, request, lenient)
        return True
    return False
