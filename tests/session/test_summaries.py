import collections
import contextlib
import copy
import math
import shutil

import pytest
import torch

import stepwell as sw
from stepwell.errors import RecoverableError, StepwellError
from stepwell.session.hooks.summaries import Summaries
from stepwell.summary import Writer
from tests.helpers import assert_same_bits
from tests.session.toys import Line, Unsized, line_session, train
from tests.summary import reading


class Kept(Writer):
    def __init__(self):
        self.values = collections.defaultdict(list)
        self.flushes = 0

    def scalar(self, name, value, step):
        self.values[name].append((step, value))
        torch.rand(1)  # as a logger might

    def histogram(self, name, values, step):
        self.values[name].append((step, values.clone()))

    def flush(self):
        self.flushes += 1

    def steps(self, name):
        return [step for step, _ in self.values[name]]


def watched(**periods):
    kept = Kept()
    return kept, [Summaries(**periods, writers=[kept])]


def session_for(optimizer, hooks, model=None, steps=1, **options):
    return sw.Session(
        model=model, optimizer=optimizer, data=range(steps), epochs=1, hooks=hooks,
        progress=False, **options,
    )  # fmt: skip


def test_losses_are_sampled_and_averaged_over_every_step():
    kept, hooks = watched(every_steps=10)
    model, session = line_session(data=range(1, 26), epochs=1, hooks=hooks)
    with session:
        for step in session:
            session.minimize({"fit": model(0) + step, "penalty": model(0) + 1})
    steps = [1, 10, 20, 25]
    assert kept.values["fit"] == [(step, step) for step in steps]
    assert kept.values["loss"] == [(step, step + 1) for step in steps]
    for step, found in kept.values["fit_average"]:
        weights = {past: 0.9 ** (step - past) for past in range(1, step + 1)}
        mean = sum(past * weight for past, weight in weights.items()) / sum(weights.values())
        assert found == pytest.approx(mean, rel=1e-12)
    assert kept.steps("fit_average") == kept.steps("penalty_average") == steps
    assert kept.flushes


def test_the_average_outlives_a_loss_that_is_not_finite():
    kept, hooks = watched(every_steps=1)
    data = [math.inf, 2, math.nan, 2]
    model, session = line_session(data=data, epochs=1, hooks=hooks, on_nonfinite="ignore")
    with session:
        for loss in session:
            session.minimize(model(0) + loss)
    assert kept.values["loss_average"] == [(2, 2), (3, 2), (4, 2)]
    assert kept.values["loss"][0] == (1, math.inf)


class Evaluation(sw.Hook):
    def after_step(self, session):
        if session.step % 7 == 0:
            session.log(late=session.step)


def test_a_rare_value_is_written_at_its_step_and_a_constant_flow_is_sampled():
    kept, hooks = watched(every_steps=10)
    data = [step for step in range(1, 22) for _ in range(2)]
    model, session = line_session(data=data, epochs=1, accumulate=2, hooks=[*hooks, Evaluation()])
    with session:
        session.log(rare=0)
        for index, step in enumerate(session):
            session.minimize(model(1))
            session.log(flow=step + index % 2)
            if step in (3, 5, 6, 8, 13):
                session.log(rare=step)
            if step == 4:
                assert kept.steps("rare") == [0, 3]
        session.log(test=1)
    assert kept.values["flow"] == [(step, step + 0.5) for step in (1, 10, 20, 21)]
    assert kept.values["rare"] == [(step, step) for step in (0, 3, 5, 6, 8, 13)]
    assert kept.values["late"] == [(7, 7), (14, 14), (21, 21)]
    assert kept.values["test"] == [(21, 1)]


@pytest.mark.parametrize(
    ("periods", "options", "losses", "rates"),
    [
        (dict(every_seconds=0), {}, [1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6, 7]),
        (dict(every_seconds=1e6), {}, [1, 7], [1]),
        (dict(every_epochs=1), {}, [1, 3, 6, 7], [1, 3, 6]),
        (dict(every_epochs=2), {}, [1, 6, 7], [1, 6]),
        (dict(every_epochs=2), dict(accumulate=2), [1, 3, 6, 7], [1, 4, 7]),
        (dict(every_epochs=2), dict(data=Unsized([1, 1])), [1, 5, 7], [1, 5]),
    ],
)
def test_periods(periods, options, losses, rates):
    kept, hooks = watched(**periods)
    model, session = line_session(**{"data": [1] * 3, **options}, max_steps=7, hooks=hooks)
    with session:
        for batch in session:
            session.minimize(model(batch))
    assert (kept.steps("loss"), kept.steps("learning_rate")) == (losses, rates)


