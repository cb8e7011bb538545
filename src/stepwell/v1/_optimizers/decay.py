"""TensorFlow's decay functions. As in its eager mode, each returns a callable that gives the rate.

The step and the numbers may be tensors, which are read at each call, or callables without
arguments, such as another decayed rate. `name` is accepted and has no effect.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepwell import schedules
from stepwell._arguments import number
from stepwell.dialects.decay_keys import Decay, read_decay
from stepwell.schedules import Schedule

Live: TypeAlias = float | Tensor | Callable[[], float | Tensor]
Rate: TypeAlias = Callable[[], Tensor]


class _DecayedRate:
    """Gives the rate at the current step, as a 0-d float64 tensor."""

    def __init__(self, make: Callable[..., Schedule], step: Live, *arguments: Any) -> None:
        # Bad arguments are refused now. A callable may not have a value yet, so 1 stands in.
        if not callable(step):
            number("global_step", step)
        make(*_current(arguments, lambda _: 1))
        self._make, self._step, self._arguments = make, step, arguments

    def __call__(self) -> Tensor:
        step, arguments = _current((self._step, self._arguments), lambda live: live())
        return torch.tensor(self._make(*arguments)(step), dtype=torch.float64, device="cpu")


def _current(value: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_current(item, read) for item in value]
    return read(value) if callable(value) else value


def exponential_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    decay_rate: Live,
    staircase: bool = False,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.exponential_decay` at `global_step`."""
    return _DecayedRate(
        schedules.exponential_decay, global_step, learning_rate, decay_steps, decay_rate, staircase
    )


def natural_exp_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    decay_rate: Live,
    staircase: bool = False,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.natural_exp_decay` at `global_step`."""
    return _DecayedRate(
        schedules.natural_exp_decay, global_step, learning_rate, decay_steps, decay_rate, staircase
    )


def inverse_time_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    decay_rate: Live,
    staircase: bool = False,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.inverse_time_decay` at `global_step`."""
    return _DecayedRate(
        schedules.inverse_time_decay, global_step, learning_rate, decay_steps, decay_rate, staircase
    )


def piecewise_constant(
    x: Live, boundaries: Sequence[float | Tensor], values: Sequence[Live], name: str | None = None
) -> Rate:
    """`stepwell.schedules.piecewise_constant` at `x`."""
    return _DecayedRate(schedules.piecewise_constant, x, boundaries, values)


piecewise_constant_decay = piecewise_constant


def polynomial_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    end_learning_rate: Live = 0.0001,
    power: Live = 1.0,
    cycle: bool = False,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.polynomial_decay` at `global_step`."""
    shape = decay_steps, end_learning_rate, power, cycle
    return _DecayedRate(schedules.polynomial_decay, global_step, learning_rate, *shape)


def cosine_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    alpha: Live = 0.0,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.cosine_decay` at `global_step`."""
    return _DecayedRate(schedules.cosine_decay, global_step, learning_rate, decay_steps, alpha)


def cosine_decay_restarts(
    learning_rate: Live,
    global_step: Live,
    first_decay_steps: Live,
    t_mul: Live = 2.0,
    m_mul: Live = 1.0,
    alpha: Live = 0.0,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.cosine_decay_restarts` at `global_step`."""
    shape = first_decay_steps, t_mul, m_mul, alpha
    return _DecayedRate(schedules.cosine_decay_restarts, global_step, learning_rate, *shape)


def linear_cosine_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    num_periods: Live = 0.5,
    alpha: Live = 0.0,
    beta: Live = 0.001,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.linear_cosine_decay` at `global_step`."""
    shape = decay_steps, num_periods, alpha, beta
    return _DecayedRate(schedules.linear_cosine_decay, global_step, learning_rate, *shape)


def noisy_linear_cosine_decay(
    learning_rate: Live,
    global_step: Live,
    decay_steps: Live,
    initial_variance: Live = 1.0,
    variance_decay: Live = 0.55,
    num_periods: Live = 0.5,
    alpha: Live = 0.0,
    beta: Live = 0.001,
    name: str | None = None,
) -> Rate:
    """`stepwell.schedules.noisy_linear_cosine_decay` at `global_step`, with torch's seed."""
    make = functools.partial(schedules.noisy_linear_cosine_decay, seed=torch.initial_seed())
    shape = decay_steps, initial_variance, variance_decay, num_periods, alpha, beta
    return _DecayedRate(make, global_step, learning_rate, *shape)


def get_learning_rate_decay_fn(params: object) -> Callable[[Live, Live], Rate] | None:
    """The `fn(learning_rate, global_step)` that `params` asks for, or None for no decay.

    `params` is an `HParams`, a namespace or a dict, with `learning_rate_decay` and its keys.
    """
    decay = read_decay(params)
    return None if decay is None else functools.partial(_decayed, decay)


def _decayed(decay: Decay, learning_rate: Live, global_step: Live) -> Rate:
    return _DecayedRate(decay, global_step, learning_rate)
