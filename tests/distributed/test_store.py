"""What ranks that share a folder do when something goes wrong. All cases share three processes."""

import contextlib
import os
import threading
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import stepwell as sw
from stepwell.checkpoint import _manifest, _shards
from stepwell.checkpoint._checkpoint_reader import CheckpointReader
from stepwell.checkpoint._store import Store
from stepwell.distributed._control_group import control_group
from stepwell.distributed._saving import writers
from stepwell.errors import CheckpointError, ClusterError
from stepwell.porting._format import TensorFlowFormat
from tests.checkpoint import runs
from tests.checkpoint.disks import FullDisk, Watched
from tests.distributed import ranks
from tests.distributed.sharded_runs import opened

SIZE = 3
CASES = {}
TABLE = torch.arange(9 * 4096.0).view(9, -1)


def case(function):
    CASES[function.__name__] = function
    return function


def split(tensor, dim=0):
    return distribute_tensor(tensor, case.mesh, [Shard(dim)], src_data_rank=None)


def state_of(step):
    return {
        "models": {"model": {"split": split(TABLE + step), "whole": torch.full((2,), step)}},
        "state": {"own": torch.tensor([step, dist.get_rank()])},
    }


def save(store, *steps):
    for step in steps:
        store.save(step, state_of(step), {})
    return store.wait()


def assert_loads(store, step):
    saved = store.load_newest()
    assert (saved.step, saved.ranks) == (step, SIZE)
    state = _shards.placed(saved.state)
    assert state["state"]["own"].tolist() == [step, dist.get_rank()]
    assert torch.equal(state["models"]["model"]["split"], TABLE + step)


def only_on(rank, context):
    return context if dist.get_rank() == rank else contextlib.nullcontext()


@case
def saves_are_pruned_and_leave_nothing_behind(folder, rank):
    with opened(folder, keep=2) as store:
        assert store.load_newest() is None
        assert save(store, 1, 2, 3, 3) == (3, folder / "step-00000003.1")
        assert store.poll() is None
        assert_loads(store, 3)
        assert runs.names(folder) == ["step-00000002", "step-00000003.1"]
        assert not [
            key for key in control_group().store.list_keys() if store._writers._attempt in key
        ]


@case
def only_the_chief_looks_for_a_folder_that_is_not_there(folder, rank):
    """NFS would remember the answer."""
    run, early, stat, listdir = folder / "new", [], os.stat, os.listdir

    def watched(real):
        def call(path, *args, **options):
            if str(path).startswith(str(run)) and "new" not in listdir(folder):
                early.append(path)
            return real(path, *args, **options)

        return call

    if not rank:
        folder.mkdir(exist_ok=True)
    dist.barrier()
    with mock.patch.multiple(os, stat=watched(stat), listdir=watched(listdir)):
        session = sw.Session(run, model=torch.nn.Linear(1, 1), max_steps=0, progress=False)
        dist.barrier()
        with session:
            assert bool(early) == (rank == 0)


