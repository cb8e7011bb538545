"""A recovered optimizer trains as TensorFlow went on to."""

import copy
import pickle

import pytest
import torch

import stepwell as sw
from stepwell import schedules
from stepwell.optim._interface import state_of
from tests.graph.recorded_training import answer, assert_follows, inputs, load, train

OPTIMIZERS = {
    "sgd": sw.optim.SGD,
    "momentum": sw.optim.SGD,
    "adam": sw.optim.Adam,
    "lazy_adam": sw.optim.SparseAdam,
    "adagrad": sw.optim.Adagrad,
    "adadelta": sw.optim.Adadelta,
    "rmsprop": sw.optim.RMSprop,
    "centered": sw.optim.RMSprop,
    "ftrl": sw.optim.Ftrl,
    "shrinkage": sw.optim.Ftrl,
    "adagrad_da": sw.optim.AdagradDA,
    "proximal_sgd": sw.optim.ProximalSGD,
    "proximal_adagrad": sw.optim.ProximalAdagrad,
}
RATES = {
    "exponential": schedules.exponential_decay(0.1, 3, 0.7),
    "staircase": schedules.exponential_decay(0.1, 3, 0.7, staircase=True),
    "natural_exp": schedules.natural_exp_decay(0.1, 3, 0.4),
    "inverse_time": schedules.inverse_time_decay(0.1, 3, 0.4, staircase=True),
    "polynomial": schedules.polynomial_decay(0.1, 8, 0.01, 2.0),
    "cycle": schedules.polynomial_decay(0.1, 4, 0.01, cycle=True),
    "piecewise": schedules.piecewise_constant([5, 7, 5000], [0.1, 0.05, 0.2, 0.01]),
    "cosine": schedules.cosine_decay(0.1, 8, 0.1),
    "restarts": schedules.cosine_decay_restarts(0.1, 5, 1.5, 0.8, 0.1),
    "even_restarts": schedules.cosine_decay_restarts(0.1, 4, 1.0),
    "linear_cosine": schedules.linear_cosine_decay(0.1, 8, 0.7, 0.1, 0.01),
    "floored": schedules.floor(schedules.exponential_decay(0.1, 3, 0.5), 0.02),
    "decayed_variable": schedules.exponential_decay(0.07, 3, 0.7),
    "variable": 0.07,
}
MODELS = ["mlp", "cnn", "embedding", "lstm"]
CHANGES = """global_norm guarded old_global_norm value uneven_value norm old_norm some multiplied
multiplied_first multiplied_last two_norms"""
OTHERS = """rate_by_examples rate_warmed_up rows_global_norm rows_value rows_norm rows_multiplied
resource_global_norm shared_table slim optimize_loss estimator keras gated summed imported annealed
late_adam underflow nadam swish folded functional"""


@pytest.mark.parametrize(
    "name", [*MODELS, *(f"change_{each}" for each in CHANGES.split()), *OTHERS.split()]
)
def test_training_follows_tensorflow(name):
    run = load(name)
    assert run.losses == answer(name)["loss_names"]
    assert_follows(name, run, run.optimizer())


@pytest.mark.parametrize("variables", ["", "_resource"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_with_dense_and_sparse_gradients(name, variables):
    run = load(name + variables)
    optimizer = run.optimizer()
    assert isinstance(optimizer, OPTIMIZERS[name])
    assert_follows(name + variables, run, optimizer)


@pytest.mark.parametrize("name", RATES)
def test_each_decay_becomes_its_schedule(name):
    run = load(f"rate_{name}")
    optimizer = run.optimizer()
    assert state_of(optimizer).rates.default == RATES[name]
    assert_follows(f"rate_{name}", run, optimizer)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("adam_unsaved", "lacks w/Adam, w/Adam_1, b/Adam and 1 more"),
        ("adagrad_unsaved", "start as in a new run"),
        ("rmsprop_unsaved", "start as in a new run"),
        ("ftrl_unsaved", "start as in a new run"),
        ("unsummed", r"Square may not be a scalar.*loss\.sum\(\)"),
        ("rate_noisy", "another generator"),
        ("rate_default", "'rate' keeps its default"),
        ("rate_assignable", "'rate' keeps its saved value"),
        ("rate_stuck", "nothing advances a/global_step"),
        *(
            (f"towers_{each}", "the sum of tower_0/Mean, tower_1/Mean")
            for each in ("concat", "stack", "sum", "divided")
        ),
    ],
)
def test_what_the_user_must_know_is_said_once(name, words):
    run = load(name)
    with pytest.warns(UserWarning, match=words) as told:
        optimizer = run.optimizer()
    assert [each.filename for each in told] == [__file__]
    assert_follows(name, run, optimizer)


