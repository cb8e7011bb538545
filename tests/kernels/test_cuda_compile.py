"""Compiles the kernels for real GPUs, which needs none, and reads their PTX."""

import re
from unittest import mock

import pytest
import torch

from stepwell.kernels.cuda import check, runtime
from tests.kernels.interpreter import triton
from tests.optim.cases import ALL_OPTIONS, CASES, train
from tests.optim.test_rows_and_columns import Means, RowWise

RULES = {c.name: c for c in CASES if c.settings.keys().isdisjoint(["convention", "row_wise"])}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def launches_of(step):
    """Each kernel that `step` would launch, with its arguments."""
    found = {}
    with (
        mock.patch.multiple(runtime, _DEVICE_TYPE="cpu", _given_up=False),
        mock.patch.object(runtime, "launch", lambda k, _, given: found.update({id(k): (k, given)})),
        mock.patch.multiple(check, _Trial=mock.DEFAULT, _passed=set()),
    ):
        step()
    return list(found.values())


def compiled(kernel, arguments, capability, **options):
    """By the same route as a launch, so that the arguments and options are tested too."""
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock()
    driver.active.get_current_device.return_value = capability
    driver.active.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with mock.patch.object(triton.runtime.jit, "driver", driver):
        result = kernel.warmup(*arguments, grid=(1,), **runtime._options(), **options)
    assert result.asm["cubin"]
    ptx = result.asm["ptx"]
    assert "__assertfail" not in ptx
    assert f".target sm_{capability}" in ptx
    assert not re.search(r"\b(atom|red)\.\S*\.(f|bf)\d", ptx), "a float atomic has no fixed order"
    if "libdevice.pow" not in "".join(map(source_of, kernel.fn.__globals__.values())):
        assert not re.search(r"\b(fma|div\.full|\w+\.approx)\.|\.ftz", ptx)
    return ptx


def source_of(function):
    return function.src if isinstance(function, triton.JITFunction) else ""


@pytest.mark.parametrize("case", RULES.values(), ids=RULES)
def test_every_rule_compiles_with_wide_loads_and_stores(case):
    launches = launches_of(lambda: train(case.ours([torch.zeros(3)]), 1))
    for capability in (80, 90):
        ptx = [compiled(*launch, capability) for launch in launches]
        assert all("ld.global.v4.b32" in each for each in ptx)
        assert "st.global.v4.b32" in ptx[-1]


@pytest.mark.parametrize("capability", [80, 90])
def test_every_option_dtype_and_sparse_rows_compile(capability):
    def step():
        # Between them, the two targets see every dtype.
        half, wide = {80: (torch.float16, torch.float64), 90: (torch.bfloat16, torch.float32)}[
            capability
        ]
        dense, table = torch.zeros(3, dtype=half), torch.zeros(3, 2, dtype=wide)
        dense.grad, table.grad = torch.ones_like(dense), torch.ones_like(table).to_sparse(1)
        options = dict(ALL_OPTIONS, state_dtype=torch.bfloat16, stochastic_rounding=True)
        optimizer = RULES["Adagrad"].ours([dense, table], **options)
        optimizer.set_mask(dense, [1, 0, 1])
        optimizer.grad_scale = torch.tensor(2.0)
        optimizer.step()

    debug = capability == 80  # as under TRITON_DEBUG, where the hash must still be free to wrap
    ptx = [compiled(*launch, capability, debug=debug) for launch in launches_of(step)]
    assert len(ptx) == 3  # the global norm, the update's norm, and the update
    assert all("ld.global.v4.b32" in each for each in ptx)


def test_an_unaligned_gradient_leaves_the_rest_wide_and_needs_no_barrier():
    (launch,) = launches_of(lambda: train(RULES["AdamW"].ours([torch.zeros(3)]), 1))
    blocks = re.split(r"\n(?=\$L__BB|// %bb)", compiled(*launch, 90))
    (loop,) = [each for each in blocks if "st.global.v4.b32" in each]
    counts = [loop.count(f"{op} ") for op in ("ld.global.v4.b32", "ld.global.b32", "bar.sync")]
    assert counts == [4, 4, 0]  # the gradient has one wide load or four narrow ones


def test_sums_of_rows_and_columns_compile():
    def step():
        train(Means([torch.zeros(3, 2, dtype=torch.bfloat16)]), 1)
        table = torch.zeros(3, 2)
        table.grad = torch.ones_like(table).to_sparse(1)
        RowWise([table]).step()

    assert len([compiled(*launch, 90) for launch in launches_of(step)]) == 5


def test_8_bit_slots_and_split_weights_compile():
    def step():
        dense, table = (torch.zeros(64, 64, dtype=torch.bfloat16) for _ in range(2))
        dense.grad, table.grad = torch.ones_like(dense), torch.ones_like(table).to_sparse(1)
        RULES["Adagrad"].ours([dense, table], state_dtype=torch.int8, master_bits=24).step()

    (launch,) = launches_of(step)
    assert "ld.global.v2.b32" in compiled(*launch, 90)
