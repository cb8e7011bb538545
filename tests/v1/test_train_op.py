import json
from unittest import mock

import pytest
import torch

from stepwell import v1
from stepwell.errors import NonFiniteError
from stepwell.formats.protos.summary import Summary
from tests.dialects.problem import Model, advance, batches, losses, started
from tests.helpers import assert_same_bits
from tests.oracle import ANSWERS
from tests.oracle.dialect_cases import CASES, STEPS

RECORDED = json.loads((ANSWERS / "dialects.json").read_text())["cases"]
PLAIN = dict(optimizer="SGD", learning_rate=0.01)


def fetched(op=None):
    summary = Summary.FromString(v1.run(v1.summary.merge_all() if op is None else op))
    return {each.tag: getattr(each, each.WhichOneof("value")) for each in summary.value}


@pytest.mark.parametrize("case", CASES)
def test_rates_averages_gradients_weights_and_names_are_tensorflow_s(case, tmp_path):
    model, train_op = started(CASES[case])
    merged = v1.summary.merge_all()  # before the losses' names are known
    for expected in RECORDED[case]["steps"]:
        advance(model, train_op, 1)
        got = fetched(merged)
        found = [got[tag] for tag in ("learning_rate", "total_loss_raw", "fit", "total_loss")]
        assert [*found, got["weight/gradients"].max] == pytest.approx(expected, rel=2e-5)
    assert v1.get_global_step() == STEPS
    final = [torch.tensor(each) for each in RECORDED[case]["final"]]
    torch.testing.assert_close([model.table.data, model.weight.data], final, rtol=1e-5, atol=1e-6)
    path = v1.Saver(model).save(None, tmp_path / "model")
    assert [name for name, _ in v1.list_variables(path)] == sorted(
        [*RECORDED[case]["names"], "idle"]
    )


@pytest.mark.parametrize("when", ["before it is made", "before its first step", "after use"])
@pytest.mark.parametrize("case", ["momentum", "adam", "Ftrl", "RMSProp", "LazyAdam"])
def test_fifty_and_fifty_steps_equal_a_hundred(case, when, tmp_path):
    settings = CASES[case] | ({"gradient_noise_scale": 0.1} if case[0].isupper() else {})
    model, train_op = started(settings)
    advance(model, train_op, 50)
    path = v1.Saver(model).save(None, tmp_path / "model")
    advance(model, train_op, 50)
    expected = model.state_dict(), fetched()

    if when == "before it is made":
        v1.reset_default_graph()
        v1.Saver(model := Model()).restore(None, path)
        path = v1.Saver(model).save(None, tmp_path / "again")  # what waits is not lost
        v1.reset_default_graph()
        v1.Saver(model := Model()).restore(None, path)
        train_op = v1.create_train_op(model, v1.create_global_step(), **settings)
    else:
        model, train_op = started(settings)
        advance(model, train_op, 3 * (when == "after use"))
        v1.Saver(model).restore(None, path)
    advance(model, train_op, 5)
    early = fetched()["total_loss"]
    advance(model, train_op, 45)
    assert_same_bits(model.state_dict(), expected[0])
    assert fetched() == expected[1]

    model, train_op = started(settings)  # by step 100 an average has all but forgotten step 50
    advance(model, train_op, 55)
    assert fetched()["total_loss"] == early


@pytest.mark.parametrize(
    ("averaged", "tags"),
    [
        (True, "fit_raw fit penalty_raw penalty total_loss_raw total_loss"),
        (False, "loss_fit loss_penalty loss_total_loss"),
    ],
)
def test_the_summaries(averaged, tags):
    model, train_op = started(PLAIN | dict(average_losses=averaged))
    assert list(fetched()) == ["learning_rate", "idle", "table", "weight"]
    parts = losses(model, batches()[0])
    total = train_op(parts)
    assert total == parts["fit"] + parts["penalty"]
    assert not total.requires_grad
    rest = "learning_rate idle table table/gradients weight weight/gradients"
    assert list(got := fetched()) == f"{tags} {rest}".split()
    assert got["weight"].max == model.weight.max().item()
    assert got[tags.split()[-1]] == pytest.approx(total.item() * (0.1 if averaged else 1))


def test_a_gradient_s_histogram_is_of_what_was_applied():
    model, train_op = started(
        dict(optimizer="SGD", learning_rate=1.0, clip_gradients=0.5, gradient_noise_scale=3.0)
    )
    advance(model, train_op, 2)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    advance(model, train_op, 1)
    assert fetched() == fetched()
    for name in ("table", "weight"):
        applied, got = before[name] - model.state_dict()[name], fetched()[f"{name}/gradients"]
        expected = [applied.sum().item(), applied.square().sum().item()]
        assert [got.sum, got.sum_squares] == pytest.approx(expected, abs=1e-6)


