"""What TensorBoard's three loaders, and ours, make of a folder."""

import contextlib
import errno
import subprocess
import time
from unittest import mock

import grpc
import tensorboard_data_server
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider
from tensorboard.util import tensor_util

from stepwell import storage
from stepwell.formats import record_runs
from stepwell.formats.protos.event import Event


def accumulated(folder):
    return event_accumulator.EventAccumulator(str(folder), dict(scalars=0, histograms=0)).Reload()


def scalars(folder):
    return scalars_in(accumulated(folder))


def scalars_in(loaded):
    return {t: [(e.step, e.value) for e in loaded.Scalars(t)] for t in loaded.Tags()["scalars"]}


def for_plugins(folder):
    return plugin_event_accumulator.EventAccumulator(str(folder), dict(tensors=0)).Reload()


def tensors_in(loaded):
    return {
        tag: [(e.step, tensor_util.make_ndarray(e.tensor_proto).tolist()) for e in events]
        for tag in loaded.Tags()["tensors"]
        if (events := loaded.Tensors(tag))
    }


def served_scalars(folder, scratch, last_tag):
    """From the data server behind `tensorboard --logdir`, once it has read up to `last_tag`."""
    port = scratch / "port"
    command = [tensorboard_data_server.server_binary(), f"--logdir={folder}", "--reload=once"]
    command += ["--host=127.0.0.1", "--port=0", f"--port-file={port}", "--die-after-stdin"]
    deadline = time.monotonic() + 60
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            while not (port.exists() and port.read_text().endswith("\n")):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            address = f"127.0.0.1:{port.read_text().strip()}"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
                tags = {}
                while last_tag not in tags:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
                    tags = provider.read_scalars(
                        RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
                    ).get(".", {})
        finally:
            server.kill()
    return {tag: [(point.step, point.value) for point in points] for tag, points in tags.items()}


def values_in(path):
    events = map(Event.FromString, record_runs.read_file(path))
    return [(value.tag, event.step) for event in events for value in event.summary.value]


@contextlib.contextmanager
def small_disk():
    """Record files opened in this block can grow by `disk.free` bytes in all."""
    disk = mock.Mock(free=1 << 30)

    def append(file, data):
        if not disk.free:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = file.write(data[: disk.free])
        disk.free -= written
        return written

    with mock.patch.object(storage, "append", append):
        yield disk
