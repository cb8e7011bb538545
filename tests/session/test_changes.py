"""What a run changes in its models and optimizers comes back with it; the program's own wins."""

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.errors import CheckpointError, NonFiniteError
from tests.helpers import assert_same_bits

NAN = float("nan")
SCHEDULE = sw.schedules.cosine_decay(0.05, 10)


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        self.register_buffer("table", torch.ones(3), persistent=False)
        self.register_buffer("queue", torch.zeros(1))
        self.register_buffer("late", None)

    def forward(self, x):
        shift = self.queue.sum() + (0 if self.late is None else self.late)
        return super().forward(x * self.table + shift)


def run(folder, steps, change=None, *, before=None, lr=SCHEDULE, bad=None, init=None, **options):
    """`change` is made in step 4. The batch numbered `bad` is spoilt."""
    model = Network()
    model[0].requires_grad_(False)
    make = sw.optim.AdamW if callable(lr) else torch.optim.AdamW
    optimizer = make([*model[1].parameters(), *model[3].parameters()], lr=lr)
    if before is not None:
        before(model, optimizer)
    data = [torch.arange(12.0).view(4, 3).sin()] * 20
    data = [x * NAN if i == bad else x for i, x in enumerate(data)]
    options |= dict(model=model, optimizer=optimizer, data=data, max_steps=steps, progress=False)
    with sw.Session(folder, init=init and (lambda: init(model)), **options) as session:
        for x in session:
            if session.step == 3 and change is not None:
                change(model, optimizer)
            session.minimize(model(x).square().mean())
    flags = [param.requires_grad for param in model.parameters()]
    return dict(model.state_dict(), flags=torch.tensor(flags), table=model.table)


def adding(**settings):
    def change(model, optimizer):
        model[0].requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), **settings})

    return change


CHANGES = {
    "a frozen layer": lambda model, _: model[3].bias.requires_grad_(False),
    "a layer in eval mode": lambda model, _: model[1].eval(),
    "a model in eval mode": lambda model, _: model.eval(),
    "a group": adding(weight_decay=0.5),
    "a group with its schedule": adding(lr=0.1 * SCHEDULE),
    "a setting": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.6)),
    "a non-persistent buffer": lambda model, _: model.table.mul_(3),
    "a resized buffer": lambda model, _: setattr(model, "queue", torch.rand(5)),
    "a buffer that was None": lambda model, _: setattr(model, "late", torch.rand(3)),
}


@pytest.mark.filterwarnings("ignore:The model .* eval mode")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_outlives_restarts_and_rollbacks(tmp_path, name):
    change = CHANGES[name]
    whole = run(None, 9, change)
    assert not torch.equal(whole["3.bias"], run(None, 9)["3.bias"])
    for steps in (2, 5, 7):
        run(tmp_path / "paused", steps, change)
    assert_same_bits(run(tmp_path / "paused", 9, change), whole)
    for period in (2, 5):  # to after the change, and to before it
        options = dict(bad=4 if period == 5 else 6, on_nonfinite="rollback", save_steps=period)
        assert_same_bits(run(tmp_path / str(period), 9, change, **options), whole)


def test_a_group_is_added_to_torchs_optimizer_too(tmp_path):
    run(tmp_path, 5, adding(lr=0.01), lr=0.05)
    assert_same_bits(run(tmp_path, 9, lr=0.05), run(None, 9, adding(lr=0.01), lr=0.05))


def test_a_group_whose_schedule_cannot_be_saved_is_asked_for(tmp_path):
    change = adding(lr=lambda step: 0.01)
    run(tmp_path, 5, change)
    with pytest.raises(CheckpointError, match="added group 1, whose schedule only the program"):
        run(tmp_path, 9, change)
    assert_same_bits(run(tmp_path, 9, before=change), run(None, 9, change))


def test_a_group_that_the_program_no_longer_gives_is_still_a_mismatch(tmp_path):
    run(tmp_path, 2, before=adding())
    with pytest.raises(CheckpointError, match="its groups have"):
        run(tmp_path, 4)


