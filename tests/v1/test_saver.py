import copy
import operator
import os
import shutil

import pytest
import torch
from google.protobuf.text_format import Parse
from torch import nn

from stepwell import storage, v1
from stepwell._variables import name_of
from stepwell.checkpoint._tensorflow import prefixes_in, write_checkpoint
from stepwell.errors import CheckpointError
from stepwell.formats.protos.saver import SaverDef
from stepwell.optim._interface import state_of
from tests.helpers import assert_same_bits
from tests.oracle import saver_cases as cases
from tests.test_public_surface import signature
from tests.v1.saving import (
    IMAGES,
    RECORDED,
    Training,
    contents,
    convolutional,
    dense,
    loss_of,
    unpack,
)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.ckpt")


@pytest.mark.parametrize(
    "name", sorted(RECORDED["signatures"].keys() - {"Saver.export_meta_graph"})
)
def test_signatures_are_tensorflows(name):
    assert signature(operator.attrgetter(name)(v1)) == RECORDED["signatures"][name]


def test_saver_defs_are_tensorflows():
    for options, whole, in_scope in RECORDED["saver_defs"]:
        saver = v1.Saver(dense(), **options)
        assert saver.as_saver_def() == Parse(whole, SaverDef())
        stripped = None if in_scope == "None" else Parse(in_scope, SaverDef())
        assert saver.to_proto("outer") == stripped
        assert v1.Saver.from_proto(saver.to_proto()).saver_def == saver.saver_def


@pytest.mark.parametrize("case", [*cases.OPTIMIZERS, "lars", "adam_opt"])
def test_50_and_50_steps_equal_100(case, path):
    whole = Training(case).run(50)
    v1.Saver(whole.model).save(None, path)
    whole.run(50)

    idle = Training(case)  # what was restored and never used is saved again
    saver = v1.Saver(idle.model)
    saver.restore(None, path)
    assert_same_bits(contents(saver.save(None, path + "-again")), contents(path))

    resumed = Training(case)
    saver = v1.Saver(resumed.model)
    saver.restore(None, path + "-again")
    assert_same_bits(resumed.run(50).state(), whole.state())

    saver.restore(None, path)  # and back, into objects that are in use
    assert_same_bits(resumed.run(50).state(), whole.state())


