"""Needs torch's tables of step hooks and its profiler's flag."""

import sys

import pytest
import torch
from torch.optim import Optimizer

import stepwell as sw
from stepwell._compat import step_hooks


def test_this_torch_allows_the_quick_wrapper():
    assert step_hooks._global_hooks() is not None
    assert sw.optim.FusedOptimizer.step.hooked


@pytest.mark.parametrize(
    ("home", "name"),
    [
        (sys.modules[Optimizer.__module__], "_global_optimizer_pre_hooks"),
        (torch.autograd.profiler, "_is_profiler_enabled"),
    ],
)
def test_after_a_rename_torchs_own_wrapper_runs_the_hooks(home, name, monkeypatch):
    calls = []
    with monkeypatch.context() as renamed:
        renamed.delattr(home, name)

        class Plain(Optimizer):
            @step_hooks.with_step_hooks
            def step(self):
                calls.append("step")

    optimizer = Plain([torch.zeros(1)], {})
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step()
    assert calls == ["before", "step", "after"]
