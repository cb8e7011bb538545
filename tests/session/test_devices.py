"""On an accelerator a session reads nothing between log steps, and ends as it does on the CPU."""

import contextlib
import math
import signal
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import stepwell as sw
from stepwell.checkpoint import _pinning, _staging
from stepwell.errors import NonFiniteError
from stepwell.session import _loop
from stepwell.session._buffers import Buffers
from stepwell.session._nan_weights import NanCheck
from stepwell.session.hooks import progress
from stepwell.session.hooks.summaries import Summaries
from tests.device import standing_in
from tests.helpers import assert_same_bits
from tests.session.test_summaries import Kept
from tests.session.toys import line_session

NAN = math.nan
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__format__"}


class Reads(TorchFunctionMode):
    """Notes the step of each read. An optimizer's own are not the session's."""

    def __init__(self, step=lambda: 0):
        super().__init__()
        self.steps, self.step = [], step

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS:
            frame = sys._getframe()
            while frame is not None and frame.f_code.co_name != "_step":
                frame = frame.f_back
            if frame is None:
                self.steps.append(self.step())
        return function(*args, **(kwargs or {}))


def reads_of(session):
    return Reads(lambda: session.step + bool(session._current.micro_batches))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def batch_of(value):
    return torch.tensor([[1.0, value], [2, 0], [value, 3]])


def steps_of(session, model):
    for batch in session:
        session.log(size=batch.double().sum() / 3)
        output = model(batch)
        session.minimize({"mean": model[0].weight.mean(), "fit": output.square().mean()})
        if session.step % 3 == 0:
            session.log(sometimes=model[0].bias[0], number=session.step)
        yield


