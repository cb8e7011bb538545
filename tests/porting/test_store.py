"""Sessions that save in TensorFlow's format."""

import contextlib
import shutil
import warnings

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell import porting, storage
from stepwell.checkpoint._store import Store
from stepwell.checkpoint._tensorflow import read_state
from stepwell.errors import CheckpointError
from stepwell.porting._format import TensorFlowFormat
from tests.checkpoint import values
from tests.checkpoint.disks import FullDisk, PowerCuts, Watched, read_image, write_image
from tests.checkpoint.runs import described, flip
from tests.helpers import assert_same_bits
from tests.porting.cases import FOLDER, Cnn, cnn_loss, cnn_optimizer
from tests.porting.test_flatten import Net, X, by_branching

OLD, NEW = 1, 2
DATA = ".data-00000-of-00001"
CASES = pytest.mark.parametrize(("keep", "step"), [(1, 2), (2, 2), (1, 1)])


def names(folder):
    return sorted(
        p.name for p in folder.iterdir() if not p.name.startswith((".stepwell-l", "events"))
    )


def files(*steps):
    return ["checkpoint", *(f"model.ckpt-{s}{end}" for s in steps for end in (DATA, ".index"))]


def run(folder, steps, format="tensorflow", **options):
    torch.manual_seed(0)
    model = Cnn()
    optimizer = cnn_optimizer(model)
    hooks = [sw.hooks.Checkpointer(every_steps=2, format=format, **options)]
    parts = dict(model=model, optimizer=optimizer, data=range(100), progress=False)
    with sw.Session(folder, max_steps=steps, hooks=hooks, **parts) as session:
        for batch in session:
            session.minimize(cnn_loss(model, batch) * torch.rand(()))
            session.log(distance=abs(session.step - 1))
    return model, optimizer


def bits(model, optimizer):
    return described([model.state_dict(), optimizer.state_dict()])


@contextlib.contextmanager
def opened(folder, **options):
    store = Store(folder, format=TensorFlowFormat({"model": nn.Linear(2, 3)}, {}), **options)
    store.open()
    with contextlib.closing(store):
        yield store


def state_of(value):
    weights = {"weight": torch.arange(6.0).view(3, 2) + value, "bias": torch.zeros(3)}
    return {"models": {"model": weights}, "state": {"value": value}}


def save(folder, *steps):
    with opened(folder) as store:
        for step in steps:
            store.save(step, state_of(step), {})


def restored_value(folder):
    """Start on a folder, which must hold a whole state that TensorFlow would find too."""
    named = read_state(folder).model_checkpoint_path
    assert sw.load_variable(named, "kernel").shape == (2, 3)
    with opened(folder) as store:
        saved = store.load_newest()
    value = saved.state["state"]["value"]
    assert described(saved.state) == described(state_of(value))
    assert read_state(folder).model_checkpoint_path == str(saved.path)
    stems = {name.removesuffix(".index") for name in names(folder) if name.endswith(".index")}
    assert {name.partition(".data")[0] for name in names(folder) if ".index" not in name} == {
        "checkpoint",
        *stems,
    }
    return value


def test_a_resumed_run_has_the_same_bits_and_finds_its_format(tmp_path):
    run(tmp_path / "cut", 3)
    resumed = run(tmp_path / "cut", 10, format=None, keep=2)
    assert bits(*resumed) == bits(*run(tmp_path / "whole", 10, format="stepwell"))
    assert names(tmp_path / "cut") == files(10, 8)


def test_the_files_are_those_that_an_export_would_be(tmp_path):
    model, optimizer = run(tmp_path / "run", 3)
    porting.save(tmp_path / "export", model, optimizer)
    assert_same_bits(*(dict(sw.load_checkpoint(tmp_path / name)) for name in ("run", "export")))


def test_any_state_comes_back_as_it_was(tmp_path):
    model = nn.ModuleDict(dict(rnn=nn.LSTM(2, 2), conv=nn.Conv2d(2, 2, 2).bfloat16()))
    model.to(memory_format=torch.channels_last).register_buffer("global_step", torch.ones(2))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer("empty", torch.zeros(0, 2))
    state = {"models": {"model": model.state_dict()}, "state": values.version_1()["state"]}
    store = Store(tmp_path, format=TensorFlowFormat({"model": model}, {}))
    store.open()
    with contextlib.closing(store):
        store.save(4, state, {})
        restored = store.load_newest().state
    assert described(restored) == described(state)
    assert restored["models"]["model"]["conv.weight"].stride() == model.conv.weight.stride()
    assert sw.load_checkpoint(tmp_path).step == 4


