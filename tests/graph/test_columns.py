"""The compiled loops for feature columns agree with the graph's own ops, or leave it to them."""

import pytest
import torch

from stepwell.graph import _columns
from stepwell.graph._ops.lookups import keep_sparse
from tests.helpers import assert_same_bits

# The rows of a matrix's entries, and their ids. There are four rows.
MATRICES = {
    "one each": ([0, 1, 2, 3], [2, 2, 1, 4]),
    "repeated": ([0, 0, 0, 1, 1, 2, 3, 3, 3], [1, 4, 1, 3, 2, 1, 4, 3, 2]),
    "empty rows": ([1, 1, 2], [3, 4, 3]),
    "unknown words": ([0, 1, 1, 3], [-1, 2, -1, -7]),
    "nothing": ([], []),
}


def matrix(rows, ids, dtype=torch.int64):
    places = [[row, rows[:at].count(row)] for at, row in enumerate(rows)]
    indices = torch.tensor(places, dtype=torch.int64).view(-1, 2)
    return indices, torch.tensor(ids, dtype=dtype), torch.tensor([4, 3])


def new_table():
    table = torch.nn.Parameter(torch.randn(5, 3, generator=torch.Generator().manual_seed(0)))
    keep_sparse(table, apart=False)
    return table


def with_gradient(rows, table):
    (gradient,) = torch.autograd.grad(rows, table, torch.arange(1.0, 13).view(4, 3))
    return [rows, gradient.coalesce().indices(), gradient.coalesce().values()]


@pytest.mark.parametrize("how", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("entries", [*MATRICES.values(), ([2, 0, 2], [1, 2, 3])])
def test_a_lookup_and_its_gradient(entries, how):
    inputs = (table := new_table()), *matrix(*entries, torch.int32)
    assert (_columns._compiled_bags(inputs, how) is None) == (entries[0] != sorted(entries[0]))
    wanted = with_gradient(_columns._bags_by_ops(inputs, how), table)
    assert_same_bits(with_gradient(_columns.bags(*inputs, how=how), table), wanted)
    with torch.no_grad():
        assert_same_bits(_columns.bags(*inputs, how=how), wanted[0])


def test_a_lookup_has_a_second_derivative():
    inputs, found = (table := new_table(), *matrix(*MATRICES["repeated"])), []
    for rows in (_columns.bags(*inputs, how="mean"), _columns._bags_by_ops(inputs, "mean")):
        (first,) = torch.autograd.grad(rows.square().sum(), table, create_graph=True)
        found += torch.autograd.grad(first.to_dense().square().sum(), table)
    torch.testing.assert_close(*(each.to_dense() for each in found))


@pytest.mark.parametrize("entries", [([0, 1], [1, 5]), ([0, 4], [1, 1]), ([-1, 0], [1, 1])])
def test_a_lookup_refuses_an_id_or_a_row_out_of_range(entries):
    with pytest.raises(IndexError):
        _columns.bags(new_table(), *matrix(*entries), how="sum")


def indicator(indices, ids, shape, dtype=torch.float32):
    on, off = torch.tensor([1, 0], dtype=dtype)
    return _columns.indicator(indices, shape, ids, torch.tensor(4), on, off)


@pytest.mark.parametrize("case", MATRICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_indicator_counts_the_ids_below_its_depth(case, dtype):
    pairs = list(zip(*MATRICES[case], strict=True))
    wanted = [[pairs.count((row, each)) for each in range(4)] for row in range(4)]
    assert_same_bits(indicator(*matrix(*MATRICES[case]), dtype), torch.tensor(wanted, dtype=dtype))


@pytest.mark.parametrize("rows", [[1, 0], [-1, 0], [0, 4], [0, 0, 0, 0]])
def test_an_indicator_refuses_indices_out_of_order_or_range(rows):
    with pytest.raises((IndexError, ValueError), match=r"out of order|is not in \[0, [34]\)"):
        indicator(*matrix(rows, [1] * len(rows)))


def test_an_empty_batch_is_flattened():
    assert _columns.flattened(torch.zeros(0, 2, 3), torch.tensor(-1)).shape == (0, 6)
