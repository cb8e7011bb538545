import contextlib
import re

import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from stepwell.optim.rules import maximum, minimum, norm, sqrt, where
from tests.helpers import ROOT, reference_backend
from tests.optim.cases import give_gradients, plain_parameters, train


def test_the_manuals_example():
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/custom-rules.md").read_text(), re.S)[
            1
        ],
        names,
    )
    param = plain_parameters()[0]
    optimizer = names["Lion"]([param], 0.1, weight_decay=0.5, clip_value=1.0)
    w, mean = param.detach().clone(), 0
    for step in range(5):
        give_gradients(optimizer, step)
        optimizer.step()
        g = param.grad.clamp(-1, 1)
        w = w - 0.1 * ((0.9 * mean + 0.1 * g).sign() + 0.5 * w)
        mean = 0.99 * mean + 0.01 * g
    assert_close((param, optimizer.state[param]["mean"]), (w, mean))


def with_rule(rule, params, **settings):
    kind = type("Custom", (sw.optim.FusedOptimizer,), {"rule": staticmethod(rule)})
    return kind(params, {"lr": 0.5, **settings})


def swap(w, g, s, h):
    s.other, w = w, s.other + g
    return w


RULES = {
    "powers": (
        lambda w, g, s, h: abs(w) ** -0.5 + g**2 + g**-1 + 2**g + abs(g) ** 0.3 + g**s.step,
        lambda w, g: w.abs() ** -0.5 + g**2 + 1 / g + 2**g + g.abs() ** 0.3 + g,
    ),
    "logic": (
        lambda w, g, s, h: where(
            ~(w >= g) & (g != 0) | (h.lr <= 0.1), 1, maximum(0, minimum(w, g))
        ),
        lambda w, g: torch.where(w < g, 1, torch.minimum(w, g).clamp(min=0)),
    ),
    "nested norms": (
        lambda w, g, s, h: g / norm(w - g / norm(g)) * sqrt(h.lr),
        lambda w, g: g / (w - g / g.norm()).norm() * 0.5**0.5,
    ),
    "a constant": (lambda w, g, s, h: 3, lambda w, g: torch.full_like(w, 3)),
    "a swap": (swap, lambda w, g: g),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("backend", [contextlib.nullcontext, reference_backend])
def test_operations(name, backend):
    rule, formula = RULES[name]
    param, start = (plain_parameters(torch.float64)[0] for _ in range(2))
    with backend():
        optimizer = train(with_rule(rule, [param]), 1)
    assert_close(param, formula(start, param.grad))
    if rule is swap:
        assert_close(optimizer.state[param]["other"], start)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda w, g, s, h: w if g > 0 else -w, "use where"),
        (lambda w, g, s, h: w if s.step == 1 else -w, "use where"),
        (lambda w, g, s, h: w - s.typo, "s.typo but never assigns"),
        (lambda w, g, s, h: w - h.typo, "setting 'typo'"),
        (lambda w, g, s, h: w - h.vector, "'vector' must be one number"),
        (lambda w, g, s, h: None, "new weight"),
        (lambda w, g, s, h: w * (g > 0), "comparison for a number"),
        (lambda w, g, s, h: w * "2", "plain numbers"),
        (lambda w, g, s, h: norm(h.lr), "norm"),
        (lambda w, g, s, h: setattr(s, "step", 1), "cannot assign s.step"),
    ],
)
def test_mistakes_are_explained(rule, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        train(with_rule(rule, plain_parameters(), vector=torch.ones(2)), 1)
