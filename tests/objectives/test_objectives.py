import functools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

from distopt.data.schema import Scores
from distopt.errors import InputError
from distopt.objectives import NAMES, CostMatrix, class_report, resolve_objective

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COSTS = np.arange(16.0).reshape(4, 4) * (1 - np.eye(4))
CLASS_NAMES = [name for name in NAMES if name != "binary-cross-entropy"]


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def batch(n=3, size=40):
    return draw(n, size, 4), draw(size, 4, seed=1).argmax(1)


def references(scores, labels):
    predicted, one_hot = scores.argmax(1), np.eye(4)[labels]
    chances = torch.tensor(scores).double().softmax(1).numpy()
    confusion = metrics.confusion_matrix(labels, predicted, labels=range(4))
    recalls = metrics.recall_score(labels, predicted, labels=np.unique(labels), average=None)
    return {
        "cross-entropy": metrics.log_loss(labels, chances, labels=range(4)),
        "squared-error": metrics.mean_squared_error(one_hot, scores),
        "absolute-error": metrics.mean_absolute_error(one_hot, scores),
        "root-error": 0.5 * metrics.mean_squared_error(one_hot, scores) ** 0.5,
        "mean": scores.mean(),
        "accuracy": metrics.accuracy_score(labels, predicted),
        "macro-f1": metrics.f1_score(labels, predicted, average="macro"),
        "balanced-accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "worst-class-recall": recalls.min(),
        "cost": (confusion * COSTS).sum() / len(labels),
    }


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    labels=st.lists(st.integers(0, 3), min_size=1, max_size=12),
    seed=st.integers(0, 99),
    memory=st.permutations(range(3)),
)
def test_names_agree_with_scikit_learn_with_ties_absent_classes_and_any_layout(
    labels, seed, memory
):
    outputs = draw(2, len(labels), 4, seed=seed).round()
    outputs = outputs.permute(memory).contiguous().permute(np.argsort(memory).tolist())
    expected = [references(each.numpy(), np.array(labels)) for each in outputs]
    for name in CLASS_NAMES:
        values = resolve_objective(name, costs=COSTS).stack(outputs, torch.tensor(labels))
        assert values.tolist() == pytest.approx([each[name] for each in expected], abs=1e-5), name


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_a_candidate_scores_the_same_bits_alone_and_after_pickling(name):
    outputs, targets = batch(n=45, size=2048)
    objective = resolve_objective(name, costs=COSTS).checked(outputs[0], targets)
    copied = pickle.loads(pickle.dumps(objective))
    alone = torch.stack([copied(each, targets) for each in outputs])
    assert torch.equal(objective.stack(outputs, targets), alone)
    assert objective(outputs[0].requires_grad_(), targets).requires_grad == objective.smooth


def numpy_accuracy(outputs, targets):
    return np.mean(np.argmax(outputs, axis=1) == targets)


def strict_log_loss(outputs, targets):
    return metrics.log_loss(targets, np.exp(outputs) / np.exp(outputs).sum(1, keepdims=True))


