"""What the host and the generated kernels agree on."""

from __future__ import annotations

from enum import Enum, IntEnum
from typing import NamedTuple

import torch

from stepwell.kernels.program import Pass

# These decide the order of the sums, so they are the same on every GPU.
WARPS = 4
TILE = 1024  # elements at a time: eight for each thread, which is 16 bytes in half precision
CHUNK = 16 * TILE  # elements for each of a launch's programs
TOTALS = 32  # rows or columns that each program sums, as many elements of each at a time

# Every kernel's arguments, with the type that each points to.
ARGUMENTS = {
    "schedule": "i64",  # a `Header`, then where each chunk's `Entry` begins, then the entries
    "addresses": "i64",
    "settings": "fp64",  # whether to skip if the global norm is not finite, then the rows
    "squares": "fp64",  # the global squared norm, then the tensors', column after column
    "partials": "fp64",  # each chunk's sums
    "tickets": "i32",  # how many have finished: entries of the launch, then chunks of each entry
    "norm": "fp64",
    "scale": "fp32",
    "found_inf": "fp32",
    "skips": "i64",
}
NO_KIND = -1


class Header(IntEnum):
    PLACES = 0  # the length of a column of squared norms
    SHARES = 1  # how many entries have a share in the global norm
    REPORTS = 2  # whether this launch is the one to write `norm` and count a skipped step


class Entry(IntEnum):
    """One pass over one job. The positions of its tensors among the operands follow."""

    KIND = 0
    TICKET = 1
    FIRST_CHUNK = 2
    CHUNKS = 3
    SIZE = 4  # elements, or sums of rows or columns
    ROWS = 5
    ROW_WIDTH = 6
    SETTINGS = 7
    PLACE = 8
    HEIGHT = 9  # of a grid's matrices


class DeviceScalar(Enum):
    """How a kernel completes a setting, with what the host would have to wait for."""

    OVER_SCALE = "/ tl.load(scale).to(tl.float64)"
    LESS_SKIPS = "- tl.load(skips).to(tl.float64)"


DeviceScalars = tuple[tuple[int, DeviceScalar], ...]  # by their positions in a row of settings


class Kind(NamedTuple):
    """All that decides a pass's code. One kernel has a branch for each kind in its stage."""

    sweep: Pass
    dtypes: tuple[torch.dtype, ...]  # of `tensors`
    scalars: DeviceScalars
    # A pass over single numbers, such as a counter that `sweep` reads. The last chunk runs it.
    tail: Pass | None

    @property
    def tensors(self) -> tuple[str, ...]:
        return tensors_of(self.sweep, self.tail)


def tensors_of(sweep: Pass, tail: Pass | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*sweep.tensors, *(tail.tensors if tail else ())]))


def chunk_length(sweep: Pass) -> int:
    """How much of an entry's size each program takes."""
    return TOTALS if sweep.grid and sweep.grid.summed else CHUNK
