import sys
import time

import pytest
import torch

import stepwell as sw
from tests.helpers import assert_same_bits
from tests.session import runs
from tests.session.toys import line_session, train


class Fired(sw.hooks.PeriodicHook):
    def __init__(self, **every):
        super().__init__(**every)
        self.steps = []

    def fire(self, session):
        self.steps.append(session.step)


class Clock(sw.Hook):
    """Each step takes one second."""

    def __init__(self, monkeypatch):
        self.now = 0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def before_step(self, session):
        self.now += 1


@pytest.mark.parametrize(
    ("every", "steps"),
    [
        (dict(every_steps=4), [4, 8, 10]),
        (dict(every_steps=5), [5, 10]),
        (dict(every_epochs=1), [3, 6, 9, 10]),
        (dict(every_epochs=2, every_steps=4), [4, 6, 8, 10]),
        (dict(every_seconds=3.5), [4, 8, 10]),
    ],
)
def test_periods(every, steps, monkeypatch):
    hook = Fired(**every)
    train(data=[1, 1, 1], max_steps=10, hooks=[Clock(monkeypatch), hook])
    assert hook.steps == steps


def test_a_period_is_required():
    with pytest.raises(TypeError, match="Logging needs every_steps"):
        sw.hooks.Logging()


def test_logging():
    lines = []
    train(data=[2], max_steps=3, hooks=[sw.hooks.Logging(every_steps=2, write=lines.append)])
    assert lines == ["step 2: loss -4", "step 3: loss -8"]


