import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from distopt.data import Batch, Schema
from distopt.errors import InputError
from distopt.models import MODEL_NAMES, build_model, trial_outputs


def schema(*shape, outputs=10, **fields):
    return Schema(task="classification", input_shape=shape, outputs=outputs, **fields)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("name", "count"),
    [("cnn-small", 11_274), ("lenet5", 61_706), ("rere", 3_898), ("vgg-small", 297_962)],
)
def test_sizes_on_28x28(name, count):
    assert len(weights(build_model(name, schema(1, 28, 28), 0))) == count


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from([name for name in MODEL_NAMES if name != "rbm"]),
    st.sampled_from([(), (1,), (3,)]),
    st.tuples(st.integers(1, 40), st.integers(12, 40)),
    st.integers(1, 12),
)
def test_models_fit_any_image_or_say_it_is_too_small(name, channels, sides, outputs):
    try:
        model = build_model(name, schema(*channels, *sides, outputs=outputs), 0)
    except InputError as error:
        assert "at least" in str(error) and min(sides) < 16
    else:
        assert model(torch.zeros(2, *channels, *sides)).shape == (2, outputs)


@pytest.mark.parametrize("shape", [(), (5,)])
def test_mlp_takes_whole_numbers(shape):
    model = build_model("mlp", schema(*shape, scaling="integer"), 0)
    assert model(torch.ones(3, *shape, dtype=torch.int64)).shape == (3, 10)


def test_torchvision_classifiers_fit_the_channels():
    model = build_model("squeezenet1_1", schema(1, 32, 32, outputs=4), 0)
    assert model(torch.zeros(2, 1, 32, 32)).shape == (2, 4)


@pytest.mark.parametrize("spec", ["mlp", lambda: nn.Linear(3, 2)])
def test_the_seed_decides_the_weights_and_leaves_the_callers_generator(spec):
    before = torch.get_rng_state()
    first, again, other = (weights(build_model(spec, schema(3), seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_callers_module_is_copied_with_its_ties():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.last_output = model(torch.zeros(1, 3))
    for spec in model, lambda: model:
        copy = build_model(spec, schema(3), 0)
        assert torch.equal(weights(copy), weights(model))
        assert copy[0].weight is copy[1].weight is not model[0].weight


def test_lazy_modules_and_references():
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    assert build_model(lazy, schema(3), 0)(torch.zeros(4, 3)).shape == (4, 2)
    assert lazy[0].has_uninitialized_params() and lazy[1].has_uninitialized_params()
    assert isinstance(build_model("torch.nn:Tanh", schema(3), 0), nn.Tanh)


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        ("cnn_small", (1, 8, 8), "Did you mean 'cnn-small'"),
        ("cnn-small", (4,), "use model=mlp"),
        ("squeezenet1_1", (3, 4, 4), "cannot take images"),
        (nn.Linear, (4,), "in_features"),
        (dict, (4,), "nn.Module"),
        (lambda: 3, (4,), "gave a int"),
        (None, (4,), "must be an nn.Module"),
    ],
)
def test_bad_models_are_named(spec, shape, message):
    with pytest.raises(InputError, match=message):
        build_model(spec, schema(*shape), 0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Flatten(0), "one row an example"),
        (nn.RNN(3, 2), "not a tuple"),
        (nn.Linear(4, 2), r"cannot take a batch of shape \[5, 3\]"),
        (nn.Linear(3, 2).double(), r"model.float\(\)"),
    ],
)
def test_a_model_that_does_not_fit_a_batch_is_named(model, message):
    with pytest.raises(InputError, match=message):
        trial_outputs(model, Batch(torch.zeros(5, 3), torch.zeros(5)))
