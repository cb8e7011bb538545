"""Sessions with 8-bit state, `master_bits` and `step_in_backward()`."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.errors import CheckpointError, RecoverableError, StepwellError
from stepwell.optim import _in_backward
from tests.helpers import assert_same_bits
from tests.optim.cases import everything
from tests.optim.lean import BOTH, numbers

STORED = Path(__file__).parent / "lean-run-version-2"


@pytest.fixture(autouse=True)
def _every_gradient_at_once():
    with mock.patch.object(_in_backward, "_BUCKET_ON_CPU", 1):
        yield


def made(folder=None, *, in_backward=True, options=BOTH, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 64), nn.Tanh(), nn.Linear(64, 1)).bfloat16()
    optimizer = sw.optim.AdamW(model.parameters(), lambda step: 0.01 / (1 + step), **options)
    optimizer.step_in_backward(in_backward)
    data = list(torch.randn(6, 4, 70).bfloat16())
    settings = dict(data=data, max_steps=6, progress=False, summaries=False) | settings
    return model, optimizer, sw.Session(folder, model=model, optimizer=optimizer, **settings)


@contextlib.contextmanager
def failing_half_way(model, error):
    def fail(_):
        raise error

    with model[0].weight.register_hook(fail):
        yield


def trained(*args, weight=None, **settings):
    model, optimizer, session = made(*args, **settings)
    with session:
        for batch in session:
            session.minimize(model(batch).square().mean(), weight=weight)
    return everything(optimizer)


def test_a_session_has_the_bits_of_ordinary_steps_and_resumes_with_them(tmp_path):
    expected = trained(in_backward=False)
    trained(tmp_path, max_steps=3, summaries=True)
    assert_same_bits(trained(tmp_path), expected)
    assert_same_bits(trained(weight=torch.tensor(3)), expected)


class Clipper(sw.Hook):
    def before_update(self, session):
        raise AssertionError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(accumulate=2), "accumulate=2. Use a larger batch"),
        (dict(precision="float16"), "loss scaling"),
        (dict(hooks=[Clipper()]), "before_update.*update_clip_norm"),
    ],
)
def test_what_needs_all_gradients_is_refused_before_any_update(settings, message):
    with pytest.raises(StepwellError, match=message):
        trained(**settings)
    _, optimizer, session = made(in_backward=False, **settings)
    with session:
        optimizer.step_in_backward()
        with pytest.raises(StepwellError, match=message):
            session.run(session.minimize, torch.zeros((), requires_grad=True))


@pytest.mark.parametrize("how", ["loop", "run"])
def test_a_step_that_fails_half_way_is_never_saved(tmp_path, how):
    def step(batch):
        fails = (
            failing_half_way(model, KeyError()) if session.step == 3 else contextlib.nullcontext()
        )
        with fails:
            session.minimize(model(batch).square().mean())

    model, _, session = made(tmp_path, save_steps=2)
    data = list(torch.randn(6, 4, 70).bfloat16())
    with session, contextlib.suppress(KeyError):  # so that the session would save as it ends
        for batch in session if how == "loop" else data:
            step(batch) if how == "loop" else session.run(step, batch)
    assert str(sw.latest_checkpoint(tmp_path)).endswith("step-00000002")
    if how == "loop":
        assert_same_bits(trained(tmp_path), trained())


def test_a_recoverable_error_in_backward_goes_back_to_the_checkpoint(tmp_path):
    results = []
    for failures in ([], [RecoverableError("lost")]):
        model, optimizer, session = made(tmp_path / str(len(failures)), data=None, save_steps=1)

        def step(model=model, session=session, failures=failures):
            with contextlib.ExitStack() as stack:
                if session.step == 3 and failures:
                    stack.enter_context(failing_half_way(model, failures.pop()))
                session.minimize(model(torch.randn(4, 70).bfloat16()).square().mean())

        with session:
            while not session.should_stop():
                session.run(step)
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_a_run_goes_on_with_the_options_switched_on_or_off(tmp_path):
    trained(tmp_path, options={}, max_steps=2)
    trained(tmp_path, max_steps=4)
    with pytest.warns(UserWarning, match="low bits of the weights are not loaded"):
        weights, slots = trained(tmp_path, options={})[0]
    assert slots[0]["step"] == 6
    torch.testing.assert_close(weights, trained()[0][0], rtol=0, atol=0.02)


def opened_as(folder, dtype, steps, **options):
    """The full weights after some steps of a model with tied weights and with buffers."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)).to(dtype)
    model[2].weight = model[0].weight
    optimizer = sw.optim.AdamW(model.parameters(), **options)
    quiet = dict(progress=False, summaries=False)
    with sw.Session(folder, model=model, optimizer=optimizer, max_steps=steps, **quiet) as session:
        while not session.should_stop():
            session.run(session.minimize, model(torch.randn(4, 64, dtype=dtype)).exp().mean())
    return [optimizer.master_weight(param) for param in model.parameters()]


@pytest.mark.parametrize("bits", [24, 32])
def test_a_run_changes_between_float32_and_master_bits_and_keeps_the_low_bits(tmp_path, bits):
    full = opened_as(tmp_path, torch.float32, 2)
    with pytest.raises(CheckpointError, match="bfloat16 cannot hold"):
        opened_as(tmp_path, torch.bfloat16, 2)
    lean = dict(state_dtype=torch.int8, master_bits=bits)
    with pytest.warns(UserWarning, match=r"running_mean.*running_var in float32.*rounded"):
        split = opened_as(tmp_path, torch.bfloat16, 2, **lean)
    torch.testing.assert_close(split, full, rtol=2**-16 if bits == 24 else 0, atol=0)
    with pytest.warns(UserWarning, match="rounded"):
        later = opened_as(tmp_path, torch.bfloat16, 4, **lean)
    assert_same_bits(opened_as(tmp_path, torch.float32, 4), later)


def test_tensorflows_format_keeps_the_codes(tmp_path):
    def hooks():
        return [sw.hooks.Checkpointer(format="tensorflow")]

    trained(tmp_path, max_steps=3, hooks=hooks())
    assert_same_bits(trained(tmp_path, hooks=hooks()), trained())


@pytest.mark.filterwarnings("ignore:The .* was .* when")
def test_the_stored_run_opens_with_the_numbers_that_it_had(tmp_path):
    """Beside it are the master weights and the decoded slots, as they were when it was saved."""
    model, optimizer, session = made(shutil.copytree(STORED / "run", tmp_path / "run"))
    with session:
        assert session.step == 3
        masters = [optimizer.master_weight(param) for param in model.parameters()]
        assert_same_bits([masters, numbers(optimizer)], torch.load(STORED / "numbers.pt"))
