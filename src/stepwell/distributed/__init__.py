"""Training on several processes and machines, on torch.distributed."""

from stepwell._moved import alias_modules
from stepwell.distributed._cluster import ClusterSpec
from stepwell.distributed._data.splitting import split
from stepwell.distributed._gradients.ddp import replicate
from stepwell.distributed._gradients.fsdp import shard
from stepwell.distributed._launch.process_group import init, is_chief, rank, world_size
from stepwell.distributed._servers.replica import Replica, use_servers
from stepwell.distributed._servers.server import Server
from stepwell.distributed._totals import total

__all__ = [
    "ClusterSpec",
    "Replica",
    "Server",
    "init",
    "is_chief",
    "rank",
    "replicate",
    "shard",
    "split",
    "total",
    "use_servers",
    "world_size",
]

alias_modules(
    __name__,
    {
        "_common_draws": "_data.common_draws",
        "_ddp": "_gradients.ddp",
        "_fsdp": "_gradients.fsdp",
        "_splitting": "_data.splitting",
        "_starting": "_launch.process_group",
    },
)
