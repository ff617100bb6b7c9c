"""GPUs that are full, broken or hung."""

import os
import pickle
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distopt
from distopt.cli.doctor import doctor
from distopt.population.workers import WorkerContext
from distopt.runtime.actors import AgentActor
from distopt.runtime.gpus import Gpus
from distopt.runtime.messages import decode, portable
from tests.engine.hazards import Trap
from tests.gpu import simulated
from tests.helpers import fit, images, loss_on, resume, seeded, tiny_cnn, trace

OLD_DRIVER = "The NVIDIA driver on your system is too old"


def wide_cnn():
    """Its activations take 16 kB an example."""
    layers = nn.Conv2d(1, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(4)
    return seeded(lambda: nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3)))


@pytest.fixture
def actors_run(card, cluster, monkeypatch):
    """Gives later actors a line of code to run, on a cluster that has forgotten its GPUs."""
    monkeypatch.setattr(cluster, "gpus", Gpus(cluster._give_back))
    yield simulated.reach_actors
    simulated.reach_actors()
    cluster.gpus.close()
    cluster.gpus = Gpus(cluster._give_back)
    while cluster.nodes()[0].free_gpus < 2:
        time.sleep(0.05)


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_scoring_validation_and_gradients_shrink_to_the_memory_that_there_is(
    card, layers, tmp_path
):
    model, val = wide_cnn(), images(1000, seed=1)
    given = {"model": model, "data": images(600), "val": val}
    refiner = distopt.Refiner(when=4, steps=2, batch_size=600)
    run = partial(fit, **given, layers=layers, refiner=refiner, population=16)
    card.largest = 5e6
    whole = run(generations=12)
    assert whole.val_loss == pytest.approx(loss_on(whole.model, val), abs=2e-5)
    assert whole.val_loss < loss_on(model.eval(), val) and whole.gradient_steps == 6
    run(generations=8, out=tmp_path / "run")
    card.largest = 1e9  # the tiles are kept, and with them the rounding
    assert trace(resume(tmp_path / "run", **given, generations=12)) == trace(whole)


def test_memory_that_no_tile_fits_is_an_error_with_a_remedy(card):
    def full(outputs, targets):
        if not outputs.is_cpu and len(targets) == 32:
            raise torch.OutOfMemoryError
        return F.cross_entropy(outputs, targets)

    with pytest.raises(distopt.RunError, match="smaller batch_size"):
        fit(loss=full)


def test_data_that_would_crowd_the_gpu_stays_on_the_host(card, gpu):
    source = distopt.data.load_data(images(4000)).train
    card.capacity = card.used + 2 * source.nbytes
    with card.counting() as counts:
        batch = source.to(gpu).batch(0, 0, 8)
    assert counts.peak_bytes < source.nbytes / 100
    assert torch.equal(batch.inputs.cpu(), source.batch(0, 0, 8).inputs)


def test_a_layer_that_needs_the_loop_is_announced_once(card, capfd):
    class Peeking(nn.Module):
        def forward(self, x):
            return x if x.is_cpu or x.max() < 1e9 else -x

    result = fit(tiny_cnn().insert(1, Peeking()), generations=45)
    notices = [line["notice"] for line in result.history if "notice" in line]
    assert [notice.split()[2] for notice in notices] == ["'5'", "'0'"]
    assert "depends on the data" in notices[0] and "times the arithmetic" in notices[0]
    assert capfd.readouterr().err.splitlines() == notices


def test_without_ray_a_broken_gpu_gives_way_to_the_cpu_with_the_reason(card, capfd):
    card.fault = OLD_DRIVER
    assert trace(fit()) == trace(fit(device="cpu"))
    assert f"{OLD_DRIVER}. The run uses the CPU." in capfd.readouterr().err
    with pytest.raises(distopt.InputError, match=OLD_DRIVER):
        fit(device="cuda")
    assert OLD_DRIVER in doctor(["actors=0"])[0]["problems"][0]


def test_on_ray_broken_gpus_give_way_to_the_cpu_and_are_not_held(actors_run, cluster, capfd):
    actors_run(f"simulated.card.fault = {OLD_DRIVER!r}")
    assert fit(actors=1, population=None, generations=1).evaluations < 300
    told = capfd.readouterr().err
    assert told.count(OLD_DRIVER) == 1 and "uses its CPUs" in told
    with pytest.raises(distopt.InputError, match=OLD_DRIVER):
        fit(actors=1, device="cuda")
    cluster.gpus = Gpus(cluster._give_back)
    assert cluster.nodes()[0].free_gpus == 2


@pytest.mark.slow
def test_one_broken_gpu_is_left_out(actors_run, capfd):
    actors_run("import os\nsimulated.card.fault = os.getenv('CUDA_VISIBLE_DEVICES') == '0' and 'X'")
    result = fit(actors="auto", generations=2)
    assert (result.actors, result.recoveries) == (1, 0)
    assert "cannot be used: X." in capfd.readouterr().err


def fail_on_gpu_0(message):
    if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
        raise torch.AcceleratorError(message)


@pytest.mark.slow
def test_a_gpu_that_keeps_failing_is_a_lost_actor_and_then_left_out(actors_run, monkeypatch, capfd):
    actors_run()
    monkeypatch.setattr("distopt.runtime.gpus.MOST_FAILURES", 1)
    ecc = partial(fail_on_gpu_0, "CUDA error: uncorrectable ECC error encountered")
    result = fit(tiny_cnn().append(Trap(ecc, 25)), actors="auto", evaluator="loop")
    assert (result.actors, result.recoveries) == (1, 1)
    assert trace(result) == trace(fit(evaluator="loop"))
    told = capfd.readouterr().err
    assert told.count("has failed: CUDA error: uncorrectable ECC") == 1
    assert "it has failed 1 times" in told


def test_a_bad_index_in_a_kernel_is_the_programs_error():
    error = portable(torch.AcceleratorError("CUDA error: device-side assert triggered"))
    assert type(error) is distopt.RunError and "device-side assert" in str(error)


def test_waiting_for_a_hung_gpu_does_not_count_as_work(card):
    def spin():
        before = actor.heartbeat()
        sum(range(10**6))
        return actor.heartbeat() - before

    actor, context = AgentActor(), pickle.dumps(WorkerContext(device="cuda"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distopt.devices.keep_freed_memory", lambda: None)
        decode([actor.start("", (pickle.dumps(repr), []), context)], print)
    assert spin() > 0
    card.hung = True
    assert spin() == 0


def test_an_actor_for_each_agent_is_refused_where_the_contexts_cannot_fit(cluster, monkeypatch):
    monkeypatch.setattr("distopt.runtime.placement.CONTEXT_BYTES", 10**11)
    with pytest.raises(distopt.InputError, match=r"8 actor.* CUDA context .* fewer actors"):
        fit(actors="per-agent", gpus=1)


def test_the_doctor_finds_a_gpu_that_computes_wrongly(card, monkeypatch):
    relu = F.relu
    monkeypatch.setattr(F, "relu", lambda x, **_: relu(x) * (1 if x.is_cpu else 1.1))
    values, text = doctor(["actors=0", "population=8", "batch_size=16"], test=True)
    assert "differ from the CPU's" in values["problems"][0] and "fails" in text
