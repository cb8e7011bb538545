"""A finished run stays so, a paused one goes on, and neither loses what it has done."""

import os
import random
import re
import signal
import subprocess
import sys

import pytest

import stepwell as sw
from stepwell.session.hooks import progress
from tests.session import processes
from tests.session.toys import Unsized, line_session, train


class At(sw.Hook):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def after_step(self, session):
        if session.step == self.step:
            self.act(session)


def outcome(*args, **options):
    _, session = train(*args, **{"data": [1], **options})
    return session.step, session.finished, session.stop_reason


def test_a_finished_run_stays_so_until_it_is_reopened(tmp_path):
    assert outcome(tmp_path, hooks=[At(3, lambda s: s.finish("enough"))]) == (3, True, "enough")
    assert outcome(tmp_path, max_steps=9) == (3, True, "enough")
    for limit, expected in [(2, (3, True, "reached step 2")), (5, (5, True, "reached step 5"))]:
        model, session = line_session(tmp_path, data=[1], max_steps=limit)
        with session:
            session.reopen()
            for batch in session:
                session.minimize(model(batch))
        assert (session.step, session.finished, session.stop_reason) == expected
    assert outcome(tmp_path, max_steps=6)[0] == 6


def test_finishing_after_the_last_save_is_saved_too(tmp_path):
    assert outcome(tmp_path, max_steps=2, hooks=[sw.hooks.Final(lambda s: s.finish())])[1]
    assert outcome(tmp_path, max_steps=9)[:2] == (2, True)


def test_a_rollback_undoes_finish(tmp_path):
    model, session = line_session(
        tmp_path, data=[1, float("nan"), 1], max_steps=2, on_nonfinite="rollback"
    )
    with session:
        for batch in session:
            if batch != 1:
                session.finish("on a step that is undone")
            session.minimize(model(batch))
    assert (session.step, session.stop_reason) == (2, "reached step 2")


def test_limits_finish_a_run_and_requests_pause_it(tmp_path):
    (tmp_path / "STOP").touch()
    stalled = sw.hooks.EarlyStopping("loss", patience=1, best_is="max")
    finished = [dict(max_steps=2), dict(epochs=2), dict(hooks=[stalled])]
    finished.append(dict(epochs=1, data=Unsized([1])))
    finished.append(dict(epochs=2, hooks=[At(2, sw.Session.request_stop)]))
    paused = [At(2, sw.Session.request_stop), sw.hooks.StopAfter(seconds=1e-9)]
    paused.append(sw.hooks.StopOnFile(tmp_path / "STOP"))
    assert all(outcome(**options)[1] for options in finished)
    assert not any(outcome(hooks=[hook], max_steps=9)[1] for hook in paused)


def evaluation(values, **options):
    return sw.hooks.Evaluation(lambda s: {"loss": values[s.step]}, **{"every_steps": 2} | options)


def test_the_evaluation_at_the_start_is_made_once_and_counts(tmp_path):
    def run(steps):
        hooks = [
            sw.hooks.EarlyStopping("eval/loss", patience=2),
            sw.hooks.Checkpointer(keep_best="eval/loss", keep=1),
        ]
        hooks.append(evaluation(values, at_start=True))
        return outcome(tmp_path, hooks=hooks, max_steps=steps)[0]

    values = {0: 1, 2: 3, 4: 2, 5: 9}
    assert run(2) == 2
    del values[0]
    assert run(9) == 5  # listed before the evaluation, it sees each value a step later
    assert sw.load_checkpoint(sw.best_checkpoint(tmp_path)).step == 0


def test_a_value_at_a_pause_is_the_best_only_until_the_run_goes_on(tmp_path):
    def run(*hooks):
        keeper = sw.hooks.Checkpointer(keep_best="eval/loss", keep=1)
        outcome(tmp_path, hooks=[*hooks, evaluation({2: 2, 3: 0, 4: 3}), keeper], max_steps=4)
        return sw.load_checkpoint(sw.best_checkpoint(tmp_path)).step

    assert [run(At(3, sw.Session.request_stop)), run()] == [3, 2]


def test_a_hook_that_fires_only_at_a_pause_leaves_the_generators_alone(tmp_path):
    class Samples(sw.hooks.PeriodicHook):
        def fire(self, session):
            session.log(sample=own.random() + random.random())

    def run(folder, *hooks):
        own.seed(0), random.seed(0)
        hooks = [*hooks, Samples(every_steps=2)]
        return dict(
            train(folder, data=[1], max_steps=4, hooks=hooks, state={"own": own})[1].metrics
        )

    own = random.Random()
    run(tmp_path, At(3, sw.Session.request_stop))
    assert run(tmp_path) == run(None)


