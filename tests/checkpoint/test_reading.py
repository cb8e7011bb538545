import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from stepwell import init_from_checkpoint, optim
from stepwell.checkpoint import (
    _checkpoint_reader,
    best_checkpoint,
    checkpoints_iterator,
    latest_checkpoint,
    list_variables,
    load_checkpoint,
    load_variable,
)
from stepwell.checkpoint._modules import module_state, parameter_keys
from stepwell.errors import CheckpointError
from tests.checkpoint.disks import read_image
from tests.checkpoint.runs import described, flip, opened, save, state_of
from tests.helpers import reference_backend


def net(classes=3, body="body"):
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return nn.ModuleDict({body: layers, "head": nn.Linear(2, classes)})


def save_models(run, **models):
    return save(run, 5, state={"models": {k: module_state(m) for k, m in models.items()}})


def same(a, b):
    return described(dict(a.state_dict())) == described(dict(b.state_dict()))


def test_any_way_of_naming_a_checkpoint_works_during_a_run_and_changes_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = tmp_path / "run"
    path = save(run, 1, 2, metrics={"loss": 1})
    before = read_image(run)
    with opened(run):
        for given in (
            run,
            f"{run}/",
            "~/run",
            path,
            path / "manifest.json",
            path / "model.safetensors",
        ):
            assert latest_checkpoint(given) == str(path)
            assert list_variables(given) == [("b", []), ("w", [3])]
            assert load_variable(given, "w").tolist() == [2, 2, 2]
            assert list(checkpoints_iterator(given, timeout=0)) == [str(path)]
    assert read_image(run) == before
    assert load_checkpoint(shutil.copytree(path, tmp_path / "best")).step == 2


def test_where_there_is_no_checkpoint(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        assert (latest_checkpoint(folder), best_checkpoint(folder)) == (None, None)
        with pytest.raises(CheckpointError, match="There is no checkpoint"):
            load_checkpoint(folder)
    (tmp_path / "model.pt").touch()
    with pytest.raises(CheckpointError, match="neither a run's folder nor a file of a checkpoint"):
        load_checkpoint(tmp_path / "model.pt")
    with pytest.raises(TypeError, match="must be a path, got None"):
        load_checkpoint(latest_checkpoint(tmp_path))


def test_a_checkpoint_is_a_lazy_read_only_mapping(tmp_path):
    path = save(tmp_path, 4, metrics={"loss": 2})
    flip(path / "model.safetensors")  # in "w", the narrower of the two
    checkpoint = load_checkpoint(path)
    assert (checkpoint.step, checkpoint.metrics, list(checkpoint)) == (4, {"loss": 2}, ["w", "b"])
    assert ("w" in checkpoint, checkpoint.get("x")) == (True, None)
    checkpoint["b"].zero_()
    assert checkpoint["b"] == 4
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoint["w"]
    with pytest.raises(KeyError, match="no variable 'ww'; the nearest is 'w'"):
        checkpoint["ww"]
    with pytest.raises(TypeError):
        checkpoint["b"] = 1


def test_torch_loads_the_mapping(tmp_path):
    trained, fresh = net(), net()
    fresh.load_state_dict(load_checkpoint(save_models(tmp_path, only=trained)))
    assert same(fresh, trained)


def test_readers_pass_over_damage_but_leave_it(tmp_path):
    flip(save(tmp_path, 1, 2) / "state.safetensors")
    before = read_image(tmp_path)
    with pytest.warns(UserWarning, match="step-00000002 is damaged"):
        assert load_checkpoint(tmp_path).step == 1
    assert read_image(tmp_path) == before


def test_a_large_file_is_verified_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint_reader, "_LARGE", 0)
    path = save(tmp_path, 1, 2)
    latest_checkpoint(tmp_path)
    with mock.patch("os.preadv", side_effect=AssertionError):
        assert latest_checkpoint(tmp_path) == str(path)
    flip(shutil.copy(path / "state.json", tmp_path / "copy"))
    (tmp_path / "copy").rename(path / "state.json")
    with pytest.warns(UserWarning, match="damaged"):
        assert latest_checkpoint(tmp_path).endswith("1")


