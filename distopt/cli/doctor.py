"""`distopt doctor`: what a cluster offers, and what a run would get of it."""

import math
import os
import socket
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import psutil

from distopt.api.prepare import check_this_machine, prepare
from distopt.api.settings import Settings
from distopt.cli.text import table
from distopt.cli.words import read_words
from distopt.errors import InputError
from distopt.runtime.placement import Node, Request, host_bytes, plan, show_bytes
from distopt.runtime.session import open_cluster

Description = dict[str, Any]
"""A host's `versions` by package, and its `gpus` as (name, bytes)."""


def doctor(words: list[str]) -> tuple[Any, str]:
    settings = Settings(**read_words(words))
    # With actors=0, `prepare` would refuse a run that is too large, and here that is a finding.
    prepared = prepare(settings.model_copy(update={"actors": settings.actors or 1}))
    request = replace(prepared.job.request, actors=settings.actors)
    if settings.actors == 0:
        title, here = "This machine, without Ray", _describe_here()
        nodes = [_this_machine(len(here["gpus"]))]
        described: dict[str, Description | None] = {nodes[0].id: here}
    else:
        with open_cluster(settings.address) as cluster:
            title = "A private local Ray" if cluster.private else f"Ray at {cluster.address}"
            title += ", which may add nodes" if cluster.autoscaling else ""
            nodes, described, here = cluster.nodes(), cluster.describe(), _describe_here()
    values = {
        "cluster": title,
        "algorithm": prepared.settings.algorithm.title(),
        "notices": prepared.notices,
        **examine(nodes, described, here, request),
    }
    return values, _text(values)


def examine(
    nodes: list[Node], described: dict[str, Description | None], here: Description, request: Request
) -> dict[str, Any]:
    """The findings as JSON values. Memory is in bytes. `here` describes the driver."""
    problems, cards = [], {}
    for node in nodes:
        if description := described.get(node.id):
            cards[node.id] = description["gpus"]
            problems += _mismatches(node, description, here)
        else:
            problems.append(f"{node.host} does not answer.")
    try:
        placement = _place([node for node in nodes if node.id in cards], cards, request)
    except InputError as error:
        placement, shortages = [], [str(error)]
    else:
        shortages = [it["shortage"] for it in placement if it["shortage"]]
    return {
        "versions": here["versions"],
        "nodes": [asdict(node) | {"found": described.get(node.id)} for node in nodes],
        "request": asdict(request),
        "placement": placement,
        "fits": not shortages,
        "problems": problems + shortages,
    }


def _mismatches(node: Node, description: Description, here: Description) -> list[str]:
    problems = [
        f"{node.host} has {f'{package} {theirs}' if theirs else f'no {package}'}, "
        f"and the driver has {ours or 'none'}."
        for package, ours in here["versions"].items()
        if (theirs := description["versions"].get(package)) != ours
    ]
    if node.gpus > len(description["gpus"]):
        problems.append(
            f"Ray counts {node.gpus:g} GPU(s) on {node.host}, and torch can use "
            f"{len(description['gpus'])} there. Check the NVIDIA driver and torch's CUDA build."
        )
    return problems


def _place(nodes: list[Node], cards: dict[str, Any], request: Request) -> list[dict[str, Any]]:
    """For each node that gets actors: what they take of it."""
    if request.actors == 0:
        check_this_machine(request)
        return []
    chosen = plan(nodes, request)
    agents = math.ceil(request.population / len(chosen.seats))
    rows = []
    for node in nodes:
        if seats := [seat for seat in chosen.seats if seat.node == node.id]:
            gpus = chosen.taken(node.id)[1]
            each = host_bytes(request, len(chosen.seats), gpus > 0)
            fullest = max(seats, key=lambda seat: seat.gpu_bytes)
            card = min((size for _, size in cards[node.id]), default=None)
            rows.append(
                {
                    "host": node.host,
                    "actors": len(seats),
                    "agents": agents,  # of the fullest actor
                    "threads": seats[0].threads,
                    "gpus": gpus,
                    "memory": len(seats) * each + request.node_bytes,
                    "gpu_memory": fullest.gpu_bytes,
                    "card": card,
                    "shortage": fullest.shortage(card) if card else None,
                }
            )
    return rows


def _describe_here() -> Description:
    from distopt.runtime.shell import describe  # it imports Ray, which `open_cluster` does first

    return describe()


def _this_machine(gpus: int) -> Node:
    cores, memory = os.cpu_count() or 1, psutil.virtual_memory()
    host = socket.gethostname()
    return Node(host, host, cores, cores, gpus, gpus, memory.total, memory.available)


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
        f"The run: {values['algorithm']} with {request['population']} agents of {agent} each, "
        f"{actor} an actor for the model, and {data} a node for the data."
    )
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
    lines += ["", *values["notices"], *(f"Problem: {problem}" for problem in values["problems"])]
    lines.append("The run fits." if values["fits"] else "The run does not fit.")
    return "\n".join(lines)
