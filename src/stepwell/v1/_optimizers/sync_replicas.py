"""`SyncReplicasOptimizer`: each step is the mean of several workers' gradients."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from stepwell._arguments import integer
from stepwell._variables import Variables
from stepwell.errors import StepwellError
from stepwell.v1._optimizers.base import Optimizer, Pair
from stepwell.v1._queues.op_functions import op

_wrappers: weakref.WeakSet[SyncReplicasOptimizer] = weakref.WeakSet()


class SyncReplicasOptimizer(Optimizer):
    """Has the servers apply, with `opt`, the mean of the first `replicas_to_aggregate` gradients.

    Gradients of older weights are dropped. As in TensorFlow, each row of a sparse gradient is the
    mean over the replicas that have it. The servers keep the count, so there are no tokens: the
    hook, the queue runner and the tokens' op are accepted, and have nothing to do.
    """

    def __init__(
        self,
        opt: Optimizer,
        replicas_to_aggregate: int,
        total_num_replicas: int | None = None,
        variable_averages: Any = None,
        variables_to_average: Variables | None = None,
        use_locking: bool = False,
        name: str = "sync_replicas",
    ) -> None:
        super().__init__(use_locking, name)
        if not isinstance(opt, Optimizer) or isinstance(opt, SyncReplicasOptimizer):
            raise TypeError(f"opt must be one of stepwell.v1's optimizers, got {opt!r}")
        self._opt = opt
        count = integer("replicas_to_aggregate", replicas_to_aggregate, at_least=1)
        total = count if total_num_replicas is None else total_num_replicas
        self._replicas_to_aggregate = count
        self._total_num_replicas = integer("total_num_replicas", total, at_least=1)
        self._total_is_given = total_num_replicas is not None
        self._variable_averages = variable_averages
        self._variables_to_average = variables_to_average
        _wrappers.add(self)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Pair]:
        """This replica's own gradients, from `opt`."""
        return self._opt.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Pair],
        global_step: Tensor | None = None,
        name: str | None = None,
    ) -> None:
        """Offer these gradients, wait for the step, and take its variables and `global_step`."""
        if not (pairs := list(grads_and_vars)):
            raise ValueError("Must supply at least one variable")
        if global_step is None:
            raise ValueError("Global step is required to check staleness")
        connected = "apply_gradients" in vars(self._opt)
        if not connected and (self._replicas_to_aggregate, self._total_num_replicas) != (1, 1):
            raise StepwellError(
                "Aggregating gradients needs parameter servers. Train inside `with "
                "replica_device_setter(cluster=cluster).connect(server.target, model, optimizer)`."
            )
        self._opt.apply_gradients(pairs, global_step, name)
        if not connected:
            self._average()

    def get_chief_queue_runner(self) -> _IdleRunner:
        return _IdleRunner()

    def get_init_tokens_op(self, num_tokens: int = -1) -> Any:
        """An op that does nothing. Too few tokens are refused, as in TensorFlow."""
        needed = self._replicas_to_aggregate - self._total_num_replicas
        if num_tokens != -1 and num_tokens < needed:
            raise ValueError(
                f"Too few tokens to finish the first step: {num_tokens} (given) vs "
                f"{needed} (needed)"
            )
        return op(lambda: None)

    def get_slot(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """`opt`'s slot, as last gathered from the servers."""
        return self._opt.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._opt.get_slot_names(*args, **kwargs)

    def variables(self) -> list[Tensor]:
        return self._opt.variables()

    def make_session_run_hook(self, is_chief: bool, num_tokens: int = -1) -> _Hook:
        return _Hook(self, is_chief, num_tokens)

    def _check_workers(self, workers: int) -> None:
        if self._total_is_given and self._total_num_replicas != workers:
            raise ValueError(
                f"total_num_replicas is {self._total_num_replicas}, but the cluster has {workers} "
                "workers"
            )
        if self._variable_averages is not None and self._replicas_to_aggregate % workers:
            raise ValueError(
                "The chief keeps variable_averages, so must take part in every step, but "
                f"replicas_to_aggregate={self._replicas_to_aggregate} with {workers} workers may "
                "leave it out"
            )

    def _average(self) -> None:
        if self._variable_averages is not None:
            given = self._variables_to_average
            self._variable_averages.apply(self._opt._known_variables() if given is None else given)


class _IdleRunner:
    """What `start_queue_runners` and a supervisor ask of a queue runner."""

    name = "sync_token_q"

    @property
    def exceptions_raised(self) -> list[Exception]:
        return []

    def create_threads(
        self, sess: object, coord: object = None, daemon: bool = False, start: bool = False
    ) -> list[Any]:
        return []


class _Hook:
    """Has the methods of a `SessionRunHook`."""

    def __init__(self, optimizer: SyncReplicasOptimizer, is_chief: bool, num_tokens: int) -> None:
        self._sync_optimizer, self._is_chief, self._num_tokens = optimizer, is_chief, num_tokens

    def begin(self) -> None:
        if self._is_chief:
            self._sync_optimizer.get_init_tokens_op(self._num_tokens)

    def after_create_session(self, session: object, coord: object) -> None:
        pass

    def before_run(self, run_context: object) -> None:
        pass

    def after_run(self, run_context: object, run_values: object) -> None:
        pass

    def end(self, session: object) -> None:
        pass


def wrapper_of(optimizer: Optimizer) -> SyncReplicasOptimizer | None:
    return next((each for each in _wrappers if each._opt is optimizer), None)
