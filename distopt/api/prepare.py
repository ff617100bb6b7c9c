"""From settings to a checked job. Every mistake that can be found without Ray is found here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from distopt.algorithms.base import SearchMode
from distopt.api.inputs import choose_objectives, load_model_and_data
from distopt.api.node_es import choose_refiner, describe, plan_nodes
from distopt.api.resources import request_for
from distopt.api.settings import DEFAULT_SECONDS, LIMITS, Settings
from distopt.blocks.basis import BlockShape, LayerBasis
from distopt.blocks.calibrate import loop_notice
from distopt.blocks.hardness import can_draw
from distopt.blocks.layers import Layer, joined, survey, within
from distopt.blocks.plan import LayerPlan, NetworkTask, plan_layers
from distopt.blocks.problem import NetworkProblem
from distopt.blocks.root import IslandSchedule, RootCoordinator
from distopt.blocks.schedule import BlockSchedule, WholeVectorSchedule
from distopt.data import Batch, Schema
from distopt.data.seeding import Generators
from distopt.engine.job import Job
from distopt.errors import InputError
from distopt.evaluator.fused import Traces, fastest_mode
from distopt.evaluator.loop import Precision
from distopt.evaluator.scales import spreads
from distopt.models import trial_outputs
from distopt.profiles import PROFILES, Kind, Sizing
from distopt.runtime.local import check_memory, local_device
from distopt.runtime.session import open_cluster
from distopt.training.integers import integer_weights
from distopt.training.replica import Replica, untrained_norms
from distopt.training.task import observe, refuse_weights_in_loss

PLAIN_BATCH = 256
"""Examples in a batch where each candidate costs a whole forward pass."""
LONGEST_GENERATION = 1e13
"""The population does not grow so far that a generation on any layer costs more than this."""


@dataclass(frozen=True)
class Prepared:
    """A run that is sized for CPUs, until `with_sizing` says otherwise."""

    settings: Settings
    """With every default filled in."""
    task: NetworkTask
    notices: list[str]
    given: Settings

    @cached_property
    def job(self) -> Job[NetworkProblem]:
        it, task = self.settings, self.task
        kind = WholeVectorSchedule if task.whole else BlockSchedule
        plan = task, it.algorithm, it.budget(task.objective.maximize)
        request = request_for(it, task, total=self.given.population is not None)
        root = partial(RootCoordinator, IslandSchedule(*plan)) if request.islands.most > 1 else None
        return Job(
            kind(*plan),
            partial(NetworkProblem, task),
            request,
            it.seed,
            not task.fused,
            it.address,
            it.callbacks,
            task.data,
            root,
        )

    def sizing_for(self, device: Kind) -> Sizing:
        """Only fused blocks grow: any other candidate costs a pass or a call of its own."""
        task, usual = self.task, self.task.usual_population(self.settings.algorithm)
        if not task.fused or task.looped:
            return Sizing()
        if task.whole or not task.objective.batched or self.settings.algorithm.refiner:
            return Sizing(device)
        dearest = usual * max(plan.cost * plan.batch_size for plan in task.plans)
        islands = 1 if self.given.islands == "auto" else self.given.islands
        wanted = (self.given.population or 0) / islands / usual or LONGEST_GENERATION / dearest
        most = min(PROFILES[device].scale, self.settings.algorithm.largest // usual)
        return Sizing(device, min(1 << round(math.log2(max(wanted, 1))), max(most, 1)))

    def with_sizing(self, sizing: Sizing) -> "Prepared":
        if sizing == self.task.sizing:
            return self
        task = replace(self.task, sizing=sizing, precision=_precision(self.given, sizing.device))
        it = self.settings.model_copy(update={"precision": task.precision})
        if task.nodes and task.refiner and not task.refiner.batch_size:
            batch = {"batch_size": sizing.profile.node_batch}
            task = replace(task, refiner=task.refiner.model_copy(update=batch))
        if not task.whole:
            layers = tuple(plan.layer for plan in task.plans)
            plans = plan_layers(
                layers, task.forward_cost, task.targets, it.batch_size, sizing, task.draws_hard
            )
            task = replace(task, plans=plans)
            size = self.given.population or task.usual_population(it.algorithm) * sizing.scale
            algorithm = self.given.algorithm.on("blocks", sizing.scale)
            it = it.model_copy(update={"population": size, "algorithm": algorithm})
        return replace(self, settings=it, task=task)


def prepare(
    settings: Settings, schema: Schema | None = None, integers: Sequence[str] | None = None
) -> Prepared:
    """`schema` and `integers` are those of the run which is being resumed."""
    module, data = load_model_and_data(settings, schema)
    batch = data.train.batch(settings.seed, 0, 16)
    with Generators(settings.seed).active():
        outputs = trial_outputs(module, batch)
    norms = untrained_norms(module)
    integers = tuple(_integers(module, settings.layers) if integers is None else integers)
    replica = Replica(module, norms, torch.device("cpu"), integers)
    replica.for_candidates()
    refiner = choose_refiner(settings)
    objectives = choose_objectives(settings, refiner, data, outputs, batch)

    layers = settings.layers or settings.algorithm.layers
    mode: SearchMode = "whole" if layers == "all" else "blocks"
    algorithm = settings.algorithm.on(mode)
    if algorithm.link_share() is not None and layers != "all":
        raise InputError(f"{algorithm.title()} switches links off, which needs layers=all.")
    with torch.no_grad(), Generators(settings.seed).active():
        for objective in (objectives.loss, objectives.refiner):
            refuse_weights_in_loss(objective, module, outputs, batch.targets)
        network = survey(replica.module, batch)
        chosen = network.choose(layers)
        everything = joined(chosen)
        habits, reason = observe(replica.module, batch), ""
        if settings.evaluator == "auto":
            reason = habits.reason or _unfusable(replica, everything, batch)
    plain = mode == "whole" or settings.evaluator == "loop" or reason
    size = settings.batch_size or (PLAIN_BATCH if plain else None)
    if norms and min(size or 2, data.train.size or 2) < 2:
        raise InputError("Untrained BatchNorm needs at least 2 examples in a batch.")
    targets = max(1, batch.targets[0].numel())
    draws_hard = mode == "blocks" and not (algorithm.refiner or habits.reason)
    draws_hard = draws_hard and can_draw(data.train, objectives.loss)
    plans = plan_layers(chosen, network.forward_cost, targets, size, Sizing(), draws_hard)
    if mode == "whole":
        shape = BlockShape(everything.size)
        plans = [LayerPlan(everything, shape, network.forward_cost, network.widest, size or 0)]

    refined = tuple(replica.parameters if algorithm.refines_all else everything.sizes)
    if refiner and not refiner.searches_outputs:
        refined = tuple(name for name in refined if name not in integers)
        if not refined:
            raise InputError(
                f"Integer weights have no gradient for {refiner.title()}. Use node-es, or a search "
                "with no refiner."
            )

    task = NetworkTask(
        module=module,
        untrained_norms=norms,
        integers=integers,
        habits=habits,
        data=data,
        objective=objectives.loss,
        metrics=objectives.metrics,
        weight_decay=settings.weight_decay,
        sizing=Sizing(),
        plans=plans,
        whole=mode == "whole",
        forward_cost=network.forward_cost,
        widest=network.widest,
        targets=targets,
        draws_hard=draws_hard,
        link_share=algorithm.link_share(),
        fused=settings.evaluator == "auto",
        looped=bool(reason),
        precision=_precision(settings, "cpu"),
        seed=settings.seed,
        refiner=refiner,
        refiner_objective=objectives.refiner,
        searched=tuple(everything.sizes),
        refined=refined,
        nodes=None,
    )
    if refiner and refiner.searches_outputs:
        with torch.no_grad(), Generators(settings.seed).active():
            task = replace(task, nodes=plan_nodes(settings, task, replica))
    filled: dict[str, Any] = {
        "algorithm": algorithm,
        "population": settings.size(task.usual_population(algorithm)),
        "loss": objectives.spec,
        "maximize": objectives.loss.maximize,
        "layers": layers,
        "precision": task.precision,
        "refiner": refiner,
    }
    if all(getattr(settings, limit) is None for limit in LIMITS):
        filled["seconds"] = DEFAULT_SECONDS
    ratio = network.forward_cost / min(plan.cost for plan in plans)
    notices = [loop_notice("This model", reason, ratio)] if reason else []
    if task.nodes:
        notices = [*([] if algorithm.refiner else notices), describe(task.nodes)]
    return Prepared(settings.model_copy(update=filled), task, notices, settings)


def _integers(module: nn.Module, layers: str | list[str] | None) -> list[str]:
    """They cannot say by `requires_grad` whether they are frozen, so they must be asked for."""
    found = integer_weights(module)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return list(found)
    named = layers if isinstance(layers, list) else ()
    return [
        it for it in found if any(within(it.rpartition(".")[0] or "model", each) for each in named)
    ]


def _precision(settings: Settings, device: Kind) -> Precision:
    if settings.precision != "auto":
        return settings.precision
    return "float32" if device == "cpu" else "tf32"


def _unfusable(replica: Replica, layer: Layer, batch: Batch) -> str:
    """Why the fused evaluator cannot take the searched weights, if it cannot."""
    basis = LayerBasis(1.0, spreads=spreads(layer.sizes, replica.parameters))
    block = basis.block(layer, BlockShape(layer.size), 0, 0, torch.device("cpu"))
    return fastest_mode(Traces(replica.module, replica.parameters), block, batch)[1]


@contextmanager
def sized(
    prepared: Prepared,
    notify: Callable[[str], None],
    kept: Sizing | None = None,
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[Prepared]:
    """The run as it will be, with its cluster open. A resumed run has `kept` its first sizing.

    `on_wait` is called often while GPUs are tried, and may raise to end that.
    """
    job = prepared.job
    with ExitStack() as stack:
        if job.request.actors == 0:
            device = local_device(job.request, notify)
        else:
            cluster = stack.enter_context(open_cluster(job.address))
            device = "cuda" if cluster.uses_gpus(job.request, notify, on_wait) else "cpu"
        prepared = prepared.with_sizing(kept or prepared.sizing_for(device))
        if job.request.actors == 0:
            check_memory(prepared.job.request, device)
        if kept and kept.device != prepared.sizing_for(device).device and not prepared.task.whole:
            notify(
                f"The run keeps the blocks and batches that were sized for device={kept.device}. "
                "For this device's, start a new run with weights=OUT/model.safetensors."
            )
        yield prepared