@pytest.mark.parametrize("policy", ["stop", "skip", "rollback", "ignore"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_nothing_is_read_between_log_steps(policy, accumulate, tmp_path, monkeypatch):
    monkeypatch.setattr(_loop, "_FLUSH_STEPS", 8)
    monkeypatch.setattr(progress, "_READ_SECONDS", 1e9)
    model, bar = network(), progress.ProgressBar(None)
    bar._read_at = math.inf
    monkeypatch.setattr(progress, "_DRAW_SECONDS", 0)
    optimizer = sw.optim.SGD(model.parameters(), 0.01, skip_nonfinite=True)
    hooks = [
        Summaries(every_steps=10),
        sw.hooks.Throughput(every_steps=10),
        sw.hooks.Evaluation(lambda _: {"score": torch.ones(())}, every_steps=10),
        sw.hooks.EarlyStopping("eval/score", patience=5),
        sw.hooks.StopAfter(hours=1),
        bar,
    ]
    options = dict(on_nonfinite=policy, accumulate=accumulate, hooks=hooks, progress=False)
    options |= dict(data=[batch_of(1), batch_of(2)], max_steps=20, model=model, optimizer=optimizer)
    with standing_in(), sw.Session(tmp_path, **options) as session, reads_of(session) as reads:
        list(steps_of(session, model))
    assert set(reads.steps) - {0} == {1, 8, 10, 16, 20}
    assert reads.steps.count(16) == 2 + (policy == "rollback")  # one for each dtype


@pytest.mark.cuda
@pytest.mark.parametrize("policy", ["stop", "skip", "rollback", "ignore"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_gpu_is_not_waited_for_between_log_steps(policy, precision, tmp_path):
    model = network().cuda()
    optimizer = sw.optim.AdamW(model.parameters(), clip_norm=1, skip_nonfinite=True, ema_decay=0.9)
    data = [batch_of(value).cuda() for value in (1, 2, NAN if policy == "skip" else 3)]
    options = dict(on_nonfinite=policy, precision=precision, max_steps=30, progress=False)
    with sw.Session(tmp_path, model=model, optimizer=optimizer, data=data, **options) as session:
        try:
            for batch in session:
                torch.cuda.set_sync_debug_mode("error" if 5 <= session.step < 25 else "default")
                with session.autocast():
                    loss = model(batch).float().square().mean()
                session.minimize(loss)
                session.log(twice=2 * loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert session.step == 30
    assert all(value.isfinite().all() for value in model.state_dict().values())


def story(folder, values, capsys, *, skips=False, inside=lambda session: None, **options):
    """All that a run leaves behind. A batch of 7 has a finite loss and a NaN gradient."""
    model, kept, evaluated, error = network(), Kept(), [], None
    optimizer = sw.optim.Adam(model.parameters(), 0.1, skip_nonfinite=skips)
    model[2].weight.register_hook(lambda g: g * NAN if session.batch[0, 1] == 7 else g)
    hooks = [
        Summaries(every_steps=8, writers=[kept]),
        sw.hooks.Evaluation(lambda s: evaluated.append(s.step) or {}, every_steps=6),
    ]
    options = dict(epochs=1, save_steps=12, keep=None, progress=False, hooks=hooks) | options
    data = options.pop("kind", list)(map(batch_of, values))
    session = sw.Session(folder, model=model, optimizer=optimizer, data=data, **options)
    try:
        with session:
            for _ in steps_of(session, model):
                inside(session)
    except (NonFiniteError, SystemExit) as caught:
        error = repr(caught)
    saved = [sw.load_checkpoint(path) for path in sorted(folder.iterdir()) if path.is_dir()]
    words = [error, capsys.readouterr().err, evaluated, [each.step for each in saved]]
    tensors = [{name: each[name] for name in model.state_dict()} for each in saved]
    if error is None:
        words += [session.step, dict(session.metrics), session.losses]
        words += [sorted(kept.values.items())] if options.get("on_nonfinite") != "rollback" else []
        tensors.append(dict(model.state_dict()))
    return repr(words), tensors


def values_with(**bad):
    return [bad.get(f"at{index}", 1 + index % 5) for index in range(1, 31)]


def every_third_step(act):
    return lambda session: session.step % 3 == 0 and act(session)


def signal_in_step_16(session):
    if session.step == 15:
        signal.raise_signal(signal.SIGTERM)


SOME = values_with(at3=NAN, at14=NAN, at15=math.inf, at24=NAN, at30=NAN)
MANY = values_with(at13=NAN, at14=NAN, at15=NAN)
STORIES = {
    "calm": (values_with(), {}),
    "calm, accumulated": (values_with(), dict(accumulate=4)),
    "ignore": (SOME, dict(on_nonfinite="ignore")),
    "stop": (values_with(at14=NAN), {}),
    "stop, at a save": (values_with(at12=NAN), {}),
    "stop, at the end": (values_with(at29=NAN), dict(accumulate=4)),
    "stop, before a signal": (values_with(at14=NAN), dict(inside=signal_in_step_16)),
    "stop, before an error": (
        values_with(at14=NAN),
        dict(inside=lambda session: session.step == 14 and 1 / 0),
    ),
    "skip": (SOME, dict(skips=True, retries=2)),
    "skip, accumulated": (SOME, dict(skips=True, accumulate=2)),
    "skip, watched": (SOME, dict(skips=True, accumulate=2, inside=lambda s: s.losses)),
    "skip, by the session": (SOME, dict(on_nonfinite="skip")),
    "skip, given up": (MANY, dict(skips=True, retries=2)),
    "rollback": (SOME, dict(on_nonfinite="rollback")),
    "rollback, accumulated": (SOME, dict(on_nonfinite="rollback", accumulate=4)),
    "rollback, to a limit": (SOME, dict(on_nonfinite="rollback", max_steps=15)),
    "rollback, watched": (
        SOME,
        dict(on_nonfinite="rollback", inside=every_third_step(lambda s: dict(s.metrics))),
    ),
    "rollback, of a gradient": (values_with(at14=7, at26=7), dict(on_nonfinite="rollback")),
    "rollback, given up": (MANY, dict(on_nonfinite="rollback", retries=2)),
    "rollback, of an iterator": (values_with(at14=NAN), dict(on_nonfinite="rollback", kind=iter)),
}


@pytest.mark.parametrize(("values", "options"), STORIES.values(), ids=STORIES)
@pytest.mark.filterwarnings("ignore:.*an iterator cannot go back")
def test_reading_late_changes_nothing(values, options, tmp_path, capsys):
    words, tensors = story(tmp_path / "at once", values, capsys, **options)
    with standing_in():
        late_words, late_tensors = story(tmp_path / "late", values, capsys, **options)
    assert late_words == words
    assert_same_bits(late_tensors, tensors)


@pytest.mark.parametrize("policy", ["stop", "rollback"])
def test_a_fault_that_shows_after_a_break_is_an_error(policy, tmp_path):
    def run():
        with session:
            for batch in session:
                session.minimize(model(batch))
                if session.step == 5:
                    break

    with standing_in():
        data = [1, 1, 1, 1, NAN, 1]
        model, session = line_session(tmp_path, data=data, save_steps=4, on_nonfinite=policy)
        with pytest.raises(NonFiniteError, match="The loss is nan in step 5"):
            run()
    assert sw.load_checkpoint(tmp_path).step == 4


def test_nothing_is_saved_after_a_late_error_was_caught(tmp_path):
    with standing_in():
        model, session = line_session(tmp_path, save_steps=2, max_steps=8)
        with session:
            for extra in [0, 0, math.inf, 0, 0, 0, 0, 0]:
                with contextlib.suppress(NonFiniteError):
                    session.run(lambda extra=extra: session.minimize(model(1) + extra))
    assert sw.load_checkpoint(tmp_path).step == 2


def test_nan_weights_are_found_in_one_read():
    model = network()
    with torch.no_grad():
        model[0].bias[:2] = torch.tensor([math.inf, -math.inf])
        model[2].weight[0, 1] = NAN
    with standing_in(), Reads() as reads:
        assert NanCheck({"model": model}).objection() == "parameter '2.weight'"
    assert len(reads.steps) == 1


@pytest.mark.parametrize("is_good", [False, True])
def test_buffers_of_every_kind_are_put_back_without_a_read(is_good):
    module = nn.Module()
    before = dict(turned=torch.ones(2, 3).t(), new=torch.ones(2), flags=torch.ones(2).bool())
    before |= dict(count=torch.tensor(1), spread=torch.ones(1).expand(3), empty=torch.ones(0))
    for name, value in before.items():
        module.register_buffer(name, value)
    before, buffers = {name: value.clone() for name, value in before.items()}, Buffers()
    buffers.track([module])
    buffers.keep()
    module.turned[0], module.new, module.flags[1] = NAN, torch.zeros(2), False
    module.count += 1
    after = {name: value.clone() for name, value in module.named_buffers()}
    with Reads() as reads:
        buffers.put_back_unless(torch.tensor(is_good))
    assert not reads.steps
    assert_same_bits(dict(module.named_buffers()), after if is_good else before)


def awkward_tensors(device):
    values = torch.randn(4, 6, dtype=torch.complex64).to(device)
    return [values, values.conj(), values.conj().imag, values.real.t().half(), values.real > 0]


def assert_stages(staging, tensors):
    buffer = staging.fill(1024 * len(tensors), [(1024 * i, t) for i, t in enumerate(tensors)])
    for index, tensor in enumerate(tensors):
        copy = torch.from_numpy(buffer[1024 * index :][: tensor.nbytes])
        assert_same_bits(copy.view(tensor.dtype).view(tensor.shape), tensor.cpu())
    return buffer


@pytest.mark.parametrize("refusal", [0, 2])
def test_staging_pins_once_and_waits_once(refusal, monkeypatch):
    cuda = mock.MagicMock()
    cuda.cudart().cudaHostRegister.return_value = refusal
    cuda.cudart().cudaHostUnregister.return_value = 0
    for name in ("cudart", "device", "current_stream"):
        monkeypatch.setattr(_pinning.torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(_staging, "_is_plain", lambda _: False)
    monkeypatch.setattr(_staging, "_is_on_gpu", lambda _: True)
    staging = _staging.Staging()
    for saves in (1, 2):
        buffer = assert_stages(staging, awkward_tensors("cpu"))
        assert cuda.current_stream().synchronize.call_count == saves
    cuda.cudart().cudaHostRegister.assert_called_once_with(buffer.ctypes.data, buffer.nbytes, 1)
    staging.release()
    undone = [] if refusal else [mock.call(buffer.ctypes.data)]
    assert cuda.cudart().cudaHostUnregister.call_args_list == undone


@pytest.mark.cuda
def test_staging_follows_the_current_stream():
    staging = _staging.Staging()
    with torch.cuda.stream(torch.cuda.Stream()):
        buffer = assert_stages(staging, awkward_tensors("cuda"))
        assert torch.from_numpy(buffer).is_pinned()
        late = torch.zeros(8, device="cuda")
        torch.cuda._sleep(100_000_000)
        assert_stages(staging, [late.add_(1)])
    staging.release()


def test_an_error_in_cleaning_up_keeps_the_first_in_its_chain():
    def run():
        with sw.Session(progress=False) as session:
            session.on_close(lambda: 1 / 0)
            session.on_close(lambda: [][0])
            raise KeyError("first")

    with pytest.raises(ZeroDivisionError) as caught:
        run()
    assert type(caught.value.__context__) is IndexError
    assert type(caught.value.__context__.__context__) is KeyError
