"""`distopt doctor`: what a cluster offers, and what a run would get of it."""

import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from distopt import devices
from distopt.api.prepare import Prepared, prepare
from distopt.api.settings import Settings
from distopt.blocks.selftest import Verdict, self_test
from distopt.cli.text import table
from distopt.cli.words import read_words
from distopt.errors import InputError
from distopt.population.islands import expected_gain
from distopt.population.workers import WorkerContext
from distopt.profiles import Kind
from distopt.runtime.executor import Executor
from distopt.runtime.local import LocalExecutor, check_memory, local_context, local_device
from distopt.runtime.placement import Node, ResourceRequest, host_bytes, plan, show_bytes
from distopt.runtime.session import open_cluster

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster

SAME = ("python", "ray", "torch", "torchvision", "numpy", "pydantic")
"""These must have the driver's version. Of the rest, any will do."""

Description = dict[str, Any]
"""A host's `versions` by package, and its working `gpus` as (name, bytes)."""


def doctor(words: list[str], test: bool = False) -> tuple[Any, str]:
    prepared = prepare(Settings(**read_words(words)))
    if prepared.settings.actors == 0:
        values = _without_ray(prepared, test)
    else:
        with open_cluster(prepared.settings.address) as cluster:
            values = _on_cluster(prepared, cluster, test)
    values |= {"algorithm": prepared.settings.algorithm.title(), "notices": prepared.notices}
    values["problems"] += [
        f"{it['device']} on {it['host']} fails the test: {it['fault']}."
        for it in values["tests"]
        if it["fault"]
    ]
    return values, _text(values)


def _without_ray(prepared: Prepared, test: bool) -> dict[str, Any]:
    faults: list[str] = []
    device: Kind = "cpu"
    try:
        device = local_device(prepared.job.request, faults.append)
        prepared = prepared.with_sizing(prepared.sizing_for(device))
        check_memory(prepared.job.request, device)
    except InputError as error:
        shortages = [str(error)]
    else:
        shortages = []
    cards = [devices.check_gpu()] if device == "cuda" else []
    here, node = _describe(_versions(), cards), _this_machine(len(cards))
    values = examine([node], {node.id: here}, here["versions"], prepared.job.request)
    tests = []
    if test and not shortages:
        tests = _verdicts(LocalExecutor([local_context(prepared.job.request)], _tester(prepared)))
    return values | {
        "cluster": "This machine, without Ray",
        "fits": not shortages,
        "problems": faults + shortages,
        "tests": tests,
    }


def _on_cluster(prepared: Prepared, cluster: "Cluster", test: bool) -> dict[str, Any]:
    from distopt.runtime.ray_executor import RayExecutor

    cluster.uses_gpus(ResourceRequest(device="cuda"), lambda _: None)  # this checks them all
    device: Kind = "cuda" if cluster.uses_gpus(prepared.job.request, lambda _: None) else "cpu"
    prepared = prepared.with_sizing(prepared.sizing_for(device))
    nodes, request = cluster.nodes(), prepared.job.request
    described = {
        node: versions and _describe(versions, cluster.gpus.cards.get(node, []))
        for node, versions in cluster.versions().items()
    }
    values = examine(nodes, described, _versions(), request)
    values["problems"] += cluster.gpus.faults
    tests = []
    if test and values["fits"]:
        count = int(sum(it.free_gpus if device == "cuda" else it.free_cpus >= 1 for it in nodes))
        everywhere = cluster.place(
            ResourceRequest(count, count, device, hide_gpus=True), lenient=True
        )
        tests = _verdicts(RayExecutor(cluster, everywhere, _tester(prepared)))
    title = "A private local Ray" if cluster.private else f"Ray at {cluster.address}"
    title += ", which may add nodes" if cluster.autoscaling else ""
    return values | {"cluster": title, "tests": tests}


def _tester(prepared: Prepared) -> Callable[[WorkerContext], Verdict]:
    """Each worker is its own verdict, so all devices are tried at once."""
    return partial(self_test, prepared.task, prepared.job.request.population)


def _verdicts(executor: Executor[Verdict, None]) -> list[dict[str, Any]]:
    with executor:
        return [{"host": it.process.host, **it.call(asdict)} for it in executor.workers]


def examine(
    nodes: list[Node],
    described: dict[str, Description | None],
    versions: dict[str, str | None],
    request: ResourceRequest,
) -> dict[str, Any]:
    """The findings as JSON values. Memory is in bytes. `versions` are the driver's."""
    problems, answering = [], []
    for node in nodes:
        if description := described.get(node.id):
            answering.append(node)
            problems += _mismatches(node, description["versions"], versions)
        else:
            problems.append(f"{node.host} does not answer.")
    try:
        placement, shortages = _place(answering, request) if request.actors else [], []
    except InputError as error:
        placement, shortages = [], [str(error)]
    actors = sum(it["actors"] for it in placement)
    sizes = request.islands.sizes(request.population, max(1, actors))
    side_by_side = min(len(sizes), max(1, actors))
    return {
        "agents": sum(sizes),
        "islands": len(sizes),
        "expected_gain": expected_gain(len(sizes)) * side_by_side / len(sizes),
        "versions": versions,
        "nodes": [asdict(node) | {"found": described.get(node.id)} for node in nodes],
        "request": asdict(request),
        "placement": placement,
        "fits": not shortages,
        "problems": problems + shortages,
    }


