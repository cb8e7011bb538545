"""The table of optimizers. Each row goes through the whole battery."""

import functools
import types
from typing import NamedTuple

import pytest
import torch

import stepwell as sw
from tests.device import device


class MuonForAnyShape(sw.optim.Muon):
    """Gives vectors to its AdamW without a second group, so that one list of tensors serves."""

    def rule(self, w, g, s, h):
        as_adamw = dict(use_muon=False, betas=(0.9, 0.999), lr=h.lr, eps=h.eps, weight_decay=0)
        return super().rule(w, g, s, h if w.ndim > 1 else types.SimpleNamespace(**as_adamw))

    def check_settings(self, group):
        super().check_settings({**group, "params": ()})


class Case(NamedTuple):
    name: str
    settings: dict
    in_torch: bool = True

    def ours(self, params, **options):
        kind = MuonForAnyShape if self.name == "Muon" else getattr(sw.optim, self.name)
        return kind(params, **{**self.settings, **options})

    def torchs(self, params, **options):
        return getattr(torch.optim, self.name)(params, **{**self.settings, **options})

    def __str__(self):
        return "-".join([self.name, *(key for key in self.settings if key != "lr")])


CASES = [
    Case("SGD", dict(lr=0.1)),
    Case("SGD", dict(lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True)),
    Case("SGD", dict(lr=0.1, momentum=0.8, nesterov=True)),
    Case("Adam", dict(lr=0.01)),
    Case("Adam", dict(lr=0.01, betas=(0.6, 0.7), weight_decay=0.1, amsgrad=True, maximize=True)),
    Case("AdamW", dict(lr=0.01)),
    Case("AdamW", dict(lr=0.01, eps=1e-3, weight_decay=0.3, maximize=True)),
    Case("Adagrad", dict(lr=0.1)),
    Case("Adagrad", dict(lr=0.1, lr_decay=0.2, weight_decay=0.1, initial_accumulator_value=0.5)),
    Case("Adadelta", dict(lr=1.0)),
    Case("Adadelta", dict(lr=0.5, rho=0.7, eps=1e-3, weight_decay=0.1, maximize=True)),
    Case("RMSprop", dict(lr=0.01)),
    Case("RMSprop", dict(lr=0.01, alpha=0.8, momentum=0.5, centered=True, weight_decay=0.1)),
    Case("SparseAdam", dict(lr=0.01, weight_decay=0.1), in_torch=False),
    Case("SGD", dict(lr=0.1, momentum=0.9, convention="tensorflow"), in_torch=False),
    Case("Adam", dict(lr=0.01, convention="tensorflow"), in_torch=False),
    Case("RMSprop", dict(lr=0.01, centered=True, convention="tensorflow"), in_torch=False),
    Case("Ftrl", dict(lr=0.1, l1=0.1), in_torch=False),
    Case(
        "Ftrl",
        dict(lr=0.1, lr_power=-0.3, l2_shrinkage=0.1, beta=1, warm_start=True),
        in_torch=False,
    ),
    Case("AdagradDA", dict(lr=0.1, l1=0.1, l2=0.1), in_torch=False),
    Case("ProximalSGD", dict(lr=0.1, l1=0.1, l2=0.1), in_torch=False),
    Case("ProximalAdagrad", dict(lr=0.1, l1=0.1, l2=0.1, weight_decay=0.1), in_torch=False),
    Case("LARS", dict(lr=1.0, eta=0.1), in_torch=False),
    Case(
        "LARS",
        dict(lr=1.0, weight_decay=0.1, nesterov=True, classic_momentum=False),
        in_torch=False,
    ),
    Case("LAMB", dict(lr=0.01, weight_decay=0.1), in_torch=False),
    Case("Lion", dict(lr=0.01, weight_decay=0.1), in_torch=False),
    # These are compared with torch's in test_matrix_optimizers.py, on what torch's can take.
    Case("Adafactor", dict(lr=0.1, eps=(1e-6, 1e-3)), in_torch=False),
    Case("Adagrad", dict(lr=0.1, row_wise=True), in_torch=False),
    Case("Muon", dict(lr=0.01, ns_dtype=torch.float32), in_torch=False),
]

every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_drop_in = pytest.mark.parametrize("case", [c for c in CASES if c.in_torch], ids=str)

RECIPE = dict(clip_norm=2.0, clip_value=0.5, skip_nonfinite=True, ema_decay=0.9)
ALL_OPTIONS = dict(
    **RECIPE, ema_warmup=True, update_clip_norm=0.1, track_updates=True, gradient_noise=0.01
)


def awkward_parameters(dtype=torch.float32):
    """The same values on each call, in every shape and layout that a model can hold."""
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(device(), dtype)

    tensors = [
        random(),
        random(0),
        random(3, 0, 2),
        random(1),
        random(15),
        random(17, 1, 3),
        random(2 * 32768 + 19),
        random(7, 9).t(),
        random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        random(40)[3:],
        random(6, 8)[:, ::2],
    ]
    return [tensor.requires_grad_() for tensor in tensors]


def plain_parameters(dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    shapes = [(5, 7), (7,), (3, 2)]
    return [
        torch.randn(s, generator=generator).to(device(), dtype).requires_grad_() for s in shapes
    ]


def all_parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@functools.lru_cache(maxsize=16)
def _draws(step, forms):
    generator = torch.Generator().manual_seed(100 + step)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape, dtype in forms]


def give_gradients(optimizer, step, *, gaps=False):
    """Values depend only on the step. Every third step's are laid out unlike their parameters."""
    params = all_parameters(optimizer)
    forms = [(p.shape[::-1], torch.complex128 if p.is_complex() else torch.float64) for p in params]
    for index, (param, drawn) in enumerate(zip(params, _draws(step, tuple(forms)), strict=True)):
        values = drawn.to(param.device, param.dtype, copy=True)
        values = values.permute(list(reversed(range(param.dim()))))
        if gaps and (step + index) % 3 == 0:
            param.grad = None
        else:
            param.grad = values if step % 3 == 2 else torch.empty_like(param).copy_(values)


def train(optimizer, steps, **how):
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(optimizer, step, **how)
        optimizer.step()
    return optimizer


def outcome(optimizer):
    """Copies of the weights and of the state that torch has too."""
    params = all_parameters(optimizer)
    states = [optimizer.state.get(param, {}) for param in params]
    return [param.detach().clone() for param in params], [
        # Each back end has its own place for the counter.
        {
            key: value.to("cpu" if key == "step" else value.device, copy=True)
            for key, value in state.items()
        }
        for state in states
    ]


def everything(optimizer):
    return outcome(optimizer), optimizer.state_dict()["stepwell"]
