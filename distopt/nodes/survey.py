"""Making the plan for a model: its trace is checked, and each choice is tried once."""

from contextlib import suppress
from dataclasses import replace

import torch

from distopt.data import Batch
from distopt.devices import first_line
from distopt.errors import InputError
from distopt.evaluator.fused import Traces
from distopt.evaluator.trace import Trace, Untraceable, record
from distopt.nodes.graph import Graph
from distopt.nodes.plan import Block, Choice, NodePlan, Planner, choose_block
from distopt.nodes.replay import Pass
from distopt.nodes.search import NodeSearch
from distopt.nodes.sites import Key, Layout, Site
from distopt.objectives import Objective
from distopt.profiles import PROFILES

EXAMPLES = 13
"""In the batch that is surveyed. Few other axes are as long, so its own can be told from them."""


def plan_search(
    plan: NodePlan,
    traces: Traces,
    objective: Objective,
    batches: tuple[Batch, Batch],
    population: int,
) -> NodePlan:
    """Fill in a plan that has its `searched`, its `unit` and an estimate of `forward`.

    It is `retraced` already if the module is known to differ from one pass to the next.
    """
    pairs, sizes = max(1, population // 2), {n: traces.parameters[n].numel() for n in plan.searched}
    try:
        base, retraced = _traced_pass(traces, *batches, plan.retraced)
    except Untraceable as error:
        choice = choose_block(sum(sizes.values()), plan.forward, plan.forward, pairs)
        return replace(plan, untraceable=str(error), block=Block(plan.searched, choice, 1.0))
    terms = objective.terms(base.outputs[None], base.targets).shape[1:]
    apart = tuple(axis for axis, size in enumerate(terms) if axis and size > 1)
    graph = Graph(base, plan.searched)
    layout = graph.layout()
    planner = Planner(graph, layout.end, pairs, apart)
    plan = replace(plan, apart=apart, forward=planner.forward, retraced=retraced)
    groups: dict[Key, list[Site]] = {}
    for site in layout.sites:
        groups.setdefault(site.key, []).append(site)
    sites: dict[Key, Choice] = {}
    for key, group in groups.items():
        trials = (replace(plan, sites={key: it}) for it in planner.options(group))
        searches = (NodeSearch(it, traces, objective, 0) for it in trials)
        sites |= next((it.plan.sites for it in searches if _works(it, base, layout)), {})
    # A trace of one batch misses the other branches, and what has left torch and come back.
    used = [it for it in sizes if retraced or base.trace.parameters[it] in graph.used]
    left = tuple(it for it in used if not any(it in names for names, _ in sites))
    if not left and not sites:
        raise InputError(
            "The model's outputs depend on none of the weights that are to be searched."
        )
    if not left:
        return replace(plan, sites=sites)
    share = min(1.0, 2 * sum(sizes[it] for it in left) / sum(sizes.values()))
    return replace(plan, sites=sites, block=Block(left, planner.block(left), share))


def _traced_pass(traces: Traces, batch: Batch, other: Batch, varies: bool) -> tuple[Pass, bool]:
    """A pass on `batch`, and whether its trace serves no other."""
    with suppress(Untraceable):
        if not varies:
            trace = traces[batch]
            _check(trace, traces, other if traces[other] is trace else batch)
            return _replayed(trace, traces, batch), False
    trace = record(traces.module, traces.parameters, batch, once=True)
    if not varies:
        _check(trace, traces, batch)
    return _replayed(trace, traces, batch), True


def _replayed(trace: Trace, traces: Traces, batch: Batch) -> Pass:
    try:
        return Pass(trace, traces.parameters, batch)
    except Exception as error:
        raise Untraceable(f"a call in it cannot be repeated ({first_line(error):.80})") from error


def _check(trace: Trace, traces: Traces, batch: Batch) -> None:
    """A step may round the other way, which spoils an example. A wrong trace spoils most."""
    found = _replayed(trace, traces, batch).outputs.float()
    expected = batch.clone().call(traces.module).float()
    tolerance = 1e-3 * float(expected.nan_to_num(0, 0, 0).std(correction=0)) + 1e-7
    close = torch.isclose(found, expected, 1e-3, tolerance, equal_nan=True)
    if close.reshape(len(close), -1).all(1).float().mean() < 0.7:
        raise Untraceable("its traced outputs differ from its own")


def _works(search: NodeSearch, base: Pass, layout: Layout) -> bool:
    """It may meet a call that cannot take several agents at once."""
    try:
        search.search(base, layout, 0.0, 0.0, True, PROFILES["cpu"].activation_tile)
    except Exception:
        return False
    return True
