"""The credit that forward passes find, held against autograd."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from distopt.data import Batch
from distopt.evaluator.fused import Traces
from distopt.nodes.learner import Learner
from distopt.nodes.plan import NodePlan
from distopt.nodes.search import NodeSearch
from distopt.nodes.survey import plan_search
from distopt.objectives import resolve_objective
from distopt.objectives.measures import NAMED
from tests.helpers import seeded
from tests.nodes import zoo


def plan_for(model, batch, loss="cross-entropy", population=64):
    parameters = dict(model.named_parameters())
    traces, objective = Traces(model, parameters), resolve_objective(loss)
    with torch.no_grad():
        plan = NodePlan(tuple(parameters), 1.0, forward=1e5)
        return plan_search(plan, traces, objective, (batch, batch), population), traces, objective


def estimates(model, batch, monkeypatch, loss="cross-entropy"):
    """Those of one step that leaves the weights as they are, and the true slopes."""
    (plan, traces, objective), found = plan_for(model, batch, loss), {}

    def move(learner, *_):
        if learner.parameters is traces.parameters:
            found.update(learner._estimates)

    monkeypatch.setattr(Learner, "move", move)
    with torch.no_grad():
        NodeSearch(plan, traces, objective, 0).step(batch, 0, 0.0, 1 << 20)
    objective(model(batch.inputs), batch.targets).backward()
    return plan, found, {name: it.grad for name, it in model.named_parameters()}


def cosine(one, other):
    return float(F.cosine_similarity(one.flatten(), other.flatten(), 0, 1e-30))


def drawn_convolution(rng):
    rank, transposed = rng.choice([1, 2, 2, 3]), rng.random() < 0.3
    groups = 1 if transposed else rng.choice([1, 1, 2, 4])
    settings = {
        name: tuple(rng.randint(least, most) for _ in range(rank))
        for name, least, most in (("stride", 1, 2), ("dilation", 1, 2), ("padding", 0, 1))
    }
    if not transposed and rng.random() < 0.3:
        settings |= {"stride": 1, "padding": rng.choice(["same", "valid"])}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    kernel = tuple(rng.randint(1, 3) for _ in range(rank))
    layers = [kind(4, 8, kernel, groups=groups, bias=rng.random() < 0.7, **settings)]
    pool = getattr(nn, f"{rng.choice(['Max', 'Avg'])}Pool{rank}d")(2)
    layers += rng.choice([[nn.Tanh()], [nn.Softplus(), pool], [pool, nn.Tanh()]])
    if isinstance(layers[1], nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d):
        layers[1:] = layers[:0:-1]
    inputs = torch.randn(13, 4, *[rng.randint(9, 10) for _ in range(rank)])
    if len(layers) > 2 and any(side % 2 for side in layers[0](inputs).shape[2:]):
        layers = [it for it in layers if "AvgPool" not in type(it).__name__]
    width = nn.Sequential(*layers)(inputs)[0].numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 3)), inputs


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_before_a_dense_layer_gets_its_true_slope(seed, monkeypatch):
    model, inputs = seeded(lambda: drawn_convolution(random.Random(seed)), seed)
    plan, found, slopes = estimates(model, Batch(inputs, torch.arange(13) % 3), monkeypatch)
    assert list(plan.methods()) == ["output search"] and found.keys() == slopes.keys()
    if "Transpose" in type(model[0]).__name__:
        slopes["0.weight"] = slopes["0.weight"].transpose(0, 1)
    for name, slope in slopes.items():
        assert cosine(found[name], slope) > 0.99, name
        assert float(found[name].norm() / slope.norm()) == pytest.approx(13, rel=0.05), name


@pytest.mark.parametrize("name", ["by_hand", "unrolled"])
def test_so_do_layers_that_are_written_out_or_run_many_times(name, monkeypatch):
    batch = Batch(seeded(lambda: torch.randn(13, 1, 8, 8)), torch.arange(13) % 4)
    _, found, slopes = estimates(seeded(zoo.ZOO[name]), batch, monkeypatch)
    slopes |= {"first": slopes["first"].T} if name == "by_hand" else {}
    assert found.keys() == slopes.keys()
    assert min(cosine(found[name], slope) for name, slope in slopes.items()) > 0.98


def test_a_loss_with_a_term_for_each_output_needs_one_pair(monkeypatch):
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 300), nn.Sigmoid()))
    batch = Batch(*seeded(lambda: (torch.randn(13, 5), torch.rand(13, 300))))
    plan, found, slopes = estimates(model, batch, monkeypatch, "squared-error")
    assert plan.agents == 2 and cosine(found["0.weight"], slopes["0.weight"]) > 0.999


def test_with_too_few_agents_the_credit_still_points_the_right_way(monkeypatch):
    model = seeded(lambda: nn.Linear(5, 100))
    batch = Batch(seeded(lambda: torch.randn(13, 5)), torch.arange(13))
    plan, found, slopes = seeded(lambda: estimates(model, batch, monkeypatch))
    assert plan.agents <= 64 and 0.3 < cosine(found["weight"], slopes["weight"]) < 0.8


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("plain", {"read-out": ["0"], "output search": ["3", "7", "9"]}),
        ("spiking", {"output search": ["hidden", "head"]}),
        ("branching", {"output search": ["hidden", "head"]}),
        ("binary", {"read-out": ["conv", "norm"], "output search": ["dense", "head"]}),
        ("recurrent", {"output search": ["head"], "block search": ["gru"]}),
    ],
)
def test_each_layer_gets_the_method_that_suits_it(name, methods):
    batch = Batch(seeded(lambda: torch.randn(13, 1, 8, 8)), torch.arange(13) % 4)
    assert plan_for(seeded(zoo.ZOO[name]), batch)[0].methods() == methods


@pytest.mark.parametrize("name", [it for it in NAMED if it != "mean"])
def test_a_named_losss_terms_rank_one_examples_outputs_as_the_loss_does(name):
    """Candidates that differ in one example only."""
    loss, ranked = NAMED[name], 0
    for seed in range(20):
        outputs, targets = seeded(lambda: (torch.randn(60, 3), torch.randint(3, [60])), seed)
        if name == "binary-cross-entropy":
            targets = F.one_hot(targets).float()
        pair = torch.stack([outputs, outputs])
        pair[1, 0] = pair[0, 0].roll(1)
        terms, (one, other) = loss.terms(pair, targets), loss.stack(pair, targets)
        assert torch.equal(terms[0, 1:], terms[1, 1:]) and terms.ndim == 3
        if abs(one - other) > 1e-3:
            ranked += 1
            assert (terms[0, 0].sum() > terms[1, 0].sum()) == (one > other)
    assert ranked >= 2