def test_the_best_checkpoint(tmp_path):
    for step, value in enumerate([2, 3, 1]):
        metrics = {"accuracy": value, "loss": value}
        save(tmp_path, step, metrics=metrics, keep_best="accuracy", best_is="max")
    assert load_checkpoint(best_checkpoint(tmp_path)).step == 1
    assert load_checkpoint(best_checkpoint(tmp_path, "loss")).step == 2
    assert load_checkpoint(best_checkpoint(tmp_path, "loss", best_is="max")).step == 1
    with pytest.raises(CheckpointError, match=r"'los'. They have \['accuracy', 'loss'\]"):
        best_checkpoint(tmp_path, "los")
    save(tmp_path, 3)
    with pytest.raises(ValueError, match="no keep_best, so give a metric"):
        best_checkpoint(tmp_path)


def test_the_iterator_yields_each_new_step_and_keeps_it_readable(tmp_path):
    run = tmp_path / "run"
    script = iter([(1,), (), (1,), (2, 3)])

    def on_timeout():
        steps = next(script, None)
        if steps:
            save(run, *steps, keep=1)
        return steps is None

    seen = []
    for path in checkpoints_iterator(run, timeout=0, timeout_fn=on_timeout):
        if path.endswith("3"):
            save(run, 4, keep=1)
            assert not Path(path).exists()
        seen.append(load_variable(path, "b").item())
    assert seen == [1, 3, 4]


def test_the_iterator_checks_its_arguments_at_once(tmp_path):
    with pytest.raises(ValueError, match="timeout"):
        checkpoints_iterator(tmp_path, timeout=-1)


def test_readers_survive_a_writer_that_prunes_as_fast_as_it_can(tmp_path):
    save(tmp_path, 0)
    writer = threading.Thread(target=save, args=(tmp_path, *range(1, 30)), kwargs=dict(keep=1))
    writer.start()
    try:
        for path in checkpoints_iterator(
            tmp_path, timeout=0, timeout_fn=lambda: not writer.is_alive()
        ):
            for checkpoint in (load_checkpoint(path), load_checkpoint(tmp_path)):
                assert described(dict(checkpoint)) == described(
                    state_of(checkpoint.step)["models"]["model"]
                )
    finally:
        writer.join()


@pytest.mark.parametrize("given", ["the run", "the iterator's path"])
def test_pruning_in_the_midst_of_opening(tmp_path, given):
    save(tmp_path, 1)
    following = checkpoints_iterator(tmp_path)
    path, step = (tmp_path, 2) if given == "the run" else (next(following), 1)
    real = _checkpoint_reader._manifest.read

    def overtaken(path):
        manifest = real(path)
        patch.stop()
        save(tmp_path, 2, keep=1)
        return manifest

    patch = mock.patch.object(_checkpoint_reader._manifest, "read", overtaken)
    patch.start()
    assert load_variable(path, "b") == step


def test_a_warm_start_of_a_whole_wrapped_model(tmp_path):
    trained, fresh = net(), net()
    path = save_models(tmp_path, model=trained)
    report = init_from_checkpoint(tmp_path, nn.DataParallel(fresh))
    assert same(fresh, trained)
    assert (report.step, report.skipped, report.unused) == (5, {}, [])
    assert str(report) == f"Loaded 9 of 9 variables from {path}"


def test_a_new_head_needs_partial(tmp_path):
    trained, fresh = net(), net(classes=7)
    save_models(tmp_path, model=trained)
    before = described(fresh.state_dict())
    with pytest.raises(
        CheckpointError, match=r"(?s)head.weight has shape.*head.bias.*partial=True"
    ):
        init_from_checkpoint(tmp_path, fresh)
    assert described(fresh.state_dict()) == before
    report = init_from_checkpoint(tmp_path, fresh, partial=True)
    assert same(fresh.body, trained.body)
    assert list(report.skipped) == report.unused == ["head.weight", "head.bias"]


