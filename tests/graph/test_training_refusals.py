"""What cannot be recovered is named, and keywords are the way past it."""

import json
import random

import pytest
import torch

import stepwell as sw
from stepwell.errors import GraphError
from stepwell.graph._run import Run
from stepwell.graph._training import recover
from tests.graph.recorded_training import answer, assert_follows, inputs, load, train

NEVER_RECOVERED = {
    "crossed": "is given another variable's gradient",  # and so would move no weight
    "rate_fed": "learning rate was fed at each step, through 'rate'. Pass lr=.",
    "rate_fed_and_decayed": "through 'rate'. Pass lr=.",
    "rate_random": "depends on random_uniform/RandomUniform",
    "fed_momentum": "momentum was fed at each step, through 'rate'. Pass momentum=.",
    "adamax": "no optimizer like ApplyAdaMax",
    "keras_1": "written out by hand",
    "by_hand": "written out by hand",
}
WOULD_DIFFER = {
    "change_sign": "the gradient of w, b is altered in an unknown way, by Sign (Sign)",
    "change_noise": "altered in an unknown way",
    "change_masked": "altered in an unknown way",
    "change_axes": "the gradient of w is altered in an unknown way",
    "change_foreign_norm": "not their own global norm",
    "accumulated": "is not computed, but is Variable",
    "seeded": "'gradients/grad_ys_0' (grad_ys), not from ones",
    "override": "Sign (Sign) had a custom gradient (Identity)",
    "custom": "had a custom gradient (CustomGradient",
    "grad_func": "had a custom gradient (of layer)",
    "python_grad": "had a custom gradient (of layer)",
    "stopped": "gradients were stopped at Tanh_1 (Tanh)",
    "stopped_copy": "as by tf.gradients(stop_gradients=)",
    "no_back_prop": "a loop's back_prop=False",
    "assigned": "also assigns to w, in Assign",
    "constrained": "also assigns to w",
    "adamw": "also assigns to w, b",
    "conditional": "inside a tf.cond",
    "rate_by_epoch": "at 'epoch', which the script could advance",
}


@pytest.mark.parametrize(("name", "words"), [*NEVER_RECOVERED.items(), *WOULD_DIFFER.items()])
def test_the_cause_is_named(name, words):
    run = load(name)
    with pytest.raises(GraphError) as refusal:
        run.optimizer()
    assert words in str(refusal.value)
    (facts,) = recover.describe(run._imported)
    assert words in facts["problems"][0]
    assert run.losses == ["Mean"]
    if name in NEVER_RECOVERED:
        with pytest.raises(GraphError):
            run.optimizer(strict=False)
    else:
        with pytest.warns(UserWarning, match="departs from the graph") as told:
            assert isinstance(run.optimizer(strict=False), torch.optim.Optimizer)
        assert words in str(told[0].message)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rate_fed", {"lr": 0.07}),
        ("rate_by_epoch", {"lr": 0.07}),
        ("rate_fed_and_decayed", {"lr": sw.schedules.exponential_decay(0.07, 3, 0.7)}),
        ("fed_momentum", {"momentum": 0.07}),
    ],
)
def test_a_keyword_supplies_what_is_missing(name, options):
    run = load(name)
    assert_follows(name, run, run.optimizer(**options))


def test_keywords_override_what_was_found():
    run = load("change_norm")
    optimizer = run.optimizer(lr=1.0, momentum=0.0, clip_norm=None)
    before = run.variables["w"].detach().clone()
    train("change_norm", run, [optimizer], 1)
    torch.testing.assert_close(before - run.variables["w"], run.variables["w"].grad)
    with pytest.raises(TypeError, match="Did you mean 'lr'"):
        run.optimizer(learning_rate=0.1)


@pytest.mark.parametrize(
    ("name", "one", "words"),
    [
        ("shared_adam", "Adam", "shares b/Adam.* with Adam_1"),
        ("shared_step", "GradientDescent", "which GradientDescent_1 advances too"),
    ],
)
def test_optimizers_that_share_state_are_refused_only_together(name, one, words):
    run = load(name)
    with pytest.raises(GraphError, match=words):
        run.optimizers()
    assert run.optimizer(name=one).losses == ["Mean"]


def test_gradients_of_several_tensors_are_those_of_their_sum():
    with pytest.warns(UserWarning, match="minimise the sum of Mean, L2Loss"):
        assert load("two_ys").optimizer().losses == ["Mean", "L2Loss"]


def edited(name, change):
    run = load(name)
    change(run._imported.meta.graph_def.node)
    return Run(run._imported.meta, run._imported.reader)


def test_powers_of_other_betas_are_refused():
    def change(nodes):
        next(n for n in nodes if n.name == "Adam/beta2").attr["value"].tensor.float_val[0] = 0.5

    with pytest.raises(GraphError, match=r"do not come from the betas \(0.9, 0.5\)"):
        edited("mlp", change).optimizer()


def test_a_graph_for_inference_has_no_optimizer():
    def change(nodes):
        del nodes[[node.name for node in nodes].index("gradients/Shape") :]

    run = edited("unsummed", change)
    assert run.losses == recover.describe(run._imported) == []
    with pytest.raises(GraphError, match="has no optimizer"):
        run.optimizers()


def test_the_description_is_plain():
    assert json.loads(json.dumps(recover.describe(load("optimize_loss")._imported))) == [
        {
            "name": "OptimizeLoss/train",
            "kind": "Adagrad",
            "loss": "Mean",
            "losses": ["Mean"],
            "settings": {"initial_accumulator_value": 0.1},
            "schedule": "exponential_decay(lr=0.1, decay_steps=3, decay_rate=0.7, staircase=False)",
            "clipping": ["by global norm, to 0.05"],
            "variables": ["w", "b", "table"],
            "step": 4,
            "problems": [],
            "notes": [],
        }
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_miswired_graph_is_described_all_the_same(seed):
    def change(nodes):
        draw = random.Random(seed)
        training = [node for node in nodes if node.input and node.name.startswith("OptimizeLoss/")]
        training = [node for node in training if node.op not in ("AssignAdd", "Const")]
        for node in draw.sample(training, 12):
            node.input[-1] = draw.choice(training).name

    facts = recover.describe(edited("optimize_loss", change))
    assert json.loads(json.dumps(facts, allow_nan=False)) == facts


def test_a_module_leaves_weight_decay_to_the_optimizer():
    run = load("adamw")
    before = run.variables["w"].detach().clone()
    run.module(answer("adamw")["inputs"], run.losses)(*inputs("adamw", 0))
    assert torch.equal(run.variables["w"], before)