def test_noise_is_a_truncated_unit_normal_times_the_scale():
    weight = torch.zeros(20_000, requires_grad=True)
    settings = dict(optimizer="SGD", learning_rate=1.0, gradient_noise_scale=0.5)
    v1.create_train_op([weight], v1.create_global_step(), **settings)(weight.sum() * 0)
    assert 0.99 < weight.abs().max() <= 1
    assert weight.std().item() == pytest.approx(0.5 * 0.8796, rel=0.02)


def test_a_step_counts_no_histogram_and_clips_no_copy():
    model, train_op = started(CASES["momentum"])
    with (
        mock.patch("stepwell.v1._summaries.histogram_of") as counted,
        mock.patch("stepwell.v1._optimizers.train_op.clip_by_global_norm") as clipped,
    ):
        advance(model, train_op, 2)
    assert (counted.called, clipped.called, model.weight.grad) == (False, False, None)


def test_the_loss_may_be_an_op_that_a_run_evaluates_once():
    model, train_op = started(PLAIN)
    feed = iter(batches())
    loss = v1.op(lambda: losses(model, next(feed))["fit"])
    total, own, summary = v1.run([v1.op(lambda: train_op(loss)), loss, v1.summary.merge_all()])
    assert total == own == Summary.FromString(summary).value[0].simple_value
    assert len(list(feed)) == 2


def test_two_train_ops_keep_their_summaries_and_averages_apart():
    step, weights = v1.create_global_step(), [torch.ones(1, requires_grad=True) for _ in "ab"]
    for scale, weight in enumerate(weights, 1):
        v1.create_train_op([weight], step, **PLAIN)(scale * weight)
    got = fetched()
    assert [got["total_loss"], got["total_loss_1"]] == pytest.approx([0.1, 0.2])
    assert got["Variable_1/gradients"].max == 2


@pytest.mark.parametrize("case", ["descent", "SGD"])
@pytest.mark.parametrize(
    "decay_fn",
    [
        v1.get_learning_rate_decay_fn(
            dict(learning_rate_decay="cosine_learning_rate_decay", decay_steps=4, alpha=0)
        ),
        lambda learning_rate, global_step: learning_rate / max(global_step, 1),
    ],
)
def test_a_decay_function_replaces_the_schedule(case, decay_fn):
    lacking = dict(numEpochsPerDecay=None, decay_steps=None, learning_rate_decay_fn=decay_fn)
    advance(*started(CASES[case] | lacking), 3)
    assert fetched()["learning_rate"] == pytest.approx(0.025)


def test_ignored_keys_and_adagrad_are_each_said_once(caplog):
    advance(*started(CASES["adagrad"] | dict(modelName="a", name="b", trainBatchSize=4)), 3)
    assert caplog.messages == [
        "create_train_op: these keys are ignored: "
        "numEpochsPerDecay, momentum, epsilon, modelName, name",
        "create_train_op: AdaGrad is built as Adagrad. The original code tried to build Adam.",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (CASES["adam"] | dict(clip_gradients=1.0), "clip_gradients is a twml key, and cannot be"),
        (PLAIN | dict(clipNorm=1.0), "clipNorm is a model-settings key, and cannot be mixed"),
        (CASES["Momentum"] | dict(momentum=0.5), "momentum is a model-settings key"),
        (dict(optimizer="Adam"), "initialLearningRate .* or for learning_rate"),
        (dict(learning_rate=0.1), "needs a value for optimizer"),
        (PLAIN | dict(optimizer="Nadam"), "'LazyAdam', got 'Nadam'"),
        (CASES["RMSProp"] | dict(alpha=None, clip_gradients=0), "for alpha\nclip_gradients must"),
    ],
)
def test_bad_settings_are_refused_at_once_and_register_nothing(settings, message):
    with pytest.raises(ValueError, match=message):
        started(settings)
    assert v1.summary.merge_all() is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: w, r"one number, got shape \(2,\)"),
        (lambda w: 1.0, "one number, got 1.0"),
        (lambda w: {}, "one or more parts"),
        (lambda w: {"a": w.sum(), "total_loss": w.sum()}, "without their sum"),
        (lambda w: {1: w.sum()}, "must be names"),
        (lambda w: w.sum().detach(), "No gradients provided"),
    ],
)
def test_a_bad_loss_changes_nothing(make, message):
    model, train_op = started(PLAIN)
    before = fetched()
    with pytest.raises((TypeError, ValueError), match=message):
        train_op(make(model.weight))
    assert (fetched(), v1.get_global_step()) == (before, 0)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_loss_that_is_not_finite_is_refused_before_the_step(bad):
    w, step = torch.ones(2, requires_grad=True), v1.get_or_create_global_step()
    with pytest.raises(NonFiniteError, match=f"LossTensor is inf or nan .* penalty is {bad}"):
        v1.create_train_op([w], step, **PLAIN)({"fit": w.sum(), "penalty": w[0] * bad})
    assert (w.tolist(), step) == ([1, 1], 0)
    v1.create_train_op([w], step, check_numerics=False, **PLAIN)(w[0] * bad)
    assert step == 1
