"""Opens the runs of tests/oracle/record_graph_training.py, and trains them as TensorFlow did."""

import functools
import json
import tarfile

import torch

import stepwell as sw
from tests.helpers import lasting_folder
from tests.oracle import ANSWERS
from tests.oracle.graph_training_inputs import batch


@functools.cache
def _unpacked():
    folder = lasting_folder("stepwell-graphs-")
    with tarfile.open(ANSWERS / "graph_training.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def prefix(name):
    return _unpacked() / name / "model"


def load(name):
    return sw.graph.import_run(prefix(name))


def answer(name):
    return json.loads((_unpacked() / name / "answer.json").read_text())


def inputs(name, number):
    """What TensorFlow was fed in this step after the checkpoint."""
    values = batch(100 + number)
    return [torch.as_tensor(values[each.split("/")[-1]]) for each in answer(name)["inputs"]]


def train(name, run, optimizers, steps=None):
    """The losses of each step, in which the optimizers take turns."""
    recorded = answer(name)
    modules = [run.module(recorded["inputs"], each.losses) for each in optimizers]
    found = []
    for number in range(steps or len(recorded["losses"])):
        found.append([])
        for module, optimizer in zip(modules, optimizers, strict=True):
            parts = module(*inputs(name, number))
            loss = sum(parts) if isinstance(parts, tuple) else parts.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found[-1].append(loss.item())
    return found


def assert_follows(name, run, *optimizers):
    """The losses, and all weights and buffers at the end, are TensorFlow's."""
    recorded = answer(name)
    losses = train(name, run, optimizers)
    torch.testing.assert_close(losses, recorded["losses"], rtol=2e-5, atol=1e-6)
    for key, value in run.variables.items():
        if not key.endswith("/ExponentialMovingAverage"):  # which the optimizer keeps
            wanted = torch.tensor(recorded["after"][key], dtype=value.dtype)
            torch.testing.assert_close(
                value.detach(),
                wanted,
                rtol=1e-4,
                atol=5e-6,
                msg=lambda text: f"{key}: {text}",  # noqa: B023
            )