@pytest.mark.parametrize("case", cases.OPTIMIZERS)
def test_tensorflows_checkpoint_goes_on_as_in_tensorflow(case, tmp_path, path):
    recorded, training = RECORDED["training"][case], Training(case)
    saver = v1.Saver(training.model)
    saver.restore(None, unpack(recorded["files"], tmp_path))
    training.run(cases.STEPS)
    expected = {k.removeprefix("train/"): torch.tensor(v) for k, v in recorded["end"].items()}
    torch.testing.assert_close(contents(saver.save(None, path)), expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("case", sorted(cases.OPTIMIZERS.keys() - {"scoped"}))
def test_names_are_tensorflows(case, path):
    training = Training(case).run(1)
    saved = contents(v1.Saver(training.model).save(None, path))
    assert saved.keys() == RECORDED["training"][case]["end"].keys()


@pytest.mark.parametrize("scenario", cases.SAVERS)
def test_files_and_state_are_tensorflows(scenario, tmp_path):
    seen = cases.play_saver(v1, None, {"w": torch.ones(())}, str(tmp_path), cases.SAVERS[scenario])
    assert seen == RECORDED["savers"][scenario]


def test_a_checkpoint_from_before_the_first_step_resets_slots_and_averages(path):
    training = Training("adam")
    saver = v1.Saver(training.model)
    saver.save(None, path)
    expected = copy.deepcopy(training.run(3).state())
    saver.restore(None, path)
    assert_same_bits(training.run(3).state(), expected)


SCHEDULES = {
    "alternating": lambda step: [step % 2],
    "second_starts_after_the_save": lambda step: [step >= 5],
    "first_ends_before_the_save": lambda step: [step >= 3],
    "first_starts_late": lambda step: [1] if step < 7 else [0, 1],
    "two_of_three": lambda step: [2 - step % 2],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("shared", [True, False])
def test_optimizers_of_one_name_get_their_own_state_in_any_order(schedule, shared, path):
    def run(steps, *, restore=False):
        torch.manual_seed(0)
        model = dense()
        optimizers = [v1.AdamOptimizer(0.01, beta1) for beta1 in (0.9, 0.5, 0.7)]
        optimizers = optimizers[: 2 + (schedule == "two_of_three")]
        saver, variables = v1.Saver(model), list(model.parameters())
        if restore:
            saver.restore(None, path)
        for step in steps:
            for index in SCHEDULES[schedule](step):
                own = variables if shared else [variables[index % 2]]
                optimizers[index].minimize(loss_of(model), var_list=own)
        saver.save(None, path)
        return model.state_dict()

    expected = run(range(10))
    run(range(5))
    run(range(5, 6), restore=True)
    assert_same_bits(run(range(6, 10), restore=True), expected)


def test_slots_and_averages_can_be_read_before_their_first_use(path):
    before = Training("two_adams").run(2)
    v1.Saver(before.model).save(None, path)
    after = Training("two_adams")
    v1.Saver(after.model).restore(None, path)
    old, new = before.model.fc.weight, after.model.fc.weight
    for index in (1, 0):
        slot = after.optimizers[index].get_slot(new, "v")
        assert_same_bits(slot, before.optimizers[index].get_slot(old, "v"))
        assert_same_bits(after.averages[index].average(new), before.averages[index].average(old))


def test_adam_opt_can_be_made_after_the_restore_and_then_reset(path):
    before, model = Training("adam_opt").run(3), dense()
    v1.Saver(before.model).save(None, path)
    v1.Saver(model).restore(None, path)
    optimizer = v1.AdamOpt(model)
    assert_same_bits(optimizer.return_delta_grads(), before.optimizers[0].return_delta_grads())
    optimizer.reset_params()
    saved = contents(v1.Saver(model).save(None, path))
    assert [name for name in saved if "Adam" in name or "power" in name] == []


@pytest.mark.parametrize("updates", [1, 700, 5000, 80_000, 200_000, 2**40])
def test_adams_count_is_exact_after_the_powers_underflow(updates, path):
    before = Training("adam").run(1)
    state_of(before.optimizers[0]._fused).counts.updates = updates
    v1.Saver(before.model).save(None, path)
    after = Training("adam")
    saver = v1.Saver(after.model)
    saver.restore(None, path)
    saver.restore(None, saver.save(None, path))
    assert state_of(after.run(1).optimizers[0]._fused).counts.updates == updates + 1


@pytest.mark.parametrize(("updates", "step"), [(300, 9), (20_000, 9), (150_000, 150_000)])
def test_adams_count_is_recovered_from_powers_multiplied_up_in_float32(updates, step, path):
    betas = torch.tensor([0.9, 0.999]).numpy()
    powers = betas[None].repeat(updates + 1, 0).cumprod(0)[-1]
    values = dict(beta1_power=powers[0], beta2_power=powers[1], global_step=step)
    write_checkpoint(path, values | dict.fromkeys(["w", "w/Adam", "w/Adam_1"], torch.ones(2)))
    w, optimizer = torch.ones(2, requires_grad=True), v1.AdamOptimizer()
    v1.Saver({"w": w}).restore(None, path)
    optimizer.minimize(w.sum())
    assert state_of(optimizer._fused).counts.updates == updates + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_and_debiased_averages_resume(dtype, path):
    def run(steps, *, restore=False):
        w, statistic = nn.Parameter(torch.ones(3, dtype=dtype)), torch.ones((), dtype=dtype)
        optimizer, ema = v1.AdamOptimizer(0.1), v1.ExponentialMovingAverage(0.9, zero_debias=True)
        saver = v1.Saver({"w": w, "statistic": statistic})
        if restore:
            with torch.inference_mode():
                saver.restore(None, path)
        for _ in range(steps):
            optimizer.minimize(w.square().sum())
            ema.apply([w, statistic.add_(1)])
        return contents(saver.save(None, path))

    expected = run(6)
    run(3)
    assert_same_bits(run(3, restore=True), expected)


def test_the_global_step_may_be_created_after_the_restore(path):
    v1.get_or_create_global_step().fill_(7)
    saver = v1.Saver(dense())
    assert saver.save(None, path, v1.get_global_step()) == path + "-7"
    v1.reset_default_graph()
    saver.restore(None, path + "-7")
    assert contents(saver.save(None, path))["global_step"] == 7
    assert v1.create_global_step() == 7
    v1.reset_default_graph()
    assert v1.create_global_step() == 0


def test_modules_are_converted_and_bare_tensors_are_not(path):
    model, bare = convolutional(), torch.arange(4.0).view(2, 2)
    model(IMAGES)
    saved = contents(v1.Saver({"net": model, "bare": bare}).save(None, path))
    assert_same_bits(saved["bare"], bare)
    assert_same_bits(saved["net.0.weight"], model[0].weight.detach().permute(2, 3, 1, 0))
    by_position = model[3].weight.detach().view(8, 2, 2, 2).permute(2, 3, 1, 0).reshape(8, 8)
    assert_same_bits(saved["net.3.weight"], by_position)
    other = convolutional()
    v1.Saver({"net": nn.DataParallel(other)}).restore(None, path)
    assert_same_bits(other.state_dict(), model.state_dict())


def test_averages_are_restored_in_the_place_of_the_weights(path):
    trained = Training("adam").run(3)
    v1.Saver(trained.model).save(None, path)
    model, ema = dense(), v1.ExponentialMovingAverage(0.9)
    v1.Saver(ema.variables_to_restore(model)).restore(None, path)
    assert_same_bits(model.fc.weight.data, trained.averages[0].average(trained.model.fc.weight))
    assert name_of(model.fc.weight) == "fc.weight"


def test_restoring_the_averages_into_a_training_model_leaves_its_slots(path):
    training = Training("adam").run(3)
    weight, ema = training.model.fc.weight, training.averages[0]
    before = contents(v1.Saver(training.model).save(None, path))
    v1.Saver(ema.variables_to_restore()).restore(None, path)
    assert_same_bits(weight.data, ema.average(weight))
    averages = {key: before[f"{key}/ExponentialMovingAverage"] for key in ("fc.weight", "fc.bias")}
    assert_same_bits(contents(v1.Saver(training.model).save(None, path)), before | averages)


def test_sparse_tied_and_late_variables_resume(path):
    def run(steps, *, restore=False):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(4, 2, sparse=True), *(nn.Linear(2, 2) for _ in "abc")])
        model[2].weight = model[1].weight
        optimizer, saver = v1.AdamOptimizer(lambda: 0.1, lambda: 0.8), v1.Saver(model)
        if restore:
            saver.restore(None, path)
        for step in steps:
            output = model[2](model[1](model[0](torch.tensor([step % 4]))))
            optimizer.minimize((output if step % 5 else model[3](output)).square().sum())
        return contents(saver.save(None, path))

    expected = run(range(8))
    run(range(3))
    run(range(3, 4), restore=True)
    assert_same_bits(run(range(4, 8), restore=True), expected)