def test_rates_are_those_that_each_step_used_and_other_steps_have_no_hook():
    kept, hooks = watched(every_steps=3)
    a, b, c = (torch.nn.Parameter(torch.zeros(())) for _ in range(3))
    groups = [dict(params=[a], name="body"), dict(params=[b], lr=lambda step: 10.0 + step)]
    ours, torchs = sw.optim.SGD(groups, lr=0.5), torch.optim.SGD([c], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torchs, 0.5)
    with session_for(dict(ours=ours, torchs=torchs), hooks, steps=5) as session:
        for done in session:
            assert bool(ours._optimizer_step_pre_hooks) == (done + 1 in (1, 3))
            (a + b + c).backward()
            ours.step()
            if done + 1 != 3:
                torchs.step()
                scheduler.step()
    assert kept.values["learning_rate/ours/body"] == [(1, 0.5), (3, 0.5)]
    assert kept.values["learning_rate/ours/1"] == [(1, 10), (3, 12)]
    assert kept.values["learning_rate/torchs"] == [(1, 1), (4, 0.25)]
    assert kept.values["grad_norm/torchs"] == [(1, 1), (4, 4)]
    assert not ours._optimizer_step_post_hooks


@pytest.mark.parametrize("how", ["plain", "scaled", "closure", "closure=", "sparse"])
@pytest.mark.parametrize(
    ("make", "after"),
    [
        (lambda p: torch.optim.SGD(p, lr=1), None),
        (lambda p: torch.optim.SGD(p, lr=1, momentum=0.9, nesterov=True, foreach=True), None),
        (lambda p: sw.optim.SGD(p, lr=1), None),
        (lambda p: sw.optim.SGD(p, lr=1, skip_nonfinite=True), None),
        (lambda p: sw.optim.SGD(p, lr=1, clip_norm=9), [3, -4]),
        (lambda p: sw.optim.SGD(p, lr=1, clip_norm=2.5), [1.5, -2]),
        (lambda p: sw.optim.SGD(p, lr=1, clip_value=3.5), [3, -3.5]),
        (lambda p: sw.optim.SGD(p, lr=1, clip_norm=2.5, clip_value=1.75), [1.5, -1.75]),
    ],
)
def test_gradients_before_and_after_clipping(make, after, how):
    kept, hooks = watched(histograms_every_steps=5)
    model = torch.nn.Embedding(2, 1, sparse=how == "sparse", _weight=torch.zeros(2, 1))
    optimizer = make(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=how == "scaled")

    def backward():
        loss = model(torch.tensor([0, 1, 0])).flatten() @ torch.tensor([1.0, -4, 2])
        scaler.scale(loss).backward()

    with session_for(optimizer, hooks, model) as session:
        for _ in session:
            if how == "closure":
                optimizer.step(backward)
            elif how == "closure=":
                optimizer.step(closure=backward)
            else:
                backward()
                scaler.step(optimizer)
    assert kept.values["grad_norm"] == [(1, pytest.approx(5))]
    clipped = [(1, pytest.approx(math.hypot(*after)))] if after else []
    assert kept.values["grad_norm_clipped"] == clipped
    [(_, gradient)], [(_, weight)] = kept.values["gradients/weight"], kept.values["weights/weight"]
    assert gradient.flatten().tolist() == pytest.approx(after or [3, -4])
    assert_same_bits(weight, model.weight.data)
    if after:
        torch.testing.assert_close(weight, -gradient)


def test_a_fused_torch_optimizer_under_a_scaler_and_a_group_multiplier():
    kept, hooks = watched()
    a, b = Line(), Line()
    fused = torch.optim.Adam(a.parameters(), fused=True)
    ours = sw.optim.SGD([dict(params=b.parameters(), grad_multiplier=0.5)], lr=1)
    scaler = torch.amp.GradScaler("cpu")
    with session_for(dict(a=fused, b=ours), hooks) as session:
        for _ in session:
            scaler.scale(a(3) + b(3)).backward()
            scaler.step(fused)
            scaler.step(ours)
    assert (kept.values["grad_norm/a"], kept.values["grad_norm/b"]) == ([(1, 3)], [(1, 1.5)])


def test_what_the_user_logs_comes_before_a_tag_of_ours():
    kept, hooks = watched()
    model, session = line_session(data=[5], epochs=1, hooks=hooks)
    with session:
        for batch in session:
            session.log(grad_norm=77)
            session.minimize(model(batch))
    assert kept.values["grad_norm"] == [(1, 77)]


def test_histograms_go_by_name_and_training_keeps_its_bits():
    start = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout())
    kept, hooks = watched(every_steps=1, histograms_every_steps=2)
    results = []
    for chosen in (hooks, []):
        torch.manual_seed(0)
        model, loose = copy.deepcopy(start), torch.nn.Parameter(torch.ones(()))
        optimizer = sw.optim.Adam([*model.parameters(), loose], clip_norm=0.1, clip_value=0.01)
        with session_for(optimizer, chosen, dict(net=model, idle=Line()), steps=3) as session:
            for _ in session:
                session.minimize(model(torch.randn(4, 3)).sum() * loose)
        results.append([model.state_dict(), loose, torch.get_rng_state()])
    assert_same_bits(*results)
    names = ["net.0.weight", "net.0.bias", "optimizer.2"]
    assert {tag: kept.steps(tag) for tag in kept.values if "/" in tag} == {
        **{f"weights/{name}": [1, 2, 3] for name in [*names, "idle.weight"]},
        **{f"gradients/{name}": [1, 2] for name in names},
    }


