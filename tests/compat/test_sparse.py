"""Needs a sparse tensor's `_indices` and `_values`."""

import torch

from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values


def test_repeated_indices_stay_apart():
    tensor = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], [3], check_invariants=True)
    assert uncoalesced_indices(tensor).tolist() == [[2, 0, 2]]
    assert uncoalesced_values(tensor).tolist() == [1, 2, 3]