@case
def a_folder_that_is_not_shared_is_refused(folder, rank):
    refusal = pytest.raises(CheckpointError, match="not the same folder on rank 2 as on rank 0")
    with (
        mock.patch.object(writers, "_VISIBLE_SECONDS", 0),
        refusal,
        opened(folder / str(rank // 2)),
    ):
        pass
    with opened(folder / "0"):  # it was unlocked
        assert rank or runs.names(folder / "0") == []


@case
def a_second_run_is_refused_on_all_ranks(folder, rank):
    with opened(folder), pytest.raises(CheckpointError, match="in use by"), opened(folder):
        pass


@case
def tensorflows_format_is_refused(folder, rank):
    with pytest.raises(CheckpointError, match="3 ranks cannot be saved in TensorFlow's format"):
        Store(folder, format=TensorFlowFormat({}, {}), writers=writers.RankWriters(control_group()))


@case
def nothing_is_committed_before_the_last_rank_has_synced(folder, rank):
    class Dawdling(Watched):
        def perform(self, index, name, real, *args):
            time.sleep(0.02)
            assert runs.steps(folder) == []
            return real(*args)

    with opened(folder) as store, only_on(1, Dawdling()) as disk:
        save(store, 1)
    if disk:
        assert disk.log.count("sync_file") == disk.log.count("create") == 3
        assert disk.log[-1] == "sync_folder"


@case
def any_failure_of_any_disk_is_named_and_loses_nothing(folder, rank):
    with opened(folder, keep=None) as store:
        with Watched() as disk:
            save(store, 1)
        # The chief's last operation follows the rename, so the checkpoint is there.
        counts = control_group().gather("the counts", len(disk.log) - (rank == 0))
        for failing in (0, 2):
            for operation in range(counts[failing]):
                expected = (OSError, "No space")
                if rank != failing:
                    expected = (ClusterError, f"Rank {failing} failed in the save of step 2.*space")
                with (
                    only_on(failing, FullDisk(operation)),
                    pytest.raises(expected[0], match=expected[1]),
                ):
                    save(store, 2)
                assert_loads(store, 1)
                assert runs.names(folder) == ["step-00000001"]
                dist.barrier()
        save(store, 2)
        assert_loads(store, 2)


@case
def state_that_one_rank_cannot_save_keeps_nobody_waiting(folder, rank):
    with opened(folder) as store:
        for failing in (0, 1):
            state = state_of(1) | {"hooks": print if rank == failing else None}
            with pytest.raises(
                TypeError if rank == failing else ClusterError, match="hooks cannot"
            ):
                store.save(1, state, {}, background=False)
        partial = DTensor.from_local(torch.ones(2), case.mesh, [Partial()])
        with pytest.raises(TypeError, match="yet to be reduced"):
            store.save(1, {"state": partial}, {})
        with pytest.raises(TypeError, match="split over ranks"):
            runs.save(folder / f"alone-{rank}", 1, state=state_of(1))
        assert store.load_newest() is None


@case
def shards_that_do_not_make_a_whole_are_not_committed(folder, rank):
    with opened(folder) as store:
        for state, message in [
            ({"x": split(TABLE)} if rank != 1 else {}, "not in the state of rank 1"),
            ({"x": split(TABLE[: 9 - rank // 2])}, r"\[8, 4096\] on rank 2"),
        ]:
            with pytest.raises(ClusterError if rank else CheckpointError, match=message):
                store.save(1, {"state": state}, {}, background=False)
        assert store.load_newest() is None


@case
def a_missing_rank_is_named_and_its_late_files_are_not_used(folder, rank):
    with opened(folder) as store:
        save(store, 1)
        for missing in (2, 0):
            message = f"Rank {missing} did not finish the save of step {5 + missing}"
            with mock.patch.object(control_group(), "timeout", 1.0 if missing else 0.1):
                if rank != missing:
                    with pytest.raises(ClusterError, match=message):
                        save(store, 5 + missing)
            dist.barrier()
            if rank == missing == 2:
                with pytest.raises(ClusterError, match=message):
                    save(store, 7)
            assert_loads(store, 1)
        save(store, 8)
        assert runs.steps(folder) == [1, 8]


@case
def a_run_that_has_lost_a_rank_does_not_wait_out_its_save(folder, rank):
    with mock.patch.object(writers, "_GRACE_SECONDS", 0), contextlib.ExitStack() as stack:
        if rank == 0:
            stack.enter_context(pytest.raises(ClusterError, match=r"^lost\nRanks 1, 2 did not"))
        store = stack.enter_context(opened(folder))
        if rank == 0:
            start = time.monotonic()
            store.save(1, state_of(1), {})
            raise ClusterError("lost")
    assert rank or time.monotonic() - start < control_group().timeout


@case
def a_store_that_is_cut_off_ends_the_wait(folder, rank):
    mended = threading.Event()

    def blocked(*_):
        mended.wait()
        raise ClusterError("too late")

    with opened(folder) as store, mock.patch.object(control_group(), "timeout", 0.1):
        with (
            mock.patch.multiple(dist.PrefixStore, check=blocked),
            pytest.raises(ClusterError, match="the store does not answer"),
        ):
            save(store, 1)
        mended.set()
        for thread in [thread for thread in threading.enumerate() if thread.name == "save"]:
            thread.join()


@case
def all_go_back_when_any_one_file_is_damaged(folder, rank):
    with opened(folder) as store:
        save(store, 1)
        names = runs.names(folder / "step-00000001")
        assert len(names) == 12
        for step, name in enumerate(names, 2):
            path = save(store, step)[1]
            dist.barrier()
            if rank == 0:
                runs.flip(path / name) if step % 3 else (path / name).unlink()
            with only_on(0, pytest.warns(UserWarning, match=f"{name}.*set aside")):
                assert_loads(store, 1)
            assert (folder / f"damaged-{path.name}").exists()
        dist.barrier()
        if rank == 0:
            runs.flip(folder / "step-00000001" / "shards-2.safetensors")
        with (
            only_on(0, pytest.warns(UserWarning, match="set aside")),
            pytest.raises(CheckpointError, match=r"Every checkpoint .* is damaged"),
        ):
            store.load_newest()


@case
def damage_that_only_one_machine_sees_sets_nothing_aside(folder, rank):
    with opened(folder) as store:
        path = save(store, 1)[1]
        stale = _manifest.DamageError(path, "manifest.json is missing")
        with (
            only_on(1, mock.patch.object(_manifest, "read", side_effect=stale)),
            pytest.raises(CheckpointError, match=r"Rank 1 finds .* rank 0 does not"),
        ):
            store.load_newest()
        assert_loads(store, 1)


@case
def a_rank_reads_only_its_share(folder, rank):
    if rank == 0:
        runs.save(folder / "whole", 1, state={"models": {"model": {"split": TABLE + 1}}})
    with opened(folder / "split") as store:
        save(store, 1)
    for name in ("split", "whole"):
        with opened(folder / name) as store:
            with mock.patch.object(os, "preadv", wraps=os.preadv) as reads:
                saved = store.load_newest().state["models"]["model"]["split"]
                verified = sum(len(call.args[1][0]) for call in reads.call_args_list)
                reads.reset_mock()
                shard = _shards.placed(saved, split(TABLE)).to_local()
                read = sum(len(call.args[1][0]) for call in reads.call_args_list)
            assert torch.equal(shard, (TABLE + 1).chunk(SIZE)[rank])
            assert shard.nbytes <= read < shard.nbytes + 1000
            assert (
                TABLE.nbytes
                < sum(control_group().gather("the sizes", verified))
                < TABLE.nbytes + 10_000
            )
            columns = _shards.placed(saved, split(TABLE, dim=1)).to_local()
            assert torch.equal(columns, (TABLE + 1).chunk(SIZE, dim=1)[rank])


@case
def more_files_than_can_be_held_open_are_read(folder, rank):
    with opened(folder) as store:
        path = save(store, 1)[1]
    with (
        mock.patch("stepwell.checkpoint._checkpoint_reader._MOST_HELD", 2),
        contextlib.closing(CheckpointReader(path)) as read,
    ):
        read.verify()
        assert len(read._files) == 2
        assert torch.equal(read.decode(read.tree())["models"]["model"]["split"], TABLE + 1)


def run_cases(root):
    """The first failure ends it, since the ranks are then out of step."""
    os.fsync = lambda descriptor: None
    case.mesh = init_device_mesh("cpu", (SIZE,))
    outcomes = {}
    for name, function in CASES.items():
        try:
            function(root / name, dist.get_rank())
            dist.barrier()
        except BaseException:
            return outcomes | {name: traceback.format_exc()}
        outcomes[name] = "passed"
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return ranks.results(SIZE, run_cases, root, scratch=root, timeout=20)


@pytest.mark.parametrize("name", CASES)
def test_on_three_ranks(outcomes, name):
    found = [each.get(name, "an earlier case failed") for each in outcomes]
    assert found == ["passed"] * SIZE, "\n".join(found)
