"""Wraps an optimizer's rule in the options that are on, and traces the whole step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stepwell.kernels import means, values
from stepwell.kernels.extent import Extent
from stepwell.kernels.program import Program, Sweep
from stepwell.kernels.settings import Reads, Settings, Source
from stepwell.kernels.values import Value, maximum, minimum, where
from stepwell.optim._extras import AVERAGE, LAST_UPDATE, LOW_BYTES, MASK
from stepwell.optim._quantised_slots import FROM_SLOTS_ALONE, QuantisedSlotSpec, eight_bits_refused
from stepwell.optim._slots import CounterSpec, SlotSpec
from stepwell.optim._small_slots import SmallSlotSpec

# The tensors of a job. Slots go by their own names, which cannot collide with these.
WEIGHT = "<weight>"
GRADIENT = "<gradient>"
RNG_OFFSET = "<rng offset>"  # where a parameter's random bits begin
STEP = "step"

# A trace's sources of settings: the parameter's group, the options, and `step_numbers`.
GROUP, OPTIONS, STEP_NUMBERS = range(3)
# The draws of random bits for 8-bit slots and for 24-bit weights. Half precision counts from 0.
_CODES_DRAW, _LOW_BYTE_DRAW = 1 << 16, (1 << 16) + 1
# The order in which slots are stored, since each may be made from the old values of smaller ones.
_LARGEST_FIRST = (Extent.ELEMENT, Extent.ROW, Extent.COLUMN, Extent.MATRIX, Extent.TENSOR)


def step_numbers() -> dict[str, Any]:
    """The numbers that are new in each step, for the stepper to fill in."""
    return {
        "unscale": None,  # what undoes GradScaler's scale
        "step": None,  # `s.step`, where the parameter's own counter is not used
        "steps_made": 1,  # not skipped, this one included
        "device_scale": None,  # GradScaler's scale, if only a GPU knows it
    }


class Slots:
    """A parameter's state as a rule sees it: read `s.name`, and assign it a new value.

    `s.step` is the number of this update, counted from 1.
    """

    _read: dict[str, Value]
    _written: dict[str, Value]
    _step: Value

    def __init__(self, step: Value) -> None:
        vars(self).update(_read={}, _written={}, _step=step)

    def __getattr__(self, name: str) -> Value:
        if name in self._written:
            return self._written[name]
        return self._read.setdefault(name, self._step if name == STEP else values.tensor(name))

    def __setattr__(self, name: str, value: Value | float) -> None:
        if name == STEP:
            raise AttributeError("A rule cannot assign s.step: the optimizer counts it")
        self._written[name] = _number(value, f"s.{name}")


class Form(NamedTuple):
    """What a rule may ask about its parameter."""

    ndim: int
    dtype: torch.dtype
    device_type: str


class Weight(Value):
    """The weight as a rule gets it. A rule may branch on `w.ndim`, `w.dtype` and `w.is_cpu`."""

    __slots__ = ("_form", "_was_asked")
    _form: Form
    _was_asked: bool

    @property
    def ndim(self) -> int:
        """The parameter's number of dimensions."""
        return self._asked().ndim

    @property
    def dtype(self) -> torch.dtype:
        """The parameter's dtype."""
        return self._asked().dtype

    @property
    def is_cpu(self) -> bool:
        """Whether the parameter is on the CPU."""
        return self._asked().device_type == "cpu"

    def _asked(self) -> Form:
        self._was_asked = True
        return self._form


def _weight(form: Form, low_bytes: int) -> Weight:
    high, low, last = map(values.tensor, (WEIGHT, *LOW_BYTES))
    if low_bytes == 2:
        weight = Weight("joined", high, low * 256 + last, data=(WEIGHT, 0))
    elif low_bytes:
        weight = Weight("joined", high, low, data=(WEIGHT, 8))
    else:
        weight = Weight("tensor", data=WEIGHT)
    weight._form, weight._was_asked = form, False
    return weight


Rule = Callable[[Weight, Value, Slots, Settings], Value]


