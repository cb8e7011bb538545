"""Lets the host's plan run a GPU's jobs, in a step that has others elsewhere."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stepwell.kernels.cuda import runtime
from stepwell.kernels.cuda.check import checked_engine
from stepwell.kernels.cuda.engine import Engine
from stepwell.kernels.job import Job, Operands, Tables, summed_cells
from stepwell.kernels.phases import Phase, jobs_by_phase


def stage_launches(
    jobs: Mapping[int, Job], operands: Operands, tables: Tables
) -> dict[Phase, StageLaunch]:
    """One for each phase of these jobs, which are on one device."""
    engine = checked_engine(jobs, len(tables.squared_norms), operands, tables, {})
    return {
        phase: StageLaunch(engine, phase, due, tables) for phase, due in jobs_by_phase(jobs).items()
    }


class StageLaunch:
    """Norms pass through the host's tables, so it waits for the device wherever there are any."""

    backend = "triton"

    def __init__(
        self, engine: Engine, phase: Phase, jobs: Mapping[int, Job], tables: Tables
    ) -> None:
        self._engine, self._phase, self._tables = engine, phase, tables
        cells = summed_cells(jobs, phase.stage)
        self._on_host = tuple(zip(*cells, strict=True))
        self._on_device = [engine.cell(*cell) for cell in cells]
        self._is_first = phase == engine.phases[0]

    def __call__(self, operands: Operands) -> None:
        engine, tables = self._engine, self._tables
        if self._is_first:
            engine.prepare(operands, skip_nonfinite=False)  # the host decides that
        if self._phase.stage:  # it may read norms that other jobs have made
            squares = np.append(tables.global_squared_norm, tables.squared_norms.T)
            runtime.upload(engine.squares, squares)
        engine.run(self._phase, engine.quiet)
        if self._on_device:
            tables.squared_norms[self._on_host] = engine.squares.cpu().numpy()[self._on_device]
