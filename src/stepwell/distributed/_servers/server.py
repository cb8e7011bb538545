"""One task of a cluster with parameter servers."""

from __future__ import annotations

import atexit
import threading
from typing import Any

from stepwell._arguments import flag
from stepwell.distributed._cluster import ClusterSpec
from stepwell.distributed._launch.placement import host_and_port, place_in, trainers
from stepwell.distributed._servers.service import JOB, Service
from stepwell.distributed._servers.wire import Listing
from stepwell.formats.protos.cluster import ClusterDef, ServerDef

_SPARE_THREADS = 16
_by_target: dict[str, Server] = {}  # as in TensorFlow, a server lasts as long as its process


class Server:
    """This process as a task of a cluster. A task of the job "ps" holds and updates weights.

    Other tasks only make calls, so nothing listens at their addresses. Anyone who can reach a "ps"
    task can run code on it, so keep the cluster on a private network.

    Args:
        server_or_cluster_def: A dict of addresses by job, a `ClusterSpec`, a `ClusterDef` or a
            `ServerDef`.
        job_name: This task's job. It may be left out if there is only one.
        task_index: This task's number within the job. It may be left out if there is only one.
        protocol: Kept in `server_def` for TensorFlow's sake. It changes nothing.
        config: A `ConfigProto`, which is kept likewise.
        start: Whether to begin serving at once.

    Example:
        >>> server = sw.distributed.Server(cluster, job_name="ps", task_index=0)
        >>> server.join()
    """

    def __init__(
        self,
        server_or_cluster_def: Any,
        job_name: str | None = None,
        task_index: int | None = None,
        protocol: str | None = None,
        config: Any = None,
        start: bool = True,
    ) -> None:
        given, definition = server_or_cluster_def, ServerDef()
        if isinstance(given, ServerDef):
            definition.CopyFrom(given)
            given = given.cluster
            job_name = definition.job_name if job_name is None else job_name
            task_index = definition.task_index if task_index is None else task_index
        elif not isinstance(given, dict | ClusterSpec | ClusterDef):
            raise TypeError(
                "server_or_cluster_def must be a ServerDef, a ClusterDef, a ClusterSpec or a dict "
                f"of addresses by job, got {given!r}"
            )
        self._place = place = place_in(given, job_name, task_index)
        definition.cluster.CopyFrom(place.cluster.as_cluster_def())
        definition.job_name, definition.task_index = place.job, place.task
        definition.protocol = protocol or definition.protocol or "grpc"
        if config is not None:
            if not hasattr(config, "SerializeToString"):
                raise TypeError(f"config must be a ConfigProto or None, got {config!r}")
            definition.default_session_config.MergeFromString(config.SerializeToString())
        self._definition = definition
        self._service = Service(place.cluster) if place.job == JOB else None
        self._listing: Listing | None = None
        _by_target[self.target] = self
        if flag("start", start):
            self.start()

    @staticmethod
    def create_local_server(config: Any = None, start: bool = True) -> Server:
        """The one task of a cluster that is just this process.

        Args:
            config: A `ConfigProto`, which is kept in `server_def` and changes nothing.
            start: Whether to begin serving at once.
        """
        return Server({"local": ["localhost:0"]}, config=config, start=start)

    @property
    def server_def(self) -> Any:
        """A `ServerDef` with the cluster, and this task's place in it."""
        return self._definition

    @property
    def target(self) -> str:
        """What stands for this server as a session's `master`."""
        return f"grpc://localhost:{host_and_port(self._place.address)[1]}"

    def start(self) -> None:
        """Begin to serve. This does nothing if the server has started."""
        if self._service is not None and self._listing is None:
            # Each worker may keep one thread waiting for a step, while another takes its note.
            threads = 2 * len(trainers(self._place.cluster)) + _SPARE_THREADS
            self._listing = Listing(self._service, self._place.address, threads)
            atexit.register(self._service.close)  # which so comes before the agent's end

    def join(self) -> None:
        """Serve until the chief's `stepwell.Session` has finished and the workers have left.

        Without such a session this blocks for ever, as in TensorFlow.
        """
        if self._service is None:
            threading.Event().wait()
        elif self._listing is not None:
            self._service.join()


def server_at(target: str) -> Server:
    """The server of this process that has this `target`."""
    if (found := _by_target.get(target)) is None:
        raise ValueError(f"master must be the target of a Server in this process, got {target!r}")
    return found