@pytest.mark.parametrize("data", [[1] * 3, Unsized([1] * 3)], ids=["sized", "unsized"])
def test_the_last_evaluation_outlives_a_signal_in_the_last_step(tmp_path, data):
    def run(*hooks):
        keeper = sw.hooks.Checkpointer(every_steps=3, keep_best="eval/loss")
        return train(tmp_path, data=data, epochs=1, hooks=[*hooks, evaluation(values), keeper])[1]

    values = {2: 2, 3: 1}
    with pytest.raises(SystemExit):
        run(At(3, lambda _: signal.raise_signal(signal.SIGTERM)))
    assert run().metrics["eval/loss"] == 1
    values.clear()  # and it is not made once more
    assert run().metrics["eval/loss"] == 1
    assert sw.load_checkpoint(sw.best_checkpoint(tmp_path)).step == 3


@pytest.mark.parametrize("moment", ["before_step", "after_step", "end"])
def test_the_finished_steps_are_saved_before_a_hooks_error(tmp_path, moment):
    def hook(fails):
        def act(self, session):
            if session.step == 3:
                calls.append(random.random())
                if fails:
                    raise MemoryError

        return type("Own", (sw.Hook,), {moment: act})()

    def run(folder, fails):
        random.seed(0)
        model, session = line_session(folder, data=range(9), hooks=[hook(fails)])
        with session:
            while session.step < 3 + (moment != "end"):
                for batch in session:
                    session.minimize(model(batch))
                    break
        return model.weight.item()

    calls = []
    with pytest.raises(MemoryError) as caught:
        run(tmp_path, fails=True)
    assert caught.value.__notes__ == ["Step 3 was saved, and the run resumes from it."]
    assert sw.load_checkpoint(tmp_path).step == 3
    assert run(tmp_path, fails=False) == run(None, fails=False)
    assert len(calls) == 3  # the call that failed is made again
    assert moment != "before_step" or len(set(calls)) == 1


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_failed_hooks_half_done_work_is_not_saved(tmp_path, swaps, periodic):
    def run(folder, fails):
        def sample(self, session):
            if session.step == 3:
                trained, _ = model.weight.detach().clone(), random.random()
                model.weight.data.add_(100 * swaps)
                model.eval()
                if fails:
                    raise MemoryError
                model.train().weight.data.copy_(trained)

        if periodic:
            hook = type("Own", (sw.hooks.PeriodicHook,), {"fire": sample})(every_steps=3)
        else:
            hook = type("Own", (sw.Hook,), {"after_step": sample})()
        random.seed(0)
        model, session = line_session(folder, data=[1], max_steps=5, save_steps=2, hooks=[hook])
        with session:
            for _ in session:
                session.minimize(model(random.random() + model.training))
        return model.weight.item()

    with pytest.raises(MemoryError, match="Step 3 was not saved" if swaps else "Step 3 was saved"):
        run(tmp_path, fails=True)
    assert run(tmp_path, fails=False) == run(None, fails=False)


def test_a_writer_of_log_lines_that_fails_costs_one_warning():
    def write(_):
        raise OSError("No space left on device")

    with pytest.warns(RuntimeWarning, match="No space") as told:
        assert outcome(hooks=[sw.hooks.Logging(every_steps=1, write=write)], max_steps=3)[0] == 3
    assert len(told) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_log_changes_neither_the_run_nor_its_status():
    program = "from stepwell._logging import log_line; log_line('a'); log_line('b'); print('done')"
    with open("/dev/full", "w") as full:
        ran = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=full)
    assert (ran.returncode, ran.stdout) == (0, b"done\n")


def fork_during_a_save(folder):
    model, session = line_session(folder, data=[1], max_steps=2, save_steps=1)
    parent = os.getpid()
    try:
        with session:
            for batch in session:
                if session.step == 1 and not (child := os.fork()):
                    sys.exit(7)
                session.minimize(model(batch))
    except SystemExit as stop:
        assert os.getpid() != parent
        os._exit(stop.code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), sw.load_checkpoint(folder).step


def test_a_forked_child_leaves_the_run_to_its_parent(tmp_path):
    assert processes.finished(fork_during_a_save, tmp_path / "run", result=tmp_path / "result") == (
        7,
        2,
    )


def test_progress_lines_give_the_total_the_rate_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with sw.Session(data=[0], max_steps=2) as session:
        for _ in session:
            session.log({"a\nb": 1})
    rate = r"[\d,.]+ (steps/s|s/step)"
    expected = rf"\[1/2, {rate}, \d\d:\d\d left\] step 1: 'a\\nb' 1\n\[2/2, {rate}\] step 2: .*\n"
    assert re.fullmatch(expected, capsys.readouterr().err)