def test_what_init_changes_is_restored(tmp_path):
    def init(model):
        model.table.copy_(torch.tensor([1, 0.1, 0.01]))
        model[1].requires_grad_(False)

    for steps in (2, 4):
        run(tmp_path, steps, init=init)
    assert_same_bits(run(tmp_path, 6, init=init), run(None, 6, init=init))


def test_what_the_program_now_gives_otherwise_wins(tmp_path):
    def edited(model, _):
        model[3].requires_grad_(False)
        model.table.fill_(2)

    saved = run(tmp_path, 2)
    resumed = run(tmp_path, 4, before=edited)
    assert torch.equal(resumed["3.weight"], saved["3.weight"])
    assert resumed["table"].tolist() == [2, 2, 2]


def test_a_model_that_is_readied_for_use_after_the_loop_resumes_training(tmp_path):
    model = Network()
    for _ in range(2):
        model.train().requires_grad_(True)
        with sw.Session(tmp_path, model=model, progress=False) as session:
            assert model.training
            assert model[0].weight.requires_grad
            session.run(lambda: None)
            model.eval().requires_grad_(False)


@pytest.mark.parametrize("save_steps", [1, 9])
def test_nor_is_eval_mode_after_a_break_saved(tmp_path, save_steps):
    for _ in range(2):
        models = {"generator": Network(), "critic": Network()}
        options = dict(model=models, data=[0], save_steps=save_steps, progress=False)
        optimizer = torch.optim.SGD(models["generator"].parameters())
        with sw.Session(tmp_path, optimizer=optimizer, **options) as session:
            assert models["generator"].training
            for _ in session:
                session.minimize(models["generator"](torch.eye(3)).sum())
                break
            models["generator"].eval()


def test_a_cache_that_its_module_has_replaced_is_not_restored(tmp_path):
    def replace(model, _):
        model.table = model.table * 3

    assert run(tmp_path / "given", 5, replace)["table"].tolist() == [3] * 3
    assert run(tmp_path / "given", 6)["table"].tolist() == [1] * 3
    run(tmp_path / "filled", 5, replace, init=lambda model: model.table.fill_(2))
    assert run(tmp_path / "filled", 6)["table"].tolist() == [2] * 3


def test_a_rollback_keeps_what_a_resumed_program_has_set_up(tmp_path):
    class Freeze(sw.Hook):
        def begin(self, session):
            self.is_due = True

        def after_restore(self, session):
            if self.is_due:
                self.is_due = session.models["model"][3].bias.requires_grad = False

    bias = run(tmp_path, 2)["3.bias"]
    assert run(tmp_path, 6, bad=3, on_nonfinite="rollback", hooks=[Freeze()])["3.bias"] == bias


@pytest.mark.parametrize(("first", "held"), [(0.05, "0.05"), (SCHEDULE, "0.04")])
def test_a_new_rate_that_the_checkpoint_overrides_is_told_with_the_fix(tmp_path, first, held):
    def go(steps, lr, inside=None):
        model = nn.Linear(1, 1)
        optimizer = sw.optim.SGD(model.parameters(), lr)
        options = dict(model=model, optimizer=optimizer, data=[torch.ones(1)], progress=False)
        with sw.Session(tmp_path, max_steps=steps, **options) as session:
            optimizer.param_groups[0].update(inside or {})
            for x in session:
                session.minimize(model(x))

    go(2, first)
    for steps in (4, 6):
        with pytest.warns(
            UserWarning, match=rf"lr={held}\d*, not 0.5.*\[0\]\['lr'\] = 0.5"
        ) as told:
            go(steps, 0.5)
        assert len(told) == 1
    go(8, 0.5, inside={"lr": 0.5})
    go(10, 0.5)


def test_statistics_that_hold_nan_are_not_saved(tmp_path):
    with pytest.raises(NonFiniteError, match=r"buffer '1.running_var' holds NaN after step 4"):
        run(tmp_path, 9, lambda model, _: model[1].running_var.fill_(NAN), save_steps=2)
    assert sw.load_checkpoint(tmp_path).step == 2


def test_a_buffer_that_starts_as_nan_is_saved(tmp_path):
    run(tmp_path, 2, before=lambda model, _: model.register_buffer("unset", torch.tensor(NAN)))
    assert sw.load_variable(tmp_path, "unset").isnan()
