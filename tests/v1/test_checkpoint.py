import copy
import gc
import shutil

import pytest
import torch
from torch import nn

from stepwell import optim, v1
from stepwell.checkpoint._tensorflow import TensorFlowReader, prefixes_in, write_checkpoint
from stepwell.errors import CheckpointError
from stepwell.formats.protos.trackable import OBJECT_GRAPH_KEY, VALUE_SUFFIX, TrackableObjectGraph
from stepwell.optim._interface import state_of
from tests.helpers import assert_same_bits
from tests.oracle import saver_cases as cases
from tests.public_files import public_case
from tests.v1.saving import (
    IMAGES,
    RECORDED,
    TARGETS,
    Training,
    contents,
    convolutional,
    dense,
    loss_of,
    unpack,
)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "ckpt")


def objects_of(training):
    parts = dict(optimizers=training.optimizers, averages=training.averages)
    return v1.Checkpoint(model=training.model, step=training.step, **parts)


@pytest.mark.parametrize("case", ["centered", "ftrl", "adagrad_da", "mixed", "lars", "adam_opt"])
def test_50_and_50_steps_equal_100(case, path):
    whole = Training(case).run(50)
    saved = objects_of(whole).save(path)
    whole.run(50)
    resumed = Training(case)
    for _ in ("new", "in use"):
        objects_of(resumed).restore(saved).assert_consumed()
        assert_same_bits(resumed.run(50).state(), whole.state())


@pytest.mark.parametrize("kind", [torch.optim.Adam, optim.AdamW])
def test_anything_with_a_state_dict_resumes(kind, path):
    def run(steps, saved=None):
        torch.manual_seed(steps if saved else 0)
        model = convolutional()
        optimizer = kind(model.parameters(), lr=0.01)
        rates = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        objects = v1.Checkpoint(model=model, inner=v1.Checkpoint(both=(optimizer, {"a/b.": rates})))
        objects.restore(saved).initialize_or_restore()
        for _ in range(steps):
            optimizer.zero_grad()
            (model(IMAGES) - TARGETS).square().mean().backward()
            optimizer.step()
            rates.step()
        return model.state_dict(), objects.save(path)

    expected, _ = run(6)
    state, second = run(3, run(3)[1])
    assert_same_bits(state, expected)
    assert second == path + "-2"