def test_parameters_without_values_have_no_histogram():
    kept, hooks = watched(histograms_every_steps=1)
    models = dict(lazy=torch.nn.LazyLinear(1), meta=Line().to("meta"), real=Line())
    with sw.Session(model=models, hooks=hooks, progress=False) as session:
        session.run(lambda: None)
    assert list(kept.values) == ["weights/real.weight"]


def run(folder, *, copy_at=None, copy_to=None):
    hooks = [Summaries(every_steps=4), Evaluation()]
    data = [0.5, 1, 1.5]
    model, session = line_session(folder, data=data, max_steps=18, hooks=hooks)
    with session:
        if session.step == 0:
            session.log(rare=0)
        for batch in session:
            step = session.step + 1
            if step == copy_at:  # which holds what a kill at this moment would leave
                shutil.copytree(folder, copy_to)
            session.minimize(model(batch) if step % 3 else {"part": model(batch)})
            if step in (2, 3, 6, 7, 9, 14):
                session.log(rare=step)
            if step % 7 == 0:
                session.save()
            if step % 7 == 1:
                session._recovery.wait()


@pytest.mark.parametrize("kills", [[3], [9], [13, 13], [10, 17], [16]])
def test_a_killed_run_shows_what_an_undisturbed_one_does(tmp_path, kills):
    folder = tmp_path / "whole"
    run(folder)
    expected, folder = reading.scalars(folder), tmp_path / "start"
    for number, step in enumerate(kills):
        run(folder, copy_at=step, copy_to=(folder := tmp_path / f"killed {number}"))
    run(folder)
    run(folder)  # which has nothing left to do
    assert [step for step, _ in expected["rare"]] == [0, 2, 3, 6, 7, 9, 14]
    assert reading.scalars(folder) == expected
    assert reading.tensors_in(reading.for_plugins(folder)) == expected


def test_a_rollback_leaves_no_trace(tmp_path):
    model, session = line_session(
        tmp_path / "run", max_steps=8, save_steps=4, hooks=[Summaries(every_steps=1)]
    )
    failures = [RecoverableError()]

    def step():
        doomed = failures and session.step >= 4
        session.minimize(model(0) + (9 if doomed else 1))
        if session.step == 5 and doomed:
            session.log(undone=1)
        if session.step == 6 and doomed:
            raise failures.pop()

    with session:
        while not session.should_stop():
            session.run(step)
        session.log(last=1)
    found = reading.served_scalars(tmp_path / "run", tmp_path, "last")
    assert found["loss"] == found["loss_average"] == [(step, 1) for step in range(1, 9)]
    assert "undone" not in found
    assert found == reading.scalars(tmp_path / "run")


def test_an_exception_closes_the_hook_and_keeps_what_was_finished(tmp_path):
    model, session = line_session(tmp_path, data=[1], hooks=[Summaries(every_steps=4)])
    with contextlib.suppress(KeyError), session:
        for batch in session:
            if session.step == 3:
                raise KeyError
            session.minimize(model(batch))
            if session.step == 2:
                session.log(rare=1)
    assert reading.scalars(tmp_path)["rare"] == [(3, 1)]
    assert not session.optimizers["optimizer"]._optimizer_step_pre_hooks


def test_a_full_disk_warns_once_and_training_goes_on(tmp_path):
    kept, hooks = watched(every_steps=1)
    model, session = line_session(tmp_path, data=[1], max_steps=9, hooks=hooks)

    def train(disk):
        with session:
            for batch in session:
                disk.free = 0 if 3 <= session.step < 6 else 9999
                session.minimize(model(batch))

    with reading.small_disk() as disk, pytest.warns(RuntimeWarning, match="No space") as caught:
        train(disk)
    assert len(caught) == 1
    assert [step for step, _ in reading.scalars(tmp_path)["loss"]] == [1, 2, 3, 7, 8, 9]
    assert kept.steps("loss") == list(range(1, 10))


def test_bad_arguments():
    with pytest.raises(StepwellError, match="nowhere to write"), sw.Session(hooks=[Summaries()]):
        pass
    with pytest.raises(TypeError, match="writers must be a list"):
        Summaries(writers=Kept())
    with pytest.raises(ValueError, match="histograms_every_steps must be"):
        Summaries(histograms_every_steps=0)


def test_the_summary_of_a_skipped_step_outlives_a_restart(tmp_path):
    def rates(folder, *stops):
        kept = Kept()
        for steps in stops:
            hooks = [sw.hooks.Summaries(every_steps=3, writers=[kept])]
            data = [1, 1, float("nan"), 1, 1]
            train(folder, data=data, max_steps=steps, on_nonfinite="skip", hooks=hooks)
        return kept.steps("learning_rate")

    assert rates(tmp_path / "restarted", 3, 5) == rates(tmp_path / "whole", 5) == [1, 4]
