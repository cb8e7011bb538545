"""Needs a sparse tensor's `_indices` and `_values`, and the constructor's two halves."""

import pytest
import torch

from stepwell._compat.sparse import coo_tensor, uncoalesced_indices, uncoalesced_values
from tests.structure import SOURCE


def test_repeated_indices_stay_apart():
    tensor = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], [3], check_invariants=True)
    assert uncoalesced_indices(tensor).tolist() == [[2, 0, 2]]
    assert uncoalesced_values(tensor).tolist() == [1, 2, 3]


def test_a_tensor_is_made_without_a_warning_and_checked_on_request():
    indices, values = torch.tensor([[2, 0]]), torch.ones(2, dtype=torch.float64, requires_grad=True)
    torch.set_warn_always(True)
    try:
        made = coo_tensor(indices, values, [3], check=True)
    finally:
        torch.set_warn_always(False)
    assert (made.to_dense().tolist(), made.dtype) == ([1, 0, 1], torch.float64)
    assert made.requires_grad
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        coo_tensor(indices, values, [2], check=True)


def test_the_source_makes_none_in_the_way_that_warns():
    call = "torch.sparse_coo_tensor("
    assert [file.name for file in SOURCE.rglob("*.py") if call in file.read_text()] == []