def test_a_doubtful_flatten_is_told_and_read_back_as_it_was_saved(tmp_path):
    model, fresh = Net(by_branching), Net(by_branching)
    hooks = [sw.hooks.Checkpointer(format="tensorflow")]
    with (
        pytest.warns(UserWarning, match="features of 'fc'.*flatten="),
        sw.Session(tmp_path, model=model, hooks=hooks, progress=False),
    ):
        pass
    sw.init_from_checkpoint(tmp_path, fresh, example=X)
    assert_same_bits(fresh.fc.weight, model.fc.weight)


def test_the_best_is_kept_and_an_export_is_left_alone(tmp_path):
    model, _ = run(tmp_path, 2, keep=1, keep_best="distance")
    porting.save(tmp_path / "export-1", model)
    run(tmp_path, 6, keep=1, keep_best="distance")
    assert set(names(tmp_path)) == {*files(2, 6), "export-1.index", f"export-1{DATA}"}
    assert sw.best_checkpoint(tmp_path) == str(tmp_path / "model.ckpt-2")


@pytest.mark.parametrize(
    ("saved", "asked", "message"),
    [("stepwell", "tensorflow", "stepwell's own format"), ("tensorflow", "stepwell", "no format")],
)
def test_a_folder_in_the_other_format_is_refused(tmp_path, saved, asked, message):
    run(tmp_path, 2, saved)
    before = read_image(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        run(tmp_path, 4, asked)
    assert read_image(tmp_path) == before


@pytest.mark.parametrize("format", [None, "stepwell", "tensorflow"])
@pytest.mark.parametrize("name", ["model.ckpt-50", "cnn"])
def test_a_run_of_tensorflows_is_left_as_it_is(tmp_path, format, name):
    for end in (".index", DATA):
        shutil.copy(FOLDER / f"cnn{end}", tmp_path / f"{name}{end}")
    before = read_image(tmp_path)
    with pytest.raises(CheckpointError, match=r"init=lambda: stepwell.porting.load"):
        run(tmp_path, 4, format)
    assert read_image(tmp_path) == before


@pytest.mark.parametrize("end", [".index", DATA])
@pytest.mark.parametrize("harm", [lambda file: flip(file, 9), lambda file: file.unlink()])
def test_damage_is_set_aside_and_never_leads_to_a_fresh_start(tmp_path, end, harm):
    save(tmp_path, 1, 2)
    harm(tmp_path / f"model.ckpt-2{end}")
    with opened(tmp_path) as store, pytest.warns(UserWarning, match="set aside"):
        assert store.load_newest().step == 1
    assert list((tmp_path / "damaged-model.ckpt-2").iterdir())
    harm(tmp_path / f"model.ckpt-1{end}")
    for format in ["tensorflow", "tensorflow", None, "stepwell"]:
        with warnings.catch_warnings(action="ignore"), pytest.raises(CheckpointError):
            run(tmp_path, 4, format)


def test_one_writer_at_a_time(tmp_path):
    with opened(tmp_path), pytest.raises(CheckpointError, match="in use"):
        run(tmp_path, 1)


@CASES
def test_a_power_cut_leaves_the_old_or_the_new_and_after_the_save_the_new(tmp_path, keep, step):
    save(folder := tmp_path / "run", OLD)
    with opened(folder, keep=keep) as store, PowerCuts(folder) as disk:
        store.save(step, state_of(NEW), {}, background=False)

    def check(image):
        value = restored_value(write_image(tmp_path / "copy", image))
        shutil.rmtree(tmp_path / "copy")
        return value

    assert {check(image) for image in disk.images} == {OLD, NEW}
    assert {check(image) for image in disk.outcomes()} == {NEW}


def test_a_power_cut_in_the_first_save_leaves_a_folder_that_can_start(tmp_path):
    with opened(tmp_path / "run") as store, PowerCuts(tmp_path / "run") as disk:
        store.save(1, state_of(1), {}, background=False)
    steps = set()
    for number, image in enumerate(disk.images):
        with opened(write_image(tmp_path / str(number), image)) as store:
            steps.add(getattr(store.load_newest(), "step", None))
    assert steps == {None, 1}


@CASES
@pytest.mark.parametrize("stays_full", [False, True])
def test_a_full_disk_reaches_the_caller_and_loses_nothing(tmp_path, keep, step, stays_full):
    save(tmp_path / "count", OLD)
    with opened(tmp_path / "count", keep=keep) as store, Watched() as disk:
        store.save(step, state_of(NEW), {}, background=False)
    for failing in range(len(disk.log)):
        save(folder := tmp_path / str(failing), OLD)
        with opened(folder, keep=keep) as store, FullDisk(failing, stays_full):
            store.save(step, state_of(NEW), {})
            with pytest.raises((OSError, UserWarning)) as raised:
                store.wait()
            assert stays_full or not list(folder.glob(f"{storage.TEMPORARY}*"))
        assert restored_value(folder) in ({OLD, NEW} if raised.type is OSError else {NEW})
