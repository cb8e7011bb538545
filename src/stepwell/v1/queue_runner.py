"""`tf.train.queue_runner`: the registry of the threads that fill queues."""

from __future__ import annotations

import logging
import threading

from stepwell.data._coordinator import Coordinator
from stepwell.v1._default_graph import default_graph
from stepwell.v1._queues.runner import QueueRunner

__all__ = ["QueueRunner", "add_queue_runner", "start_queue_runners"]

_log = logging.getLogger("stepwell")


def add_queue_runner(qr: QueueRunner, collection: str = "queue_runners") -> None:
    """Register a runner, for `start_queue_runners` to find."""
    if not hasattr(qr, "create_threads"):
        raise TypeError(f"qr must be a QueueRunner, got {qr!r}")
    graph = default_graph()
    with graph.lock:
        graph.queue_runners.setdefault(collection, []).append(qr)


def start_queue_runners(
    sess: object = None,
    coord: Coordinator | None = None,
    daemon: bool = True,
    start: bool = True,
    collection: str = "queue_runners",
) -> list[threading.Thread]:
    """Start the threads of every registered runner. `sess` is not needed, and may be None."""
    if isinstance(sess, Coordinator):
        raise TypeError("The first argument is sess; pass the coordinator as coord=")
    runners = list(default_graph().queue_runners.get(collection, ()))
    if not runners:
        _log.warning("start_queue_runners() found no queue runner in %r", collection)
    # All are made before any starts, so that none reads a queue that has yet to be reopened.
    threads = [
        thread
        for runner in runners
        for thread in runner.create_threads(sess, coord=coord, daemon=daemon, start=False)
    ]
    for thread in threads if start else ():
        thread.start()
    return threads