def test_slots_and_the_step_may_also_be_listed(path):
    training = Training("adam").run(2)
    weight, optimizer = training.model.fc.weight, training.optimizers[0]
    listed = {"w": weight, "w/Adam": optimizer.get_slot(weight, "m"), "step": training.step}
    saver = v1.Saver(listed)
    expected = contents(saver.save(None, path))
    assert "global_step" not in expected
    training.run(2)
    saver.restore(None, path)
    assert_same_bits(contents(saver.save(None, path)), expected)


def test_a_restore_names_every_mismatch_and_changes_nothing(path):
    variables = {name: torch.zeros(2) for name in ("fits", "shape", "kind", "absent", "slot")}
    values = {"fits": torch.ones(2), "shape": torch.ones(3), "kind": b"text", "absents": 1}
    values |= {"slot": torch.ones(2), "slot/Adam": torch.ones(3), "global_step": 1.5}
    write_checkpoint(path, values)
    with pytest.raises(CheckpointError) as caught:
        v1.Saver(variables).restore(None, path)
    assert str(caught.value).splitlines()[1:] == [
        "  shape has shape [3] in the checkpoint, but [2] is needed",
        "  kind holds strings in the checkpoint, but numbers in the model",
        "  absent is not in the checkpoint (it has absents)",
        "  global_step must be a whole number >= 0, but is 1.5",
        "  slot/Adam has shape [3] in the checkpoint, but [2] is needed",
    ]
    assert not any(each.any() for each in variables.values())