class Variant(NamedTuple):
    """What, besides its group, decides a parameter's program."""

    by_rows: bool
    masked: bool
    in_float32: bool  # TensorFlow rounds its settings to the weights' precision
    overrides: tuple[tuple[str, object], ...]
    quantised: bool
    low_bytes: int  # how many the optimizer adds to the weight's own


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStep:
    """A rule inside its options, as passes over memory. It holds while `reads` does."""

    program: Program
    reads: Reads
    slots: Mapping[str, SlotSpec]  # a parameter's state, its counter included
    form: Form | None = None  # if the rule asked, it holds only for such parameters


def trace(
    rule: Rule, sources: Sequence[Source], variant: Variant, form: Form, *, always_counts: bool
) -> TracedStep:
    reads = Reads(sources, in_float32=[GROUP] if variant.in_float32 else [])
    settings = Settings(reads, GROUP, dict(variant.overrides))
    option, now = Settings(reads, OPTIONS), Settings(reads, STEP_NUMBERS)
    weight = _weight(form, variant.low_bytes)
    gradient, norm = _prepared_gradient(settings, option, now)

    slots = Slots(values.counter(STEP) + 1 if now.step is None else now.step)
    result = _number(rule(weight, gradient, slots, settings), "A rule's result, the new weight,")
    if unwritten := sorted(slots._read.keys() - slots._written.keys() - {STEP}):
        raise TypeError(f"The rule reads s.{unwritten[0]} but never assigns it. Is it misspelt?")
    result, assigned, extents = means.resolve(result, slots._written)
    counts = always_counts or STEP in slots._read
    specs: dict[str, SlotSpec] = {STEP: CounterSpec(STEP)} if counts else {}
    by_extent: dict[Extent, dict[str, Value]] = {extent: {} for extent in _LARGEST_FIRST}
    spec = QuantisedSlotSpec if variant.quantised else SlotSpec
    dtype = torch.bfloat16 if sources[OPTIONS]["state_dtype"] is torch.bfloat16 else None
    for name, extent in extents.items():
        by_extent[extent][name] = assigned[name]
        specs[name] = (
            spec(name, dtype) if extent == Extent.ELEMENT else SmallSlotSpec(name, extent=extent)
        )
    stores, numbers = by_extent.pop(Extent.ELEMENT), by_extent.pop(Extent.TENSOR)

    narrow = sorted(stores) if dtype is not None else []
    quantised = tuple(stores) if variant.quantised else ()
    if quantised:
        _check_keeps_weight(result, weight, stores)
    key = _random_key(option, now, values.counter(RNG_OFFSET), _CODES_DRAW) if quantised else None
    sweeps = [Sweep(stores, key=key)]
    if variant.masked or option.track_updates or option.update_clip_norm is not None:
        update = _limited(_change(result, weight), option, masked=variant.masked)
        result = weight + update
        if option.track_updates:
            stores[LAST_UPDATE] = update
            if variant.by_rows:
                sweeps.insert(0, Sweep({LAST_UPDATE: values.as_value(0)}))
    if variant.low_bytes:
        stores |= _split(result, variant.low_bytes, option, now)
    else:
        stores[WEIGHT] = result
        narrow += [WEIGHT] if option.stochastic_rounding else []
    _round_at_random(stores, narrow, option, now)

    if option.ema_decay is not None:
        average_alone = {AVERAGE: _average(weight, option, now)}
        if variant.by_rows:  # the average covers every row
            sweeps.append(Sweep(average_alone))
        else:
            new = result if variant.low_bytes else values.as_stored(stores[WEIGHT], WEIGHT)
            stores[AVERAGE] = _average(new, option, now)
        sweeps.append(Sweep(average_alone, idle=True))
    sweeps += (Sweep(small, extent=extent) for extent, small in by_extent.items())
    sweeps.append(Sweep({**numbers, STEP: values.tensor(STEP) + 1} if counts else numbers))
    compact = GRADIENT if variant.by_rows else None
    program = Program(sweeps, measure=norm, compact=compact, quantised=quantised)
    return TracedStep(program, reads, specs, form if weight._was_asked else None)


