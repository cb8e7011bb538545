"""When a loss is known: at once, or only when its accelerator is next waited for."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor
from torch.nn import Module

from stepwell._strategy import Fault
from stepwell.session._buffers import Buffers
from stepwell.session._consensus import Consensus
from stepwell.session._devices import gathered, is_on_accelerator, read
from stepwell.session._faults import FaultHandler, StepOutcome
from stepwell.session._metrics import Recorder, check_name, one_number
from stepwell.session._nan_weights import any_nan_weight
from stepwell.session._train_state import StepState, TrainState
from stepwell.session._weighting import Weight


class LossMonitor(Protocol):
    """Checks losses, records them among the metrics, and reports faults to the consensus."""

    is_deferred: bool
    has_unread_losses: bool

    @property
    def has_unread(self) -> bool:
        """Whether any value waits on a device."""

    @property
    def recorder(self) -> Recorder:
        """What `Session.log` writes to and `Session.metrics` reads."""

    def record(self, parts: Mapping[str, Tensor], weight: Weight | None) -> None:
        """Take in the losses of one call of `minimize`, before its backward pass."""

    def flush(self) -> None:
        """Read all that waits on a device. This never waits for another rank."""

    def is_unread(self, name: str) -> bool:
        """Whether the latest value of this metric waits on a device."""

    def end_step(self, *, counted: bool) -> None:
        """The step in progress has ended: it was `counted`, or else given up."""


class EagerLosses:
    """Reads each loss before its backward pass, which on the CPU costs nothing."""

    is_deferred = has_unread = has_unread_losses = False

    def __init__(
        self, state: TrainState, current: StepState, faults: FaultHandler, consensus: Consensus
    ) -> None:
        self.recorder = consensus.recorder
        self._state, self._current, self._consensus = state, current, consensus
        self._checks = faults.policy != "ignore"

    def record(self, parts: Mapping[str, Tensor], weight: Weight | None) -> None:
        step, current = self._state.step + 1, self._current
        weight = 1 if weight is None else float(weight)
        if math.isnan(weight):
            self._consensus.report_fault(_bad_weight(step))
        if not weight > 0:
            if self._consensus.needs_votes:  # other ranks' values will come under these names
                current.loss_names.update(dict.fromkeys(parts))
            return
        for name, part in parts.items():
            value = part.item() if self._checks else part
            if type(value) is float and not math.isfinite(value):
                self._consensus.report_fault(_fault(name, value, step))
            # Until a vote a rank's fault is not the step's, so there NaN goes on into the mean.
            if current.fault is None:
                self.recorder.record(step, name, value, weight)
                current.loss_names[name] = None

    def flush(self) -> None:
        pass

    def is_unread(self, name: str) -> bool:
        return False

    def end_step(self, *, counted: bool) -> None:
        pass


class DeferredLosses:
    """Lets the host run ahead of what it knows of the losses.

    Reading a loss would leave the device idle while the host queues the next work. So losses wait
    in order until a `flush`, which draws the conclusions that reading at once would have drawn.
    """

    is_deferred = True

    def __init__(
        self,
        state: TrainState,
        current: StepState,
        faults: FaultHandler,
        consensus: Consensus,
        models: Mapping[str, Module],
        buffers: Buffers,
    ) -> None:
        self.recorder = _Queue(consensus.recorder, self.flush)
        self.has_unread_losses = False
        self._state, self._current, self._faults = state, current, faults
        self._consensus, self._models, self._buffers = consensus, models, buffers
        self._eager = EagerLosses(state, current, faults, consensus)
        self._was_flushed = False  # in the step in progress
        self._weights_were_nan: Tensor | bool | None = None  # in the step in progress
        self._is_finite: Tensor | None = None  # whether all its losses are, on all ranks

    @property
    def has_unread(self) -> bool:
        return bool(self.recorder.unread)

    def record(self, parts: Mapping[str, Tensor], weight: Weight | None) -> None:
        # A step whose first losses were judged is judged to its end. Ranks judge only together.
        if self._was_flushed and not self._consensus.needs_votes:
            self.flush()
            if self._faults.late is None:
                self._eager.record(parts, weight)
            return
        policy, step = self._faults.policy, self._state.step + 1
        if policy == "rollback" and (self._weights_were_nan is None or self._current.stepped):
            self._weights_were_nan = any_nan_weight(self._models)  # which the update will hide
        copies = [_copy(part) for part in parts.values()]
        were_nan = False if self._weights_were_nan is None else self._weights_were_nan
        for name, copy in zip(parts, copies, strict=True):
            self.recorder.append(_Value("loss", step, name, copy, weight, were_nan))
        self.has_unread_losses = True
        if policy == "skip" and self._buffers:
            is_finite = gathered(copies).isfinite().all()
            if weight is not None:
                is_finite = (is_finite & (weight > 0)) | (weight == 0)
            is_finite = self._consensus.on_all_ranks(is_finite)
            self._is_finite = is_finite if self._is_finite is None else is_finite & self._is_finite

    def flush(self) -> None:
        self._was_flushed = bool(self._current.micro_batches)
        if self.recorder.unread:
            self.has_unread_losses = False
            by_step = itertools.groupby(self.recorder.take(), operator.attrgetter("step"))
            for step, values in by_step:
                if self._faults.late is None:
                    self._consensus.report_step(self._enter(step, values))

    def is_unread(self, name: str) -> bool:
        return name in self.recorder.unread

    def end_step(self, *, counted: bool) -> None:
        if counted and self._is_finite is not None:
            self._buffers.put_back_unless(self._is_finite)
        self._was_flushed, self._weights_were_nan, self._is_finite = False, None, None

    def _enter(self, step: int, values: Iterator[_Value]) -> StepOutcome:
        fault, names = None, dict[str, None]()
        for each in values:
            if each.kind != "loss":
                self.recorder.pass_on(each)
                continue
            if each.weight is not None and math.isnan(each.weight):
                fault, each = fault or _bad_weight(step), each._replace(value=math.nan, weight=1)
            has_weight = each.weight != 0
            if has_weight and self._faults.policy != "ignore" and not math.isfinite(each.value):
                fault = fault or _fault(each.name, each.value, step, each.weights_were_nan)
            # Until a vote a rank's fault is not the step's, and others may have this loss.
            if self._consensus.needs_votes or (has_weight and fault is None):
                names[each.name] = None
                if has_weight:
                    self.recorder.pass_on(each)
        return StepOutcome(step, names, fault)


class _Value(NamedTuple):
    kind: Literal["loss", "in step", "after step"]
    step: int
    name: str
    value: Any
    weight: Any = None  # of a loss: the number of items that it is the mean of
    weights_were_nan: Any = False  # of a loss: whether the weights that gave it held NaN


class _Queue(Recorder):
    """From the first value that is on a device, all wait in order. Reading one calls `flush`."""

    def __init__(self, target: Recorder, flush: Callable[[], None]) -> None:
        self._target, self._flush = target, flush
        self._values: list[_Value] = []
        self.unread: set[str] = set()

    def record(self, step: int, name: str, value: Any, weight: float = 1) -> None:
        self._add(_Value("in step", step, name, value, weight))

    def record_late(self, step: int, name: str, value: Any) -> None:
        self._add(_Value("after step", step, name, value))

    def append(self, value: _Value) -> None:
        check_name(value.name)
        self._values.append(value)
        self.unread.add(value.name)

    def take(self) -> list[_Value]:
        """Wait for the device, and hand over all the values, with numbers in place of tensors."""
        values, self._values = self._values, []
        self.unread.clear()
        numbers = iter(read([part for each in values for part in each[3:]]))
        return [_Value(*each[:3], *itertools.islice(numbers, 3)) for each in values]

    def pass_on(self, known: _Value) -> None:
        if known.kind == "after step":
            self._target.record_late(known.step, known.name, known.value)
        else:
            self._target.record(known.step, known.name, known.value, known.weight or 1)

    def _add(self, logged: _Value) -> None:
        value = logged.value
        is_number = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        if is_number and is_on_accelerator(value):
            self.append(logged._replace(value=_copy(value)))
        elif self.unread:
            self.append(logged._replace(value=one_number(logged.name, value)))
        else:
            self.pass_on(logged)

    def __getitem__(self, name: str) -> float:
        if name in self.unread:
            self._flush()
        return self._target[name]

    def __contains__(self, name: object) -> bool:
        if name in self.unread and name not in self._target:
            self._flush()  # a loss that is not finite is not entered
        return name in self._target

    def __iter__(self) -> Iterator[str]:
        self._flush()
        return iter(self._target)

    def __len__(self) -> int:
        self._flush()
        return len(self._target)


def _fault(name: str, value: float, step: int, weights_were_nan: bool = False) -> Fault:
    label = "loss" if name == "loss" else f"loss {name!r}"
    return Fault(f"The {label} is {value} in step {step}", step, weights_were_nan)


def _bad_weight(step: int) -> Fault:
    return Fault(f"The weight given to minimize() is negative or not finite in step {step}", step)


def _copy(value: Tensor) -> Tensor:
    """A 0-d copy of a value whose owner may overwrite it, as a CUDA graph does its outputs."""
    return value.detach().reshape(()).clone()