@pytest.mark.parametrize("name", ["average", "average_resource", "average_warm"])
def test_the_moving_average_goes_on(name):
    run = load(name)
    optimizer = run.optimizer()
    assert_follows(name, run, optimizer)
    with optimizer.averaged():
        for key in ("w", "b"):
            wanted = torch.tensor(answer(name)["after"][f"{key}/ExponentialMovingAverage"])
            torch.testing.assert_close(run.variables[key].detach(), wanted)
    assert not run.optimizer(ema_decay=None).state_dict()["stepwell"]["averages"]


def test_several_optimizers_each_have_their_loss():
    run = load("two_losses")
    with pytest.raises(sw.errors.GraphError, match=r"'Adam' \(loss Mean\), 'Adam_1' \(loss other"):
        run.optimizer()
    with pytest.raises(ValueError, match="name must be one of 'Adam'"):
        run.optimizer(name="adam")
    assert run.optimizer(name="Adam_1").param_groups[0]["param_names"] == ["w"]
    optimizers = run.optimizers()
    assert {k: v.losses for k, v in optimizers.items()} == {"Adam": ["Mean"], "Adam_1": ["other"]}
    assert_follows("two_losses", run, *optimizers.values())


def test_standard_clipping_is_fused_and_other_clipping_leaves_grad_alone():
    run = load("change_multiplied_first")
    optimizer = run.optimizer()
    train("change_multiplied_first", run, [optimizer], 1)
    assert [group.get("grad_multiplier") for group in optimizer.param_groups] == [3, None]
    assert optimizer.grad_norm > 0.05
    run = load("change_norm")
    train("change_norm", run, [run.optimizer()], 1)
    assert run.variables["w"].grad.norm() > 0.06


def test_clipping_sees_through_a_loss_scale():
    run = load("change_uneven_value")
    model, optimizer = run.module("x", "Mean"), run.optimizer(skip_nonfinite=True)
    scaler = torch.amp.GradScaler("cpu")
    for number in range(6):
        optimizer.zero_grad()
        scaler.scale(model(*inputs("change_uneven_value", number))).backward()
        scaler.step(optimizer)
        scaler.update()
    wanted = torch.tensor(answer("change_uneven_value")["after"]["w"])
    torch.testing.assert_close(run.variables["w"].detach(), wanted)


@pytest.mark.parametrize("name", ["rate_warmed_up", "rows_norm"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_trains_alike(name, clone):
    run = load(name)
    model, optimizer = clone((run.module(answer(name)["inputs"], "Mean"), run.optimizer()))
    for number, (wanted,) in enumerate(answer(name)["losses"]):
        optimizer.zero_grad()
        (loss := model(*inputs(name, number))).backward()
        optimizer.step()
        assert loss.item() == pytest.approx(wanted, rel=2e-5)


@pytest.mark.parametrize("name", ["cnn", "lstm", "annealed", "average_warm"])
def test_a_session_goes_on_from_the_step_and_resumes_with_the_same_bits(name, tmp_path):
    def trained(folder, max_steps):
        run = load(name)
        model, optimizer = run.module(answer(name)["inputs"], run.losses), run.optimizer()
        data, losses = [inputs(name, number) for number in range(6)], []
        options = dict(model=model, optimizer=optimizer, data=data, max_steps=max_steps)
        with sw.Session(tmp_path / folder, init=lambda: run, progress=False, **options) as session:
            for each in session:
                session.minimize(loss := model(*each))
                losses.append([loss.item()])
        state = optimizer.state_dict()
        return losses, [model.state_dict(), state["state"], state["stepwell"]]

    losses, whole = trained("whole", 10)
    torch.testing.assert_close(losses, answer(name)["losses"][:6], rtol=2e-5, atol=1e-6)
    first, _ = trained("parts", 7)
    second, resumed = trained("parts", 10)
    assert first + second == losses
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_step_leaves_the_updates_that_only_another_loss_waits_for():
    run = load("inline_updates")
    assert_follows("inline_updates", run, *run.optimizers().values())