@pytest.mark.parametrize("end", ["", ".", "/"])
def test_scopes_and_names_with_the_narrowest_deciding(tmp_path, end):
    trained, fresh = net(), net(body="encoder")
    save_models(tmp_path, model=trained)
    names = {"body.0.bias": "encoder.1.bias", f"body{end}": f"encoder{end}"}
    report = init_from_checkpoint(tmp_path, fresh, names)
    assert same(fresh.encoder[0], trained.body[0])
    assert torch.equal(fresh.encoder[1].bias, trained.body[0].bias)
    assert report.loaded["encoder.0.weight"] == "body.0.weight"
    assert report.skipped["head.bias"] == "head.bias is not in assignment_map"


def test_several_models_and_bare_tensors(tmp_path):
    first, second, fresh, bias = net(), net(), net(), nn.Parameter(torch.zeros(3))
    save_models(tmp_path, generator=first, critic=second)
    assert ("critic.head.bias", [3]) in list_variables(tmp_path)
    init_from_checkpoint(tmp_path, fresh, {"generator": ""})
    assert same(fresh, first)
    init_from_checkpoint(tmp_path, {"critic/": fresh, "generator.head.bias": bias})
    assert same(fresh, second)
    assert torch.equal(bias, first.head.bias)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ({"bod": "body"}, CheckpointError, "no scope 'bod'"),
        ({"head.bais": "head.bias"}, CheckpointError, "nearest is 'head.bias'"),
        ({"body": "encoder"}, ValueError, "no variable or scope 'encoder'"),
        ({"body": "body", "head": "body."}, ValueError, "fills 'body.' twice"),
        ({"body": "head"}, CheckpointError, r"head.bias \(from body.bias\) is not in"),
        ({"body": nn.ReLU()}, TypeError, "must map names to names"),
        ({}, ValueError, "is empty"),
    ],
)
def test_a_wrong_map_is_an_error_even_with_partial(tmp_path, names, error, message):
    save_models(tmp_path, model=net())
    with pytest.raises(error, match=message):
        init_from_checkpoint(tmp_path, net(), names, partial=True)


def test_damage_in_the_last_tensor_changes_nothing(tmp_path):
    path, fresh = save_models(tmp_path, model=net()), net()
    flip(path / "model.safetensors")
    before = described(fresh.state_dict())
    with pytest.raises(CheckpointError, match="damaged"):
        init_from_checkpoint(path, fresh, partial=True)
    assert described(fresh.state_dict()) == before


def test_a_warm_start_may_round_and_may_tie(tmp_path):
    trained, fresh = nn.Sequential(nn.PReLU(init=0.1)), nn.Sequential(*[nn.PReLU()] * 2).bfloat16()
    report = init_from_checkpoint(save_models(tmp_path, model=trained), fresh)
    assert (fresh[1].weight, report.skipped) == (trained[0].weight.bfloat16(), {})


def test_averaged_weights(tmp_path):
    model, fresh = net(), net()
    model.body[1].bias = model.body[0].bias
    optimizer = optim.SGD(reversed(list(model.body.parameters())), lr=0.1, ema_decay=0.5)
    keys = parameter_keys(model)

    def save_run(step):
        owners = [("model", keys[p]) for p in optimizer.param_groups[0]["params"]]
        state = {"models": {"model": module_state(model)}}
        state["optimizers"] = {"optimizer": optimizer.state_dict()}
        save(tmp_path, step, state=state | {"session": {"parameter_names": {"optimizer": owners}}})

    save_run(0)
    with pytest.raises(CheckpointError, match="no averaged weights"):
        init_from_checkpoint(tmp_path, fresh, averaged=True)
    model.body(torch.randn(4, 2)).pow(3).add(1).square().sum().backward()
    with reference_backend():
        optimizer.step()
    save_run(1)
    init_from_checkpoint(tmp_path, fresh, averaged=True)
    assert not same(fresh, model)
    with optimizer.averaged():
        assert same(fresh, model)