def test_a_keras_model_goes_on_as_in_tensorflow(tmp_path, path):
    recorded, model = RECORDED["objects"], convolutional().eval()
    objects = v1.Checkpoint(model=model, optimizer=v1.AdamOptimizer(0.01), step=torch.tensor(0))
    objects.restore(unpack(recorded["files"], tmp_path)).assert_consumed().run_restore_ops()
    for _ in range(cases.STEPS):
        objects.optimizer.minimize((model(IMAGES) - TARGETS).square().mean(), objects.step)
    torch.testing.assert_close(model(IMAGES), torch.tensor(recorded["outputs"]))
    saved = {k: v for k, v in contents(objects.save(path)).items() if k.endswith(VALUE_SUFFIX)}
    expected = {name: torch.tensor(value) for name, value in recorded["end"].items()}
    torch.testing.assert_close(saved, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("scenario", cases.MANAGERS)
def test_a_manager_keeps_what_tensorflows_does(scenario, tmp_path):
    seen = cases.play_manager(v1, torch.ones(()), str(tmp_path), cases.MANAGERS[scenario])
    assert seen == RECORDED["managers"][scenario]


def test_a_manager_in_a_copy_never_touches_the_original(tmp_path):
    objects = v1.Checkpoint(w=torch.ones(1))
    first = v1.CheckpointManager(objects, tmp_path / "original", 2)
    first.save(), first.save()
    state = shutil.copytree(tmp_path / "original", tmp_path / "copy") / "checkpoint"
    state.write_text(state.read_text().replace('"ckpt', f'"{tmp_path}/original/ckpt'))
    v1.CheckpointManager(objects, tmp_path / "copy", 1).save()
    assert [step for step, _ in prefixes_in(tmp_path / "original")] == [1, 2]
    assert [step for step, _ in prefixes_in(tmp_path / "copy")] == [3]


def test_what_is_added_later_is_restored_once(path):
    before = Training("adam").run(3)
    extra = v1.Checkpoint(listed=[torch.ones(1)], mapped={"a": torch.ones(1)})
    saved = v1.Checkpoint(model=before.model, optimizer=before.optimizers[0], extra=extra).save(
        path
    )
    after, objects = Training("adam"), v1.Checkpoint()
    status = objects.restore(saved)
    objects.optimizer = after.optimizers[0]
    objects.model = after.model
    objects.extra = v1.Checkpoint(listed=[])
    objects.extra.mapped = {}
    with pytest.raises(AssertionError, match=r"Unresolved.*listed/0.*mapped/a"):
        status.assert_existing_objects_matched().assert_consumed()
    objects.extra.listed.append(first := torch.zeros(1))
    objects.extra.mapped["a"] = second = torch.zeros(1)
    status.assert_consumed()
    assert (first, second) == (1, 1)
    assert_same_bits(after.run(2).state()[0], before.run(2).state()[0])
    objects.extra.mapped["a"] = third = torch.zeros(1)
    assert third == 0


def test_the_status_tells_what_matched(path):
    saved = v1.Checkpoint(a=torch.ones(1)).save(path)
    status = v1.Checkpoint(a=torch.zeros(1), b=torch.zeros(1)).restore(saved)
    with pytest.raises(AssertionError, match=r"not bound.*: b$"):
        status.assert_nontrivial_match().assert_existing_objects_matched()
    with pytest.raises(AssertionError, match="Nothing matched"):
        v1.Checkpoint(b=torch.zeros(1)).restore(saved).expect_partial().assert_nontrivial_match()
    for method in ("assert_consumed", "assert_nontrivial_match", "run_restore_ops"):
        with pytest.raises(AssertionError, match="No checkpoint specified"):
            getattr(v1.Checkpoint().restore(None), method)()


def test_unused_values_are_logged_unless_expected(path, caplog):
    saved = v1.Checkpoint(a=torch.ones(1)).write(path)
    gc.collect()
    caplog.clear()
    v1.Checkpoint().restore(saved).expect_partial()
    assert not caplog.records
    v1.Checkpoint().restore(saved)
    assert "never restored, such as a/" in caplog.text


def test_a_mismatch_changes_nothing(path):
    def objects(*, size=3, groups=1):
        model = dense()
        first, second = (torch.optim.SGD(list(model.parameters())[:n], size) for n in (1, groups))
        return v1.Checkpoint(model=model, w=torch.rand(size), first=first, second=second)

    saved = objects().save(path)
    for other, message in [(objects(size=2), "w/.* has shape"), (objects(groups=2), "SGD refused")]:
        other.first.param_groups[0]["lr"] = 0.5
        expected = copy.deepcopy(other.model.state_dict())
        with pytest.raises(CheckpointError, match=message):
            other.restore(saved)
        assert_same_bits(other.model.state_dict(), expected)
        assert other.first.param_groups[0]["lr"] == 0.5


def test_layers_go_by_number_only_if_there_are_as_many(tmp_path):
    model = convolutional()[:4]
    status = v1.Checkpoint(model=model).restore(unpack(RECORDED["objects"]["files"], tmp_path))
    with pytest.raises(AssertionError, match="Nothing matched"):
        status.expect_partial().assert_nontrivial_match()


def test_tied_weights_and_cycles_are_saved_once(path):
    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    objects = v1.Checkpoint(model=model)
    objects.itself = objects
    (saved,) = contents(objects.write(path)).values()
    assert_same_bits(saved, model[0].weight.data)


def test_a_saver_and_a_checkpoint_hand_over_to_each_other(path):
    first = Training("adam").run(3)
    v1.Saver(first.model).save(None, path)
    second, third = Training("adam"), dense()
    v1.Saver(second.model).restore(None, path)
    with pytest.raises(CheckpointError, match="name-based"):
        v1.Checkpoint().restore(path)
    saved = v1.Checkpoint(model=second.model, optimizer=second.optimizers[0]).save(path)
    objects = v1.Checkpoint(model=third, optimizer=v1.AdamOptimizer(0.01))
    objects.restore(saved).assert_consumed()
    objects.optimizer.minimize(loss_of(third))
    assert_same_bits(third.state_dict(), first.run(1).model.state_dict())
    v1.Saver(third).restore(None, saved)
    assert_same_bits(third.state_dict(), second.model.state_dict())


def test_a_failed_save_is_not_counted(path):
    objects = v1.Checkpoint(numbered={1: torch.ones(1)}, layer=nn.LazyLinear(1))
    with pytest.raises(ValueError, match="strings as keys"):
        objects.save(path)
    del objects.numbered
    with pytest.raises(ValueError, match="forward pass"):
        objects.save(path)
    assert objects.save_counter == 0


def test_bad_input_is_named(path):
    with pytest.raises(ValueError, match="step must be a module"):
        v1.Checkpoint(step=3)
    with pytest.raises(AttributeError, match="'save' is a part"):
        v1.Checkpoint(save=torch.ones(1))
    with pytest.raises(ValueError, match="max_to_keep"):
        v1.CheckpointManager(v1.Checkpoint(), path, 0)
    with pytest.raises(CheckpointError, match="no checkpoint at"):
        v1.Checkpoint().restore(path)
    dangling = TrackableObjectGraph(nodes=[dict(children=[dict(node_id=5)])]).SerializeToString()
    for graph in (b"\xff", b"", 3, dangling):
        write_checkpoint(path, {OBJECT_GRAPH_KEY: graph})
        with pytest.raises(CheckpointError, match="graph of objects"):
            v1.Checkpoint().restore(path)


def test_public_keras_weights_restore_with_adams_slots():
    reader = TensorFlowReader(public_case("checkpoint", "tf2-keras-two-shards") / "cp.ckpt")
    names = ["HL1", "HL2", "HL3", "out"]
    layers = {name: nn.Linear(*reader.shapes[f"{name}/kernel{VALUE_SUFFIX}"]) for name in names}
    optimizer = v1.AdamOptimizer()
    status = v1.Checkpoint(root=nn.ModuleDict(layers), optimizer=optimizer).restore(reader.path)
    status.expect_partial().assert_existing_objects_matched()
    for name, layer in layers.items():
        assert_same_bits(layer.weight.data.T, reader.read(f"{name}/kernel{VALUE_SUFFIX}"))
        slot = reader.read(f"{name}/kernel/.OPTIMIZER_SLOT/optimizer/v{VALUE_SUFFIX}")
        assert_same_bits(optimizer.get_slot(layer.weight, "v").T, slot)
    assert state_of(optimizer._fused).counts.updates == reader.step


@pytest.mark.parametrize(
    ("name", "count"), [("tf2-bert-savedmodel", 23), ("tf2-lstm-savedmodel", 3)]
)
def test_public_saved_models_restore_into_a_list(name, count):
    reader = TensorFlowReader(public_case("checkpoint", name) / "variables")
    expected = [reader.read(f"variables/{number}{VALUE_SUFFIX}") for number in range(count)]
    objects = v1.Checkpoint(variables=list(map(torch.zeros_like, expected)))
    objects.restore(reader.path).expect_partial().assert_existing_objects_matched()
    assert_same_bits(list(objects.variables), expected)


def test_a_public_dense_layer_restores_beside_an_lstm_that_does_not():
    reader = TensorFlowReader(public_case("checkpoint", "tf2-lstm-savedmodel") / "variables")
    kernel = reader.read(f"layer_with_weights-1/kernel{VALUE_SUFFIX}")
    model = nn.Sequential(nn.LSTM(1, len(kernel)), nn.Linear(*kernel.shape))
    status = v1.Checkpoint(root=model).restore(reader.path).expect_partial()
    assert_same_bits(model[1].weight.data.T, kernel)
    with pytest.raises(AssertionError, match="weight_ih_l0"):
        status.assert_existing_objects_matched()
