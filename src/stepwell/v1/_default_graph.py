"""The one registry that stands in for TensorFlow's default graph."""

import dataclasses
import threading
from typing import Any

from torch import Tensor

from stepwell.v1._queues.ops import Op
from stepwell.v1._queues.runner import QueueRunner

LOSS_AVERAGE = "/avg"  # follows the name of a loss


@dataclasses.dataclass
class Graph:
    """What TensorFlow's functions find without being given it."""

    global_step: Tensor | None = None
    queue_runners: dict[str, list[QueueRunner]] = dataclasses.field(default_factory=dict)
    shared_names: set[str] = dataclasses.field(default_factory=set)
    summaries: dict[str, list[Op]] = dataclasses.field(default_factory=dict)  # by collection
    summary_names: set[str] = dataclasses.field(default_factory=set)  # in lower case
    # By their names in a checkpoint. They are saved and restored with the global step.
    loss_averages: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    unseeded_shuffles: int = 0
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # of scaffolds, by key
    session_saver: Any = None  # the last one that named a session's variables
    prepared_masters: set[str] = dataclasses.field(default_factory=set)  # by a chief
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock, repr=False)


_default = Graph()


def default_graph(graph: object = None) -> Graph:
    """The registry. Pass on a function's `graph` argument, so that another graph is refused."""
    if graph is not None and graph is not _default:
        raise ValueError(f"graph must be None, as there is only the default graph; got {graph!r}")
    return _default


def reset_default_graph() -> None:
    """Forget all that is registered, such as the global step. No tensor or thread changes."""
    global _default
    _default = Graph()
