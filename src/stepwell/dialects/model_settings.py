"""The camelCase keys of model-settings files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from stepwell import _messages
from stepwell._arguments import number
from stepwell.dialects.reading import Reading, count, numbers, real, unquoted
from stepwell.schedules._numbers import ascending

BATCH_SIZES = ("trainBatchSize", "activeBatchSize")  # the second may be that of a test phase
MARKS = (
    "initialLearningRate",
    "learningRateDecayFactor",
    "numEpochsPerDecay",
    "trainMaxSteps",
    "shiftedFractions",
    "clipNorm",
    *BATCH_SIZES,
)
KEYS = frozenset({*MARKS, "momentum", "epsilon"})
SCHEDULE_MARKS = ("learningRateDecayFactor", "numEpochsPerDecay", "schedule")
OPTIMIZERS = ("MomentumOptimizer", "AdamOptimizer", "GradientDescentOptimizer", "AdaGrad")


def read(given: Mapping[str, Any]) -> Reading:
    reading = Reading(given)
    reading.take_optimizer(OPTIMIZERS)
    reading.take("optimizer.lr", "initialLearningRate", real(at_least=0), needed_by="training")
    reading.take("optimizer.clip_norm", "clipNorm", real(above=0, finite=False))
    if reading.optimizer == "momentum":
        reading.take("optimizer.momentum", "momentum", real(at_least=0), needed_by=OPTIMIZERS[0])
    elif reading.optimizer == "adam":
        reading.take("optimizer.eps", "epsilon", real(at_least=0))
    elif reading.optimizer == "adagrad":
        reading.remark = "AdaGrad is built as Adagrad. The original code tried to build Adam."
    _take_schedule(reading)
    reading.take("steps", "trainMaxSteps", count)
    for key in [key for key in BATCH_SIZES if key in reading.given][:1]:
        reading.take("data.batch_size", key, count)
    return reading


def is_shifted(schedule: object) -> bool:
    return isinstance(schedule, str) and schedule.strip().lower() == "shifted"


def _take_schedule(reading: Reading) -> None:
    """Both are `shifted_piecewise`, which unlike a list of rates follows a new base rate."""
    named = reading.given.get("schedule")
    source = "schedule" if is_shifted(named) else "learningRateDecayFactor"
    reading.put("schedule.name", source, "shifted_piecewise")
    if not is_shifted(named) and _messages.nearest(named, ["shifted"], cutoff=0.8):
        reading.refuse("schedule.name", "schedule", f"must be 'shifted' or absent, got {named!r}")
    shifted = is_shifted(named) or reading.optimizer == "adagrad"
    user = "the shifted schedule" if shifted else "the schedule"
    reading.take("schedule.decay_rate", "learningRateDecayFactor", real(at_least=0), needed_by=user)
    if shifted:
        reading.take("schedule.max_steps", "trainMaxSteps", count, needed_by=user)
        reading.take("schedule.fractions", "shiftedFractions", _fractions)
    else:
        reading.take("schedule.max_steps", "numEpochsPerDecay", _second_boundary, needed_by=user)
        reading.put("schedule.fractions", "numEpochsPerDecay", [0.5, 1])


def _second_boundary(key: str, value: Any) -> int:
    # Steps are whole, so a boundary is below a step exactly when its whole part is.
    return math.floor(2 * number(key, unquoted(key, value, steps=True), at_least=1, below=2**62))


def _fractions(key: str, value: Any) -> list[float]:
    try:
        return list(ascending(key, numbers(key, value), at_least=0, at_most=1))
    except (TypeError, ValueError):
        raise ValueError(f"must be ascending numbers from 0 to 1, got {value!r}") from None
