"""What monitored sessions and supervisors add to TensorFlow's: resuming, signals, guards."""

import itertools
import os
import shutil
import signal
import threading
import time

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell import v1
from stepwell.data._waiting import poll
from stepwell.errors import CheckpointError, ClusterError, RecoverableError, StepwellError
from tests.helpers import assert_same_bits
from tests.v1.saving import Training, contents, dense, loss_of


def monitored(training, folder, last=None, hooks=(), **options):
    hooks = [*hooks, *([v1.StopAtStepHook(last_step=last)] if last else [])]
    scaffold = v1.Scaffold(saver=training.model)
    return v1.MonitoredTrainingSession("", True, folder, scaffold, hooks, **options)


def train(folder, last, case="adam", after=lambda step: None, **options):
    torch.manual_seed(0)
    training = Training(case)
    with monitored(training, folder, last, **options) as session:
        while not session.should_stop():
            session.run([lambda: training.run(1), lambda: after(int(training.step))])
    return training.state()


def supervise(folder, last, after=lambda step: None):
    torch.manual_seed(0)
    training = Training("adam")
    supervisor = v1.Supervisor(logdir=folder, saver=training.model)
    with supervisor.managed_session() as session:
        while not supervisor.should_stop() and training.step < last:
            session.run([lambda: training.run(1), lambda: after(int(training.step))])
    return training.state()


def saved_steps(folder):
    return sorted(int(path.stem.rpartition("-")[2]) for path in folder.glob("*.index"))


@pytest.mark.parametrize("case", ["adam", "lars", "adam_opt"])
def test_50_and_50_steps_equal_100(case, tmp_path):
    whole = train(tmp_path / "whole", 100, case)
    train(tmp_path / "halves", 50, case)
    steps = []
    assert_same_bits(train(tmp_path / "halves", 100, case, steps.append), whole)
    assert steps == list(range(51, 101))
    last = [contents(sw.latest_checkpoint(tmp_path / name)) for name in ("whole", "halves")]
    assert_same_bits(*last)


@pytest.mark.parametrize("error", [RecoverableError, ConnectionResetError])
def test_a_fault_after_the_update_costs_no_bit(error, tmp_path):
    faults = {2, 8}

    def fail(step):
        if step in faults:
            faults.remove(step)
            raise error

    state = train(tmp_path, 10, after=fail, save_checkpoint_steps=3)
    assert not faults
    assert_same_bits(state, train(None, 10))


def test_retries_end_unless_training_gets_past_the_fault(tmp_path, monkeypatch):
    monkeypatch.setattr("stepwell.session._retries._FIRST_PAUSE", 0)
    steps = []

    def fail(step):
        steps.append(step)
        if step == 3:
            raise RecoverableError

    with pytest.raises(RecoverableError, match="after 11 faults"):
        train(tmp_path, 5, after=fail)
    assert (steps, saved_steps(tmp_path)) == ([1, 2, 3] * 11, [0])

    training, steps = Training("adam"), []
    supervisor = v1.Supervisor(logdir=tmp_path, saver=training.model)
    with pytest.raises(RecoverableError, match="after 11 faults"):
        v1.basic_train_loop(supervisor, lambda _: fail(int(training.run(1).step)))
    assert steps == [1, 2, 3] * 11

    calls = itertools.cycle([3, 0])  # an evaluation, in which every other call fails
    with v1.MonitoredSession() as session:
        assert [session.run(lambda: fail(next(calls))) for _ in range(15)] == [None] * 15


@pytest.mark.parametrize("run", [train, supervise])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(run, number, tmp_path):
    before = signal.getsignal(number)
    with pytest.raises(SystemExit) as exit:
        run(tmp_path, 9, after=lambda step: step == 4 and signal.raise_signal(number))
    assert (exit.value.code, saved_steps(tmp_path)) == (128 + number, [0, 4])
    assert signal.getsignal(number) == before
    assert_same_bits(run(tmp_path, 9), train(None, 9))


@pytest.mark.parametrize("updated", [False, True])
def test_a_run_that_a_signal_breaks_is_saved_unless_half_made(updated, tmp_path):
    def fetch():
        signal.raise_signal(signal.SIGTERM)
        raise OSError("The loader's worker was killed")

    def run():
        training = Training("adam")
        with monitored(training, tmp_path) as session:
            session.run(lambda: training.run(2))
            session.run([lambda: training.run(int(updated)), fetch])

    with pytest.raises(OSError if updated else SystemExit):
        run()
    assert saved_steps(tmp_path) == ([0] if updated else [0, 2])


