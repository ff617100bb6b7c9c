"""The fused evaluator against the plain loop."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distopt.blocks.basis import BlockShape, LayerBasis, whiten
from distopt.blocks.layers import Layer, survey
from distopt.data import Batch
from distopt.evaluator import batched
from distopt.evaluator.fused import FusedEvaluator, Tile, Traces, agrees, fastest_mode
from distopt.evaluator.loop import LoopEvaluator
from distopt.evaluator.scales import spreads
from distopt.profiles import PROFILES
from distopt.training.replica import Replica, untrained_norms
from tests.evaluator import zoo
from tests.helpers import seeded

ROOM = PROFILES["cpu"].activation_tile
CPU = torch.device("cpu")
BATCH = Batch(seeded(lambda: torch.randn(20, 3, 12, 12)), torch.zeros(20, dtype=torch.int64))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def setup(make, device=CPU):
    """A model's traces, the block of all its weights, and a block of each layer."""
    model = seeded(make)
    replica = Replica(model, untrained_norms(model), device)
    batch = BATCH.to(device)
    layers = survey(replica.module, batch).layers
    everything = Layer("all", {name: size for it in layers for name, size in it.sizes.items()})
    blocks = []
    for layer in (everything, *layers):
        if layer.weight:
            basis, shape = (
                LayerBasis(0.3, **whiten(layer, replica.module, batch, 0)[0]),
                BlockShape(2, 5),
            )
        else:
            basis = LayerBasis(1.0, spreads=spreads(layer.sizes, replica.parameters))
            shape = BlockShape(layer.size if layer is everything else layer.size - 1)
        blocks.append(basis.block(layer, shape, 0, 1, device))
    return Traces(replica.module, replica.parameters), blocks


def both(traces, block, rows, batch=BATCH, **options):
    fused = FusedEvaluator(traces, block, batch, **{"split": True, "room": ROOM} | options)
    loop = LoopEvaluator(traces.module, traces.parameters, block, batch)
    return (torch.cat(list(each.outputs(rows))) for each in (fused, fused, loop))


def noise(count, block, seed=0):
    return 0.2 * torch.randn(count, block.width, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("make", zoo.FUSED)
def test_every_block_of_every_network_agrees_with_the_loop(make):
    traces, blocks = setup(make)
    assert fastest_mode(traces, blocks[0], BATCH) == (zoo.FUSED[make], "")
    for block in blocks:
        split = zoo.FUSED[make] == "tiled"
        first, again, looped = both(traces, block, noise(5, block), split=split)
        assert not torch.allclose(looped[0], looped[1], atol=1e-4), "the block changes nothing"
        torch.testing.assert_close(first, looped, atol=2e-4, rtol=1e-3)
        assert torch.equal(first, again)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(1, 6), st.integers(1, 7), st.integers(1, 20), st.integers(0, 4))
def test_any_tile_gives_the_loops_outputs(count, agents, examples, which):
    with torch.no_grad():
        traces, blocks = setup(zoo.plain)
        rows = noise(count, blocks[which])
        fused, _, looped = both(traces, blocks[which], rows, tile=Tile(agents, examples))
    torch.testing.assert_close(fused, looped, atol=1e-5, rtol=1e-4)


def test_the_agents_order_has_no_effect_under_batch_statistics():
    traces, (whole, *_) = setup(zoo.normed)
    rows = noise(6, whole)
    forward, *_ = both(traces, whole, rows, split=False)
    backward, *_ = both(traces, whole, rows.flip(0), split=False)
    torch.testing.assert_close(forward, backward.flip(0), atol=1e-5, rtol=1e-4)


def test_a_lost_candidate_leaves_its_neighbours_alone():
    traces, blocks = setup(zoo.plain)
    for block in blocks:
        rows = noise(4, block)
        rows[1] = torch.nan
        fused, *_ = both(traces, block, rows)
        assert fused.flatten(1).isfinite().all(1).tolist() == [True, False, True, True]


def test_layers_before_the_block_run_once_for_all_candidates():
    traces, blocks = setup(zoo.plain)
    fused = FusedEvaluator(traces, blocks[-1], BATCH, split=True, room=ROOM, tile=Tile(2, 20))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for seed in range(3):
            list(fused.outputs(noise(8, blocks[-1], seed)))
    assert sum(event.name == "aten::conv2d" for event in profile.events()) == 2


