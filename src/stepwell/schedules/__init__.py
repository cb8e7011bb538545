"""Learning rates as pure functions of the step, counted from 0."""

from stepwell.schedules._combinators import floor, join, warmup
from stepwell.schedules._cosine import (
    cosine_decay,
    cosine_decay_restarts,
    linear_cosine_decay,
    noisy_linear_cosine_decay,
)
from stepwell.schedules._decay import (
    exponential_decay,
    inverse_time_decay,
    natural_exp_decay,
    polynomial_decay,
)
from stepwell.schedules._piecewise import piecewise_constant, shifted_piecewise
from stepwell.schedules._schedule import Schedule
from stepwell.schedules._stable import warmup_stable_decay

__all__ = [
    "Schedule",
    "cosine_decay",
    "cosine_decay_restarts",
    "exponential_decay",
    "floor",
    "inverse_time_decay",
    "join",
    "linear_cosine_decay",
    "natural_exp_decay",
    "noisy_linear_cosine_decay",
    "piecewise_constant",
    "polynomial_decay",
    "shifted_piecewise",
    "warmup",
    "warmup_stable_decay",
]