def test_a_folder_has_one_writer_and_any_readers(tmp_path):
    training = Training("adam")
    with monitored(training, tmp_path):
        with pytest.raises(CheckpointError, match="in use"):
            monitored(training, tmp_path)
        supervisor = v1.Supervisor(logdir=tmp_path, saver=training.model, summary_writer=None)
        with pytest.raises(CheckpointError, match="in use"), supervisor.managed_session():
            pass
        scaffold = v1.Scaffold(saver=(copy := dense()))
        v1.SingularMonitoredSession(scaffold=scaffold, checkpoint_dir=tmp_path).close()
        assert_same_bits(dict(copy.state_dict()), dict(training.model.state_dict()))
    with supervisor.managed_session(), pytest.raises(CheckpointError, match="in use"):
        monitored(training, tmp_path)


def test_damage_is_passed_over_and_never_means_a_fresh_start(tmp_path):
    def damage(step):
        data = tmp_path / f"model.ckpt-{step}.data-00000-of-00001"
        data.write_bytes(data.read_bytes()[::-1])

    train(tmp_path, 5, save_checkpoint_steps=3)
    damage(5)
    steps = []
    with pytest.warns(UserWarning, match="passed over"):
        state = train(tmp_path, 6, after=steps.append)
    assert steps == [4, 5, 6]
    assert_same_bits(state, train(None, 6))
    for step in 0, 3, 6:
        damage(step)
    with pytest.warns(UserWarning, match="passed"), pytest.raises(CheckpointError, match="Every"):
        train(tmp_path, 7)
    for path in tmp_path.glob("model.*"):
        path.unlink()
    with pytest.raises(CheckpointError, match="checkpoints are gone"):
        train(tmp_path, 7)


