"""Needs `_disable_dynamo` and `get_eval_frame_callback`, or else takes the public decorator.

Also needs `_disable_current_modes`, `is_fake` and the op `lift_fresh_copy`.
"""

import runpy

import pytest
import torch

from stepwell._compat import compiler
from tests.helpers import run_python


@pytest.mark.parametrize("renamed", [False, True])
def test_the_function_is_not_traced(renamed, monkeypatch):
    with monkeypatch.context() as patch:
        if renamed:
            patch.delattr("torch._compile._disable_dynamo")
        module = runpy.run_path(compiler.__file__, run_name=compiler.__name__)
    not_traced = module["not_traced"]
    assert (module["_disable"] is torch.compiler.disable) == renamed

    def both(x):
        return x + 1, torch.compiler.is_compiling(), hidden()

    hidden = not_traced(lambda: torch.compiler.is_compiling())
    assert torch.compile(both, backend="eager")(torch.ones(1))[2] is False


def test_traced_code_can_compute_with_real_tensors():
    seen = []

    class Model(torch.nn.Module):
        def forward(self, x):
            with compiler.outside_the_trace():
                real = torch.arange(3.0) * 2
                seen.extend([real.tolist(), compiler.is_stand_in(real), compiler.is_stand_in(x)])
            return x + compiler.as_traced_constant(real)

    exported = torch.export.export(Model(), (torch.ones(3),))
    assert seen == [[0, 2, 4], False, True]
    assert exported.module()(torch.zeros(3)).tolist() == [0, 2, 4]


def test_a_function_that_is_not_traced_loads_no_compiler():
    code = """
        import sys
        from stepwell._compat.compiler import not_traced
        print(not_traced(lambda: "torch._dynamo" in sys.modules)())
    """
    assert run_python(code) == "False"
