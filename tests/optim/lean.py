"""What the tests of 8-bit state, of `master_bits` and of stepping in backward share."""

from unittest import mock

import torch

from stepwell.optim import _quantised_slots
from stepwell.optim._interface import slots_of
from stepwell.optim.rules import mean, on_matrices, sqrt
from tests.device import device
from tests.optim.cases import all_parameters

EIGHT = dict(state_dtype=torch.int8)
BOTH = dict(state_dtype=torch.int8, master_bits=24)


def small_ones_too():
    """Tests then need no large tensors."""
    return mock.patch.object(_quantised_slots, "_FEWEST_ELEMENTS", 1)


def tensors(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(device(), dtype) for shape in shapes]


def numbers(optimizer):
    """Each parameter's slots, decoded."""
    return [slots_of(optimizer, param) for param in all_parameters(optimizer)]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def by_rows_and_matrices(w, g, s, h):
    """A rule with a full slot in each kind of pass. Its sums have too few digits to round."""
    s.momentum = 0.5 * s.momentum + g
    s.rows = mean(s.momentum, over="rows") + mean(mean(s.momentum, over="columns"), over="rows")
    return w - h.lr * on_matrices(torch.tril, s.momentum) / sqrt(1 + s.rows * s.rows)
