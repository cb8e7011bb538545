"""Imported graphs against the same models in torch, and an Estimator against TensorFlow's own.

The Estimator needs STEPWELL_TF1_PYTHON, a Python with TensorFlow 1.15.
"""

import contextlib
import math
import os
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepwell as sw
from benchmarks.harness import Table, duration, interleave, ratio_and_range

GRAPHS = Path(__file__).with_name("graphs")  # record_graphs.py writes them
TURN = 50  # steps of an Estimator


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after, 1e-3, 0.01)]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), *dense(2048, 256), nn.Linear(256, 10))


def mlp() -> nn.Module:
    return nn.Sequential(*dense(784, 512), *dense(512, 256), nn.Linear(256, 10))


def dense(before: int, after: int) -> list[nn.Module]:
    return [nn.Linear(before, after), nn.ReLU(inplace=True), nn.Dropout()]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 256, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(256, 10))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(x)[0][:, -1])
        return logits


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "CNN": (cnn, (64, 32, 32, 3)),
    "MLP": (mlp, (128, 784)),
    "LSTM": (Recurrent, (32, 50, 64)),
}


def training(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    """The rate is too low to learn the one batch, whose gradients would then turn denormal."""
    optimizer = sw.optim.Adam(model.parameters(), lr=1e-7)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def imported(name: str, x: Tensor, labels: Tensor) -> Callable[[], None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is no checkpoint")
        run = sw.graph.import_run(GRAPHS / f"{name.lower()}.meta")
    model = run.module(["inputs", "labels", "training"], ["loss"])
    return training(model, lambda: model(x, labels, True))


def by_hand(model: nn.Module, x: Tensor, labels: Tensor) -> Callable[[], None]:
    return training(model, lambda: F.cross_entropy(model(x), labels))


def contenders(name: str) -> dict[str, Callable[[], None]]:
    build, shape = MODELS[name]
    x, labels = torch.randn(shape), torch.randint(10, shape[:1])
    found = {"imported": imported(name, x, labels)}
    if x.ndim < 4:
        return found | {"torch": by_hand(build(), x, labels)}
    for layout in (torch.contiguous_format, torch.channels_last):
        model = build().to(memory_format=layout)  # type: ignore[call-overload]
        found[str(layout)] = by_hand(model, x.movedim(3, 1).clone(memory_format=layout), labels)
    return found


def layers(only: str) -> None:
    table = Table(
        "One training step (forward, backward, and the same Adam) of a graph imported from "
        "TensorFlow, and how many times as long it takes as the model written in torch. The CNN's "
        "peer has the quicker of torch's memory formats; the LSTM's is the fused `nn.LSTM`.",
        {"Model": 5, "imported": 9, "torch": 9, "ratio": 0},
    )
    for name in MODELS:
        if only in name:
            times = interleave(contenders(name), rounds=21, seconds=0.2)
            peer = min(times.keys() - {"imported"}, key=lambda each: sum(times[each]))
            cells = duration(times["imported"]), duration(times[peer])
            table.row(name, *cells, ratio_and_range(times, "imported", peer))


@contextlib.contextmanager
def in_tensorflow(python: str, batch_size: int) -> Iterator[tuple[str, Callable[[], float]]]:
    """An Estimator's folder, and what makes a turn of steps and returns the last loss."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        script, threads = Path(__file__).with_name("estimator_op.py"), torch.get_num_threads()
        command = [python, str(script), folder, str(batch_size), str(threads)]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True) as child:
            # Between its turns it is suspended, or its pipeline would parse ahead on our time.
            process = psutil.Process(child.pid)

            def turn() -> float:
                assert child.stdin and child.stdout  # noqa: PT018
                process.resume()
                print(TURN, file=child.stdin, flush=True)
                if not (answer := child.stdout.readline()):
                    log.seek(0)
                    raise RuntimeError(f"TensorFlow failed:\n{log.read()}")
                process.suspend()
                return float(answer)

            try:
                yield folder, turn
            finally:
                process.resume()


@contextlib.contextmanager
def in_stepwell(folder: str, batch_size: int) -> Iterator[Callable[[], float]]:
    run = sw.graph.import_run(folder)
    model = run.module(run.features, run.losses)
    data = sw.data.TFRecordDataset(
        Path(folder, "records"), batch_size=batch_size, features=run.features
    )
    with sw.Session(model=model, optimizer=run.optimizers(), data=data, progress=False) as session:
        batches = iter(session)

        def turn() -> float:
            for _ in range(TURN):
                session.minimize(loss := model(**next(batches)))
            return float(loss.item())

        yield turn


def estimator(python: str) -> None:
    table = Table(
        "One step of a combined Estimator from its records: imported and in a `Session`, and under "
        "TensorFlow 1.15's `Estimator.train`. Neither writes summaries or checkpoints.",
        {"Batch": 5, "imported": 9, "TensorFlow": 9, "TensorFlow / imported": 0},
    )
    for batch_size in (128, 1024):
        with in_tensorflow(python, batch_size) as (folder, theirs):
            wanted = theirs()
            with in_stepwell(folder, batch_size) as ours:
                if not math.isclose(loss := ours(), wanted, rel_tol=1e-2):
                    raise RuntimeError(f"The loss is {loss}, where TensorFlow's is {wanted}")
                turns = interleave({"imported": ours, "TensorFlow": theirs})
        times = {name: [each / TURN for each in turns[name]] for name in turns}
        speed = ratio_and_range(times, "TensorFlow", "imported")
        table.row(str(batch_size), *map(duration, times.values()), speed)


def main(only: str) -> None:
    if any(only in name for name in MODELS):
        layers(only)
    if only in "Estimator":
        if python := os.environ.get("STEPWELL_TF1_PYTHON"):
            estimator(python)
        else:
            print("\nLeft out the Estimator, which needs STEPWELL_TF1_PYTHON.")
