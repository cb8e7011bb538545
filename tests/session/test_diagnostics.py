"""Programs that would train or score the wrong thing are put right, or get one warning."""

import contextlib

import pytest
import schedulefree
import torch
from torch import nn

import stepwell as sw
from tests.helpers import assert_same_bits

X = torch.arange(12.0).view(4, 3).sin()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def train(model, optimizer=None, forward=contextlib.nullcontext, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    options = dict(data=[X], max_steps=6, progress=False) | options
    with sw.Session(model=model, optimizer=optimizer, **options) as session:
        for x in session:
            with forward():
                loss = model(x).square().mean()
            session.minimize(loss)
    return session


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(UserWarning, match=match) as told:
        yield
    assert len(told) == 1


def test_parameters_that_were_replaced():
    model = network()
    with one_warning(r"no optimizer trains 0.weight.*Make the optimizer after"):
        train(model, init=lambda: model.load_state_dict(network().state_dict(), assign=True))
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
    model[2] = nn.Linear(4, 2)
    with one_warning(r"no optimizer trains 2.weight, 2.bias"):
        train(model, optimizer)


def test_training_only_a_tensor_outside_the_model_is_no_mistake():
    model, temperature = network(), torch.ones((), requires_grad=True)
    model.register_forward_hook(lambda _, __, output: output * temperature)
    train(model, torch.optim.SGD([temperature], 0.01))
    assert temperature != 1


def test_a_model_in_eval_mode():
    with one_warning(r"trained in eval mode.*train\(\)"):
        train(network().eval())
    (model := network())[1].eval()
    train(model)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_precision_without_autocast(precision):
    with one_warning(rf'precision="{precision}".*session.autocast\(\)'):
        train(network(), precision=precision, max_steps=20)
    own = lambda: torch.autocast("cpu", getattr(torch, precision))  # noqa: E731
    train(network(), forward=own, precision=precision, max_steps=20)


def test_an_average_with_gaps():
    def hooks():
        return [sw.hooks.Evaluation(lambda _: {}, every_steps=2, averaged=True)]

    model = network()
    optimizer = sw.optim.SGD(model.parameters(), 0.01, ema_decay=0.9)
    with one_warning(r"batch-norm statistics.*average_buffers"):
        train(model, optimizer, hooks=hooks())
    optimizer.average_buffers(model)
    train(model, optimizer, hooks=hooks())
    body = sw.optim.SGD(model[:2].parameters(), 0.01, ema_decay=0.9)
    body.average_buffers(model)
    with one_warning(r"scores 2.weight, 2.bias as trained.*ema_decay"):
        train(model, {"body": body, "head": sw.optim.SGD(model[2].parameters())}, hooks=hooks())


class Merging(nn.Linear):
    """Folds its adapter into its frozen weight on `eval()`, as loralib's layers do."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 5)
        self.weight.requires_grad_(False)
        self.delta = nn.Parameter(torch.randn(5, 3))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += self.delta.data * (-1 if mode else 1)
        return super().train(mode)

    def forward(self, x):
        return nn.functional.linear(x, self.weight + self.delta * self.training, self.bias)


def scoring(model, **options):
    return [sw.hooks.Evaluation(lambda _: {"y": model(X).sum()}, every_steps=2, **options)]


def test_a_layer_merges_its_averaged_adapter_and_keeps_its_bits():
    model, plain = Merging(), Merging()
    optimizer = sw.optim.SGD(model.parameters(), 0.1, ema_decay=0.9)
    score = train(model, optimizer, hooks=scoring(model, averaged=True)).metrics["eval/y"]
    train(plain, sw.optim.SGD(plain.parameters(), 0.1))
    assert_same_bits(model.state_dict(), plain.state_dict())
    with optimizer.averaged():
        assert score == pytest.approx(model(X).sum().item(), rel=1e-5)


def test_a_schedule_free_optimizer_is_scored_in_its_eval_mode_and_keeps_its_bits():
    def run(evaluated):
        model = Merging()
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.1)
        optimizer.train()
        return model, optimizer, train(model, optimizer, hooks=scoring(model) * evaluated)

    model, optimizer, session = run(evaluated=True)
    assert_same_bits(model.state_dict(), run(evaluated=False)[0].state_dict())
    optimizer.eval()
    assert session.metrics["eval/y"] == pytest.approx(model(X).sum().item(), rel=1e-5)