def trace_buffer_average(sources: Sequence[Source]) -> TracedStep:
    """The step of a tensor that has an average and never a gradient."""
    reads, buffer, average = Reads(sources), values.tensor(WEIGHT), values.tensor(AVERAGE)
    moved = _average(buffer, Settings(reads, OPTIONS), Settings(reads, STEP_NUMBERS))
    # An attention mask holds infinities, whose difference would be NaN.
    stores = {AVERAGE: where(abs(average) < math.inf, moved, buffer)}
    return TracedStep(Program([Sweep(stores, idle=True)]), reads, {})


def _prepared_gradient(
    settings: Settings, option: Settings, now: Settings
) -> tuple[Value, Value | None]:
    """The gradient that the rule gets, and its global norm before clipping if one is needed."""
    gradient = values.tensor(GRADIENT)
    for factor in (now.unscale, getattr(settings, "grad_multiplier", None)):
        if factor is not None:
            gradient = gradient * factor
    norm = None
    if option.clip_norm is not None or option.skip_nonfinite:
        norm = values.global_norm(gradient)
        if option.clip_norm is not None:
            gradient = gradient * minimum(option.clip_norm / (norm + option.clip_epsilon), 1)
    if option.clip_value is not None:
        gradient = minimum(maximum(gradient, -option.clip_value), option.clip_value)
    return gradient, norm


def _change(new: Value, weight: Value) -> Value:
    """`new - weight`. Where `new` is the weight plus terms, those terms: they have more digits."""
    if new.op in ("add", "sub") and _starts_from(new.args[0], weight):
        start, term = new.args
        term = term if new.op == "add" else -term
        return term if start is weight else _change(start, weight) + term
    if new.op == "mul" and new.args[0] is weight:
        return weight * (new.args[1] - 1)
    return new - weight


def _starts_from(value: Value, weight: Value) -> bool:
    chained = value.op in ("add", "sub", "mul") and _starts_from(value.args[0], weight)
    return value is weight or chained


def _limited(update: Value, option: Settings, *, masked: bool) -> Value:
    if option.update_clip_norm is not None:
        update = update * minimum(option.update_clip_norm / values.norm(update), 1)
    if masked:
        mask = values.tensor(MASK)
        update = where(mask == 0, 0, mask * update)  # not even a NaN moves a masked weight
    return update


def _round_at_random(
    stores: dict[str, Value], names: list[str], option: Settings, now: Settings
) -> None:
    for position, name in enumerate(names):
        draw, half = divmod(position, 2)
        bits = values.random_bits(_random_key(option, now, values.counter(RNG_OFFSET), draw))
        stores[name] = values.rounded(stores[name], name, bits, half)


def _random_key(option: Settings, now: Settings, offset: Value | float, draw: int) -> Value:
    # Not the parameter's own counter: some rules keep none, and a float32 one stops at 2**24.
    return values.random_key(option.rounding_seed, now.steps_made, offset, draw)


def _split(weight: Value, low_bytes: int, option: Settings, now: Settings) -> dict[str, Value]:
    # Each weight is rounded without bias even though all share a step's draw, which costs nothing.
    noise = values.random_byte(_random_key(option, now, 0, _LOW_BYTE_DRAW)) if low_bytes == 1 else 0
    return values.split(weight, noise, (WEIGHT, *LOW_BYTES[:low_bytes]))


def _check_keeps_weight(result: Value, weight: Value, slots: Mapping[str, Value]) -> None:
    """Refuse a rule whose new weight owes nothing to the old one, except through its slots."""
    seen, left = set(slots.values()) - {weight}, [result]
    while left:
        if (value := left.pop()) is weight:
            return
        if value not in seen:
            seen.add(value)
            left += value.args
    raise eight_bits_refused("this rule", FROM_SLOTS_ALONE)


def _average(weight: Value, option: Settings, now: Settings) -> Value:
    decay: Value = option.ema_decay
    if option.ema_warmup:
        decay = minimum(decay, (1 + now.steps_made) / (10 + now.steps_made))
    average = values.tensor(AVERAGE)
    return average + (weight - average) * (1 - decay)


def _number(value: object, what: str) -> Value:
    if not isinstance(value, Value | int | float) or values.as_value(value).is_condition:
        raise TypeError(f"{what} must be computed from the rule's arguments, got {value!r}")
    return values.as_value(value)
