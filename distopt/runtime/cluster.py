"""An open Ray cluster: what it offers, and who gets it."""

import contextlib
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray._private import state
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from distopt.errors import InputError
from distopt.runtime import placement, shell
from distopt.runtime.gpus import Gpus
from distopt.runtime.placement import Node, Plan, Request

PROBE_SECONDS = 1.5
"""A node that takes longer to accept a connection counts as cut off."""

RELEASE_SECONDS = 8.0
"""How long resources may take to come back. Ray gives a stopped process five seconds."""

GROWTH_SECONDS = 2.0
"""The least time between two looks for new nodes."""


class Cluster:
    """The cluster that this process is connected to. Get one from `open_cluster`."""

    def __init__(self, private: bool, alias: str | None) -> None:
        if ray.util.client.ray.is_connected():
            raise InputError(
                "Ray Client (ray://) cannot drive a run. Start it with `ray job submit`."
            )
        context = ray.get_runtime_context()
        self.private = private
        self.address: str = context.gcs_address
        self.driver_node: str = context.get_node_id()
        # Only `ray up` and KubeRay, which can add nodes, give a node a type.
        records = internal_kv_get_gcs_client().get_all_node_info().values()
        self.autoscaling = not private and any(record.node_type_name for record in records)
        self.gpus = Gpus(self._give_back)
        self._alias = alias
        self._lock = threading.Lock()
        # Each thread's last plan. Ray learns of it too late to keep another thread off its cores.
        self._claims: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()
        self._next_look = 0.0
        self._demanded = False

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
        available = state.available_resources_per_node()
        nodes = []
        for record in ray.nodes():
            if not record["Alive"]:
                continue
            total, free = record["Resources"], available.get(record["NodeID"], {})
            store = total.get("object_store_memory", 0)
            free_memory = int(free.get("memory", 0) + store)
            if record["NodeID"] == self.driver_node:
                free_memory = min(free_memory, psutil.virtual_memory().available)
            nodes.append(
                Node(
                    id=record["NodeID"],
                    host=record["NodeManagerHostname"],
                    cpus=total.get("CPU", 0),
                    free_cpus=free.get("CPU", 0),
                    gpus=total.get("GPU", 0),
                    free_gpus=free.get("GPU", 0),
                    memory=int(total.get("memory", 0) + store),
                    free_memory=free_memory,
                )
            )
        nodes = list(map(self.gpus.usable, nodes))
        return sorted(nodes, key=lambda node: (node.id != self.driver_node, node.host, node.id))

    def versions(self, seconds: float = 60) -> dict[str, dict[str, Any] | None]:
        """By node id and then package. None for a node that is silent."""
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(shell.versions)
        nodes = [node.id for node in self.nodes()]
        asked = {
            node: task.options(scheduling_strategy=shell.on_node(node)).remote()
            for node in self.reachable(nodes)
        }
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=seconds)
        answers: dict[str, dict[str, Any] | None] = dict.fromkeys(nodes)
        for node, answer in asked.items():
            try:
                answers[node] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError:
                ray.cancel(answer, force=True)
        return answers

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

    def uses_gpus(self, request: Request, notify: Callable[[str], None]) -> bool:
        """Whether a run would go on GPUs. `notify` hears of each that turns out not to work."""
        with self._lock:
            wanted = placement.wants_gpus(self.nodes(), request)
            used = wanted and placement.wants_gpus(self._checked_nodes(request, notify), request)
        if not used and request.device == "auto" and request.gpus is None and self.gpus.faults:
            notify("No GPU of the cluster works, so the run uses its CPUs.")
        return used

    def place(
        self,
        request: Request,
        notify: Callable[[str], None] = lambda _: None,
        deadline: float = 600.0,
        lenient: bool = False,
        on_wait: Callable[[], None] = lambda: None,
    ) -> Plan:
        """Plan a run on the nodes that answer. `lenient` settles for fewer actors than asked.

        Waits up to `deadline` seconds for an autoscaler, or for this process's other runs, and
        tells `notify` why. `on_wait` is called often meanwhile, and may raise to end the wait.
        Anything else that cannot be met is an InputError within seconds.
        """
        start, told = time.monotonic(), None
        if self.autoscaling:
            self._demand(request)
        while True:
            with self._lock:
                self._claims.pop(threading.get_ident(), None)
                others = list(self._claims.values())
                nodes = [_without(node, others) for node in self._checked_nodes(request, notify)]
                try:
                    chosen = placement.plan(nodes, request, lenient)
                except InputError as error:
                    shortage = str(error)
                else:
                    self._claims[threading.get_ident()] = chosen
                    return chosen
            busy = _fits([_idle(node) for node in nodes], request)
            limit = min(deadline, RELEASE_SECONDS) if busy else 0
            if self.autoscaling or (busy and others):
                limit = deadline
            del others  # Or these plans would outlive their owners.
            waited = time.monotonic() - start
            if not limit or (told is not None and waited >= limit):
                for node in nodes:  # a GPU's memory may be free by the next try
                    self.gpus.forget(node.id)
                ending = [f"Waited {waited:.0f} s."] if limit else []
                raise InputError(" ".join([shortage, *self.gpus.faults, *ending]))
            if told is None or waited - told >= 30:
                notify(f"Waiting up to {limit:.0f} s for the cluster. {shortage}")
                told = waited
            on_wait()
            time.sleep(0.25)

    def has_grown(self, plan: Plan, request: Request) -> bool:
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
            return any(seat.node in joined for seat in placement.plan(offered, request, True).seats)
        return False

    def release(self, plan: Plan, stop: Callable[[], None]) -> None:
        """Stop a plan's actors, and wait until the next plan can count on their resources."""
        self._give_back(plan, stop)
        with self._lock:
            for thread in [thread for thread, claim in self._claims.items() if claim is plan]:
                del self._claims[thread]

    def close(self) -> None:
        """Give back what was held or asked for beside the runs' actors."""
        self.gpus.close()
        if self._demanded:
            from ray.autoscaler.sdk import request_resources

            request_resources(bundles=[])

    def _checked_nodes(self, request: Request, notify: Callable[[str], None]) -> list[Node]:
        """The nodes that answer, with their GPUs tried if the run may want them."""
        nodes = self.nodes()
        alive = self.reachable({node.id for node in nodes})
        nodes = [node for node in nodes if node.id in alive]
        if not placement.wants_gpus(nodes, request):
            return nodes
        for fault in self.gpus.check(nodes):
            notify(fault)
        return [node for node in self.nodes() if node.id in alive]

    def _give_back(self, plan: Plan, stop: Callable[[], None]) -> None:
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

    def _demand(self, request: Request) -> None:
        from ray.autoscaler.sdk import request_resources

        if placement.wants_gpus(self.nodes(), request):
            gpus = request.gpus or 1
            bundles = [{"GPU": 1}] * min(gpus, request.most_actors(gpus))
        else:
            bundles = [{"CPU": 1}] * request.most_actors(request.useful_cores)
        request_resources(bundles=bundles)
        self._demanded = True


def _without(node: Node, claims: list[Plan]) -> Node:
    taken = [claim.taken(node.id) for claim in claims]
    return replace(
        node,
        free_cpus=max(0, min(node.free_cpus, node.cpus - sum(cpus for cpus, _ in taken))),
        free_gpus=max(0, min(node.free_gpus, node.gpus - sum(gpus for _, gpus in taken))),
    )


def _idle(node: Node) -> Node:
    return replace(node, free_cpus=node.cpus, free_gpus=node.gpus, free_memory=node.memory)


def _fits(nodes: list[Node], request: Request) -> bool:
    with contextlib.suppress(InputError):
        placement.plan(nodes, request)
        return True
    return False
