"""Checkpointer(frozen="omit")."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.two_tensor import TwoTensor

import stepwell as sw
from stepwell.cli import main
from stepwell.errors import CheckpointError
from tests.distributed import ranks
from tests.helpers import assert_same_bits


class Adapted(nn.Module):
    def __init__(self, base_seed=0, width=4):
        super().__init__()
        self.base, self.teacher = nn.Linear(4, width), nn.Linear(4, width, bias=False)
        self.adapter, self.tied = nn.Linear(4, width, bias=False), nn.Linear(4, width, bias=False)
        self.tied.weight = self.base.weight
        for number, param in enumerate(self.parameters()):
            param.data = torch.arange(param.numel()).view_as(param) / (number + 7) - 1
        self.base.bias.data += base_seed
        self.requires_grad_(False).adapter.requires_grad_(True)

    def forward(self, x):
        return (self.base(x) + self.adapter(x) - self.teacher(x)).square().mean()


def train(folder, steps, model=None, inside=lambda *_: None, frozen="omit", **options):
    model = model or Adapted()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    hooks = [sw.hooks.Checkpointer(every_steps=2, frozen=frozen)] if folder else []
    options |= dict(data=[torch.ones(4)], max_steps=steps, hooks=hooks, progress=False)
    with sw.Session(folder, model=model, optimizer=optimizer, **options) as session:
        for x in session:
            session.minimize(model(x) * (inside(session, model) or 1))
    return dict(model.state_dict())


def follow(session, model):
    if session.step >= 2:  # through .data, which no counter of writes sees
        model.teacher.weight.data.lerp_(model.adapter.weight.data, 0.5)


def thaw(session, model):
    if session.step == 2:
        model.base.bias.requires_grad_(True)


@pytest.mark.parametrize(
    ("inside", "also_saved"),
    [(lambda *_: None, []), (follow, ["teacher.weight"]), (thaw, ["base.bias"])],
)
def test_only_what_never_changed_is_left_out(tmp_path, inside, also_saved):
    for steps in (2, 4):
        train(tmp_path, steps, inside=inside)
    assert_same_bits(train(tmp_path, 6, inside=inside), train(None, 6, inside=inside))
    saved = sw.load_checkpoint(tmp_path)
    assert sorted(saved) == ["adapter.weight", *also_saved]
    assert sorted([*saved, *saved.omitted]) == sorted(Adapted().state_dict())


def test_what_init_has_changed_is_saved(tmp_path):
    model = Adapted()
    first = train(tmp_path, 2, model, init=lambda: model.base.bias.data.fill_(3))
    assert_same_bits(train(tmp_path, 2), first)


@pytest.mark.parametrize("frozen", ["omit", "save"])
def test_another_base_is_an_error_that_names_the_tensor(tmp_path, frozen):
    first = train(tmp_path, 2)
    for load in (
        lambda model: train(tmp_path, 2, model, frozen=frozen),
        lambda model: sw.init_from_checkpoint(tmp_path, model),
        lambda model: sw.checkpoint.adopt(tmp_path, model),
    ):
        with pytest.raises(CheckpointError, match=r"base\.bias was left out.* other values"):
            load(Adapted(base_seed=1))
        load(same := Adapted())
        assert_same_bits(dict(same.state_dict()), first)


def test_a_rollback_undoes_changes_to_what_was_left_out(tmp_path):
    faults = [3]

    def inside(session, model):
        follow(session, model)
        return torch.nan if session.step in faults and faults.pop() else None

    rolled_back = train(tmp_path, 6, inside=inside, on_nonfinite="rollback")
    assert not faults
    assert_same_bits(rolled_back, train(None, 6, inside=follow))


def test_a_base_that_cannot_be_stored_need_not_be(tmp_path):
    def build(value):
        model = Adapted()
        parts = TwoTensor(torch.ones(3), torch.full((3,), value))  # as a quantized weight has
        model.packed = nn.Parameter(parts, requires_grad=False)
        return model

    with pytest.raises(TypeError, match=r'(?s)TwoTensor.*frozen="omit"'):
        train(tmp_path, 2, build(1.0), frozen="save")
    for steps in (2, 4):
        train(tmp_path, steps, build(1.0))
    with pytest.raises(CheckpointError, match="packed was left out"):
        train(tmp_path, 6, build(2.0))


def test_readers_say_what_is_left_out(tmp_path):
    train(run := tmp_path / "run", 2)
    assert sw.list_variables(run) == [("adapter.weight", [4, 4])]
    with pytest.raises(KeyError, match=r"does not hold 'base\.bias': it was frozen"):
        sw.load_variable(run, "base.bias")
    assert "left out as frozen" in str(sw.init_from_checkpoint(run, Adapted()))
    shown = json.loads(CliRunner().invoke(main, ["inspect", str(run), "--json"]).stdout)
    assert shown["omitted"]["base.bias"]["shape"] == [4]
    for command in ("export", "convert"):
        result = CliRunner().invoke(main, [command, str(run), f"{tmp_path / command}.safetensors"])
        assert result.exit_code == 0
        assert "teacher.weight and 1 more: it was frozen" in result.stderr


def test_the_option_is_mentioned_once(tmp_path, capsys):
    def build():
        model = Adapted()
        model.large = nn.Parameter(torch.zeros(300_000), requires_grad=False)
        return model

    train(tmp_path / "small", 2, frozen="save")
    train(tmp_path / "omitting", 2, build())
    for steps in (4, 8):
        train(tmp_path / "saving", steps, build(), frozen="save")
    assert capsys.readouterr().err.count('Checkpointer(frozen="omit")') == 1


def test_tensorflows_format_has_no_place_for_it():
    with pytest.raises(ValueError, match="TensorFlow restores every weight"):
        sw.hooks.Checkpointer(frozen="omit", format="tensorflow")


def train_sharded(folder):
    def change_one_ranks_shard(session, model):
        if session.step == 2 and torch.distributed.get_rank() == 1:
            model.teacher.weight.to_local().data += 1

    for steps in (2, 4):
        model = Adapted()
        fully_shard(model, reshard_after_forward=True)
        train(folder, steps, model, inside=change_one_ranks_shard)


def test_shards_agree_on_what_is_left_out_and_resume_in_one_process(tmp_path):
    ranks.results(2, train_sharded, tmp_path / "run", scratch=tmp_path)
    saved = sw.load_checkpoint(tmp_path / "run")
    assert sorted(saved) == ["adapter.weight", "teacher.weight"]
    sw.init_from_checkpoint(tmp_path / "run", model := Adapted())
    assert torch.equal(model.teacher.weight[2:], Adapted().teacher.weight[2:] + 1)


def test_a_stored_run_of_version_3_goes_on(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint" / "version-3", tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stepwell.session._state._environment", dict)
        resumed = train(tmp_path / "run", 4)
    torch.testing.assert_close(resumed, train(None, 4))