@pytest.mark.parametrize(("terminal", "expected"), [(True, "6/6"), (False, "step 6: score 0.5\n")])
def test_progress_goes_to_standard_error(terminal, expected, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with sw.Session(data="abc", epochs=2) as session:
        for _ in session:
            session.log(score=0.5)
    out, err = capsys.readouterr()
    assert out == ""
    assert expected in err
    assert "score 0.5" in err


def test_a_restart_does_not_shift_the_periods(tmp_path):
    train(tmp_path, data=[1, 1, 1], max_steps=3)
    hook = Fired(every_steps=5, every_epochs=2)
    train(tmp_path, data=[1, 1, 1], max_steps=11, hooks=[hook])
    assert hook.steps == [5, 6, 10, 11]


def test_a_time_budget_is_not_overrun(monkeypatch):
    _, session = train(data=[1], hooks=[Clock(monkeypatch), sw.hooks.StopAfter(minutes=0.125)])
    assert (session.step, session.stop_reason) == (7, "used up its 7.5 s")


def test_a_stop_file(tmp_path):
    def stopped_at(**options):
        touch = sw.hooks.Logging(every_steps=3, write=lambda _: (tmp_path / "STOP").touch())
        return train(tmp_path, data=[1], hooks=[touch, sw.hooks.StopOnFile()], **options)[1].step

    assert [stopped_at(), stopped_at()] == [3, 3]
    (tmp_path / "STOP").unlink()
    assert stopped_at() == 6


def scores(values, **options):
    return sw.hooks.Evaluation(lambda s: {"score": values[s.step - 1]}, every_steps=1, **options)


@pytest.mark.parametrize(
    ("options", "step"),
    [({}, 7), (dict(min_delta=0.5), 5), (dict(best_is="max"), 4)],
)
def test_early_stopping_keeps_its_count_over_restarts(options, step, tmp_path):
    for limit in (2, 4, 6, 9, 9):
        stop = sw.hooks.EarlyStopping("eval/score", patience=3, **options)
        hooks = [scores([5, 3, 4, 2.9, float("nan"), 3, 3, 0, 0]), stop]
        _, session = train(tmp_path, data=[1], max_steps=limit, hooks=hooks)
    assert session.step == step


@pytest.mark.parametrize(
    "hook", [sw.hooks.EarlyStopping("los", patience=1), sw.hooks.Checkpointer(keep_best="los")]
)
def test_a_misspelt_metric_is_reported(hook, tmp_path):
    with pytest.warns(UserWarning, match=r"'los', which was never logged. The metrics are: loss"):
        train(tmp_path, data=[1], max_steps=1, hooks=[hook])


def test_the_best_step_is_saved_and_kept_over_restarts(tmp_path):
    for limit in (4, 8):
        saver = sw.hooks.Checkpointer(every_steps=2, keep=1, keep_best="score", best_is="max")
        hooks = [saver, scores([1, 2, 9, 3, 4, 5, 6, 7], prefix="")]
        train(tmp_path, data=[1], max_steps=limit, hooks=hooks)
    assert sorted(sw.load_checkpoint(p).step for p in tmp_path.iterdir() if p.is_dir()) == [3, 8]
    assert sw.load_variable(sw.best_checkpoint(tmp_path), "weight") == -3


@pytest.mark.parametrize("format", ["stepwell", "tensorflow"])
def test_the_best_few_are_saved_and_kept_over_restarts(format, tmp_path):
    saved = []
    for limit in (5, 9):
        saver = sw.hooks.Checkpointer(
            keep=1,
            keep_best="score",
            best_count=3,
            format=format,
            after_save=lambda step, _: saved.append(step),
        )
        hooks = [saver, scores([1, 5, 4, 6, 7, 3, 4, 9, 9], prefix="")]
        train(tmp_path, data=[1], max_steps=limit, hooks=hooks)
    assert saved == [1, 2, 3, 5, 6, 9]
    kept = [path for path in tmp_path.iterdir() if path.is_dir() or path.suffix == ".index"]
    assert sorted(sw.load_checkpoint(path).step for path in kept) == [1, 3, 6, 9]
    with pytest.raises(ValueError, match="best_count=2 needs keep_best"):
        sw.hooks.Checkpointer(best_count=2)


@pytest.mark.parametrize("background", [False, True])
def test_listeners_hear_of_every_save_and_change_no_bits(background, tmp_path):
    calls = []
    saver = sw.hooks.Checkpointer(
        every_steps=8,
        keep=1,
        background=background,
        before_save=lambda session: calls.append(session.step) or torch.rand(1),
        after_save=lambda step, path: calls.append((step, sw.load_checkpoint(path).step)),
    )
    assert_same_bits(runs.gan(tmp_path, hooks=[saver]), runs.gan(None))
    assert calls == [8, (8, 8), 16, (16, 16), 20, (20, 20)]


def test_evaluation_does_not_disturb_training():
    def evaluate(session):
        model = session.models["model"]
        assert not model.training
        assert not torch.is_grad_enabled()
        return {"size": sum(model(x).abs().sum() for x, _ in runs.loader())}

    hook = sw.hooks.Evaluation(evaluate, every_steps=3, averaged=True)
    with pytest.warns(UserWarning, match="average_buffers"):
        evaluated = runs.classifier(None, hooks=[hook])
    assert_same_bits(evaluated, runs.classifier(None))


@pytest.mark.parametrize(("averaged", "weight"), [(False, -8), (True, -4)])
def test_evaluation_on_the_averaged_weights(averaged, weight):
    def make(params, lr):
        return sw.optim.SGD(params, lr, ema_decay=0.5)

    hook = sw.hooks.Evaluation(lambda _: {"w": model.weight}, every_steps=1, averaged=averaged)
    model, session = line_session(make=make, hooks=[hook])
    model.frozen = torch.nn.Dropout().eval()
    with session:
        session.run(lambda: session.minimize(model(8)))
    assert (session.metrics["eval/w"], model.training, model.frozen.training) == (
        weight,
        True,
        False,
    )


def test_feed_and_final():
    final = sw.hooks.Final(lambda session: session.step)
    feed = sw.hooks.Feed(lambda session: {"scale": 10**session.step})
    model, session = line_session(max_steps=3, hooks=[feed, final])
    with session:
        while not session.should_stop():
            session.run(lambda x, scale: session.minimize(model(x * scale)), 2)
    assert (model.weight, final.result) == (-222, 3)


def test_waiting_for_another_run(tmp_path, monkeypatch):
    limits = iter([2, 4, 6])
    monkeypatch.setattr(time, "sleep", lambda _: train(tmp_path, data=[1], max_steps=next(limits)))
    seen = []
    hooks = [sw.hooks.WaitForStep(3, tmp_path)]
    with sw.Session(hooks=hooks, init=lambda: seen.append(sw.load_checkpoint(tmp_path).step)):
        assert seen == [4]
    with pytest.raises(TimeoutError, match=r"Waited 0 s for step 5, but .* is at step 4"):
        train(hooks=[sw.hooks.WaitForStep(5, tmp_path, timeout=0)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.hooks.StopAfter(), "needs seconds, minutes or hours"),
        (lambda: sw.hooks.EarlyStopping("a", patience=1, best_is="high"), "'min', 'max'"),
        (lambda: train(data=[1], hooks=[scores([], averaged=True)]), "needs an optimizer made"),
        (lambda: train(data=[1], hooks=[sw.hooks.Evaluation(id, every_steps=1)]), "return a dict"),
        (lambda: train(data=[1], hooks=[sw.hooks.Feed(lambda _: {"a": 1})] * 2), "Two hooks feed"),
        (lambda: sw.Session(hooks=[sw.hooks.Checkpointer()]), "made with a folder"),
        (lambda: sw.Session("a", keep=1, hooks=[sw.hooks.Checkpointer()]), "in one place"),
        (lambda: sw.Session("a", save_steps=0), "save_steps must be a whole number >= 1"),
        (lambda: sw.Session(on_nonfinite="rollback"), "needs a folder"),
        (lambda: sw.Session(state={"best": 0.5}), r"state\['best'\] must be"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
