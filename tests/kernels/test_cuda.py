"""The CUDA path, on CPU tensors in Triton's interpreter. See `test_cuda_device.py` for a GPU."""

import contextlib
import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.kernels import plan
from stepwell.kernels.batched import BatchedLaunch
from stepwell.kernels.cpu import launch as cpu
from stepwell.kernels.cuda import check, engine, runtime
from stepwell.kernels.cuda.abi import CHUNK
from stepwell.optim._interface import state_of
from stepwell.optim.rules import where
from tests.helpers import assert_same_bits, reference_backend
from tests.kernels.interpreter import interpret, interpreted
from tests.optim.cases import (
    ALL_OPTIONS,
    CASES,
    RECIPE,
    all_parameters,
    every_case,
    everything,
    give_gradients,
    outcome,
    train,
)

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ROUNDING = dict(state_dtype=torch.bfloat16, stochastic_rounding=True)


def parameters(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def on_both(make, run, **how):
    """The same run by the kernels and by the reference."""
    with interpreted(**how):
        fused = run(make())
    with reference_backend():
        return fused, run(make())


@every_case
def test_every_rule_matches_the_reference(case):
    fused, reference = on_both(
        lambda: case.ours(parameters((33, 32), ()), **RECIPE),
        lambda optimizer: train(optimizer, 3, gaps=True),
    )
    assert fused._stepper.device is not None
    assert_close(everything(fused), everything(reference))
    assert_close(fused.grad_norm, reference.grad_norm)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option_and_layout_matches_the_reference(dtype):
    def make():
        tensors = parameters(0, 1100, (7, 9), (2, 3, 4, 5), dtype=dtype)
        params = [tensors[0], tensors[1][3:], tensors[2].t()]
        params.append(tensors[3].contiguous(memory_format=torch.channels_last))
        groups = [{"params": params[:2], "grad_multiplier": 0.5}, {"params": params[2:]}]
        optimizer = sw.optim.LAMB(groups, lr=0.1, **ALL_OPTIONS)
        optimizer.set_mask(params[2], params[2] > 0)
        return optimizer

    fused, reference = on_both(make, lambda optimizer: train(optimizer, [0, 2]))
    assert_close(outcome(fused), outcome(reference))
    if dtype.itemsize > 2:
        assert_close(everything(fused), everything(reference))


def test_mixed_dtypes_take_one_launch_and_round_to_the_references_bits():
    def make():
        params = [parameters(1100, dtype=dtype)[0] for dtype in DTYPES]
        for param in params:
            param[:6] = torch.tensor([1e-6, -1e-7, 65504, torch.inf, torch.nan, -0.0])
        params[0][6] = 1e-40
        return sw.optim.SGD(params, lr=1e-6, momentum=0.9, ema_decay=0.5, seed=7, **ROUNDING)

    with interpreted() as launches:
        fused = train(make(), 1)
        launches.clear()
        train(fused, [1])
    assert len(launches) == 1
    with reference_backend():
        assert_same_bits(everything(fused), everything(train(make(), 2)))


def test_a_users_rule_with_every_operation():
    class Odd(sw.optim.FusedOptimizer):
        def rule(self, w, g, s, h):
            before, s.constant = s.constant, -0.0
            s.memory = where(~((g <= 0) & (w >= 0)) | (w == g), abs(g) ** h.lr, -s.memory)
            return w - where(g < torch.inf, s.memory + before, torch.nan) / s.step

    fused, reference = on_both(lambda: Odd(parameters(9), {"lr": 0.3}), lambda o: train(o, 2))
    assert_close(everything(fused), everything(reference))
    assert outcome(fused)[1][0]["constant"].signbit().all()


def test_bits_depend_on_neither_the_programs_order_nor_alignment_nor_idle_jobs():
    def run(*, offset, backwards):
        big, idle, small = parameters(CHUNK + 1100, 3, 5)
        big = torch.cat([big[:offset], big])[offset:]
        optimizer = sw.optim.Adam([big, idle, small], clip_norm=1.0)
        with interpreted(backwards=backwards):
            if offset:  # a job that has no gradient, and that a resumed run would not have
                idle.grad = torch.zeros(3)
                optimizer.step()
            give_gradients(optimizer, 0)
            idle.grad = None
            optimizer.step()
        return big, dict(optimizer.state[big]), optimizer.grad_norm

    first = run(offset=0, backwards=False)
    assert_same_bits(run(offset=1, backwards=True), first)
    assert first[1]["step"] == 1


@pytest.mark.parametrize("size", [3e38, 1e25, 1.0, 1e-25, 1e-44, 0.0])
def test_the_norm_has_the_range_of_float64(size):
    param = torch.zeros(1100)
    param.grad = torch.linspace(-1, 1, 1100) * size
    optimizer = sw.optim.SGD([param], skip_nonfinite=True)
    with interpreted():
        optimizer.step()
    assert state_of(optimizer).grad_norm == pytest.approx(
        float(param.grad.double().norm()), 1e-6, 0
    )
    assert optimizer.skipped_steps == 0


@pytest.mark.parametrize("options", [{}, {**ALL_OPTIONS, **ROUNDING}], ids=["plain", "all"])
def test_sparse_rows_beside_a_dense_tensor(options):
    def run(optimizer):
        table = all_parameters(optimizer)[0]
        for step, rows in enumerate([[5, 0, 5], [], None, list(range(40))]):
            give_gradients(optimizer, step)
            values, table.grad = table.grad[: len(rows or ())], None
            if rows is not None:
                indices = torch.tensor([rows], dtype=torch.int64)
                table.grad = torch.sparse_coo_tensor(
                    indices, values, table.shape, check_invariants=True
                )
            optimizer.step()
        return everything(optimizer)

    assert_close(*on_both(lambda: sw.optim.SparseAdam(parameters((40, 15), 3), **options), run))


class NothingReadBack(TorchDispatchMode):
    """Forbids what would wait for a GPU. Only staging buffers may be seen as NumPy arrays."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits.intersection(op.tags), op
        return op(*args, **kwargs or {})

    @classmethod
    @contextlib.contextmanager
    def enforced(cls):
        def upload(target, values):
            return target.copy_(torch.from_numpy(values.copy()))

        names = ["item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__array__"]
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.enter_context(
                    mock.patch.object(torch.Tensor, name, side_effect=AssertionError(name))
                )
            stack.enter_context(mock.patch.object(runtime, "upload", upload))
            with cls():
                yield


@pytest.mark.parametrize("convention", ["torch", "tensorflow"])
def test_skipped_steps_are_decided_and_counted_without_reading_anything_back(convention):
    def make():
        options = dict(RECIPE, ema_warmup=True, gradient_noise=0.1, convention=convention)
        return sw.optim.Adam(parameters(5, 3), lr=sw.schedules.cosine_decay(0.1, 9), **options)

    def run(optimizer, faults, watch):
        for step, fault in enumerate(faults):
            give_gradients(optimizer, step)
            if fault == "nan":
                all_parameters(optimizer)[1].grad[0] = torch.nan
            optimizer.grad_scale = torch.tensor(3.0 + step)
            optimizer.found_inf = torch.tensor(float(fault == "overflow"))
            with watch():
                optimizer.step()
                norm = optimizer.grad_norm
            assert norm.isfinite() == (fault is None)
        return optimizer

    faults = ["nan", None, "overflow", "nan", None]
    with interpreted() as launches:
        fused = run(make(), [None], contextlib.nullcontext)
        launches.clear()
        run(fused, faults, NothingReadBack.enforced)
        assert len(launches) == 2 * len(faults)
        copied = pickle.loads(pickle.dumps(fused))
        for each in (fused, copied):
            run(each, faults[:2], contextlib.nullcontext)
    with reference_backend():
        reference = make()
        for part in ([None], faults, faults[:2]):
            run(reference, part, contextlib.nullcontext)
    assert fused.skipped_steps == 4
    assert_close(everything(fused), everything(reference))
    assert_same_bits(everything(copied), everything(fused))


def test_state_goes_to_torch_and_back():
    params = parameters(5)
    with interpreted():
        ours = train(sw.optim.Adam(params), 2)
        theirs = torch.optim.Adam(params)
        theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
        ours.load_state_dict(train(theirs, [2]).state_dict())
        train(ours, [3, 4])
    assert_close(outcome(ours), outcome(train(torch.optim.Adam(parameters(5)), 5)))


def test_parameters_that_share_memory_take_turns():
    def make():
        (memory,) = parameters(9)
        return sw.optim.SGD([memory[:6], memory[3:]], lr=0.1, weight_decay=0.5)

    fused, reference = on_both(make, lambda optimizer: train(optimizer, 2), backwards=True)
    assert_same_bits(outcome(fused), outcome(reference))


def test_a_step_with_tensors_elsewhere_shares_its_norms():
    def make():
        dense, gappy = parameters(5, (3, 4))
        return sw.optim.LARS([gappy[:, ::2], dense], lr=1.0, **RECIPE)

    with interpreted() as launches:
        fused = train(make(), 1)
        launches.clear()
        train(fused, [1, 2], gaps=True)
    assert (fused._stepper.device, len(launches)) == (None, 2 * 3)
    with reference_backend():
        assert_close(everything(fused), everything(train(train(make(), 1), [1, 2], gaps=True)))


@pytest.mark.parametrize("steps", [0, 1])
def test_capture_in_a_graph_is_refused_and_changes_nothing(steps):
    capturing = dict(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with interpreted():
        optimizer = train(CASES[0].ours(parameters(3)), steps)
        before = everything(optimizer)
        with (
            mock.patch.multiple(torch.cuda, **capturing),
            pytest.raises(StepwellError, match="cannot be captured in a CUDA graph"),
        ):
            train(optimizer, 1)
    assert_same_bits(everything(optimizer), before)


def test_tritons_own_switch_for_its_interpreter_turns_the_kernels_off(monkeypatch):
    runtime._options()  # or the library would be made for the interpreter, and stay so
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(engine, "_kernel", engine._kernel.__wrapped__)
    monkeypatch.setattr(runtime, "load", runtime.load.__wrapped__)
    with interpreted() as launches, pytest.warns(RuntimeWarning, match="TRITON_INTERPRET is set"):
        optimizer = train(CASES[0].ours(parameters(3)), 1)
    assert not launches
    assert_close(outcome(optimizer), outcome(train(CASES[0].ours(parameters(3)), 1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_unaligned_gradient_gives_the_same_bits(dtype):
    def run(offset):
        param = torch.linspace(-1, 1, 2100, dtype=dtype)
        param.grad = torch.cat([param[:offset], param.cos()])[offset:]
        optimizer = sw.optim.Adam([param], clip_norm=1.0)
        with interpreted():
            optimizer.step()
        return outcome(optimizer), optimizer.grad_norm

    assert_same_bits(run(1), run(0))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_first_use_finds_a_fault_that_only_a_later_chunk_has(sparse):
    def step():
        param = torch.zeros(3, 2)
        param.grad = torch.ones(3, 2).to_sparse(1) if sparse else torch.ones(3, 2)
        sw.optim.SGD([param], clip_norm=1.0).step()

    def without_third_chunks(kernel, programs, arguments):
        interpret(kernel, [each - (each % 3 == 2) for each in range(programs)], arguments)

    with interpreted(whole_check=True) as launches, mock.patch.object(check, "_passed", set()):
        step()
        assert [programs for _, programs in launches] == [6, 6, 1, 1]  # two jobs of three chunks
        check._passed.clear()
        with (
            mock.patch.object(runtime, "launch", without_third_chunks),
            pytest.warns(RuntimeWarning, match="disagrees with the reference"),
        ):
            step()


def test_a_kernel_is_checked_once_and_leaves_the_generators_alone():
    state = torch.get_rng_state()
    with interpreted() as launches, mock.patch.object(check, "_passed", set()):
        for expected in (2, 3):
            train(CASES[0].ours(parameters(3)), 1)
            assert len(launches) == expected
    assert_same_bits(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("target", "fault", "reason"),
    [
        ("_options", ImportError("No module named 'triton'"), "cannot be imported.*No module"),
        ("launch", RuntimeError("no C compiler"), "first use.*no C compiler"),
        ("launch", None, "disagrees with the reference"),
    ],
    ids=["missing", "failing", "wrong"],
)
def test_without_working_kernels_it_warns_once_and_uses_batches(target, fault, reason):
    def make():
        return sw.optim.AdamW(parameters(5, 3), **RECIPE)

    batches = mock.patch.object(
        BatchedLaunch, "__call__", autospec=True, side_effect=BatchedLaunch.__call__
    )
    with (
        interpreted(),
        mock.patch.object(check, "_passed", set()),
        mock.patch.object(runtime, target, side_effect=fault),
        mock.patch.object(cpu, "can_run", return_value=False),
        mock.patch.object(plan, "_prefers_batches", return_value=True),
        batches as called,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        results = [everything(train(make(), 2)) for _ in range(2)]
    (warning,) = caught
    with pytest.warns(RuntimeWarning, match=reason):
        warnings.warn(warning.message, stacklevel=1)
    assert called.called
    assert_close(results, [everything(train(make(), 2))] * 2)


def test_buffers_are_averaged_and_skipped_without_reading_anything_back():
    def run(watch):
        layer = torch.nn.BatchNorm1d(3)
        optimizer = sw.optim.SGD(layer.parameters(), ema_warmup=True, **RECIPE)
        optimizer.average_buffers(layer)
        for step in range(4):
            give_gradients(optimizer, step)
            layer.running_mean += 1
            layer.bias.grad[0] = torch.nan if step == 2 else 1
            with watch() if step else contextlib.nullcontext():
                optimizer.step()
        return optimizer.state_dict()["stepwell"]

    expected = run(contextlib.nullcontext)
    with interpreted():
        assert_close(run(NothingReadBack.enforced), expected)
