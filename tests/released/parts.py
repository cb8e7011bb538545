"""A model and data whose bits are the same on any CPU.

Each operation is elementwise, and each sum has two terms or a written order, so neither BLAS nor
the width of a vector register has a say.
"""

import dataclasses
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import stepwell as sw


def ramp(*shape, turn=7):
    """Uneven numbers between -1 and 1, without a generator."""
    return ((torch.arange(np.prod(shape)) * turn + 3) % 17 - 8).div(8.5).view(shape)


class Model(nn.Module):
    """It has noise and a running statistic, and takes batches of two rows."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(ramp(4)), nn.Parameter(ramp(4, turn=5))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean.copy_(self.mean * 0.75 + (x[0] + x[1]) * 0.125)
            x = x + torch.rand(x.shape) * 0.25
        return (x - self.mean) * self.scale + self.shift


def squared_error(output, target):
    error = output - target
    return sum((error * error).flatten().unbind()) / 8


def points(count: int = 16):
    return TensorDataset(ramp(count, 4), ramp(count, 4, turn=11))


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random() / 4 + np.random.rand() / 4, y


class Stream(IterableDataset):
    """It keeps its own position."""

    def __init__(self):
        self.points, self.position = points(), 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.points[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Tally(sw.hooks.PeriodicHook):
    """Its state is every loss that it has seen."""

    def __init__(self, every_steps: int = 1):
        super().__init__(every_steps=every_steps)
        self.seen = []

    def fire(self, session):
        self.seen.append([session.step, float(session.metrics["loss"])])

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = list(state["seen"])


class Pause(sw.Hook):
    """Stops at the step that the recorder sets."""

    step = None

    def after_step(self, session):
        if session.step == Pause.step:
            session.request_stop()


def plain(value):
    """`value` in JSON's types, with every bit of its numbers."""
    if isinstance(value, torch.Tensor) and hasattr(value, "full_tensor"):
        value = value.full_tensor()
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.tolist())
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)
