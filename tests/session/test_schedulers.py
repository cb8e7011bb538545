import types

import pytest
import torch
from torch.optim import lr_scheduler

import stepwell as sw
from stepwell.errors import StepwellError
from tests.session.toys import Line


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=8)


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def rates(folder, steps, make=one_cycle, given="scheduler", values=(1.0,), **options):
    model, seen = Line(), []
    scheduler = make(optimizer := torch.optim.SGD(model.parameters(), 1.0))
    options |= {
        "scheduler": dict(scheduler=scheduler),
        "state": dict(state={"scheduler": scheduler}),
        "both": dict(scheduler={"a": scheduler}, state={"b": scheduler}),
        "not": {},
    }[given]
    options |= dict(model=model, optimizer=optimizer, data=values, progress=False)
    with sw.Session(folder, max_steps=steps, **options) as session:
        for batch in session:
            seen += [optimizer.param_groups[0]["lr"]] * session.is_last_batch
            session.minimize(model(batch))
            if given in ("state", "not"):
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return seen


@pytest.mark.parametrize("make", [one_cycle, in_sequence])
@pytest.mark.parametrize("given", ["scheduler", "both"])
def test_it_is_stepped_once_a_step_and_resumed(tmp_path, make, given):
    stages = [rates(tmp_path, steps, make, given, accumulate=3) for steps in (2, 5, 8)]
    assert [rate for stage in stages for rate in stage] == rates(None, 8, make, "state")


def test_a_first_step_without_an_update_moves_it_without_a_warning():
    seen = rates(None, 8, values=[float("nan"), 1.0], on_nonfinite="skip")
    assert seen == rates(None, 8)


def test_a_rollback_takes_it_back(tmp_path):
    values = [1.0, 1.0, 1.0, float("nan"), *[1.0] * 9]
    seen, calm = (
        rates(tmp_path, 8, values=values, on_nonfinite="rollback", save_steps=2),
        rates(None, 8),
    )
    assert seen == calm[:4] + calm[2:]


def test_it_can_move_from_state(tmp_path):
    assert rates(tmp_path, 3, given="state") + rates(tmp_path, 8) == rates(None, 8)


def test_one_that_was_left_out_is_warned_of_and_then_catches_up(tmp_path):
    with pytest.warns(UserWarning, match=r"OneCycleLR .* not saved.*scheduler=") as told:
        first = rates(tmp_path, 3, given="not", save_steps=1)
    assert len(told) == 1
    assert first + rates(tmp_path, 8) == rates(None, 8)


@pytest.mark.parametrize("make", [one_cycle, in_sequence, lambda o: lr_scheduler.StepLR(o, 2)])
def test_one_that_joins_a_run_under_way_gives_the_rates_of_its_step(tmp_path, make):
    rates(tmp_path, 3, lambda _: None)
    assert rates(tmp_path, 8, make) == rates(None, 8, make)[3:]
    taken_over = types.SimpleNamespace(resumes=True, step=3)
    assert rates(None, 8, make, init=lambda: taken_over) == rates(None, 8, make)[3:]


def test_one_that_is_made_inside_the_session_is_warned_of_only_if_it_starts_over(tmp_path):
    def run(folder, steps, is_given_the_step):
        optimizer = torch.optim.SGD((model := Line()).parameters(), 1.0)
        options = dict(model=model, optimizer=optimizer, data=[1], progress=False)
        with sw.Session(folder, max_steps=steps, **options) as session:
            last = session.step * is_given_the_step - 1
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step, last)
            for batch in session:
                session.minimize(model(batch))
                scheduler.step()

    for steps in (2, 4):
        run(tmp_path / "right", steps, True)
    run(tmp_path / "wrong", 2, False)
    with pytest.warns(UserWarning, match="starts over"):
        run(tmp_path / "wrong", 4, False)


def test_a_plateau_scheduler_that_was_left_out_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="ReduceLROnPlateau"):
        rates(tmp_path, 5, lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0), "not")


def test_what_the_session_cannot_step_is_refused():
    with pytest.raises(TypeError, match=r"ReduceLROnPlateau.*state="):
        rates(None, 1, lr_scheduler.ReduceLROnPlateau)
    with pytest.raises(TypeError, match="to the optimizer, as lr"):
        sw.Session(scheduler=sw.schedules.cosine_decay(1, 2))


def test_stepping_it_as_well_is_an_error():
    model = Line()
    scheduler = one_cycle(optimizer := torch.optim.SGD(model.parameters(), 1.0))
    session = sw.Session(optimizer=optimizer, scheduler=scheduler, data=[1], progress=False)
    with pytest.raises(StepwellError, match="Remove your call"), session:
        session.run(lambda: (session.minimize(model(1)), scheduler.step()))
