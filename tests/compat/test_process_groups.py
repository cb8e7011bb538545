"""Needs `_get_default_store` and `_get_object_coll_device`; a group's `_device_types`,
`_get_backend` and `_get_sequence_number_for_group`; `options._timeout`; and gloo's wording."""

import datetime

import pytest
import torch
import torch.distributed as dist

from stepwell._compat import process_groups
from tests.distributed import ranks


def test_the_default_group_gives_its_store_timeout_and_count():
    store, limit = dist.HashStore(), datetime.timedelta(seconds=7)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=limit)
    try:
        process_groups.default_store().set("key", "value")
        assert process_groups.default_store().clone().get("key") == b"value"
        assert process_groups.default_timeout() == 7
        assert process_groups.sending_device() == torch.device("cpu")
        before = process_groups.collective_count(dist.group.WORLD)
        dist.all_reduce(torch.ones(1))
        assert process_groups.collective_count(dist.group.WORLD) == before + 1
    finally:
        dist.destroy_process_group()
    assert process_groups.collective_count(None) == 0


def wait_for_nobody():
    if dist.get_rank() == 1:
        return process_groups.default_store().wait(["given up"])
    work = dist.irecv(torch.ones(1), 1)
    with pytest.raises(RuntimeError) as caught:
        work.wait(datetime.timedelta(seconds=0.05))
    process_groups.default_store().set("given up", "")
    return process_groups.is_communication_error(caught.value), process_groups.is_timeout(
        caught.value
    )


def test_gloos_failures_are_told_from_others(tmp_path):
    assert ranks.results(2, wait_for_nobody, scratch=tmp_path)[0] == (True, True)
    assert not process_groups.is_communication_error(RuntimeError("a timeout of the user's"))
