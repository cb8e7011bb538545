"""Records the archives: `PYTHONPATH=CHECKOUT_OF_174b0e0/src python -m tests.released.record`."""

import contextlib
import io
import json
import shutil
import socket
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.released import PICKLES, RUNS, objects, programs
from tests.released.parts import Pause


def _pause_and_continue(program, root, finished):
    """Leaves the paused run in `root`, and returns what a copy of it ended with."""
    name, barrier = program.__name__, dist.barrier if dist.is_initialized() else lambda: None
    Pause.step = programs.PAUSE
    program(root / name)
    barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        shutil.copytree(root, finished, dirs_exist_ok=True, ignore=_other_than(name, root))
    barrier()
    Pause.step = None
    return program(finished / name)


def _other_than(name, root):
    return lambda folder, names: [n for n in names if Path(folder) == root and Path(n).stem != name]


def _rank(rank, root, finished):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{finished}/store", rank=rank, world_size=2)
    for program in programs.ON_TWO_RANKS:
        ending = _pause_and_continue(program, root, finished)
        (root / f"{program.__name__}-{rank}.json").write_text(json.dumps(ending))
    dist.destroy_process_group()


def record_runs(root, finished):
    for program in programs.ALONE:
        ending = _pause_and_continue(program, root, finished)
        (root / f"{program.__name__}-0.json").write_text(json.dumps(ending))
    torch.multiprocessing.spawn(_rank, (root, finished), nprocs=2)


def record_pickles(root, finished):
    with contextlib.chdir(root):
        for name, case in objects.CASES.items():
            objects.Pickler(content := io.BytesIO()).dump(case.make())
            Path(f"{name}.pickle").write_bytes(content.getvalue())
    shutil.copytree(root, finished, dirs_exist_ok=True)
    with contextlib.chdir(finished):
        for name in objects.CASES:
            with open(f"{name}.pickle", "rb") as file:
                outcome = objects.outcome(name, objects.Unpickler(file).load())
            (root / f"{name}.json").write_text(json.dumps(outcome))


def _anonymous(entry):
    entry.name = entry.name.replace(socket.gethostname(), "host")
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    torch.set_num_threads(1)
    for record, archive in [(record_pickles, PICKLES), (record_runs, RUNS)]:
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as finished:
            record(Path(root), Path(finished))
            with tarfile.open(archive, "x:xz") as packed:
                packed.add(root, ".", filter=_anonymous)