def torch_accuracy(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


@pytest.mark.parametrize("spec", [*CLASS_NAMES, numpy_accuracy, strict_log_loss, torch_accuracy])
def test_outputs_that_are_not_finite_score_nan(spec):
    outputs, targets = batch(n=4)
    objective = resolve_objective(spec, costs=COSTS).checked(outputs[0], targets)
    outputs[1:, 5, 2] = torch.tensor([np.nan, np.inf, np.inf])
    outputs[3, 0, 0] = -np.inf
    assert objective.stack(outputs, targets).isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_names_never_read_a_value_back_from_the_device(name):
    objective = resolve_objective(name, costs=COSTS)
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs = torch.empty(3, 8, 4, device="meta", dtype=torch.bfloat16)
        values = objective.stack(outputs, torch.empty(8, dtype=torch.long, device="meta"))
    assert (values.shape, values.dtype, values.device.type) == ((3,), torch.float32, "meta")


def test_other_shapes_agree_with_torch():
    def value(name, outputs, targets):
        return resolve_objective(name).checked(outputs, targets)(outputs, targets)

    maps, pixels = draw(5, 3, 4, 2), draw(5, 3, 4, 2, seed=1).argmax(1)
    soft, column, real = draw(5, 3, 4, 2, seed=2).softmax(1), draw(9, 1), draw(9, seed=1)
    bits = (real > 0).long()
    pairs = [
        (value("cross-entropy", maps, pixels), F.cross_entropy(maps, pixels)),
        (value("cross-entropy", maps, soft), F.cross_entropy(maps, soft)),
        (value("accuracy", maps, pixels), torch_accuracy(maps, pixels)),
        (value("squared-error", column, real), F.mse_loss(column[:, 0], real)),
        (value("absolute-error", real, column), F.l1_loss(real, column[:, 0])),
        (value("accuracy", column, bits), ((column[:, 0] > 0) == bits).float().mean()),
        (
            value("binary-cross-entropy", column, bits),
            F.binary_cross_entropy_with_logits(column[:, 0], bits.float()),
        ),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(found, expected)


def branching(outputs, targets):
    return F.cross_entropy(outputs, targets) if outputs.sum() > -1e9 else outputs.sum()


@pytest.mark.parametrize(
    ("spec", "name", "smooth"),
    [
        (nn.CrossEntropyLoss(), "cross-entropy", True),
        ("torch.nn:CrossEntropyLoss", "cross-entropy", True),
        ("torch.nn.functional:cross_entropy", "cross-entropy", True),
        (branching, "cross-entropy", True),
        (lambda o, t: F.cross_entropy(o, t).item(), "cross-entropy", False),
        (strict_log_loss, "cross-entropy", False),
        (numpy_accuracy, "accuracy", False),
        (torch_accuracy, "accuracy", False),
        (lambda o, t: torch_accuracy(o, t) + 0 * o.sign().sum(), "accuracy", False),
        (lambda o, t: np.array((o.numpy().argmax(1) == t.numpy()).mean()), "accuracy", False),
        (lambda o, t: metrics.f1_score(t, o.argmax(1), average="macro"), "macro-f1", False),
    ],
)
def test_functions_in_any_style(spec, name, smooth):
    outputs, targets = batch()
    with torch.inference_mode():
        objective = resolve_objective(spec).checked(outputs[0], targets)
    assert objective.smooth is smooth
    expected = resolve_objective(name).stack(outputs, targets)
    torch.testing.assert_close(objective.stack(outputs, targets), expected)
    assert objective(outputs[0].requires_grad_(), targets).requires_grad is smooth


def test_a_function_that_vmap_takes_is_called_once_for_many_candidates():
    calls = []
    outputs, targets = batch(n=8)
    objective = resolve_objective(lambda o, t: calls.append(1) or torch_accuracy(o, t))
    objective = objective.checked(outputs[0], targets)
    calls.clear()
    objective.stack(outputs, targets)
    assert len(calls) == 1


def test_scikit_learn_gets_its_own_argument_order():
    outputs, targets = draw(20, 1), 3 * draw(20, seed=1)
    spec = functools.partial(metrics.r2_score, force_finite=True)
    objective = resolve_objective(spec, maximize=True).checked(outputs, targets)
    assert (objective.name, objective.maximize) == ("r2_score", True)
    assert float(objective(outputs, targets)) == pytest.approx(metrics.r2_score(targets, outputs))


@pytest.mark.parametrize("mean", [torch.mean, np.mean])
def test_a_function_cannot_change_the_batch(mean):
    def careless(outputs, targets):
        targets += 1
        outputs *= 2
        return mean(outputs[:, 0] * targets)

    outputs, targets = batch()
    values = resolve_objective(careless).checked(outputs[0], targets).stack(outputs, targets)
    assert all(map(torch.equal, (outputs, targets), batch()))
    torch.testing.assert_close(values, (2 * outputs[..., 0] * (targets + 1)).mean(1))


LABELS = torch.arange(20) % 4


@pytest.mark.parametrize(
    ("spec", "outputs", "targets", "message"),
    [
        ("cross-entropy", draw(20, 1), draw(20), "For regression"),
        ("cross-entropy", draw(20, 4), draw(20, 4), "For regression"),
        ("accuracy", draw(20, 1), draw(20), "For regression"),
        ("macro-f1", draw(20, 3), LABELS, "label 3 is out of range"),
        ("cross-entropy", draw(20, 4), LABELS - 1, "label -1 is out of range"),
        ("squared-error", draw(20, 4), draw(20), "one target for each output"),
        ("binary-cross-entropy", draw(20), LABELS, "between 0 and 1"),
        (CostMatrix(COSTS), draw(20, 5), LABELS, "4 rows, but the model has 5"),
        (lambda o, t: o.mean(0), draw(20, 4), LABELS, r"one number.*\[4\]"),
        (lambda o, t: o @ o.T, draw(20, 4), LABELS, "each pair of examples"),
        (lambda o, t: None, draw(20, 4), LABELS, "returned None"),
        (lambda o, t: 1 / 0, draw(20, 4), LABELS, "ZeroDivisionError"),
        (metrics.accuracy_score, draw(20, 4), LABELS, "argmax"),
        (nn.MSELoss(), draw(20, 4), LABELS, "must match"),
        (nn.MSELoss(), draw(20, 20), LABELS, "must match"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(spec, outputs, targets, message):
    with pytest.raises(InputError, match=message):
        resolve_objective(spec).checked(outputs, targets)


def by_hand(outputs, targets):
    return -(targets * F.logsigmoid(outputs) + (1 - targets) * F.logsigmoid(-outputs)).mean()


@pytest.mark.parametrize(
    ("function", "outputs", "targets", "suited"),
    [
        (nn.MSELoss(), draw(20, 1), 1e5 * draw(20, seed=1), lambda t: t[:, None]),
        (nn.MSELoss(), draw(20, 1), LABELS, lambda t: t[:, None].float()),
        (lambda o, t: abs(o - t).mean().item(), draw(20), draw(20, 1), lambda t: t[:, 0]),
        (torch_accuracy, draw(20, 4), LABELS[:, None], lambda t: t[:, 0]),
        (F.cross_entropy, draw(20, 4), LABELS[:, None].float(), lambda t: t[:, 0].long()),
        (nn.BCEWithLogitsLoss(), draw(20, 1), LABELS > 1, lambda t: t[:, None].float()),
        (by_hand, draw(20, 1), (torch.arange(20) == 19).long(), lambda t: t[:, None]),
        (lambda o, t: (o * (2 * t - 1)).mean(), draw(20), (LABELS > 1).byte(), torch.Tensor.long),
        (lambda o, t: o[~t].mean(), draw(20), LABELS > 1, torch.clone),
    ],
)
def test_only_a_dtype_or_an_axis_of_length_one_is_changed(function, outputs, targets, suited):
    objective = resolve_objective(function).checked(outputs[:16], targets[:16])
    expected = float(function(outputs, suited(targets)))
    assert float(objective(outputs, targets)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", [name for name in CLASS_NAMES if name != "mean"])
def test_ignored_labels_do_not_count(name):
    outputs, targets = batch()
    kept = torch.arange(40) % 3 > 0
    expected = resolve_objective(name, costs=COSTS).stack(outputs[:, kept], targets[kept])
    for label in -100, 255:
        given = targets.where(kept, label)
        objective = resolve_objective(name, costs=COSTS)
        objective = objective.checked(outputs[0], given, Scores(ignored=label))
        torch.testing.assert_close(objective.stack(outputs, given), expected)


@pytest.mark.parametrize(
    "spec", ["cross-entropy", F.cross_entropy, lambda o, t: F.cross_entropy(o, t).item()]
)
def test_a_masked_logit_scores_as_in_torch(spec):
    outputs, targets = batch()
    targets = targets % 3
    outputs[..., 3] = -np.inf
    expected = torch.stack([F.cross_entropy(each, targets) for each in outputs])
    objective = resolve_objective(spec).checked(outputs[0], targets)
    torch.testing.assert_close(objective.stack(outputs, targets), expected)
    assert resolve_objective("accuracy").stack(outputs, targets).isfinite().all()
    assert class_report(outputs[0], targets)["classes"][3]["support"] == 0


@pytest.mark.parametrize("width", [1, 2])
def test_roc_auc_is_maximised_on_scores(width):
    outputs, targets = draw(40, width), LABELS.repeat(2) % 2
    objective = resolve_objective(metrics.roc_auc_score).checked(outputs, targets)
    scores = outputs[:, 0] if width == 1 else outputs[:, 1] - outputs[:, 0]
    assert objective.maximize and not resolve_objective(metrics.log_loss).maximize
    assert float(objective(outputs, targets)) == pytest.approx(
        metrics.roc_auc_score(targets, scores)
    )


@pytest.mark.parametrize(
    "function", [lambda o, t: F.mse_loss(o[:, 0], t), lambda o, t: o.square().mean()]
)
def test_a_function_that_minds_its_shapes_is_not_taken_for_broadcasting(function):
    assert resolve_objective(function).checked(draw(20, 1), draw(20, seed=1)).smooth


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("acuracy",), "Did you mean 'accuracy'"),
        (("accuracy", False), "higher is better"),
        (("cross-entropy", True), "lower is better"),
        (("cost",), "needs a matrix"),
        (("cost", None, [[0, 1], [1]]), "square table"),
        (("cost", None, [[0, 1, 2], [1, 0, 2]]), "square table"),
        (("cost", None, [[0, np.nan], [1, 0]]), "finite"),
        ((3,), "name or a function"),
        (("math:pi",), "name or a function"),
    ],
)
def test_a_bad_specification_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        resolve_objective(*arguments)


def test_the_class_report_agrees_with_scikit_learn():
    outputs, targets = draw(30, 5), torch.arange(30) % 3
    outputs[:, 4] = -9
    report = class_report(outputs, targets, ["a", "b", "c"])
    pair = (targets, outputs.argmax(1))
    expected = metrics.precision_recall_fscore_support(*pair, labels=range(5), zero_division=0)
    for key, column in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [row[key] for row in report["classes"]] == pytest.approx(column)
    assert [row["name"] for row in report["classes"]] == ["a", "b", "c", "3", "4"]
    assert report["confusion"] == metrics.confusion_matrix(*pair, labels=range(5)).tolist()


def test_a_function_that_vmap_took_only_on_the_trial_batch_still_scores():
    def loss(outputs, targets):
        value = outputs.square().mean()
        return value if len(targets) < 20 else value * value.item()

    outputs, targets = batch()
    objective = resolve_objective(loss).checked(outputs[0, :16], targets[:16])
    assert objective.batched
    torch.testing.assert_close(
        objective.stack(outputs, targets), outputs.square().mean((1, 2)) ** 2
    )


@pytest.mark.parametrize(
    ("kind", "targets"),
    [(nn.CrossEntropyLoss, LABELS), (nn.MSELoss, draw(20, 4)), (nn.L1Loss, draw(20, 4))],
)
def test_a_loss_for_each_example_counts_as_its_mean(kind, targets):
    outputs = draw(3, 20, 4)
    loss = resolve_objective(kind(reduction="none")).checked(outputs[0], targets)
    expected = torch.stack([kind()(it, targets) for it in outputs])
    assert torch.allclose(loss.stack(outputs, targets), expected) and loss.smooth
    assert torch.allclose(loss.terms(outputs, targets).mean((1, 2)), expected)