def test_bfloat16_is_close_but_not_the_same():
    traces, (whole, *_) = setup(zoo.plain)
    fused, _, looped = both(traces, whole, noise(4, whole), bfloat16=True)
    assert fused.dtype == torch.bfloat16
    torch.testing.assert_close(fused.float(), looped, atol=0.02, rtol=0.05)


@pytest.mark.parametrize(("make", "reason"), [(zoo.Recurrent, "batched"), (zoo.Branching, "data")])
def test_what_cannot_be_fused_is_looped_with_a_reason(make, reason):
    traces, (whole, *_) = setup(make)
    mode, why = fastest_mode(traces, whole, BATCH)
    assert mode == "loop" and reason in why


def test_a_pass_that_is_wrong_in_one_of_twenty_outputs_is_caught():
    expected = seeded(lambda: torch.randn(2, 12, 20))
    assert agrees(expected + 1e-4, expected)
    assert not agrees(expected + (torch.arange(20) == 7), expected)


def test_a_block_along_the_errors_directions_agrees_with_the_loop():
    traces, blocks = setup(zoo.plain)
    block = replace(blocks[-1], units=range(4), mixing=seeded(lambda: torch.randn(4, 2)))
    fused, _, looped = both(traces, block, noise(3, block))
    assert block.width == 10 and (looped[0] != looped[1]).all()
    torch.testing.assert_close(fused, looped, atol=1e-5, rtol=1e-4)


def test_a_transposed_convolutions_directions_are_centred_and_uncorrelated():
    model = seeded(lambda: torch.nn.Sequential(torch.nn.ConvTranspose2d(3, 2, 3, 2, 1, 1)))
    batch = Batch(BATCH.inputs[:8, :, :8, :8] + 2, BATCH.targets[:8])
    [layer] = survey(model, batch).layers
    basis = LayerBasis(1.0, **whiten(layer, model, batch, 0)[0])
    block = basis.block(layer, BlockShape(1, 28), 0, 1, CPU)
    loop = LoopEvaluator(model, dict(model.named_parameters()), block, batch)
    changes = torch.cat(list(loop.outputs(torch.eye(28)))) - model(batch.inputs)
    assert not changes[:, :, 0].any()
    features = changes[:, :, 1].flatten(1)
    moments = features @ features.T / features.shape[1]
    torch.testing.assert_close(moments, torch.diag(moments.diag()), atol=1e-3, rtol=0)
    assert moments.diag().min() > 0.1 and moments.diag().max() < 1.001


def test_whitened_directions_are_centred_and_uncorrelated():
    model = seeded(lambda: torch.nn.Sequential(torch.nn.Linear(6, 2)))
    inputs = seeded(lambda: torch.randn(512, 6) @ (torch.eye(6) + 0.5) + 5)
    batch = Batch(inputs, torch.zeros(512))
    arrays, _ = whiten(survey(model, batch).layers[0], model, batch, 0)
    features = inputs @ torch.tensor(arrays["directions"]).T + torch.tensor(arrays["offset"])
    moments = features.T @ features / 512
    torch.testing.assert_close(moments, torch.diag(moments.diag()), atol=1e-3, rtol=0)
    assert moments.diag().min() > 0.3 and moments.diag().max() < 1.001


@given(st.lists(st.integers(1, 3), min_size=6, max_size=6), st.integers(1, 2), st.booleans())
@settings(max_examples=40, deadline=None, derandomize=True)
def test_a_shared_transposed_convolution_equals_torchs(sizes, channels, biased):
    kernel, stride, dilation = sizes[:2], sizes[2:4], sizes[4:]
    images, weight, bias = seeded(
        lambda: (
            torch.randn(3, 2, 4, 5, 6),
            torch.randn(4, channels, *kernel),
            torch.randn(channels),
        )
    )
    rest = weight, bias if biased else None, stride, (1, 0), [s - 1 for s in stride], 1, dilation
    expected = torch.stack([torch.nn.functional.conv_transpose2d(it, *rest) for it in images])
    torch.testing.assert_close(
        batched.conv_transpose2d(batched.Stack(images), *rest).data, expected
    )
