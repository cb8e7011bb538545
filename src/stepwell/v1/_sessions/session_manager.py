"""`SessionManager` and the session creators: restore or initialise, or wait for the chief."""

from __future__ import annotations

import abc
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module

from stepwell._arguments import PathLike, as_text, number
from stepwell.distributed._servers.server import server_at
from stepwell.errors import ClusterError, StepwellError
from stepwell.v1._default_graph import default_graph
from stepwell.v1._queues.ops import Op
from stepwell.v1._sessions.connection import Connection, has_servers
from stepwell.v1._sessions.raw_session import RawSession, close_after
from stepwell.v1._sessions.run_folder import restore_newest
from stepwell.v1._sessions.scaffold import IdleOp, Scaffold, as_saver, unnamed_variables

_log = logging.getLogger("stepwell")
_NAMING = "Scaffold(saver=model) or Supervisor(saver=model)"
_LONGEST_WAIT = 1e6  # seconds, which sockets and locks can still count to


class SessionManager:
    """Makes sessions whose variables are ready. `config` is accepted, and changes no result."""

    def __init__(
        self,
        local_init_op: Any = None,
        ready_op: Any = None,
        ready_for_local_init_op: Any = None,
        graph: None = None,
        recovery_wait_secs: float = 30,
        local_init_run_options: object = None,
    ) -> None:
        if ready_for_local_init_op is not None and local_init_op is None:
            raise ValueError("A ready_for_local_init_op needs a local_init_op")
        self._graph = default_graph(graph)
        self._local_init_op, self._ready_op = local_init_op, ready_op
        self._ready_for_local_init_op = ready_for_local_init_op
        self._pause = number("recovery_wait_secs", recovery_wait_secs, at_least=0)
        self._connections: dict[str, Connection] = {}  # kept, to go on with after a fault

    def prepare_session(
        self,
        master: str,
        init_op: Any = None,
        saver: Any = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_filename_with_path: PathLike | None = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
        config: object = None,
        init_feed_dict: Mapping[Op, Any] | None = None,
        init_fn: Callable[[Any], object] | None = None,
    ) -> RawSession:
        """Restore the variables, or else run `init_op` and `init_fn(session)`."""
        with self._opened(master, as_saver(saver)) as session:
            patience = max_wait_secs if wait_for_checkpoint else 0
            if not self._restore(session, checkpoint_dir, checkpoint_filename_with_path, patience):
                if init_op is None and init_fn is None and self._local_init_op is None:
                    raise StepwellError(
                        "Model is not initialized and no init_op or init_fn or local_init_op was "
                        "given"
                    )
                session.run(init_op, init_feed_dict)
                if init_fn is not None:
                    init_fn(session)
            if problem := self._finish(session):
                raise StepwellError(f"Init operations did not make model {problem}")
            self._share(session, max_wait_secs)
            return session

    def recover_session(
        self,
        master: str,
        saver: Any = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_filename_with_path: PathLike | None = None,
        wait_for_checkpoint: bool = False,
        max_wait_secs: float = 7200,
        config: object = None,
    ) -> tuple[RawSession, bool]:
        """A session, and whether a checkpoint was restored and left the model ready."""
        with self._opened(master, as_saver(saver)) as session:
            patience = max_wait_secs if wait_for_checkpoint else 0
            found = self._restore(session, checkpoint_dir, checkpoint_filename_with_path, patience)
            problem = self._finish(session, check=found)
            if found and problem:
                _log.info("Restoring did not make model %s", problem)
            self._share(session, max_wait_secs)
            return session, found and not problem

    def wait_for_session(
        self, master: str, config: object = None, max_wait_secs: float | None = math.inf
    ) -> RawSession:
        """As a worker, wait until the chief has made the model ready; or raise `ClusterError`."""
        patience = _seconds(max_wait_secs)
        deadline, served = time.monotonic() + patience, has_servers(master)
        needs_chief = not served and isinstance(self._ready_op, IdleOp)
        if needs_chief and not _is_alone(master):
            raise ClusterError(
                f"A worker would wait in vain: with master={master!r} no parameter server holds "
                "the chief's variables. Give master=server.target, in a cluster with a 'ps' job."
            )
        with self._opened(master, None) as session:
            if served:
                self._connect(session, patience, is_chief=False)
            while True:
                is_early = needs_chief and master not in self._graph.prepared_masters
                problem = "ready: no chief has prepared it" if is_early else self._finish(session)
                if not problem:
                    return session
                if (left := deadline - time.monotonic()) <= 0:
                    raise ClusterError(f"After {patience:g} s the model was not {problem}")
                _log.info("Waiting, as the model is not %s", problem)
                time.sleep(min(self._pause, left))

    @contextlib.contextmanager
    def _opened(self, master: str, saver: Any) -> Iterator[RawSession]:
        if master:
            server_at(master)
        session = RawSession(master or "", saver)
        try:
            yield session
        except BaseException as error:
            close_after(session, error)
            raise

    def _restore(
        self, session: RawSession, folder: PathLike | None, path: PathLike | None, patience: float
    ) -> bool:
        if folder and path:
            raise ValueError(
                "Can not provide both checkpoint_dir and checkpoint_filename_with_path"
            )
        if (saver := session._saver) is None:
            return False
        if path:
            saver.restore(session, path)
        if not folder:
            return bool(path)
        deadline = time.monotonic() + _seconds(patience)
        while not restore_newest(session, saver, as_text("checkpoint_dir", folder)):
            if (left := deadline - time.monotonic()) <= 0:
                return False
            _log.info("Waiting for a checkpoint in %s.", folder)
            time.sleep(min(self._pause, left))
        return True

    def _finish(self, session: RawSession, *, check: bool = True) -> str | None:
        """Run the local init op. Returns what the model is not, and why."""
        if self._local_init_op is not None:
            if names := _unready(session, self._ready_for_local_init_op):
                return f"ready for local_init. Variables not initialized: {names}"
            session.run(self._local_init_op)
        names = _unready(session, self._ready_op) if check else ""
        return f"ready. Variables not initialized: {names}" if names else None

    def _share(self, session: RawSession, patience: float) -> None:
        if has_servers(session.sess_str):
            self._connect(session, _seconds(patience), is_chief=True)
        self._graph.prepared_masters.add(session.sess_str)

    def _connect(self, session: RawSession, patience: float, *, is_chief: bool) -> None:
        saver = session._saver = session._saver or self._graph.session_saver
        if saver is None:
            raise unnamed_variables("On every worker, a session on parameter servers", _NAMING)
        if (master := session.sess_str) not in self._connections:
            timeout = min(patience, _LONGEST_WAIT)
            self._connections[master] = Connection(
                master, _trained(saver), None, is_chief, None, timeout
            )
        session._connect(self._connections[master])


