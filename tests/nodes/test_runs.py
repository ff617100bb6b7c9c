"""`node-es` as users run it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import distopt
from distopt.testing.harness import Harness, network_job
from tests import helpers
from tests.helpers import loss_on, same_weights, seeded, trace
from tests.nodes.zoo import ZOO, Net


def pictures(count, seed):
    """Each class is a pattern or its negative, so that a linear model can only guess."""
    patterns = F.interpolate(seeded(lambda: torch.randn(4, 1, 4, 4), 99), 8)
    noise, signs = seeded(lambda: (torch.randn(count, 1, 8, 8), torch.randn(count).sign()), seed)
    labels = torch.arange(count) % 4
    return patterns[labels] * signs.view(-1, 1, 1, 1) + noise, labels


TRAIN, VAL = pictures(1200, 0), pictures(300, 1)
SHORT = distopt.Refiner("node-es", steps=5)


def fit(model, data=TRAIN, **settings):
    given = {"algorithm": "node-es", "val": VAL, "population": None, "batch_size": 64}
    if not settings.keys() & {"evaluations", "seconds", "examples"}:
        given["generations"] = 2
    return helpers.fit(model, data, **given | settings)


def perceptron(outputs=4):
    layers = nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, outputs)
    return seeded(lambda: nn.Sequential(*layers))


@pytest.mark.parametrize("name", ZOO)
def test_every_layer_of_a_network_learns(name):
    model = seeded(ZOO[name])
    result = fit(model)
    assert result.val_accuracy > {"recurrent": 0.3, "by_hand": 0.6}.get(name, 0.8)
    assert result.val_loss == pytest.approx(loss_on(result.model, VAL), abs=1e-4)
    assert result.gradient_steps == 0 and result.evaluations > 1000
    before, after = (dict(it.named_parameters()) for it in (model, result.model))
    assert before.keys() == after.keys()  # no read-out is among them
    assert [key for key, it in before.items() if torch.equal(it, after[key])] == []


def test_a_read_out_teaches_its_layer_what_the_last_one_needs():
    model = seeded(ZOO["residual"])
    taught = fit(model, layers=["stem", "block.0", "block.1", "head"]).val_loss
    assert taught < 0.7 * fit(model, layers="last").val_loss


def test_a_silent_output_neuron_is_woken():
    model = Net(lambda it, x: 4.0 * (it.body(x) > 0).float(), body=perceptron())
    model.body[3].weight.data[2], model.body[3].bias.data[2] = 0, -0.35
    assert not model(VAL[0])[:, 2].any()
    assert fit(model, generations=6).model(VAL[0])[VAL[1] == 2, 2].mean() > 2


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        result = func(*args, **kwargs or {})
        assert not getattr(result, "grad_fn", None)
        return result


@pytest.mark.parametrize("settings", [{}, {"algorithm": "pso", "population": 8}])
def test_no_backward_pass_or_kernel_runs(settings, monkeypatch):
    for name in ("backward", "grad"):
        monkeypatch.setattr(torch.autograd, name, None)
    with Watch() as watch:
        refiner = distopt.Refiner("node-es", steps=2, when=1)
        result = fit(seeded(ZOO["binary"]), refiner=refiner, generations=1, **settings)
    assert result.history[0]["handover"]["steps"] == 2 and result.gradient_steps == 0
    assert "convolution.default" in watch.names
    assert [name for name in watch.names if "backward" in name] == []


def test_a_search_hands_its_best_agent_over():
    given = {"algorithm": "ga", "population": 16, "generations": 12}
    alone = fit(perceptron(), **given)
    hybrid = fit(perceptron(), **given, refiner="node-es")
    assert hybrid.val_loss < alone.val_loss / 2 and hybrid.gradient_steps == 0


@pytest.mark.parametrize(
    "loss",
    [
        "squared-error",
        "accuracy",
        "macro-f1",
        "balanced-accuracy",
        "worst-class-recall",
        "cost",
        nn.CrossEntropyLoss(reduction="none"),
        lambda outputs, targets: (outputs.argmax(1) != targets).numpy().astype(float),
    ],
    ids=lambda it: it if isinstance(it, str) else type(it).__name__,
)
def test_it_takes_named_losses_and_those_for_each_example(loss):
    costs = 1 - torch.eye(4) if loss == "cost" else None
    assert fit(perceptron(), loss=loss, costs=costs).val_accuracy > 0.55


def test_a_read_out_feeds_the_models_own_last_activation():
    model = seeded(lambda: nn.Sequential(ZOO["plain"](), nn.Sigmoid()))
    data, val = ((x, F.one_hot(y).float()) for x, y in (TRAIN, VAL))
    result = fit(model, data, val=val, loss=nn.BCELoss(reduction="none"))
    assert result.val_loss < 0.1


@pytest.mark.parametrize("settings", [{}, {"algorithm": "es", "refiner": "node-es"}])
def test_a_loss_of_the_whole_batch_is_sent_to_the_block_search(settings):
    with pytest.raises(distopt.InputError, match=r"reduction='none'.*block search"):
        fit(perceptron(), loss=F.cross_entropy, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"refiner": "adam"}, "its own refiner"),
        ({"algorithm": "pbt", "refiner": "node-es"}, "does not compute"),
        ({"batch_size": 1}, "at least 2 examples"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(distopt.InputError, match=message):
        fit(perceptron(), **settings)


def table(seed):
    inputs = seeded(lambda: torch.randn(600, 4), seed)
    return inputs, (inputs @ torch.tensor([1.0, -0.5, 0.7, 0.4]) + inputs[:, 0].abs())[:, None]


@pytest.mark.parametrize(
    ("columns", "shift", "scale", "level"),
    [([1] * 4, 0, 1, 0), ([1000, 1, 0.001, 30], 0, 1e5, -3e5), ([1] * 4, 1990, 1e-3, 1)],
)
def test_units_do_not_change_what_is_learnt(columns, shift, scale, level):
    data, val = (
        (x * torch.tensor(columns) + shift, y * scale + level) for x, y in map(table, (0, 1))
    )
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)))
    assert fit(model, data, val=val, generations=4).val_loss < 0.02 * val[1].var()


def test_outputs_at_each_pixel():
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 4, 2, 1), nn.ReLU()
    model = seeded(lambda: nn.Sequential(*layers, nn.ConvTranspose2d(8, 2, 2, 2)))
    smooth = F.interpolate(seeded(lambda: torch.randn(700, 1, 3, 3)), 8, mode="bilinear")
    labels = (smooth[:, 0].abs() > 0.45).long()
    result = fit(model, (smooth[:600], labels[:600]), val=(smooth[600:], labels[600:]))
    assert result.val_accuracy > 0.85


def test_tokens_with_a_padding_row():
    tokens = seeded(lambda: torch.randint(12, (800, 5)))
    labels = (tokens == 3).any(1).long()
    parts = seeded(lambda: {"embed": nn.Embedding(12, 4, padding_idx=0), "head": nn.Linear(4, 2)})
    model = Net(lambda it, x: it.head(it.embed(x).mean(1)), **parts)
    given = {"val": (tokens[600:], labels[600:]), "generations": 6}
    result = fit(model, (tokens[:600], labels[:600]), **given)
    assert result.val_accuracy > 0.95 and not result.model.embed.weight[0].any()


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_cannot_be_traced_is_searched_in_its_weights_and_says_so(capfd):
    model = torch.jit.script(perceptron())
    assert fit(model).val_loss < loss_on(model, VAL) - 0.05
    assert "cannot search this model's outputs" in capfd.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"algorithm": "es", "population": 8}])
@pytest.mark.parametrize("budget", [10, 777])
def test_the_budget_of_evaluations_is_kept(budget, settings):
    refiner = distopt.Refiner("node-es", when="end")
    result = fit(perceptron(), evaluations=budget, refiner=refiner, **settings)
    assert budget - 17 <= result.evaluations <= budget and result.stopped_by == "evaluations"
    assert any("handover" in line for line in result.history) == (budget > 10)


@pytest.mark.parametrize("name", ["plain", "reparametrised", "branching"])
def test_a_resumed_run_ends_with_the_same_bits(name, tmp_path):
    model, out = seeded(ZOO[name]), tmp_path / "run"
    whole = fit(model, refiner=SHORT, generations=4)
    fit(model, refiner=SHORT, generations=2, out=out)
    resumed = helpers.resume(out, model=model, data=TRAIN, val=VAL, generations=4)
    assert trace(resumed) == trace(whole) and same_weights(resumed.model, whole.model)
    assert same_weights(distopt.load(out, model), whole.model)


def test_actors_on_one_host_each_take_the_steps_and_go_on_after_a_checkpoint():
    def start():
        refiner = {"optimizer": "node-es", "steps": 40, "batch_size": 8}
        given = {"evaluator": "auto", "generations": 2, "population": 8}
        return Harness(network_job(distopt.NodeES(), refiner=refiner, **given), 2)

    harness, whole = start(), start().run()
    while harness.step():
        harness = harness.resumed()
    assert harness.run().trace() == whole.trace()
    assert [it.handover.steps for it in whole.reports] == [80, 80]


def test_on_ray_two_actors_share_the_work(cluster):
    result = fit(seeded(ZOO["plain"]), actors=2, device="cpu")
    assert [line["handover"]["steps"] for line in result.history] == [100, 100]
    assert result.val_accuracy > 0.9
