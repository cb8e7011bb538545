"""The options that every optimizer takes."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, TypedDict

import torch

from stepwell._arguments import flag, integer, number
from stepwell._messages import did_you_mean


class Options(TypedDict, total=False):
    """Every optimizer takes these keywords. They apply to all its groups, and are off by default.

    Attributes:
        clip_norm: Scale all gradients so that their global norm is at most this.
        clip_value: Clamp each element of the gradients to plus or minus this.
        skip_nonfinite: Whether a step with a NaN or an infinite gradient is skipped. It then
            changes no weight, slot, counter or average.
        ema_decay: Keep a moving average of the weights, for `averaged()`. After each step it does
            average += (1 - ema_decay) * (weight - average).
        ema_warmup: Whether the average's n-th update uses a decay of at most (1 + n) / (10 + n).
        update_clip_norm: Scale each tensor's update, weight decay included, so that its norm is
            at most this.
        track_updates: Whether to keep each tensor's last update, for `last_update`.
        gradient_noise: Add this times a unit normal, cut at 2 either way, to each element of the
            gradients.
        state_dtype: `torch.bfloat16` halves the slots' memory, and `torch.int8` quarters it.
            They are then rounded stochastically.
        master_bits: 24 or 32, to keep the further bits that bfloat16 weights lack, in the place
            of a float32 copy.
        stochastic_rounding: Whether to round bfloat16 and float16 weights stochastically, so that
            small updates add up.
        seed: Decides the noise and the rounding, together with the step and the parameter's
            position. So replicas agree, and torch's generators are not used.
    """

    clip_norm: float | None
    clip_value: float | None
    skip_nonfinite: bool
    ema_decay: float | None
    ema_warmup: bool
    update_clip_norm: float | None
    track_updates: bool
    gradient_noise: float | None
    state_dtype: torch.dtype | None
    master_bits: int | None
    stochastic_rounding: bool
    seed: int


def with_options(docstring: str | None) -> str | None:
    """An optimizer's docstring, followed by the options, so that `help()` explains them too."""
    if not (docstring and Options.__doc__):  # as under python -OO
        return docstring
    options = inspect.cleandoc(Options.__doc__).replace("Attributes:", "Keyword Args:")
    return f"{inspect.cleandoc(docstring)}\n\n{options}"


@dataclasses.dataclass(frozen=True)
class FusedOptions:
    """The `Options` of one optimizer, checked, with what follows from them and from its class."""

    clip_norm: float | None
    clip_value: float | None
    skip_nonfinite: bool
    ema_decay: float | None
    ema_warmup: bool
    update_clip_norm: float | None
    track_updates: bool
    gradient_noise: float | None
    state_dtype: torch.dtype | None
    stochastic_rounding: bool
    seed: int
    rounding_seed: int
    clip_epsilon: float  # added to the norm that `clip_norm` is divided by
    # As in TensorFlow: one step counter for all parameters, and settings in the weights' precision.
    like_tensorflow: bool
    master_bits: int | None = None


def _state_dtype(name: str, value: object) -> torch.dtype | None:
    if isinstance(value, torch.dtype) and value in (torch.bfloat16, torch.int8):
        return value
    if value is torch.float32:  # which is what None gives
        return None
    message = f"{name} must be torch.int8, torch.bfloat16, torch.float32 or None, got {value!r}"
    if value is torch.float16:
        message += ". The squares of small gradients would vanish in float16."
    raise (ValueError if isinstance(value, torch.dtype) else TypeError)(message)


def _master_bits(name: str, value: object) -> int:
    if (bits := integer(name, value)) not in (24, 32):
        raise ValueError(f"{name} must be 24, 32 or None, got {value!r}")
    return bits


# Each option's default, and the check for any other value.
OPTIONS: dict[str, tuple[object, Callable[[str, Any], object]]] = {
    "clip_norm": (None, partial(number, above=0, finite=False)),
    "clip_value": (None, partial(number, above=0, finite=False)),
    "skip_nonfinite": (False, flag),
    "ema_decay": (None, partial(number, at_least=0, at_most=1)),
    "ema_warmup": (False, flag),
    "update_clip_norm": (None, partial(number, above=0, finite=False)),
    "track_updates": (False, flag),
    "gradient_noise": (None, partial(number, at_least=0)),
    "state_dtype": (None, _state_dtype),
    "master_bits": (None, _master_bits),
    "stochastic_rounding": (False, flag),
    "seed": (0, integer),
}

# What other libraries call our arguments, where the spelling gives no clue.
_SYNONYMS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "max_grad_norm": "clip_norm",
    "max_norm": "clip_norm",
    "use_ema": "ema_decay",
}


def checked_options(
    owner: str,
    given: Options,
    other_arguments: list[str],
    *,
    clip_epsilon: float,
    like_tensorflow: bool,
) -> FusedOptions:
    options: dict[str, Any] = {name: default for name, (default, _) in OPTIONS.items()}
    for name, value in given.items():
        if name not in OPTIONS:
            known, otherwise = [*other_arguments, *OPTIONS], f"Options: {', '.join(OPTIONS)}."
            hint = did_you_mean(_SYNONYMS.get(name, name), known, otherwise)
            raise TypeError(f"{owner} has no argument {name!r} (given {value!r}). {hint}")
        default, check = OPTIONS[name]
        options[name] = value if value is default else check(name, value)
    if options["ema_warmup"] and options["ema_decay"] is None:
        raise ValueError("ema_warmup=True needs ema_decay, the decay to warm up to")
    # A kernel takes 32 bits, and near seeds must not give the same bits a few steps apart.
    digest = hashlib.blake2b(str(options["seed"]).encode(), digest_size=4).digest()
    return FusedOptions(
        **options,
        rounding_seed=int.from_bytes(digest),
        clip_epsilon=clip_epsilon,
        like_tensorflow=like_tensorflow,
    )


def check_not_in_group(
    group: Mapping[str, Any], options: FusedOptions, own: Container[str]
) -> None:
    """Refuse an option in a parameter group, where it would do nothing. `own` are the rule's keys.

    Wrappers repeat the constructor's options there, and other code keeps a seed of its own.
    """
    draws = options.gradient_noise or options.stochastic_rounding or options.state_dtype
    for name in sorted(group.keys() & OPTIONS.keys()):
        (default, check), value = OPTIONS[name], group[name]
        if name in own or (name == "seed" and not draws):
            continue
        if (value if value is default else check(name, value)) != getattr(options, name):
            raise ValueError(
                f"{name}={value!r} applies to the whole optimizer. Pass it to the constructor, not "
                "in a parameter group."
            )