def test_a_damaged_slot_changes_nothing(path):
    training = Training("adam").run(1)
    saver = v1.Saver(training.model)
    saver.save(None, path)
    with open(path + ".data-00000-of-00001", "r+b") as file:
        file.seek(-12, os.SEEK_END)
        file.write(b"\xff")
    expected = copy.deepcopy(training.run(1).state())
    with pytest.raises(CheckpointError, match="damaged"):
        saver.restore(None, path)
    assert_same_bits(training.state(), expected)


@pytest.mark.parametrize(("saved", "used"), [("centered", "rmsprop"), ("rmsprop", "centered")])
def test_slots_of_other_settings_are_refused(saved, used, path):
    before = Training(saved).run(1)
    v1.Saver(before.model).save(None, path)
    after = Training(used)
    v1.Saver(after.model).restore(None, path)
    with pytest.raises(CheckpointError, match="other settings"):
        after.run(1)


def test_reshape_allows_another_shape_of_the_same_size(path):
    v1.Saver({"w": torch.arange(6.0)}).save(None, path)
    v1.Saver({"w": (w := torch.zeros(2, 3))}, reshape=True).restore(None, path)
    assert w.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_pruning_in_a_copy_never_touches_the_original(tmp_path):
    first = v1.Saver(model := dense(), max_to_keep=2)
    for step in (1, 2):
        first.save(None, tmp_path / "original" / "m", step)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    second = v1.Saver(model, max_to_keep=2)
    second.recover_last_checkpoints(first.last_checkpoints)
    for step in (3, 4):
        second.save(None, tmp_path / "copy" / "m", step)
    assert [step for step, _ in prefixes_in(tmp_path / "original")] == [1, 2]
    assert [step for step, _ in prefixes_in(tmp_path / "copy")] == [3, 4]


def test_another_spelling_does_not_prune_the_new_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saver = v1.Saver(dense(), max_to_keep=1)
    for spelling in ("m", "./m", tmp_path / "m"):
        saver.save(None, spelling, 1)
        saver.restore(None, v1.latest_checkpoint("."))
    assert saver.last_checkpoints == [str(tmp_path / "m-1")]


def test_a_failed_save_keeps_the_only_checkpoint(tmp_path, path, monkeypatch):
    saver = v1.Saver(dense(), max_to_keep=1)
    saver.save(None, path, 1)
    files = sorted(os.listdir(tmp_path))

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(storage, "write", full)
    with pytest.raises(OSError, match="No space"):
        saver.save(None, path, 2)
    assert (sorted(os.listdir(tmp_path)), saver.last_checkpoints) == (files, [path + "-1"])


def test_a_session_can_ask_what_is_covered():
    model, other = dense(), torch.ones(1)
    saver = v1.Saver(model)
    assert saver._covers(model.fc.bias)
    assert saver._uncovered([v1.create_global_step(), other]) == [other]


def test_an_empty_saver_writes_nothing(tmp_path, path):
    assert v1.Saver([], allow_empty=True).save(None, path) is None
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: v1.Saver(), "No variables to save"),
        (lambda path: v1.Saver([torch.ones(1)]), "needs names"),
        (lambda path: v1.Saver({"w": 1.0}), "must be a tensor or a module"),
        (lambda path: v1.Saver(dict.fromkeys("ab", torch.ones(1))), "both 'a' and 'b'"),
        (lambda path: v1.Saver(dense(), max_to_keep=-1), "max_to_keep"),
        (lambda path: v1.Saver(dense(), write_version=1), "V1 can only be read"),
        (lambda path: v1.Saver(nn.LazyLinear(1)).save(None, path), "forward pass"),
        (lambda path: v1.Saver(dense()).save(None, path, 1.5), "global_step"),
        (lambda path: v1.Saver(dense()).save(None, path, None, "a/b"), "without a folder"),
        (lambda path: v1.Saver(dense()).save(None, path, None, "model.ckpt"), "collides"),
        (lambda path: v1.Saver(dense()).restore(None, None), "is None"),
        (lambda path: v1.Saver(dense()).restore(None, path), "not a valid checkpoint"),
    ],
)
def test_bad_input_is_named(call, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        call(path)