def _mismatches(node: Node, found: dict[str, Any], versions: dict[str, Any]) -> list[str]:
    return [
        f"{node.host} has {f'{package} {theirs}' if theirs else f'no {package}'}, "
        f"and the driver has {ours or 'none'}."
        for package, ours in versions.items()
        if (theirs := found.get(package)) != ours and (package in SAME or not theirs)
    ]


def _place(nodes: list[Node], request: ResourceRequest) -> list[dict[str, Any]]:
    """For each node that gets actors: what they take of it."""
    chosen = plan(nodes, request)
    agents = request.fullest(len(chosen.placements))
    rows = []
    for node in nodes:
        if placements := [it for it in chosen.placements if it.node == node.id]:
            gpus = chosen.taken(node.id)[1]
            each = host_bytes(request, len(chosen.placements), gpus > 0)
            rows.append(
                {
                    "host": node.host,
                    "actors": len(placements),
                    "agents": agents,  # of the fullest actor
                    "threads": placements[0].threads,
                    "gpus": gpus,
                    "memory": len(placements) * each + request.node_bytes,
                    "gpu_memory": max(it.gpu_bytes for it in placements),
                }
            )
    return rows


def _describe(versions: dict[str, Any], cards: list[devices.GpuInfo]) -> Description:
    return {"versions": versions, "gpus": [(gpu.name, gpu.memory) for gpu in cards]}


def _versions() -> dict[str, str | None]:
    from distopt.runtime.tasks import versions  # it imports Ray, which `open_cluster` does first

    return versions()


def _this_machine(gpus: int) -> Node:
    host, cores = socket.gethostname(), devices.cores()
    memory = devices.total_memory(), devices.free_memory(devices.device_of("cpu"))
    return Node(host, host, cores, cores, gpus, gpus, *memory)


def _text(values: dict[str, Any]) -> str:
    request = values["request"]
    nodes = [["Node", "Free cores", "Free GPUs", "Free memory", "Cards"]]
    for node in values["nodes"]:
        cards = Counter(
            f"{name}, {show_bytes(size)}" for name, size in (node["found"] or {}).get("gpus", ())
        )
        nodes.append(
            [
                node["host"],
                f"{node['free_cpus']:g} of {node['cpus']:g}",
                f"{node['free_gpus']:g} of {node['gpus']:g}",
                f"{show_bytes(node['free_memory'])} of {show_bytes(node['memory'])}",
                "; ".join(f"{count} x {card}" for card, count in cards.items()) or "none",
            ]
        )
    versions = ", ".join(f"{name} {version}" for name, version in values["versions"].items())
    lines = [f"{values['cluster']}. The driver has {versions}.", "", table(nodes), ""]
    agent, actor, data = (show_bytes(request[f"{it}_bytes"]) for it in ("agent", "actor", "node"))
    lines.append(
        f"The run: {values['algorithm']} with {values['agents']} agents of {agent} each, "
        f"{actor} an actor for the model, and {data} a node for the data."
    )
    if values["islands"] > 1:
        lines.append(
            f"They form {values['islands']} islands. Expect a given loss about "
            f"{values['expected_gain']:.2g} times as soon as with one of them on one actor."
        )
    if (most := request["useful_actors"]) and request["actors"] == "auto":
        lines.append(f"It has use for up to {most} actors, each with a GPU or some cores.")
    if values["placement"]:
        rows = [["Node", "Actors", "Agents each", "Threads each", "GPUs", "Memory", "On a GPU"]]
        for it in values["placement"]:
            counts = [it[name] for name in ("host", "actors", "agents", "threads", "gpus")]
            rows.append(
                [
                    *counts,
                    show_bytes(it["memory"]),
                    show_bytes(it["gpu_memory"]) if it["gpus"] else "none",
                ]
            )
        lines += ["", table(rows, right_from=1)]
    if values["tests"]:
        rows = [["Node", "Device", "Against the CPU", "Candidates a second"]]
        for it in values["tests"]:
            rates = ", ".join(f"{rate:,.0f} on {name}" for name, rate in it["rates"].items())
            rows.append([it["host"], it["device"], "fails" if it["fault"] else "agrees", rates])
        lines += ["", table(rows)]
    lines += ["", *values["notices"], *(f"Problem: {problem}" for problem in values["problems"])]
    lines.append("The run fits." if values["fits"] else "The run does not fit.")
    return "\n".join(lines)
