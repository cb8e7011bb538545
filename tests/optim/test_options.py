import math

import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from stepwell.errors import StepwellError
from tests.device import device
from tests.helpers import assert_same_bits
from tests.optim.cases import all_parameters, give_gradients, outcome, plain_parameters, train

pytestmark = pytest.mark.any_device


def with_gradient(gradient):
    param = torch.zeros_like(gradient, device=device())
    param.grad = gradient.to(device())
    return param


@pytest.mark.parametrize(("value", "dtype"), [(1e30, torch.float32), (6e4, torch.float16)])
def test_the_norm_does_not_overflow(value, dtype):
    param = with_gradient(torch.full((10_000,), value, dtype=dtype))
    optimizer = sw.optim.SGD([param], lr=1.0, clip_norm=100.0, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.skipped_steps == 0
    assert_close(optimizer.grad_norm.cpu(), torch.tensor(100 * value))
    assert_close(param, -torch.ones_like(param))


def test_the_norm_of_many_elements_is_exact_to_float32():
    param = with_gradient(torch.rand(5_000_000))
    optimizer = sw.optim.SGD([param], clip_norm=math.inf)
    optimizer.step()
    assert_same_bits(optimizer.grad_norm, param.grad.double().norm().float())


def test_no_norm_is_taken_unless_an_option_needs_it():
    assert train(sw.optim.Adam(plain_parameters(), clip_value=1), 1).grad_norm is None


def test_clip_value_keeps_a_nan_visible():
    param = with_gradient(torch.tensor([-5, 0.25, math.inf, math.nan]))
    sw.optim.SGD([param], lr=1.0, clip_value=1.0).step()
    assert_same_bits(param.cpu(), torch.tensor([1, -0.25, -1, math.nan]))


def test_a_step_without_any_gradient_is_not_skipped():
    optimizer = sw.optim.Adam(plain_parameters(), skip_nonfinite=True)
    optimizer.step()
    assert (optimizer.skipped_steps, len(optimizer.state)) == (0, 0)


def test_amp_support_is_declared_only_at_need():
    def declares(**options):
        return sw.optim.Adam(plain_parameters(), **options)._step_supports_amp_scaling

    assert not declares(ema_decay=0.9)
    needs = dict(fused=True, clip_norm=1, clip_value=1, skip_nonfinite=True)
    assert all(declares(**{name: value}) for name, value in needs.items())


class TestAverage:
    def test_of_a_half_precision_weight_moves_in_float32(self):
        param = torch.ones(20, dtype=torch.bfloat16, device=device())
        param.grad = torch.full_like(param, 0.5)
        optimizer = sw.optim.SGD([param], lr=1.0, ema_decay=0.9999)
        optimizer.step()
        average = optimizer.state_dict()["stepwell"]["averages"][0]
        assert_same_bits(average.cpu(), torch.full((20,), 1 - 0.5e-4))

    def test_restores_the_weights_after_an_error_and_when_nested(self):
        optimizer = train(sw.optim.Adam(plain_parameters(), ema_decay=0.5), 3)
        raw, params = outcome(optimizer)[0], all_parameters(optimizer)
        averages = list(optimizer.state_dict()["stepwell"]["averages"].values())
        with optimizer.averaged():
            with optimizer.averaged():
                assert_same_bits(params, averages)
            assert_same_bits(params, averages)
        with pytest.raises(StepwellError, match="inside averaged"), optimizer.averaged():
            optimizer.step()
        assert_same_bits(params, raw)

    def test_is_the_weights_before_the_first_step(self):
        optimizer = sw.optim.Adam(plain_parameters(), ema_decay=0.5)
        with optimizer.averaged():
            assert_same_bits(all_parameters(optimizer), plain_parameters())

    def test_reaches_a_model_under_autocast(self):
        model, ones = torch.nn.Linear(4, 4, device=device()), torch.ones(4, device=device())
        optimizer = train(sw.optim.SGD(model.parameters(), lr=1.0, ema_decay=0.9), 1)
        with torch.autocast(device()):
            raw = model(ones)
            with optimizer.averaged():
                assert not torch.equal(model(ones), raw)
            assert torch.equal(model(ones), raw)

    def test_needs_a_decay(self):
        with pytest.raises(StepwellError, match="ema_decay"):
            sw.optim.Adam(plain_parameters()).averaged().__enter__()


class TestScheduledRate:
    schedule = sw.schedules.cosine_decay(0.5, 10)

    def test_counts_every_call_of_step(self):
        param = torch.zeros((), dtype=torch.float64, device=device())
        optimizer = sw.optim.SGD([param], lr=self.schedule, skip_nonfinite=True)
        for step, gradient in enumerate([1, math.nan, 1]):
            assert optimizer.param_groups[0]["lr"] == self.schedule(step)
            param.grad = torch.full_like(param, gradient)
            optimizer.step()
        assert param.item() == -self.schedule(0) - self.schedule(2)

    def test_for_each_group(self):
        a, b, c = plain_parameters()
        groups = [{"params": a, "lr": 0.25}, {"params": b, "lr": lambda step: step / 8}]
        with pytest.warns(UserWarning, match="group 0 has lr=0.25"):
            optimizer = train(sw.optim.SGD(groups, lr=self.schedule), 2)
        optimizer.add_param_group({"params": c})
        assert [g["lr"] for g in optimizer.param_groups] == [0.25, 0.25, self.schedule(2)]
        assert callable(groups[1]["lr"])

    def test_a_bad_rate_changes_nothing(self):
        optimizer = train(sw.optim.SGD(plain_parameters(), lr=lambda step: 1 - 2 * step), 1)
        before = outcome(optimizer)
        with pytest.raises(ValueError, match=r"lr of parameter group 0 at step 1 .* >= 0, got -1"):
            optimizer.step()
        assert_same_bits(outcome(optimizer), before)

    def test_does_not_silently_overrule_a_scheduler(self):
        optimizer = train(sw.optim.SGD(plain_parameters(), lr=self.schedule), 1)
        optimizer.param_groups[0]["lr"] = 0.1
        with pytest.raises(StepwellError, match=r"follows cosine_decay.*0\.1"):
            optimizer.step()


def test_hooks_run_once_under_a_subclass_and_a_profiler():
    class Counted(sw.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    calls = []
    for kind in (Counted, sw.optim.SGD):
        optimizer = kind(plain_parameters())
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        host = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=host, acc_events=True) as profile:
            train(optimizer, 1)
        assert f"Optimizer.step#{kind.__name__}.step" in {e.name for e in profile.events()}
    assert len(calls) == 2


def test_step_inside_torch_compile():
    optimizer = sw.optim.Adam(plain_parameters(), clip_norm=1)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    for step in range(3):
        give_gradients(optimizer, step)
        compiled()
    expected = train(sw.optim.Adam(plain_parameters(), clip_norm=1), 3)
    assert_same_bits(outcome(optimizer), outcome(expected))
