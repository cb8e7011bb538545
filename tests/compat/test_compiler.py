"""Needs `torch._compile._disable_dynamo`, and otherwise takes the public decorator."""

import runpy

import pytest
import torch

from stepwell._compat import compiler


@pytest.mark.parametrize("renamed", [False, True])
def test_the_function_is_not_traced(renamed, monkeypatch):
    with monkeypatch.context() as patch:
        if renamed:
            patch.delattr("torch._compile._disable_dynamo")
        not_traced = runpy.run_path(compiler.__file__)["not_traced"]
    assert (not_traced is torch.compiler.disable) == renamed

    def both(x):
        return x + 1, torch.compiler.is_compiling(), hidden()

    hidden = not_traced(lambda: torch.compiler.is_compiling())
    assert torch.compile(both, backend="eager")(torch.ones(1))[2] is False
