"""Tries each kernel on the device, against the reference, before it may touch a user's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stepwell.kernels import blockwise
from stepwell.kernels.blockwise import BLOCK, scales_name
from stepwell.kernels.cuda import runtime
from stepwell.kernels.cuda.abi import CHUNK, TILE, DeviceScalar, DeviceScalars
from stepwell.kernels.cuda.engine import Engine, Signals
from stepwell.kernels.cuda.schedule import kinds_of
from stepwell.kernels.extent import Extent
from stepwell.kernels.job import ABSENT, Job, Operands, Tables
from stepwell.kernels.program import GLOBAL_COLUMN, UPDATE
from stepwell.kernels.reference import ReferenceLaunch

# Several chunks, which meet at a ticket; then a whole tile and a part, with code of their own.
_SHAPE = ((2 * CHUNK + TILE) // BLOCK + 1, BLOCK)
_SCALE, _SKIPS, _COUNT = 4.0, 1, 3.0
_ONE_LEVEL = 2.0**-blockwise.FEWEST_DIGITS
_passed: set[tuple[torch.device, int]] = set()  # kernels are never freed, so an id names one


def checked_engine(
    jobs: Mapping[int, Job],
    places: int,
    operands: Operands,
    tables: Tables,
    scalars: Mapping[int, DeviceScalars],
) -> Engine:
    """An `Engine` whose kernels work; or a warning, and `Unusable`."""
    try:
        engine = Engine(jobs, places, operands, tables, scalars)
        kernels = {(engine.device, id(kernel)) for kernel in engine.kernels.values()}
        if not kernels <= _passed:
            with runtime.waiting_allowed(engine.device):
                _Trial(engine, operands, tables.settings.shape, scalars).run()
            _passed.update(kernels)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, the C compiler and the driver have their own
        runtime.give_up(f"a kernel failed its first use ({type(error).__name__}: {error})")
        raise runtime.Unusable from error
    return engine


class _Trial:
    """Small jobs of the engine's kinds, on made-up numbers that owe nothing to a generator."""

    def __init__(
        self,
        engine: Engine,
        operands: Operands,
        settings: tuple[int, ...],
        scalars: Mapping[int, DeviceScalars],
    ) -> None:
        rows = [row for row in reversed(range(_SHAPE[0])) if row % 100 != 1]  # of a sparse gradient
        self._expected: list[Any] = [torch.tensor(rows, device="cpu")]
        self._jobs: list[Job] = []
        gaps, unaligned = [], []
        for job in engine.examples.values():
            self._add(job, operands)
            unaligned.append(self._add(job, operands).gate)
            if any(each.idle for each in job.program.passes):
                gaps.append(self._add(job, operands).gate)
        self._actual: list[Any] = [each.to(engine.device, copy=True) for each in self._expected]
        for gate in unaligned:
            self._actual[gate] = _shifted(self._actual[gate])
        self._tables, theirs = (
            Tables(self._jobs, len(self._actual), [settings[1]] * settings[0]) for _ in range(2)
        )
        self._engine = Engine(
            dict(enumerate(self._jobs)), len(self._jobs), self._actual, theirs, scalars
        )
        assert self._engine.kernels == engine.kernels
        for gate in gaps:
            self._expected[gate] = self._actual[gate] = None
        theirs.addresses[:] = [ABSENT if each is None else each.data_ptr() for each in self._actual]

        ours = self._tables.settings
        ours[:] = theirs.settings[:] = _numbers(settings[1], 0)
        for row, cells in scalars.items():
            for position, how in cells:
                if how is DeviceScalar.OVER_SCALE:
                    theirs.settings[row, position] *= _SCALE
                else:
                    ours[row, position], theirs.settings[row, position] = _COUNT, _COUNT + _SKIPS

    def run(self) -> None:
        engine, tables = self._engine, self._tables
        quiet = engine.quiet
        signals = Signals(quiet.scale * _SCALE, quiet.found_inf, quiet.skips + _SKIPS)
        engine.prepare(self._actual, skip_nonfinite=False)
        for phase in engine.phases:  # functions of matrices are torch's, and are left out
            engine.run(phase, signals)
            stage = phase.stage
            for index, job in enumerate(self._jobs):
                for each in job.program.passes:
                    if each.stage == stage:
                        ReferenceLaunch(each, {index: job}, tables)(self._expected)
            if stage < UPDATE:
                squares = engine.squares.cpu().numpy()
                found = squares[1:].reshape(-1, len(self._jobs)).T
                total = tables.squared_norms[:, GLOBAL_COLUMN].sum()
                _compare(squares, np.append(total, tables.squared_norms.T), 1e-4, "a norm")
                # Both go on from the same norms, so that a rule cannot magnify their last bits.
                tables.squared_norms[:], tables.global_squared_norm[0] = found, squares[0]
        for job in self._jobs:
            expected = self._stored(self._expected, job)
            scratch = [self._expected[job.operands[name]] for name in job.program.scratch]
            coarsest = max(torch.finfo(each.dtype).eps for each in (*expected.values(), *scratch))
            for name, actual in self._stored(self._actual, job).items():
                tolerance = _ONE_LEVEL if name in job.program.quantised else max(coarsest, 1e-4)
                _compare(actual.double().numpy(), expected[name].double().numpy(), tolerance, name)

    def _stored(self, operands: list[Any], job: Job) -> dict[str, torch.Tensor]:
        """Without low bytes, which a difference in a last bit may change altogether."""
        tensors = {name: operands[at].cpu() for name, at in job.operands.items() if at != job.gate}
        for name in job.program.quantised:
            tensors[name] = blockwise.decode(tensors[name], tensors[scales_name(name)])
        return {n: tensors[n] for n in job.program.written if tensors[n].is_floating_point()}

    def _add(self, job: Job, operands: Operands) -> Job:
        passes, positions = job.program.passes, {}
        tensors = {name: operands[at] for name, at in job.operands.items()}
        gate = next(name for name, at in job.operands.items() if at == job.gate)
        # The rest are counters: read as numbers, or advanced by a kind's tail.
        kinds = kinds_of(job.program, tensors, ())
        shaped = {gate, *(name for _, kind in kinds for name in kind.sweep.swept)}
        compact = {each.compact for each in passes}
        for name in dict.fromkeys([gate, *job.program.tensors]):
            values = np.array(_COUNT)
            if name in shaped:
                shape = job.program.extents.get(name, Extent.ELEMENT).shape(_SHAPE)
                shape = (len(self._expected[0]), _SHAPE[1]) if name in compact else shape
                values = _numbers(shape[0] * shape[1], len(self._expected)).reshape(shape)
            positions[name] = len(self._expected)
            self._expected.append(torch.from_numpy(values).to(tensors[name].dtype))
        for name in job.program.quantised:
            codes, at = self._expected[positions[name]], positions[scales_name(name)]
            numbers = torch.from_numpy(_numbers(codes.numel(), at)).view(_SHAPE)
            self._expected[at] = blockwise.empty_scales(codes)
            blockwise.encode(numbers, codes, self._expected[at])
        sizes: dict[str, Any] = {"shape": _SHAPE, "block_row": _SHAPE[1]}
        self._jobs.append(Job(job.program, positions, positions[gate], job.settings, **sizes))
        return self._jobs[-1]


def _numbers(count: int, start: int) -> np.ndarray:
    """Scattered between 0.25 and 0.75, where a rate, a decay and a variance all make sense."""
    fractions = (np.arange(count) * 0.618034 + start * 0.414214) % 1
    return np.asarray(0.25 + 0.5 * fractions)


def _shifted(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that begins one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _compare(actual: np.ndarray, expected: np.ndarray, tolerance: float, what: str) -> None:
    if not np.allclose(actual, expected, tolerance, tolerance / 10, equal_nan=True):
        raise ArithmeticError(f"it disagrees with the reference about {what}")
