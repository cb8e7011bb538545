"""Needs `_is_current_rpc_agent_set`, `_init_rpc_states`, `_update_group_membership`,
`autograd._init`, the options `_transports` and `_channels`, and the store's key `addrs/NAME`."""

import os

import torch.distributed as dist

from stepwell._compat import rpc
from tests.session import processes


def call_itself():
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    before = rpc.has_agent()
    agent = rpc.LoneAgent(threads=2)
    answer = dist.rpc.rpc_sync(agent.add_peer(agent.url), abs, (-3,), timeout=30)
    return before, rpc.has_agent(), agent.url.startswith("uv://127.0.0.1:"), answer


def test_an_agent_calls_a_peer_that_it_was_told_of(tmp_path):
    assert processes.finished(call_itself, result=tmp_path / "x") == (False, True, True, 3)
