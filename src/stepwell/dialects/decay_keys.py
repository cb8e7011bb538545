"""twml's keys: `learning_rate_decay`, those that go with each of its values, and their company."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from stepwell import schedules
from stepwell._arguments import choice
from stepwell.dialects.reading import Reading, numbers, real, unquoted
from stepwell.schedules import Schedule
from stepwell.schedules._numbers import ascending, each_written

_SELECTOR = "learning_rate_decay"
_NO_DECAY = "no_learning_rate_decay"
_PIECEWISE = "piecewise_constant"
# For each decay, its function in `stepwell.schedules` and the argument that each key is there.
_KINDS: dict[str, tuple[str, dict[str, str]]] = {
    _NO_DECAY: ("constant", {}),
    "exponential_learning_rate_decay": (
        "exponential_decay",
        dict(decay_steps="decay_steps", exponential_decay_rate="decay_rate"),
    ),
    "piecewise_constant_learning_rate_decay": (
        _PIECEWISE,
        dict(piecewise_constant_boundaries="boundaries", piecewise_constant_values="values"),
    ),
    "polynomial_learning_rate_decay": (
        "polynomial_decay",
        dict(
            decay_steps="decay_steps",
            end_learning_rate="end_learning_rate",
            polynomial_power="power",
        ),
    ),
    "inverse_learning_rate_decay": (
        "inverse_time_decay",
        dict(decay_steps="decay_steps", decay_rate="decay_rate", min_learning_rate="minimum"),
    ),
    "cosine_learning_rate_decay": ("cosine_decay", dict(decay_steps="decay_steps", alpha="alpha")),
    "cosine_restarts_learning_rate_decay": (
        "cosine_decay_restarts",
        dict(first_decay_steps="first_decay_steps", t_mul="t_mul", m_mul="m_mul", alpha="alpha"),
    ),
}
_OPTIONAL = {"polynomial_power"}
_FIXED = {"momentum": ("momentum", "momentum", 0.9), "adam": ("epsilon", "eps", 1e-8)}

KEYS = frozenset({_SELECTOR}).union(*(arguments for _, arguments in _KINDS.values()))
MARKS = ("learning_rate", _SELECTOR, "clip_gradients", "gradient_noise_scale")
SCHEDULE_MARKS = (_SELECTOR,)
OPTIMIZERS = ("SGD", "Adagrad", "Adam", "Ftrl", "Momentum", "RMSProp", "LazyAdam")


@dataclasses.dataclass(frozen=True)
class Decay:
    """A job's [schedule] table. Call it with the base rate to get the schedule."""

    settings: Mapping[str, Any]

    def __call__(self, lr: float) -> Schedule:
        arguments = dict(self.settings)
        name, minimum = arguments.pop("name"), arguments.pop("minimum", None)
        base = () if name == _PIECEWISE else (lr,)
        schedule: Schedule = getattr(schedules, name)(*base, **arguments)
        return schedule if minimum is None else schedules.floor(schedule, minimum)


def decay_of(reading: Reading) -> Decay | None:
    settings = reading.section("schedule")
    return None if settings.get("name", "constant") == "constant" else Decay(settings)


def read(given: Mapping[str, Any]) -> Reading:
    reading = Reading(given)
    reading.take_optimizer(OPTIMIZERS)
    _take_decay(reading)
    has_own_rates = reading.values.get("schedule.name") == _PIECEWISE
    needed_by = "" if has_own_rates else "training"
    reading.take("optimizer.lr", "learning_rate", real(at_least=0), needed_by=needed_by)
    reading.take("optimizer.clip_norm", "clip_gradients", real(above=0, finite=False))
    reading.take("optimizer.gradient_noise", "gradient_noise_scale", real(at_least=0))
    if reading.optimizer in _FIXED:
        key, argument, value = _FIXED[reading.optimizer]
        reading.put(f"optimizer.{argument}", "optimizer", value)
        reading.take(f"optimizer.{argument}", key, functools.partial(_only, value))
    return reading


def read_decay(params: object) -> Decay | None:
    """The decay that a mapping, a namespace or an `HParams` asks for. Other keys are ignored."""
    if not isinstance(params, Mapping):
        if not (hasattr(params, "__dict__") or hasattr(params, _SELECTOR)):
            raise TypeError(f"params must be an HParams, a namespace or a dict, got {params!r}")
        params = {key: getattr(params, key, None) for key in KEYS}
    _take_decay(reading := Reading(params))
    reading.raise_mistakes()
    return decay_of(reading)


def _take_decay(reading: Reading) -> None:
    reading.take("schedule.name", _SELECTOR, lambda key, x: _KINDS[choice(key, x, [*_KINDS])][0])
    if "schedule.name" not in reading.values:
        return
    name, arguments = _KINDS[kind := reading.given[_SELECTOR]]
    for key, argument in arguments.items():
        check = functools.partial(_checked, name, arguments)
        reading.take(f"schedule.{argument}", key, check, needed_by="" if key in _OPTIONAL else kind)
    boundaries, values = (reading.values.get(f"schedule.{x}") for x in ("boundaries", "values"))
    if boundaries is not None and values is not None and len(values) != len(boundaries) + 1:
        cause = f"must have one more entry than the boundaries, got {values} for {boundaries}"
        reading.refuse("schedule.values", "piecewise_constant_values", cause)


def _checked(name: str, arguments: dict[str, str], key: str, value: Any) -> Any:
    argument = arguments[key]
    try:
        if argument == "boundaries":
            return list(ascending(argument, numbers(key, value)))
        if argument == "values":
            return list(each_written(argument, numbers(key, value), at_least=0))
        value = unquoted(key, value, steps=key.endswith("steps"))
        # The schedule knows the limits. Tried alone, each bad value is reported.
        Decay({"name": name, **dict.fromkeys(arguments.values(), 1), argument: value})(1.0)
    except (TypeError, ValueError) as error:
        raise ValueError(f"must {str(error).partition(' must ')[2] or error}") from None
    return value


def _only(fixed: float, key: str, value: Any) -> float:
    """The one value that a key may have. Any other is refused, since it would be ignored."""
    if unquoted(key, value) != fixed:
        raise ValueError(
            f"is a model-settings key, and cannot be mixed with twml's, where it is always "
            f"{fixed:g}; got {value!r}"
        )
    return fixed
