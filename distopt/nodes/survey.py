"""Making the plan for a model: its trace is checked, and each choice is tried once."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from distopt.data import Batch
from distopt.data.seeding import seeded
from distopt.devices import first_line
from distopt.evaluator.fused import Traces
from distopt.evaluator.trace import Untraceable
from distopt.nodes.graph import Graph
from distopt.nodes.plan import Choice, NodePlan, Planner, choose_block
from distopt.nodes.replay import Pass
from distopt.nodes.search import NodeSearch
from distopt.nodes.sites import Key, Layout, Site
from distopt.objectives import Objective
from distopt.profiles import PROFILES

EXAMPLES = 13
"""In the batch that is surveyed. Few other axes are as long, so its own can be told from them."""


def plan_search(
    traces: Traces,
    searched: Sequence[str],
    objective: Objective,
    batches: tuple[Batch, Batch],
    population: int,
    unit: float,
    forward_cost: float,
) -> NodePlan:
    """The second batch only checks the first one's trace. `unit` is the `NodePlan`'s."""
    plan, pairs = NodePlan(tuple(searched), unit), max(1, population // 2)
    try:
        base = _checked_pass(traces, *batches)
    except Untraceable as error:
        plan = replace(plan, untraceable=str(error), forward=forward_cost)
        blocks = {
            names: choose_block(_size(traces, names), forward_cost, forward_cost, pairs)
            for names in _by_module(searched)
        }
        return replace(plan, blocks=blocks)
    terms = objective.terms(base.outputs[None], base.targets).shape[1:]
    apart = tuple(axis for axis, size in enumerate(terms) if axis and size > 1)
    graph = Graph(base, searched)
    layout = graph.layout()
    planner = Planner(graph, layout.end, pairs, apart)
    plan = replace(plan, apart=apart, forward=planner.forward)
    groups: dict[Key, list[Site]] = {}
    for site in layout.sites:
        groups.setdefault(site.key, []).append(site)
    sites: dict[Key, Choice] = {}
    for key, group in groups.items():
        trials = (replace(plan, sites={key: it}) for it in planner.options(group))
        working = (
            it for it in trials if _works(NodeSearch(it, traces, objective, 0), base, layout)
        )
        sites |= next(working, plan).sites
    covered = {name for names, _ in sites for name in names}
    left = [it for it in searched if it not in covered and base.trace.parameters[it] in graph.used]
    return replace(plan, sites=sites, blocks={it: planner.block(it) for it in _by_module(left)})


def _checked_pass(traces: Traces, batch: Batch, other: Batch) -> Pass:
    """Raises `Untraceable` unless the trace gives what the module does, on other examples."""
    trace = traces[batch]
    if traces[other] is not trace:  # they differ in shape
        other = batch
    try:
        with seeded(0):
            found = Pass(trace, traces.parameters, other).outputs
    except Exception as error:
        raise Untraceable(f"a call in it cannot be repeated ({first_line(error):.80})") from error
    with seeded(0):
        expected = other.clone().call(traces.module)
    tolerance = 1e-3 * float(expected.nan_to_num(0, 0, 0).float().std(correction=0)) + 1e-7
    close = torch.isclose(found.float(), expected.float(), 1e-3, tolerance, equal_nan=True)
    # A step may round the other way, which spoils an example. A wrong trace spoils most.
    agreeing = close.reshape(len(close), -1).all(1).float().mean()
    if agreeing < 0.5 and not Graph(Pass(trace, traces.parameters, batch), ()).is_random:
        raise Untraceable("its traced outputs differ from its own")
    return Pass(trace, traces.parameters, batch)


def _works(search: NodeSearch, base: Pass, layout: Layout) -> bool:
    """It may meet a call that cannot take several agents at once."""
    try:
        search.search(base, layout, 0.0, 0.0, True, PROFILES["cpu"].activation_tile)
    except Exception:
        if __import__("os").environ.get("STRICT"):
            raise
        return False
    return True


def _by_module(names: Sequence[str]) -> list[tuple[str, ...]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name.rpartition(".")[0], []).append(name)
    return [tuple(group) for group in groups.values()]


def _size(traces: Traces, names: Sequence[str]) -> int:
    return sum(traces.parameters[name].numel() for name in names)
