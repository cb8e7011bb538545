"""Runs the whole CUDA path on CPU tensors, with its kernels in Triton's interpreter.

`pytest -p tests.kernels.interpreter tests/optim` puts any tests through it, slowly.
"""

import contextlib
import threading
import warnings
from unittest import mock

import numpy as np
import pytest

from stepwell.kernels.cuda import check, runtime
from stepwell.kernels.cuda.abi import TILE

pytest.importorskip("triton", reason="needs Triton")

import triton
import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice
from triton.runtime import interpreter

_one_at_a_time = threading.Lock()  # the interpreter keeps its state in globals


@contextlib.contextmanager
def interpreted(*, backwards=False, whole_check=False):
    """Yields a list of each launch's kernel and number of programs.

    A GPU runs a launch's programs in any order, so they can run `backwards` here. A kernel's
    first use checks only two tiles, which is quicker, unless `whole_check` is set.
    """
    launches = []

    def launch(kernel, programs, arguments):
        launches.append((kernel, programs))
        interpret(kernel, reversed(range(programs)) if backwards else range(programs), arguments)

    switch = mock.patch.multiple(runtime, _DEVICE_TYPE="cpu", _given_up=False, launch=launch)
    width = check._SHAPE[1]
    shape = check._SHAPE if whole_check else (TILE // width + 1, width)
    with switch, mock.patch.object(check, "_SHAPE", shape), _language():
        yield launches


def interpret(kernel, programs, arguments):
    # Not TRITON_INTERPRET, which would bar compiling in this process and is many times slower.
    programs, builder = list(programs), interpreter.interpreter_builder
    with (
        _one_at_a_time,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),  # in Triton 3.6
        mock.patch.object(triton.JITFunction, "__call__", lambda f, *a, **k: f.fn(*a, **k)),
        mock.patch.object(libdevice, "pow", _power),
    ):
        pointers = [interpreter._implicit_cvt(each) for each in arguments]
        builder.set_grid_dim(len(programs), 1, 1)
        for program in programs:
            builder.set_grid_idx(program, 0, 0)
            kernel.fn(*pointers)


@contextlib.contextmanager
def _language():
    scope = interpreter._patch_lang(_power)
    try:
        yield
    finally:
        scope.restore()


def _power(base, exponent):
    # The interpreter patches the modules that this function can see, and `tl.max` needs `core`.
    base, exponent = core.broadcast(base, exponent)
    result = np.power(base.handle.data, exponent.handle.data)
    return tl.tensor(interpreter.TensorHandle(result, base.dtype), base.type)


@pytest.fixture(autouse=True)
def _everywhere():
    with interpreted():
        yield
