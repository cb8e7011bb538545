"""Whatever is done to a tensor between steps, a step is right or refuses, and stays in bounds."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.kernels import layout_guard
from tests.helpers import assert_same_bits
from tests.optim.cases import RECIPE, give_gradients, outcome, plain_parameters, train


@pytest.fixture(autouse=True, params=["compiled reader", "Python reader"])
def _each_reader(request):
    if request.param == "compiled reader":
        yield
    else:
        with mock.patch.object(layout_guard, "tensor_metadata_reader", return_value=None):
            yield


class Subclass(torch.Tensor):
    pass


def set_data(tensor, value):
    tensor.data = value


def set_slot(optimizer, param, change):
    optimizer.state[param]["exp_avg"] = change(optimizer.state[param]["exp_avg"])


def reorder_state(optimizer, param):
    optimizer.state[param]["exp_avg"] = optimizer.state[param].pop("exp_avg")


HARMLESS = {
    "new data": lambda o, p: set_data(p, p.data.clone()),
    "transposed data": lambda o, p: set_data(p, p.data.t().contiguous().t()),
    "strided data": lambda o, p: set_data(p, p.data.repeat_interleave(2, 1)[:, ::2]),
    "shared memory": lambda o, p: (p.share_memory_(), o.state[p]["exp_avg"].share_memory_()),
    "new slot": lambda o, p: set_slot(o, p, torch.zeros_like),
    "transposed slot": lambda o, p: set_slot(o, p, lambda s: s.t().contiguous().t()),
    "slot's data": lambda o, p: set_data(o.state[p]["exp_avg"], torch.ones(5, 7)),
    "reordered state": reorder_state,
    "new counter": lambda o, p: o.state[p].update(step=torch.tensor(9.0)),
    "copied state": lambda o, p: o.state.update({p: dict(o.state[p])}),
    "cleared state": lambda o, p: o.state.clear(),
    "emptied state": lambda o, p: o.state[p].clear(),
    "new group": lambda o, p: o.param_groups.append({**o.param_groups.pop(), "eps": 0.1}),
    "dropped parameter": lambda o, p: o.param_groups[0]["params"].pop(0),
    "reordered parameters": lambda o, p: o.param_groups[0]["params"].reverse(),
    "negated gradient": lambda o, p: setattr(p, "grad", p.grad._neg_view()),
    "expanded gradient": lambda o, p: setattr(p, "grad", torch.tensor(0.5).expand(5, 7)),
    "gradient of a subclass": lambda o, p: setattr(p, "grad", p.grad.as_subclass(Subclass)),
    "gradient with a graph": lambda o, p: setattr(p, "grad", p * 2),
    "gradient is the weight": lambda o, p: setattr(p, "grad", p.detach()),
    "copy-on-write weight": lambda o, p: set_data(p, p.data._lazy_clone()),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_follows_changes_as_torch_does(change):
    def run(make):
        params = plain_parameters()
        optimizer = train(make(params, lr=0.1), 2)
        HARMLESS[change](optimizer, params[0])
        optimizer.step()
        return params, outcome(train(optimizer, range(3, 5)))

    assert_close(run(sw.optim.Adam), run(torch.optim.Adam))


def shrink_storage(tensor, size):
    tensor.untyped_storage().resize_(size)


def freed_view(param):
    param.grad = torch.ones(100_035)[100_000:].view(5, 7)
    shrink_storage(param.grad, 0)


HARMFUL = {
    "smaller weight": (lambda o, p: set_data(p, torch.ones(2)), r"shape \(2,\)"),
    "larger weight": (lambda o, p: set_data(p, torch.ones(5000)), r"shape \(5000,\)"),
    "smaller gradient": (lambda o, p: set_data(p.grad, torch.ones(2)), r"gradient has shape \(2,"),
    "gradient resized in place": (lambda o, p: p.grad.resize_(2, 7), r"shape \(2, 7\)"),
    "integer gradient": (lambda o, p: set_data(p.grad, p.grad.long()), "int64"),
    "smaller slot": (lambda o, p: set_slot(o, p, lambda s: s[:1]), r"'exp_avg'.*\(1, 7\)"),
    "slot that is no tensor": (lambda o, p: set_slot(o, p, lambda s: 3), "'exp_avg'.* is 3"),
    "empty counter": (lambda o, p: o.state[p].update(step=torch.ones(0)), "'step'.*one number"),
    "freed weight": (lambda o, p: shrink_storage(p, 0), "freed"),
    "shrunk weight": (lambda o, p: shrink_storage(p, 8), "freed"),
    "freed slot": (lambda o, p: shrink_storage(o.state[p]["exp_avg"], 0), "'exp_avg'.*freed"),
    "freed counter": (lambda o, p: shrink_storage(o.state[p]["step"], 0), "'step'.*freed"),
    "shrunk gradient": (lambda o, p: shrink_storage(p.grad, 8), "gradient.*freed"),
    "freed view as gradient": (lambda o, p: freed_view(p), "gradient.*freed"),
    "expanded weight": (lambda o, p: set_data(p, torch.ones(7).expand(5, 7)), "share one place"),
}


@pytest.mark.parametrize("change", HARMFUL)
def test_refuses_before_any_weight_changes(change):
    params = plain_parameters()[::-1]
    optimizer = train(sw.optim.Adam(zip("abc", params, strict=True), **RECIPE), 2)
    before = params[0].detach().clone()
    damage, message = HARMFUL[change]
    damage(optimizer, params[2])
    for _ in range(2):
        with pytest.raises((StepwellError, ValueError), match=message) as error:
            optimizer.step()
    assert "parameter 'c'" in str(error.value)
    assert_same_bits(params[0], before)


def test_goes_on_once_a_refused_gradient_is_mended():
    params = plain_parameters()
    optimizer = train(sw.optim.Adam(params), 1)
    params[1].grad, params[0].grad.data = None, torch.ones(2)
    with pytest.raises(StepwellError):
        optimizer.step()
    train(optimizer, [1])
    assert_same_bits(outcome(optimizer), outcome(train(sw.optim.Adam(plain_parameters()), 2)))


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (torch.ones(3, dtype=torch.int32), "int32"),
        (torch.ones(3).to(torch.float8_e4m3fn), "float8"),
        (torch.ones(3).to_sparse(), "sparse"),
    ],
)
def test_refuses_parameters_that_cannot_train(param, message):
    param.grad = param.clone()
    with pytest.raises(StepwellError, match=message):
        sw.optim.SGD([param]).step()


def test_refuses_a_meta_parameter_among_real_ones():
    params = [torch.ones(3, device="meta"), torch.ones(3)]
    for param in params:
        param.grad = param.clone()
    with pytest.raises(StepwellError, match="meta"):
        sw.optim.SGD(params).step()


def test_ignores_such_parameters_while_they_have_no_gradient():
    frozen = [
        torch.ones(3, dtype=torch.int8),
        torch.ones(3, device="meta"),
        torch.eye(2).to_sparse(),
    ]
    param = torch.ones(3)
    param.grad = torch.ones(3)
    sw.optim.SGD([*frozen, param], lr=0.5, ema_decay=0.9).step()
    assert param.tolist() == [0.5] * 3


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_writes_exactly_its_own_elements_at_any_alignment(dtype):
    size = np.dtype(dtype).itemsize
    for length in [*range(35), 32767, 32768, 32769]:
        memory = np.full(3 + length * size + 200, 0xAB, np.uint8)
        inside = memory[3 : 3 + length * size].view(dtype)
        inside[:] = 1
        param = torch.from_numpy(inside)
        param.grad = torch.ones(length, dtype=param.dtype)
        sw.optim.SGD([param], lr=0.25, momentum=0.5).step()
        assert (inside == 0.75).all()
        assert (memory[:3] == 0xAB).all()
        assert (memory[3 + length * size :] == 0xAB).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_state_follows_a_model_to_another_dtype(dtype):
    model = torch.nn.Conv2d(2, 3, 2)
    optimizer = train(sw.optim.SGD(model.parameters(), momentum=0.5, ema_decay=0.9), 1)
    buffer = optimizer.state[model.weight]["momentum_buffer"].clone()
    model.to(dtype, memory_format=torch.channels_last)
    train(optimizer, [1])
    wide = torch.promote_types(dtype, torch.float32)
    expected = 0.5 * buffer.to(wide) + model.weight.grad.to(wide)
    assert_same_bits(optimizer.state[model.weight]["momentum_buffer"], expected)


def test_gradient_wider_than_its_parameter():
    param = torch.zeros(20, dtype=torch.bfloat16, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = torch.full((20,), 1.001)
    optimizer = sw.optim.SGD([param], momentum=0.9)
    optimizer.step()
    assert_same_bits(optimizer.state[param]["momentum_buffer"], param.grad)


def test_autograd_notices_that_weights_changed():
    params = plain_parameters()
    loss = params[0].square().sum()
    train(sw.optim.SGD(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_steps_from_several_threads():
    shared = sw.optim.SGD([torch.zeros(100_000)], lr=1.0)
    own = [sw.optim.SGD([torch.zeros(100_000)], lr=1.0) for _ in range(3)]
    for optimizer in (shared, *own):
        optimizer.param_groups[0]["params"][0].grad = torch.ones(100_000)

    def work(optimizer):
        for _ in range(20):
            optimizer.step()
            shared.step()

    threads = [threading.Thread(target=work, args=[optimizer]) for optimizer in own]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [outcome(each)[0][0].unique().tolist() for each in (shared, *own)] == [
        [-60],
        *3 * [[-20]],
    ]


def test_step_under_other_modes():
    optimizer = sw.optim.Adam(plain_parameters())
    for step, mode in enumerate([torch.inference_mode(), torch.autocast("cpu"), torch.no_grad()]):
        give_gradients(optimizer, step)
        with mode:
            optimizer.step()
    assert_same_bits(outcome(optimizer), outcome(train(sw.optim.Adam(plain_parameters()), 3)))


def test_overlapping_windows_cannot_train():
    param = torch.ones(6).unfold(0, 4, 1)
    param.grad = torch.ones(3, 4)
    with pytest.raises(StepwellError, match="share one place in memory"):
        sw.optim.SGD([param]).step()
    assert (param == 1).all()
