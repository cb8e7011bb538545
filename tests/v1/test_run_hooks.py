import json
import logging
import os
import re
import types
from unittest import mock

import pytest
import torch
from torch import nn

from stepwell import v1
from stepwell.errors import OutOfRangeError
from stepwell.v1._sessions.hooks import waiting
from tests.distributed import servers
from tests.graph import recorded_graphs as graphs
from tests.oracle import ANSWERS
from tests.oracle import run_hook_cases as oracle
from tests.session import processes

RECORDED = json.loads((ANSWERS / "run_hooks.json").read_text())


@pytest.fixture(autouse=True)
def _quick_saves_and_all_logs(monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    caplog.set_level(logging.INFO, "stepwell")


@pytest.fixture
def step():
    return v1.get_or_create_global_step()


def advance(amount=1):
    return v1.op(lambda: v1.get_global_step().add_(amount))


def build(saver_settings):
    v1.reset_default_graph()
    saver = v1.Saver({"w": torch.ones(())}, **saver_settings)
    return saver, v1.summary.scalar("loss", 0.5), v1.get_or_create_global_step(), advance


def train(*hooks, runs=3, fetches=None, scaffold=None):
    """Returns how many runs were made."""
    with v1.MonitoredSession(v1.ChiefSessionCreator(scaffold), hooks) as session:
        for done in range(runs):
            if session.should_stop():
                return done
            session.run(advance() if fetches is None else fetches)
    return runs


def summaries(folder):
    [path] = folder.glob("events.*")
    events = list(v1.summary_iterator(path))
    return [(e.step, value.tag, value.simple_value) for e in events for value in e.summary.value]


def lines(caplog, words):
    return [re.sub(r"\(\d+\.\d{3} sec\)", "(sec)", m) for m in caplog.messages if words in m]


@pytest.mark.parametrize("name", oracle.CASES)
def test_hooks_act_and_keep_checkpoints_at_tensorflows_steps(name, tmp_path):
    found = oracle.answers(v1, build, str(tmp_path), *oracle.CASES[name])
    assert found == RECORDED["cases"][name]


def test_bad_settings_get_tensorflows_errors():
    found = oracle.errors(v1)
    assert len(found) == len(oracle.BAD_CALLS)
    for (kind, message), (their_kind, theirs) in zip(found, RECORDED["errors"], strict=True):
        assert kind == their_kind
        assert message.startswith(theirs)


def test_the_timer_answers_as_tensorflows_does():
    assert oracle.timer_answers(v1) == RECORDED["timer"]


def test_the_timer_may_be_given_the_step_itself(step):
    timer = v1.SecondOrStepTimer(every_steps=2)
    timer.update_last_triggered_step(step)
    assert [timer.should_trigger_for_step(step.add_(1)) for _ in range(2)] == [False, True]
    assert timer.last_triggered_step() == 0


def test_a_hook_of_ones_own(step):
    seen, fed = [], v1.placeholder()
    double = v1.op(lambda: 2 * fed())

    class Own(v1.SessionRunHook):
        def before_run(self, run_context):
            assert isinstance(run_context, v1.SessionRunContext)
            assert run_context.original_args == v1.SessionRunArgs(double)
            return v1.SessionRunArgs({"twice": [double]}, feed_dict={fed: len(seen)})

        def after_run(self, run_context, run_values):
            assert isinstance(run_values, v1.SessionRunValues)
            seen.append((run_values.results, run_context.stop_requested))
            if len(seen) == 2:
                run_context.request_stop()
                assert run_context.stop_requested

    assert train(v1.SessionRunHook(), Own(), runs=9, fetches=double) == 2
    assert seen == [({"twice": [0]}, False), ({"twice": [2]}, False)]


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: v1.StopAtStepHook(1),
        lambda folder: v1.CheckpointSaverHook(folder, 1),
        lambda folder: v1.StepCounterHook(),
        lambda folder: v1.SummarySaverHook(1, summary_op=[]),
        lambda folder: v1.GlobalStepWaiterHook(1),
        lambda folder: v1.ProfilerHook(1, output_dir=folder),
    ],
)
def test_hooks_that_count_steps_need_the_global_step(make, tmp_path):
    hook = make(tmp_path)
    with pytest.raises(RuntimeError, match=f"should be created to use {type(hook).__name__}"):
        hook.begin()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: v1.StopAtStepHook(last_step="9"), "last_step"),
        (lambda: v1.SecondOrStepTimer(every_secs=-1), "period in seconds"),
        (lambda: v1.SecondOrStepTimer(every_steps=1.5), "period in steps"),
        (lambda: v1.NanTensorHook("loss"), "loss_tensor must be an op"),
        (lambda: v1.FeedFnHook({}), "feed_fn must be a function"),
        (lambda: v1.LoggingTensorHook(torch.ones(2), 1), "must be a dict or a list"),
        (lambda: v1.LoggingTensorHook(["loss:0"], 1).begin(), "no graph in which to look up"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_saver_is_the_hooks_or_its_scaffolds_or_the_sessions(step, tmp_path):
    savers = {name: v1.Saver({name: torch.ones(1)}) for name in ("own", "scaffold", "session")}
    options = dict(
        own=dict(saver=savers["own"]),
        scaffold=dict(scaffold=v1.Scaffold(saver=savers["scaffold"])),
        session={},
    )
    hooks = [
        v1.CheckpointSaverHook(tmp_path / name, 600, checkpoint_basename="net", **options[name])
        for name in savers
    ]
    train(*hooks, scaffold=v1.Scaffold(saver=savers["session"]))
    for name in savers:
        assert v1.latest_checkpoint(tmp_path / name) == str(tmp_path / name / "net-3")
        assert {key for key, _ in v1.list_variables(tmp_path / name)} == {name, "global_step"}


def test_an_imported_graph_is_written_beside_its_checkpoints(step, tmp_path):
    nodes = [
        graphs.node("w", "VariableV2", dtype="type: DT_FLOAT", shape="shape {}"),
        graphs.constant("one", 1.0),
        graphs.node("w/Assign", "Assign", "w", "one"),
    ]
    (tmp_path / "old.meta").write_text(f"graph_def {{ {''.join(nodes)} }}")
    saver, folder = v1.import_meta_graph(tmp_path / "old.meta"), tmp_path / "run"
    train(v1.CheckpointSaverHook(folder, 600, saver=saver))
    assert 'name: "w/Assign"' in (folder / "graph.pbtxt").read_text()
    assert (folder / "model.ckpt-3.meta").exists()
    events = v1.summary_iterator(next(folder.glob("events.*")))
    assert sum(b"w/Assign" in event.graph_def for event in events) == 1


def test_without_any_saver_the_session_does_not_start(step, tmp_path):
    with pytest.raises(RuntimeError, match=r"Saver\(model\)"):
        train(v1.CheckpointSaverHook(tmp_path, 600))


def test_every_listener_hears_of_a_save_that_stops_training(step, tmp_path):
    heard = []

    class Stopper(v1.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            heard.append(global_step_value)
            return True

    listeners = [Stopper(), v1.CheckpointSaverListener(), Stopper()]
    saver = v1.Saver({"w": torch.ones(1)})
    assert train(v1.CheckpointSaverHook(tmp_path, None, 2, saver, listeners=listeners), runs=9) == 2
    assert heard == [0, 0, 2, 2]  # as in TensorFlow, the first save cannot stop it


def test_the_loss_that_hooks_see_is_the_one_that_was_minimized(step, tmp_path, caplog):
    weight, calls = nn.Parameter(torch.tensor(4.0)), []
    loss = v1.op(lambda: calls.append(None) or weight**2, name="loss")
    optimizer = v1.GradientDescentOptimizer(0.25)
    train(
        v1.NanTensorHook(loss),
        v1.LoggingTensorHook([loss], every_n_iter=2),
        v1.SummarySaverHook(1, output_dir=tmp_path, summary_op=v1.summary.scalar("loss", loss)),
        fetches=v1.op(lambda: optimizer.minimize(loss(), step)),
    )
    assert len(calls) == 3
    assert summaries(tmp_path) == [(1, "loss", 16), (2, "loss", 4), (3, "loss", 1)]
    assert lines(caplog, "loss =") == ["loss = 16.0", "loss = 1.0 (sec)"]


def test_summaries_are_computed_only_when_due_and_a_given_writer_stays_open(step, tmp_path):
    calls = []
    ops = [v1.summary.scalar("a", lambda: calls.append(None) or 1), v1.summary.scalar("b", 2)]
    with v1.summary.FileWriter(tmp_path) as writer:
        train(v1.SummarySaverHook(3, summary_writer=writer, summary_op=ops), runs=5)
        writer.add_summary(v1.run(ops[1]), 9)
    assert len(calls) == 2
    assert summaries(tmp_path) == [(1, "a", 1), (1, "b", 2), (4, "a", 1), (4, "b", 2), (9, "b", 2)]


def test_hooks_share_one_event_file(step, tmp_path):
    summary = v1.summary.scalar("a", 1)
    hooks = [
        v1.StepCounterHook(1, output_dir=tmp_path),
        v1.SummarySaverHook(2, output_dir=f"{tmp_path}/.", summary_op=summary),
    ]
    train(*hooks, runs=2)
    assert [row[:2] for row in summaries(tmp_path)] == [(1, "a"), (2, "global_step/sec")]


def test_the_writer_of_a_crashed_run_is_not_in_the_way_and_closes_with_its_hook(step, tmp_path):
    crashed = v1.StepCounterHook(output_dir=tmp_path)
    crashed.begin()  # and no end
    next(tmp_path.iterdir()).unlink()
    train(v1.StepCounterHook(2, output_dir=tmp_path))
    assert [row[:2] for row in summaries(tmp_path)] == [(3, "global_step/sec")]
    events = crashed._summary_writer._events
    del crashed
    assert events._closed


def test_hooks_fetch_after_the_train_op_so_a_rate_is_given_as_an_op(step, caplog):
    weight = nn.Parameter(torch.tensor(0.0))
    plain = v1.exponential_decay(1.0, step, 1, 0.5)
    rate = v1.op(plain)
    optimizer = v1.GradientDescentOptimizer(rate)
    hook = v1.LoggingTensorHook(dict(op=rate, plain=plain, step=step, w=weight), every_n_iter=1)
    train(hook, runs=1, fetches=lambda: optimizer.minimize(weight * 1, step))
    assert lines(caplog, " = ") == ["op = 1.0, plain = 0.5, step = 1, w = -1.0"]


def test_a_subclass_gets_the_step_from_before_the_run(step):
    seen = []

    class Counter(v1.StepCounterHook):
        def after_run(self, run_context, run_values):
            seen.append(run_values.results)

    train(Counter(), fetches=advance(2))
    assert seen == [0, 2, 4]


def test_a_step_that_stands_still_is_pointed_out_five_times(step, caplog):
    train(v1.StepCounterHook(), runs=3)
    assert lines(caplog, "stayed") == []
    train(v1.StepCounterHook(), runs=9, fetches=advance(0))
    assert len(lines(caplog, "The global step stayed at 3")) == 5


def test_logged_lines(step, caplog):
    values = dict(b=torch.tensor([1e-7, 0.5]), a=lambda: torch.tensor(0.5).bfloat16())
    train(
        v1.LoggingTensorHook(values, every_n_iter=9),
        v1.LoggingTensorHook(["global_step"], at_end=True),
        v1.LoggingTensorHook(dict(x=lambda: 7), 9, formatter=lambda v: f"x = {v['x']}%"),
    )
    assert lines(caplog, " = ") == [
        "a = 0.5, b = [0.0000001 0.5      ]",
        "x = 7%",
        "global_step = 3",
    ]


def test_a_nan_loss_raises_and_is_not_saved(step, tmp_path):
    loss = v1.op(iter([1.0, float("inf"), torch.tensor([0.0, float("nan")])]))
    saving = v1.CheckpointSaverHook(tmp_path, save_steps=1, saver=v1.Saver({"w": torch.ones(1)}))
    with pytest.raises(v1.NanLossDuringTrainingError, match=r"^NaN loss during training\.$"):
        train(v1.NanTensorHook(loss), saving, runs=9)
    assert v1.latest_checkpoint(tmp_path) == str(tmp_path / "model.ckpt-2")


def test_a_nan_loss_may_only_stop(step, caplog):
    loss = v1.op(iter([1.0, float("nan")]))
    assert train(v1.NanTensorHook(loss, fail_on_nan_loss=False), runs=9) == 2
    assert len(lines(caplog, "Model diverged")) == 1


def test_feeding_and_final_ops(step):
    amount, amounts = v1.placeholder(), iter([1, 10, 100])
    final = v1.FinalOpsHook({"step": step, "fed": amount}, {amount: 5})
    assert final.final_ops_values is None
    feeder = v1.FeedFnHook(lambda: {amount: next(amounts)})
    train(feeder, final, v1.FinalOpsHook(None), fetches=lambda: step.add_(amount()))
    assert final.final_ops_values == {"step": 111, "fed": 5}


def test_final_ops_that_read_an_ended_input_are_pointed_out(caplog):
    with pytest.raises(OutOfRangeError):
        train(v1.FinalOpsHook(v1.op(iter([]))), runs=0)
    assert len(lines(caplog, "an input that has ended")) == 1


def test_the_waiter_holds_back_only_the_first_run(step, monkeypatch):
    seen = []
    monkeypatch.setattr("time.sleep", lambda seconds: step.add_(2))  # another worker's steps
    train(v1.GlobalStepWaiterHook(5), fetches=lambda: (seen.append(int(step)), step.zero_()))
    assert seen == [6, 0, 0]


def waiting_on_servers():
    cluster = servers.cluster_of(1, 2)
    v1.Server(cluster, "ps", 0)
    chief, worker = (v1.Server(cluster, "worker", task).target for task in range(2))
    step, chiefs_step = v1.get_or_create_global_step(), torch.tensor(0)
    theirs, ours = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer, setter = v1.GradientDescentOptimizer(1.0), v1.replica_device_setter(cluster=cluster)

    def chief_steps(seconds):
        optimizer.minimize(theirs * 1, chiefs_step)
        assert chiefs_step < 9, "The worker never saw the servers' step"

    clock = types.SimpleNamespace(monotonic=lambda: 0, sleep=chief_steps)
    with setter.connect(chief, {"w": theirs}, optimizer), mock.patch.object(waiting, "time", clock):
        _own = v1.GradientDescentOptimizer(1.0)  # which the session finds
        scaffold, hooks = v1.Scaffold(saver=v1.Saver({"w": ours})), [v1.GlobalStepWaiterHook(3)]
        with v1.MonitoredTrainingSession(worker, False, None, scaffold, hooks) as session:
            return [each.item() for each in session.run([step, ours])]


def test_the_waiter_asks_the_parameter_servers(tmp_path):
    assert processes.finished(waiting_on_servers, result=tmp_path / "result") == [3, -3.0]


def test_a_timeline_holds_the_ops_of_its_run(step, tmp_path):
    work = [advance(), lambda: torch.ones(2, 2) @ torch.ones(2, 2)]
    train(v1.ProfilerHook(2, output_dir=tmp_path / "new", show_memory=True), fetches=work)
    [path] = (tmp_path / "new").iterdir()
    names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
    assert (path.name, names.count("aten::mm")) == ("timeline-2.json", 1)
    assert "[memory]" in names


def test_an_error_in_a_traced_run_stops_the_profiler(step, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(v1.ProfilerHook(1, output_dir=tmp_path), fetches=lambda: 1 // (2 - int(advance()())))
    assert not torch._C._autograd._profiler_enabled()


def test_the_profiler_gives_way_to_another(step, tmp_path):
    with torch.profiler.profile(acc_events=True), pytest.warns(match="another profiler"):
        train(v1.ProfilerHook(1, output_dir=tmp_path), runs=2)
    assert list(tmp_path.iterdir()) == []