class SessionCreator(abc.ABC):
    """Makes a monitored session's raw session: at the start, and again after each fault."""

    @abc.abstractmethod
    def create_session(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define create_session()")


class _ScaffoldedCreator(SessionCreator):
    def __init__(self, scaffold: Scaffold | None, master: str) -> None:
        if not isinstance(scaffold, Scaffold | None):
            raise TypeError(
                f"scaffold must be a Scaffold, as in Scaffold(saver=model); got {scaffold!r}"
            )
        self._scaffold, self._master = scaffold or Scaffold(), master
        self._session_manager: SessionManager | None = None

    def _manager(self) -> SessionManager:
        scaffold = self._scaffold
        scaffold.finalize()
        self._session_manager = self._session_manager or SessionManager(
            scaffold.local_init_op, scaffold.ready_op, scaffold.ready_for_local_init_op
        )
        return self._session_manager


class ChiefSessionCreator(_ScaffoldedCreator):
    """Restores the scaffold's variables from a folder or one checkpoint, or initialises them."""

    def __init__(
        self,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: object = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_filename_with_path: PathLike | None = None,
    ) -> None:
        super().__init__(scaffold, master)
        self._folder, self._path = checkpoint_dir, checkpoint_filename_with_path

    def create_session(self) -> RawSession:
        manager, scaffold = self._manager(), self._scaffold
        if scaffold.saver is None and (self._folder or self._path):
            raise unnamed_variables("A session with checkpoints", "scaffold=Scaffold(saver=model)")
        return manager.prepare_session(
            self._master,
            init_op=scaffold.init_op,
            saver=scaffold.saver,
            checkpoint_dir=self._folder,
            checkpoint_filename_with_path=self._path,
            init_feed_dict=scaffold.init_feed_dict,
            init_fn=scaffold.init_fn,
        )


class WorkerSessionCreator(_ScaffoldedCreator):
    """Waits up to `max_wait_secs` for the chief to load the parameter servers."""

    def __init__(
        self,
        scaffold: Scaffold | None = None,
        master: str = "",
        config: object = None,
        max_wait_secs: float | None = 1800,
    ) -> None:
        super().__init__(scaffold, master)
        self._max_wait_secs = _seconds(max_wait_secs)

    def create_session(self) -> RawSession:
        return self._manager().wait_for_session(self._master, max_wait_secs=self._max_wait_secs)


def _seconds(given: float | None) -> float:
    return math.inf if given is None else number("max_wait_secs", given, at_least=0, finite=False)


def _is_alone(master: str) -> bool:
    """Whether this is a server whose whole cluster, and so its chief, is in this process."""
    if not master:
        return False
    cluster = server_at(master)._place.cluster
    return sum(map(cluster.num_tasks, cluster.jobs)) == 1


def _trained(saver: Any) -> Any:
    if isinstance(module := saver._parts.get(""), Module):
        return module
    tensors = {name: each.tensor for name, each in saver._saveables().items()}
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}


def _unready(session: RawSession, ready_op: Any) -> str:
    names = session.run(ready_op)
    names = names.tolist() if hasattr(names, "tolist") else names
    if not isinstance(names, list | tuple | None):
        raise TypeError(f"A ready op must give a list of what is not ready, got {names!r}")
    return ", ".join(n.decode() if isinstance(n, bytes) else str(n) for n in names or ())
