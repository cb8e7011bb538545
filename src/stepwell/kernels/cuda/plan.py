"""A step whose jobs are all on one GPU: the host queues it, and never waits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwell.kernels.cuda import runtime
from stepwell.kernels.cuda.abi import DeviceScalars
from stepwell.kernels.cuda.check import checked_engine
from stepwell.kernels.cuda.engine import Signals, device_for
from stepwell.kernels.job import Control, Job, Operands, Tables, shared_cells
from stepwell.kernels.phases import Phase, jobs_by_phase, sequels
from stepwell.kernels.program import GLOBAL_COLUMN
from stepwell.kernels.ranks import sum_in_pairs


def fits_one_device(jobs: Sequence[Job], operands: Operands) -> bool:
    device = device_for(jobs[0], operands) if jobs else None
    return device is not None and all(device_for(job, operands) == device for job in jobs[1:])


class DevicePlan:
    """The `Executor` whose norms, and whose decision to skip a step, stay on the device."""

    def __init__(
        self,
        jobs: Mapping[int, Job],
        places: int,
        operands: Operands,
        settings: Sequence[int],
        scalars: Mapping[int, DeviceScalars],
    ) -> None:
        """`jobs` go by numbers below `places`, which fix the order of the global norm's sum.

        So jobs that have no gradient, and that a resumed run may lack, cannot change its bits.
        """
        tables = Tables(list(jobs.values()), len(operands), settings)
        self.settings, self.addresses = tables.settings, tables.addresses
        engine = self._engine = checked_engine(jobs, places, operands, tables, scalars)
        self.device = engine.device
        self._has_global_norm = any(job.program.has_global_norm for job in jobs.values())
        first = engine.cell(0, GLOBAL_COLUMN)
        self._global_shares = engine.squares[first : first + places]

        self._sequels: dict[Phase, list[Callable[[Operands], None]]] = {}
        for phase, due in jobs_by_phase(jobs).items():
            following = self._sequels[phase] = sequels(due, phase.stage, tables)
            for groups, cells in (shared := shared_cells(due, phase.stage)).items():
                index = torch.empty(len(cells), dtype=torch.int64, device=self.device)
                runtime.upload(index, np.array([engine.cell(*cell) for cell in cells]))
                following.append(functools.partial(self._sum_across_ranks, groups, index))
            if shared and phase.stage == 0 and self._has_global_norm:
                following.append(self._sum_global_norm)

    @property
    def backends(self) -> set[str]:
        return {"triton"}

    def run(self, operands: Operands, control: Control) -> float | Tensor | None:
        engine = self._engine
        engine.prepare(operands, skip_nonfinite=control.skip_nonfinite)
        signals = self._signals(control)
        for phase, following in self._sequels.items():
            engine.run(phase, signals)
            for sequel in following:
                sequel(operands)
        if not self._has_global_norm:
            return None
        return float(engine.norm) if control.skips is None else engine.norm

    def _signals(self, control: Control) -> Signals:
        quiet = self._engine.quiet
        if control.skips is None:  # the host has completed the settings, and will wait
            found_inf = torch.full_like(quiet.found_inf, control.skip)
            return Signals(quiet.scale, found_inf, torch.zeros_like(quiet.skips))
        return Signals(
            quiet.scale if control.scale is None else control.scale,
            quiet.found_inf if control.found_inf is None else control.found_inf,
            control.skips,
        )

    def _sum_across_ranks(self, groups: tuple[Any, ...], cells: Tensor, _: Operands) -> None:
        shares = self._engine.squares.index_select(0, cells)
        for group in groups:
            shares = sum_in_pairs(shares, group)
        self._engine.squares.scatter_(0, cells, shares)

    def _sum_global_norm(self, _: Operands) -> None:
        self._engine.squares[0].copy_(self._global_shares.sum())
