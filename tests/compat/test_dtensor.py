"""Needs `DTensor._local_tensor` and `_utils.compute_local_shape_and_global_offset`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from stepwell._compat import dtensor


@pytest.fixture
def last_rows():
    """The second of two ranks' shard of a tensor with five rows."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    yield DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)], shape=(5, 3), stride=(3, 1))
    dist.destroy_process_group()


def test_a_shard_is_found_with_its_place(last_rows):
    assert dtensor.is_distributed(last_rows)
    assert dtensor.local_shape_and_offset(last_rows) == ((2, 3), (3, 0))
    local = dtensor.local_tensor(last_rows)
    assert type(local) is torch.Tensor
    assert local is dtensor.local_tensor(last_rows)
    assert local.data_ptr() == last_rows.to_local().data_ptr()


@pytest.mark.parametrize("value", [torch.ones(2), None, 1.0])
def test_other_values_are_their_own_shard(value):
    assert not dtensor.is_distributed(value)
    assert dtensor.local_tensor(value) is value
