"""An rpc agent that belongs to no fixed group, which `init_rpc` cannot make."""

from __future__ import annotations

import atexit
import itertools
from typing import Any

import torch.distributed

dist: Any = torch.distributed  # whose annotations leave out most of what is used here


def has_agent() -> bool:
    """Whether this process has an agent already. It can have only one."""
    import torch.distributed.rpc  # noqa: F401

    return bool(dist.rpc.api._is_current_rpc_agent_set())


class LoneAgent:
    """This process's agent, which `rpc_async` then uses. It listens at `url`."""

    def __init__(self, threads: int) -> None:
        import torch.distributed.autograd
        import torch.distributed.rpc  # noqa: F401

        rpc = dist.rpc
        self._store, self._numbers = dist.HashStore(), itertools.count(1)
        # Plain TCP: the other transports and channels open sockets of their own.
        options = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=threads, _transports=["uv"], _channels=["basic"]
        )
        dist.autograd._init(0)
        self._agent = rpc.TensorPipeAgent(self._store, "self", 0, None, options, {}, [])
        rpc.api._init_rpc_states(self._agent)
        # It goes on working outside its group, but does not warn of each caller that hangs up.
        self._agent.join()
        self.url: str = self._store.get("addrs/self").decode()
        atexit.register(rpc.shutdown, graceful=False)

    def add_peer(self, url: str) -> str:
        """A name, never used before, by which the agent at `url` can be called."""
        name = f"server-{(number := next(self._numbers))}"
        self._store.set(f"addrs/{name}", url)
        self._agent._update_group_membership(dist.rpc.WorkerInfo(name, number), [], {}, True)
        return name
