"""`Scaffold`: how a session's variables are initialised, checked, saved and summarised."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch.nn import Module

from stepwell.v1._default_graph import default_graph
from stepwell.v1._queues.ops import Op
from stepwell.v1._saving.saver import Saver
from stepwell.v1._summaries import merge_all


class Scaffold:
    """The pieces that a monitored session needs. `finalize` fills in those that are left out.

    `saver` names the variables. It is a `Saver`, or the module or dict to make one from.
    `init_op` and then `init_fn(scaffold, session)` run if nothing was restored, and `local_init_op`
    runs always. A ready op gives the names of whatever is not ready.
    """

    def __init__(
        self,
        init_op: Any = None,
        init_feed_dict: Mapping[Op, Any] | None = None,
        init_fn: Callable[[Scaffold, Any], object] | None = None,
        ready_op: Any = None,
        ready_for_local_init_op: Any = None,
        local_init_op: Any = None,
        summary_op: Any = None,
        saver: Any = None,
        copy_from_scaffold: Scaffold | None = None,
    ) -> None:
        if not isinstance(copy_from_scaffold, Scaffold | None):
            raise TypeError(f"copy_from_scaffold must be a Scaffold, got {copy_from_scaffold!r}")
        if isinstance(init_op, Module | Saver):
            raise TypeError("The first argument is init_op. Name variables with saver=model.")
        if init_fn is not None and not callable(init_fn):
            raise TypeError(f"init_fn must be a function of (scaffold, session), got {init_fn!r}")
        given = dict(
            init_op=init_op,
            init_feed_dict=init_feed_dict,
            init_fn=init_fn,
            ready_op=ready_op,
            ready_for_local_init_op=ready_for_local_init_op,
            local_init_op=local_init_op,
            summary_op=summary_op,
            saver=as_saver(saver),
        )
        self._parts: dict[str, Any] = dict(copy_from_scaffold._parts if copy_from_scaffold else {})
        self._parts.update((name, part) for name, part in given.items() if part is not None)

    def finalize(self) -> Self:
        """Make the default ops. The summaries are those registered so far."""
        parts = self._parts
        for name in ("init_op", "ready_op", "ready_for_local_init_op", "local_init_op"):
            parts.setdefault(name, idle_op(name))
        if self.summary_op is None:
            parts["summary_op"] = merge_all()
        if self.saver is not None:
            default_graph().session_saver = self.saver
        return self

    @property
    def init_fn(self) -> Callable[[Any], object] | None:
        """The function that was given, as one of the session alone."""
        function = self._parts.get("init_fn")
        return None if function is None else lambda session: function(self, session)

    @property
    def init_op(self) -> Any:
        return self._parts.get("init_op")

    @property
    def ready_op(self) -> Any:
        return self._parts.get("ready_op")

    @property
    def ready_for_local_init_op(self) -> Any:
        return self._parts.get("ready_for_local_init_op")

    @property
    def local_init_op(self) -> Any:
        return self._parts.get("local_init_op")

    @property
    def summary_op(self) -> Any:
        return self._parts.get("summary_op")

    @property
    def saver(self) -> Any:
        return self._parts.get("saver")

    @property
    def init_feed_dict(self) -> Any:
        return self._parts.get("init_feed_dict")

    @staticmethod
    def get_or_default(
        arg_name: str, collection_key: str, default_constructor: Callable[[], Any]
    ) -> Any:
        """What is registered under the key. At first it is made, and registered unless None."""
        graph = default_graph()
        with graph.lock:
            if graph.defaults.get(collection_key) is None:
                graph.defaults[collection_key] = default_constructor()
            return graph.defaults[collection_key]

    @staticmethod
    def default_local_init_op() -> Op:
        """An op that does nothing, since no tensor here needs initialising."""
        return idle_op("local_init_op")


class IdleOp(Op):
    """Stands for one of TensorFlow's default ops, for which tensors leave nothing to do."""


def idle_op(name: str) -> Op:
    return IdleOp(lambda: [] if name.startswith("ready") else None, name)


def as_saver(saver: Any) -> Any:
    if isinstance(saver, Module | Mapping):
        return Saver(saver)
    if saver is not None and not hasattr(saver, "recover_last_checkpoints"):
        raise TypeError(
            f"saver must be a Saver, or a module or a dict of tensors and modules; got {saver!r}"
        )
    return saver


def unnamed_variables(purpose: str, example: str) -> ValueError:
    return ValueError(
        f"{purpose} needs to know the variables, and there is no graph that lists them. "
        f"Name them, as in {example}."
    )
