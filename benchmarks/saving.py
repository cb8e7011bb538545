"""What saving 500 MB costs a training loop, against torch.save and safetensors."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import fsspec
import safetensors.torch
import torch

from benchmarks.harness import Table, Times, duration, ratio, ratio_and_range
from benchmarks.shapes import MODELS
from stepwell.checkpoint._store import Store

_BYTES = 500_000_000
_ROUNDS = 5
_STATUS = Path("/proc/self/status")
_ROWS = {  # each with what it is compared to
    "torch.save": "torch.save",
    "torch.save and fsync": "torch.save",
    "safetensors' save_file": "torch.save",
    "stepwell: pause of the first save, new buffer": "torch.save",
    "stepwell: pause of the first save, buffer reserved": "torch.save",
    "stepwell: pause of a later save": "torch.save",
    "stepwell: pause, and training time lost to the writer": "torch.save",
    "stepwell: until checksummed and synced": "torch.save and fsync",
    "torch.load": "torch.load",
    "stepwell: verified load": "torch.load",
}


def _weights() -> dict[str, torch.Tensor]:
    """ResNet-50's tensors, over and over: a few large ones and many small ones."""
    weights, size = {}, 0
    while True:
        for shape in MODELS["ResNet-50"]:
            weights[f"w{len(weights)}"] = tensor = torch.randn(shape)
            if (size := size + tensor.nbytes) >= _BYTES:
                return weights


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", _STATUS.read_text())[1]) * 1024 / 1e6


def _extra_memory(work: Callable[[], object]) -> str:
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return "-"
    before = _megabytes("VmRSS")
    work()
    return f"{_megabytes('VmHWM') - before:.0f} MB"


def _training_step() -> Callable[[], None]:
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    batch = torch.randn(32, 64)
    return lambda: model(batch).sum().backward()


def _time_lost(store: Store, state: object) -> float:
    """How much longer the steps made during a save take than as many steps alone."""
    step, count = _training_step(), 0
    start = time.perf_counter()
    store.save(3, state, {})
    while store.poll() is None:
        step()
        count += 1
    middle = time.perf_counter()
    for _ in range(count):
        step()
    return (middle - start) - (time.perf_counter() - middle)


def _round(folder: Path, weights: dict[str, torch.Tensor], times: Times) -> None:
    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times[name].append(time.perf_counter() - start)

    state = {"models": {"model": weights}}
    with timed("safetensors' save_file"):
        safetensors.torch.save_file(weights, folder / "plain")
    (folder / "plain").unlink()
    with timed("torch.save and fsync"):
        with timed("torch.save"):
            torch.save(state, folder / "torch")
        with open(folder / "torch", "r+b") as file:
            os.fsync(file.fileno())
    with timed("torch.load"):
        loaded = torch.load(folder / "torch")
    del loaded

    with contextlib.closing(Store(folder / "run")) as store:
        store.open()
        with timed("stepwell: pause of the first save, new buffer"):
            store.save(0, state, {})
        store.close()
        store.open()
        store.reserve(state)
        time.sleep(1)  # the steps before the first save
        with timed("stepwell: pause of the first save, buffer reserved"):
            store.save(1, state, {})
        store.wait()
        with timed("stepwell: until checksummed and synced"):
            with timed("stepwell: pause of a later save"):
                store.save(2, state, {})
            store.wait()
        lost = _time_lost(store, state)
        times["stepwell: pause, and training time lost to the writer"].append(lost)
        store.load_newest()  # into the page cache, which our writes bypass
        with timed("stepwell: verified load"):
            loaded = store.load_newest()
    assert all(map(torch.equal, loaded.state["models"]["model"].values(), weights.values()))


@contextlib.contextmanager
def _bucket() -> Iterator[str]:
    """An empty bucket of moto's S3 server, which runs on loopback in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = dict(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    own |= dict(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true")
    own |= dict(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    others = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        mock.patch.dict(os.environ, others | own, clear=True),
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            fsspec.filesystem("s3", endpoint_url=own["AWS_ENDPOINT_URL"]).mkdir("benchmark")
            yield "s3://benchmark"
        finally:
            server.kill()


def _remote(state: object) -> None:
    times: Times = defaultdict(list)
    with (
        _bucket() as bucket,
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Store(folder, keep=1)) as disk,
        contextlib.closing(Store(bucket, keep=1)) as remote,
    ):
        remote.open()
        memory = _extra_memory(lambda: remote.save(0, state, {}, background=False))
        disk.open()
        disk.save(0, state, {}, background=False)
        for step in range(1, _ROUNDS + 1):
            for name, store in {"a disk": disk, "a bucket": remote}.items():
                start = time.perf_counter()
                store.save(step, state, {})
                times[f"pause of a save to {name}"].append(time.perf_counter() - start)
                store.wait()
    table = Table(
        f"Saving 500 MB to moto's S3 server on loopback. Peak extra memory: {memory}.",
        {"What": max(map(len, times)), "Time": 9, "Ratio to the disk": 20},
    )
    for name in times:
        to_disk = ratio_and_range(times, name, "pause of a save to a disk")
        table.row(name, duration(times[name]), to_disk)


def main(only: str) -> None:
    weights = _weights()
    state = {"models": {"model": weights}}
    if only in "pause of a save to a bucket":
        _remote(state)
    if not any(only in name for name in _ROWS):
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Store(folder)) as store:
        store.open()
        memory = _extra_memory(lambda: [store.save(n, state, {}, background=False) for n in (1, 2)])
    times: Times = defaultdict(list)
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            _round(Path(folder), weights, times)

    size = sum(tensor.nbytes for tensor in weights.values()) / 1e6
    table = Table(
        f"Saving {size:.0f} MB in {len(weights)} tensors to {tempfile.gettempdir()}, the median "
        f"of {_ROUNDS} rounds. Loads come from the page cache. Peak extra memory: {memory}.",
        {"What": max(map(len, _ROWS)), "Time": 9, "Ratio": 6, "To": 20},
    )
    for name, peer in _ROWS.items():
        if only in name:
            table.row(name, duration(times[name]), ratio(times, name, peer), peer)