def test_a_copied_folder_goes_on_and_leaves_the_original(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    train(old, 5, save_checkpoint_steps=1)
    shutil.copytree(old, new)
    assert_same_bits(train(new, 8, save_checkpoint_steps=1), train(None, 8))
    assert (saved_steps(old), saved_steps(new)) == ([1, 2, 3, 4, 5], [4, 5, 6, 7, 8])
    (new / "checkpoint").unlink()
    steps = []
    train(new, 9, after=steps.append)
    assert steps == [9]


def test_other_folders_are_told_from_a_run(tmp_path):
    v1.Saver({"w": torch.ones(1)}).save(None, tmp_path / "a" / "pretrained", write_state=False)
    assert_same_bits(train(tmp_path / "a", 2), train(None, 2))
    with sw.Session(tmp_path / "b", model=dense(), progress=False) as session:
        session.save()
    with pytest.raises(CheckpointError, match=r"a run of stepwell\.Session"):
        train(tmp_path / "b", 2)


@pytest.mark.parametrize("kind", ["v1", "adam_opt", "torch"])
@pytest.mark.parametrize("supervised", [False, True])
def test_updating_an_unsaved_variable_is_an_error(kind, supervised, tmp_path):
    training, other = Training("adam"), {"other": nn.Parameter(torch.ones(2))}
    v1.AdamOptimizer().minimize(nn.Parameter(torch.ones(1)).sum())  # not the session's affair
    loss = other["other"].sum
    update = {
        "v1": lambda: training.optimizers[0].minimize(loss, var_list=other),
        "adam_opt": lambda o=v1.AdamOpt(other): o.optimize(loss),  # noqa: B008
        "torch": torch.optim.SGD(other.values()).step,
    }[kind]
    if supervised:
        opened = v1.Supervisor(logdir=tmp_path, saver=training.model).managed_session()
    else:
        opened = monitored(training, tmp_path, save_checkpoint_steps=1)
    with pytest.raises(CheckpointError, match="does not save: other"), opened as session:
        session.run([lambda: training.run(1), update])
    assert saved_steps(tmp_path) == [0]


def test_a_torch_optimizers_state_is_said_to_be_left_out(tmp_path):
    training = Training("adam")
    optimizer = torch.optim.Adam(training.model.parameters())
    loss_of(training.model).backward()
    with monitored(training, tmp_path) as session:
        with pytest.warns(UserWarning, match="leaves out the state of torch.optim.adam.Adam"):
            session.run(optimizer.step)
        session.run(optimizer.step)


@pytest.mark.parametrize("inside_run", [True, False])
def test_a_supervisor_saves_between_steps(inside_run, tmp_path):
    a, b = (nn.Parameter(torch.zeros(())) for _ in range(2))
    step, optimizer = v1.get_or_create_global_step(), v1.GradientDescentOptimizer(1.0)
    saver = v1.Saver({"a": a, "b": b}, max_to_keep=None)

    def update():
        optimizer.minimize(-a, step)
        time.sleep(0.005)
        optimizer.minimize(-b)

    supervisor = v1.Supervisor(logdir=tmp_path, saver=saver, save_model_secs=0.002)
    with supervisor.managed_session() as session:

        def enough():
            session.run(update) if inside_run else update()
            return supervisor.should_stop() or len(saved_steps(tmp_path)) >= 5

        assert poll(enough, 60)
    steps = saved_steps(tmp_path)
    assert len(steps) >= 5
    for each in steps:
        assert set(map(float, contents(f"{supervisor.save_path}-{each}").values())) == {each}


def test_other_threads_and_hooks_may_run_during_a_run():
    queue = v1.FIFOQueue(1, torch.int64)
    with v1.MonitoredSession() as session:
        feeder = threading.Thread(target=lambda: [session.run(queue.enqueue(n)) for n in range(3)])
        feeder.start()
        assert [session.run(lambda: session.run(queue.dequeue())) for _ in range(3)] == [0, 1, 2]
        feeder.join()
    with pytest.raises(StepwellError, match="closed"):
        session.run(None)


def test_a_saver_hook_takes_the_sessions_saver(tmp_path):
    training, hook = Training("adam"), v1.CheckpointSaverHook(tmp_path, save_steps=1)
    with v1.SingularMonitoredSession([hook], v1.Scaffold(saver=training.model)) as session:
        session.run(lambda: training.run(1))
    assert saved_steps(tmp_path) == [0, 1]


class Sloppy(v1.SessionRunHook):
    def before_run(self, run_context):
        return {"loss": None}


def run_once(hook):
    with v1.MonitoredSession(hooks=[hook]) as session:
        session.run(None)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: v1.MonitoredTrainingSession(checkpoint_dir="run"), ValueError, "saver=model"),
        (lambda: v1.SingularMonitoredSession(checkpoint_dir="run"), ValueError, "saver=model"),
        (lambda: v1.Supervisor(logdir="run"), ValueError, "saver=model"),
        (lambda: v1.Supervisor(save_model_secs=-1), ValueError, "save_model_secs"),
        (lambda: v1.MonitoredTrainingSession(scaffold=dense()), TypeError, "must be a Scaffold"),
        (lambda: v1.MonitoredTrainingSession("grpc://x:1"), ValueError, "Server in this process"),
        (lambda: v1.MonitoredTrainingSession(is_chief=False), ClusterError, "wait in vain"),
        (lambda: v1.Scaffold(dense()), TypeError, "saver=model"),
        (lambda: v1.Scaffold(saver=v1.Checkpoint()), TypeError, "must be a Saver"),
        (lambda: v1.MonitoredSession([Sloppy()]), TypeError, "must be a SessionCreator"),
        (lambda: v1.MonitoredSession(hooks=Sloppy()), TypeError, "must be a list"),
        (lambda: run_once(sw.Hook()), TypeError, r"for stepwell\.Session"),
        (lambda: run_once(Sloppy()), TypeError, "Sloppy.before_run must return"),
    ],
)
def test_bad_input_is_named(call, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        call()
    assert os.listdir() == []


@pytest.mark.parametrize("moment", ["after_create_session", "before_run", "after_run", "step_fn"])
def test_a_threads_recoverable_fault_is_not_hidden_by_the_cancelled_write_that_follows(moment):
    step, queue = v1.get_or_create_global_step(), v1.FIFOQueue(2, torch.float32)
    sessions = []

    def fail(now):
        if now == moment and len(sessions) == 1:
            sessions[0].request_stop(ConnectionError("a thread lost its link"))
            v1.run(queue.close(cancel_pending_enqueues=True))
            v1.run(queue.enqueue(1.0))

    class Feeder(v1.SessionRunHook):
        def after_create_session(self, session, coord):
            sessions.append(coord)
            fail("after_create_session")

        def before_run(self, context):
            fail("before_run")

        def after_run(self, context, values):
            fail("after_run")

    def step_fn(step_context):
        fail("step_fn")
        step_context.run_with_hooks(lambda: step.add_(1))

    with v1.MonitoredSession(hooks=[Feeder()]) as session:
        while step < 3:
            session.run_step_fn(step_fn)
    assert len(sessions) == 2
