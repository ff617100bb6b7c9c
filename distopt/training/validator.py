"""What only the first actor keeps: the best model, the running average, and the refiner."""

import math
from typing import Any

import torch
from torch import Tensor

from distopt.data import Source
from distopt.models.calls import outputs_of
from distopt.models.state import load_tensor_state, tensor_state
from distopt.population.rng import subseed
from distopt.population.workers import WorkerContext
from distopt.report import Handover, Summaries
from distopt.training.metrics import figures, predict
from distopt.training.replica import even_chunks
from distopt.training.task import NetworkTask
from distopt.training.tiling import Tiling
from distopt.training.trainer import Trainer
from distopt.training.units import fit_to_units

PROBE = 512
"""Training examples in the fixed batch that judges stagnation and hand-overs."""
NORM_CHUNK = 256
"""Examples in a pass that measures BatchNorm's statistics."""
RECENCY = 10
"""The running average reaches back over about one part in this many of the run."""


class Validator:
    """Works on a replica of its own, which is laid out for speed with one set of weights."""

    def __init__(
        self, task: NetworkTask, train: Source, seat: WorkerContext, tiling: Tiling
    ) -> None:
        self.task, self.train, self.seat, self.tiling = task, train, seat, tiling
        self.eval_model = task.replica(train.device)
        self.val = task.data.val.to(train.device)
        self.batch = train.batch(subseed(task.seed, "probe"), 0, PROBE)
        if not task.refiner or task.refiner.takes_any_layout:
            self.eval_model.prefer_channels_last(self.batch.slice(0, 2))
        self.given = {  # the buffers that a refiner may change
            name: buffer
            for name, buffer in task.module.named_buffers()
            if task.refiner and name.rpartition(".")[0] not in task.untrained_norms
        }
        self.buffers: dict[str, Tensor] = {}
        """Those that training has changed, on the CPU."""
        self.best: dict[str, Tensor] = {}
        self.best_figures: dict[str, float] = {}
        self.average: Tensor | None = None
        self.averaged = 0
        self.refined: Tensor | None = None  # the refiner's last result
        self.trainer = task.refiner and Trainer(
            task.refiner,
            [self.eval_model.parameters[name] for name in task.refined],
            task.refiner_objective,
            task.weight_decay,
            train,
            task.seed,
        )

    def note(self, weights: Tensor) -> None:
        """Add weights to the running average, which cancels much of the batches' noise."""
        self.averaged += 1
        share = (RECENCY + 1) / (RECENCY + self.averaged)
        self.average = weights if self.average is None else self.average.lerp(weights, share)

    def review(self, weights: Tensor) -> dict[str, float]:
        """Validate these weights and the average. Returns the better one's figures."""
        first = not self.best
        found = []
        for candidate in (weights, self.average if self.averaged > 1 else None):
            if candidate is not None:
                self._wear(candidate)
                if not first:  # the first is the model exactly as it came
                    self.eval_model.measure_statistics(self.batch, self.tiling.examples(NORM_CHUNK))
                found.append(self._consider())
        return min(found, key=lambda each: self._signed(each["loss"]))

    def probe(self, weights: Tensor) -> float:
        """The loss on the probe batch, with the user's sign."""
        self._wear(weights)
        chunks = even_chunks(self.batch, self.tiling.examples(PROBE))
        outputs = torch.cat([outputs_of(self.eval_model.module, chunk) for chunk in chunks])
        return float(self.task.objective(outputs, self.batch.targets))

    def rescale(self, weights: Tensor) -> tuple[str, Tensor] | None:
        self._wear(weights)
        batch = self.batch.slice(0, self.tiling.examples(PROBE))
        return fit_to_units(
            self.task, self.eval_model, batch, lambda it: self._signed(self.probe(it))
        )

    def refine(self, weights: Tensor, **turn: Any) -> tuple[Handover, Tensor]:
        """A turn of the refiner, from its own last result unless these weights are better."""
        assert self.trainer
        before = self.probe(weights)
        own = math.nan if self.refined is None else self.probe(self.refined)
        if self.refined is not None and self._signed(own) <= self._signed(before):
            weights, before = self.refined, own
        else:
            self.trainer.forget()
        self._wear(weights)
        # The other actors on this host wait for the result, so their cores are free.
        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, self.seat.host_threads * self.task.fused))
        try:
            with self.eval_model.learning() as module, self.task.arithmetic(self.train.device):
                steps = self.trainer.train(module, self._note_twin, **turn)
        finally:
            torch.set_num_threads(threads)
        self.refined, buffers = self.eval_model.weights(), self.buffers
        self.buffers = self._changed_buffers()
        after = self.probe(self.refined)
        if not self.refined.isfinite().all() or not math.isfinite(after):
            self.refined, self.average, self.averaged = None, None, 0
            self.buffers = buffers
            return Handover(steps, before, after), weights
        return Handover(steps, before, after), self.refined

    def outcome(self) -> tuple[dict[str, Tensor], dict[str, float], dict[str, float]]:
        """The best state dict, with its validation and its test figures."""
        load_tensor_state(self.eval_model.module, self.best)
        test = self.task.data.test
        tested = self._figures(test.to(self.train.device)) if test else {}
        return self.best, self.best_figures, tested

    def summaries(self) -> Summaries:
        weights = {name: self.best[name].float() for name in self.eval_model.parameters}
        shown = [*list(weights)[:8], *list(weights)[-4:]]
        thinned = {
            n: weights[n].flatten()[:: weights[n].numel() // 20_000 + 1].numpy() for n in shown
        }
        filters = [
            w[:64, : 3 if w.shape[1] == 3 else 1].numpy() for w in weights.values() if w.ndim == 4
        ]
        images = {"first layer": filters[0]} if filters else {}
        if hasattr(self.eval_model.module, "pictures"):  # a model may draw its own, as the RBM does
            load_tensor_state(self.eval_model.module, self.best)
            images |= self.eval_model.module.pictures()  # type: ignore[operator]
        return Summaries(thinned, images)

    def state(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "best_figures": self.best_figures,
            "average": None if self.average is None else self.average.cpu(),
            "averaged": self.averaged,
            "refined": None if self.refined is None else self.refined.cpu(),
            "trainer": self.trainer and self.trainer.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.best, self.best_figures = state["best"], state["best_figures"]
        self.averaged = state["averaged"]
        self.average, self.refined = (
            None if state[name] is None else state[name].to(self.train.device)
            for name in ("average", "refined")
        )
        if self.trainer:
            self.trainer.restore(state["trainer"])

    def revalidate(self) -> dict[str, float]:
        """Measure the best model again, after the validation data has changed."""
        load_tensor_state(self.eval_model.module, self.best)
        self.best_figures = self._figures(self.val)
        return self.best_figures

    def is_stale(self) -> bool:
        """Measure the best model again. True if its loss has changed by more than rounding."""
        if not self.best:
            return False
        old, new = self.best_figures["loss"], self.revalidate()["loss"]
        return not math.isclose(self._signed(old), self._signed(new), rel_tol=1e-4)

    def offer(self, state: dict[str, Tensor]) -> None:
        """Take a saved model for the best, if it validates better."""
        load_tensor_state(self.eval_model.module, state)
        self._consider()

    def _wear(self, weights: Tensor) -> None:
        self.eval_model.load_buffers(self.given | self.buffers)
        self.eval_model.load_flat(weights)

    def _changed_buffers(self) -> dict[str, Tensor]:
        now = {name: it.to("cpu", copy=True) for name, it in self.eval_model.module.named_buffers()}
        return {
            name: now[name] for name, it in self.given.items() if not torch.equal(now[name], it)
        }

    def _note_twin(self) -> None:
        if self.task.link_share is None:  # an average of sparse networks is not sparse
            self.note(self.eval_model.weights())

    def _consider(self) -> dict[str, float]:
        found = self._figures(self.val)
        if not self.best or self._signed(found["loss"]) < self._signed(self.best_figures["loss"]):
            self.best_figures = found
            self.best = tensor_state(self.eval_model.module)
        return found

    def _figures(self, source: Source) -> dict[str, float]:
        with self.eval_model.exported():
            found = predict(
                self.eval_model.module, source, self.tiling.examples(self.tiling.profile.chunk)
            )
        return figures(*found, self.task.objective, self.task.metrics)

    def _signed(self, loss: float) -> float:
        return signed(loss, self.task.objective.maximize)


def signed(loss: float, maximize: bool) -> float:
    """A loss such that lower is better, and what is not finite is worst."""
    return (-loss if maximize else loss) if math.isfinite(loss) else math.inf
