"""Lets the host's plan run a GPU's jobs, in a step that has others elsewhere."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from stepwell.kernels.cuda import runtime
from stepwell.kernels.cuda.check import checked_engine
from stepwell.kernels.cuda.engine import Engine
from stepwell.kernels.job import Job, Operands, Tables, summed_cells


def stage_launches(
    jobs: Mapping[int, Job], operands: Operands, tables: Tables
) -> dict[int, StageLaunch]:
    """One for each stage of these jobs, which are on one device."""
    engine = checked_engine(jobs, len(tables.squared_norms), operands, tables, {})
    return {stage: StageLaunch(engine, stage, jobs, tables) for stage in engine.kernels}


class StageLaunch:
    """Norms pass through the host's tables, so it waits for the device wherever there are any."""

    backend = "triton"

    def __init__(self, engine: Engine, stage: int, jobs: Mapping[int, Job], tables: Tables) -> None:
        self._engine, self._stage, self._tables = engine, stage, tables
        cells = summed_cells(jobs, stage)
        self._on_host = tuple(zip(*cells, strict=True))
        self._on_device = [engine.cell(*cell) for cell in cells]
        self._is_first = stage == min(engine.kernels)

    def __call__(self, operands: Operands) -> None:
        engine, tables = self._engine, self._tables
        if self._is_first:
            engine.prepare(operands, skip_nonfinite=False)  # the host decides that
        else:
            squares = np.append(tables.global_squared_norm, tables.squared_norms.T)
            runtime.upload(engine.squares, squares)
        engine.run(self._stage, engine.quiet)
        if self._on_device:
            tables.squared_norms[self._on_host] = engine.squares.cpu().numpy()[self._on_device]
