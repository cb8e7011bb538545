"""The public face of the loop, and the one place where its parts are chosen."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepwell import _filesystem as fs
from stepwell._arguments import flag, integer
from stepwell._logging import log_line
from stepwell._rng import state as rng
from stepwell._strategy import Run, SingleProcess, Strategy
from stepwell.checkpoint import Adoption
from stepwell.errors import StepwellError
from stepwell.hook import Hook
from stepwell.session import _hook_order
from stepwell.session._batches import Batches
from stepwell.session._buffers import Buffers
from stepwell.session._checkpoint_manager import CheckpointManager, NoRecovery, Recovery
from stepwell.session._consensus import Consensus
from stepwell.session._devices import is_on_accelerator
from stepwell.session._diagnostics import Diagnostics
from stepwell.session._faults import FaultHandler
from stepwell.session._frozen import FrozenParameters
from stepwell.session._group_changes import GroupChanges
from stepwell.session._hook_context import HookContext
from stepwell.session._hook_guard import HookGuard
from stepwell.session._hook_runner import HookRunner, overrides
from stepwell.session._loop import Loop
from stepwell.session._loop_state import LocalState, LoopState
from stepwell.session._losses import DeferredLosses, EagerLosses, LossMonitor
from stepwell.session._minimizer import Loss, Minimizer, parameters
from stepwell.session._nan_weights import NanCheck
from stepwell.session._precision import Precision
from stepwell.session._rank_consensus import RankConsensus
from stepwell.session._retries import Retries
from stepwell.session._schedulers import Schedulers
from stepwell.session._signals import Signals
from stepwell.session._state import RunState
from stepwell.session._train_state import StepState, TrainState
from stepwell.session.hooks.evaluation import evaluate_at_start
from stepwell.session.hooks.progress import progress_hook
from stepwell.session.hooks.stopping import StopAtStep

_T = TypeVar("_T")


class Session:
    """Runs your training loop: counts its steps, saves and restores it, and calls its hooks.

    Kill the program at any moment and run it again, and it ends with the same bits. Entering the
    session restores the newest sound checkpoint, and leaving it saves the last step.

    Args:
        directory: The run's folder. Without one, nothing is saved.
        model: A module, or a dict of modules by name.
        optimizer: Any `torch.optim.Optimizer`, or a dict of them by name.
        scheduler: One of torch's or transformers' learning-rate schedulers, or a dict of them by
            name. Each is stepped once after every step, and saved.
        data: Any iterable of batches. It is read again for each epoch; an iterator is one epoch.
        state: A dict of other things to save: objects with `state_dict` and `load_state_dict`,
            and random generators.
        init: Called without arguments if the folder has never held a checkpoint: the place for a
            warm start. If it returns the report of a run that was taken over, the session begins
            at that run's step.
        max_steps: The step at which the run is finished, counted over all restarts.
        epochs: The number of passes over `data` after which the run is finished. With neither
            limit, the run goes on until something stops it.
        accumulate: The number of batches in a step.
        precision: "float32", "bfloat16" or "float16", for forward passes in `autocast`. With
            "float16", `minimize` also scales the loss.
        save_steps: Save a checkpoint every so many steps.
        save_seconds: Save one every so many seconds. With neither period, every 10 minutes.
        keep: How many of the newest checkpoints stay, or None for all.
        on_nonfinite: What a loss that is NaN or infinite leads to. "stop" raises, "skip" makes no
            update, "rollback" goes back to the last checkpoint and leaves out the bad batches, and
            "ignore" checks nothing. The default is "stop", or "skip" if every optimizer has
            `skip_nonfinite=True`.
        retries: How many faults in a row are skipped or rolled back before the run gives up.
        hooks: `Hook` objects, which are called in this order.
        summaries: Whether to write TensorBoard's event files to the folder, every 100 steps.
        progress: Whether to show progress on standard error: a bar on a terminal, and otherwise a
            line every 10 seconds.
        distributed: Whether to train together with the other ranks, if there are any.

    Raises:
        CheckpointError: On entering, if the checkpoint does not fit the models and optimizers, or
            another run is using the folder.
        NonFiniteError: While training, as `on_nonfinite` says.
        SystemExit: After SIGTERM, SIGUSR1 or Ctrl-C, once the step is finished and saved.

    Example:
        >>> with sw.Session("runs/first", model=model, optimizer=optimizer, data=loader,
        ...                 epochs=3) as session:
        ...     for x, y in session:
        ...         session.minimize(F.cross_entropy(model(x), y))
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        model: Module | Mapping[str, Module] | None = None,
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        scheduler: LRScheduler | Mapping[str, LRScheduler] | None = None,
        data: Iterable[Any] | None = None,
        state: Mapping[str, Any] | None = None,
        init: Callable[[], object] | None = None,
        max_steps: int | None = None,
        epochs: int | None = None,
        accumulate: int = 1,
        precision: str | torch.dtype = "float32",
        save_steps: int | None = None,
        save_seconds: float | None = None,
        keep: int | None = _hook_order.KEEP,
        on_nonfinite: Literal["stop", "skip", "rollback", "ignore"] | None = None,
        retries: int = 10,
        hooks: Iterable[Hook] = (),
        summaries: bool = True,
        progress: bool = True,
        distributed: bool = True,
    ) -> None:
        self.directory = None if directory is None else fs.location("directory", directory)
        self.models = _by_name("model", model, Module)
        self.optimizers = _by_name("optimizer", optimizer, Optimizer)
        if init is not None and not callable(init):
            raise TypeError(f"init must be a function without arguments, got {init!r}")
        if epochs is not None and data is None:
            raise ValueError(f"epochs={epochs!r} needs data=. Without data, use max_steps.")
        epochs = None if epochs is None else integer("epochs", epochs)
        accumulate = integer("accumulate", accumulate, at_least=1)
        self._init, self._progress = init, flag("progress", progress)
        self._train_state, self._current = train_state, current = TrainState(), StepState()
        strategy = _strategy_for(self.optimizers, distributed=flag("distributed", distributed))
        log = log_line if strategy.rank == 0 else lambda _: None
        resumable, signals, buffers = directory is not None, Signals(), Buffers()
        self._data = None if data is None else strategy.iterator(data, epochs, resumable=resumable)
        self._precision = Precision(precision, self._parameters(), strategy.scaler)
        faults = FaultHandler(
            on_nonfinite, Retries(retries), self.optimizers, train_state, current, log
        )
        if faults.policy == "rollback" and not resumable:
            raise ValueError('on_nonfinite="rollback" needs a folder to keep checkpoints in')
        strategy.check(self.optimizers, faults.policy)

        schedulers, hooks = Schedulers(scheduler, self.optimizers), _hook_order.checked(hooks)
        marks_generators = accumulate > 1 or any(overrides(hook, "before_step") for hook in hooks)
        self._checkpointer = _hook_order.checkpointer(hooks, save_steps, save_seconds, keep)
        limits = [] if max_steps is None else [integer("max_steps", max_steps)]
        if epochs is not None and self._data is not None and self._data.length is not None:
            limits.append(math.ceil(epochs * self._data.length / accumulate))
        # The limit goes first, so that hooks know the last step.
        hooks = hooks if max_steps is None else [StopAtStep(max_steps), *hooks]
        groups = {name: GroupChanges(each) for name, each in self.optimizers.items()}
        if strategy.rank == 0:
            hooks.append(Diagnostics(self._precision, groups))
        hooks = _hook_order.arranged(
            hooks,
            strategy,
            self._checkpointer if resumable else None,
            summaries=flag("summaries", summaries),
            progress=progress_hook(min(limits, default=None)) if self._progress else None,
        )
        runner = HookRunner(self, hooks, train_state, HookGuard(self.optimizers.values()))
        self._state = RunState(
            self.models,
            self.optimizers,
            state,
            hooks,
            schedulers=schedulers,
            group_changes=groups,
            strategy=strategy,
        )
        scaler = self._precision.scaler

        defers = faults.can_act_late and strategy.may_defer_losses(
            any(map(is_on_accelerator, self._parameters()))
        )
        consensus = Consensus(train_state, faults)
        if strategy.voting is not None:
            consensus = RankConsensus(
                train_state,
                faults,
                voting=strategy.voting,
                rank=strategy.rank,
                current=current,
                hooks=runner,
                signals=signals,
                optimizers=self.optimizers.values(),
                accumulate=accumulate,
                losses_are_deferred=defers,
            )
        losses: LossMonitor = EagerLosses(train_state, current, faults, consensus)
        if defers:
            losses = DeferredLosses(train_state, current, faults, consensus, self.models, buffers)
        batches = None
        if self._data is not None:
            batches = Batches(self._data, train_state, current, signals, accumulate, log)
        self._loop_state = LoopState(
            train_state, current, runner, consensus, self._data, scaler, strategy.rank
        )
        self._recovery = self._recovery_for(strategy, faults.policy)
        minimizer = Minimizer(
            self.optimizers,
            accumulate,
            scaler,
            strategy,
            current,
            before_update=runner.before_update if runner.at_update else None,
            is_deferred=defers,
        )
        self._loop = Loop(
            state=train_state,
            current=current,
            losses=losses,
            strategy=strategy,
            consensus=consensus,
            recovery=self._recovery,
            hooks=runner,
            minimizer=minimizer,
            schedulers=schedulers,
            faults=faults,
            signals=signals,
            buffers=buffers,
            nan_check=NanCheck(self.models),
            batches=batches,
            models=self.models,
            accumulate=accumulate,
            marks_generators=marks_generators,
            resumable=resumable,
            step_limits=[hook._step for hook in hooks if type(hook) is StopAtStep],
            log_line=log,
        )
        self._hook_context = HookContext(
            self._loop, filter(rng.is_generator, self._state.others.values())
        )
        self._recorder = losses.recorder
        self._cleanup: contextlib.ExitStack | None = None
        self._used = False
        self._iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._train_state.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._train_state.epoch

    @property
    def epoch_ended(self) -> bool:
        """Whether the current step, or the one just finished, holds the last batch of an epoch.

        Under `accumulate` it waits for that step's last batch, so that a loop sees it once.
        """
        return (
            (data := self._data) is not None
            and data.finished_epochs > self._train_state.epoch_before_step
            and (self._current.micro_batches in (0, self._loop.accumulate) or data.exhausted)
        )

    @property
    def is_last_batch(self) -> bool:
        """Whether the current batch ends the step. Without `accumulate`, every batch does.

        If data without a `len()` ends within a step, that shows only after its last batch.
        """
        count, data = self._current.micro_batches, self._data
        return count == self._loop.accumulate or bool(count and data is not None and data.exhausted)

    @property
    def batch(self) -> Any:
        """The latest batch of `data`."""
        return self._current.batch

    @property
    def feed(self) -> dict[str, Any]:
        """What hooks have supplied for the current step. `run` passes it on as keywords."""
        return self._current.fed

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each loss, and of each name given to `log`."""
        return self._recorder

    @property
    def losses(self) -> dict[str, float]:
        """What `minimize` was given in the current step, or in the one just finished."""
        self._loop.losses.flush()
        return {
            name: self._recorder[name]
            for name in self._current.loss_names
            if name in self._recorder
        }

    @property
    def stop_reason(self) -> str | None:
        """Why the run is stopping, or None while it goes on."""
        return self._train_state.stop_reason

    @property
    def finished(self) -> bool:
        """Whether the run is over: by `finish`, `max_steps`, `epochs` or early stopping.

        A run that `request_stop`, `StopAfter`, `StopOnFile` or a signal has stopped is only
        paused, and goes on when it is started again.
        """
        return self._loop.consensus.is_finished

    def should_stop(self) -> bool:
        """Whether the loop is to end, as it does by itself in `for batch in session`."""
        return self._train_state.stop_reason is not None

    def request_stop(self, reason: str = "a stop was requested") -> None:
        """Pause the run once the step in progress has finished. Started again, it goes on.

        On several ranks, a request that comes after `minimize` may take one more step.

        Args:
            reason: What `stop_reason` will say.
        """
        self._loop.consensus.request_stop(reason)

    def finish(self, reason: str = "the program finished it") -> None:
        """End the run for good, once the step in progress has finished.

        This is saved, so the run makes no step when it is started again, unless `reopen` is
        called. On several ranks, a call that comes after `minimize` may take one more step.

        Args:
            reason: What `stop_reason` will say, now and after a restart.
        """
        self._entered()
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"reason must be a string that is not empty, got {reason!r}")
        self._loop.consensus.request_finish(reason)

    def reopen(self) -> None:
        """Let a run go on that `finish` has ended. Call it before the loop, on all ranks.

        Limits and early stopping still hold: change them to train past them.
        """
        self._entered()
        self._loop.consensus.pending_finish = None
        self._train_state.reopen()

    def save(self) -> None:
        """Save a checkpoint and wait for it. Within a step, save when the step has ended."""
        self._entered()
        loop = self._loop
        if not loop.resumable:
            raise StepwellError("save() needs a Session made with a folder")
        loop.save_requested = True
        loop.hooks.wake(self._checkpointer)
        if loop.is_between_steps():
            loop.finish_pending()
            loop.recovery.wait()
            if loop.save_requested:
                loop.save(background=False)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Register a clean-up for when the `with` block is left, with or without an exception.

        Args:
            callback: A function without arguments.
        """
        self._entered().callback(callback)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers for this step. They go to `metrics`, the summaries and the checkpoints.

        A name that is logged several times in a step, or on several ranks, reads as the mean.

        Args:
            values: Numbers or one-element tensors by name, for names that cannot be keywords.
            **named: The same, as keywords.

        Example:
            >>> with sw.Session(model=model, optimizer=optimizer, data=loader, epochs=1) as session:
            ...     for x, y in session:
            ...         logits = model(x)
            ...         session.log(accuracy=(logits.argmax(1) == y).float().mean())
            ...         session.minimize(F.cross_entropy(logits, y))
        """
        loop, step = self._loop, self._train_state.step
        named = {**values, **named} if values else named
        if self._current.micro_batches:
            for name, value in named.items():
                self._recorder.record(step + 1, name, value)
            return
        if self._hook_context.is_off_schedule:
            loop.consensus.report_provisional(named)
        for name, value in named.items():
            self._recorder.record_late(step, name, value)
        if self._checkpointer._follows(named) and loop.is_between_steps():
            loop.hooks.repeat(self._checkpointer)  # the next step would change the weights

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Run a forward pass in the session's `precision`. In float32 this does nothing."""
        return self._precision.autocast()

    def minimize(
        self,
        loss: Loss,
        optimizer: Optimizer | str | None = None,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> None:
        """Run backward and, on a step's last batch, `step()` and `zero_grad()`.

        Args:
            loss: A tensor of one element, or a dict of them, which are summed and each logged.
            optimizer: One of the session's optimizers, or its name. Only that one and its
                parameters then take part. By default all do.
            weight: The number of items that `loss` is the mean of, such as counted tokens. The
                update and the logged loss are then those of the weighted mean over the step's
                batches on all ranks. A batch of weight 0 adds nothing, even if its loss is NaN,
                and a step of total weight 0 makes no update. It may be a tensor on any device.

        Raises:
            StepwellError: If only some of a step's calls have a weight, or if under `accumulate`
                one batch has two calls for one optimizer.
            NonFiniteError: As the session's `on_nonfinite` says.

        Example:
            >>> with sw.Session(model=model, optimizer=optimizer, data=loader, epochs=1,
            ...                 accumulate=2) as session:
            ...     for x, y in session:
            ...         loss = F.cross_entropy(model(x), y, ignore_index=-100)
            ...         session.minimize(loss, weight=(y != -100).sum())
        """
        if self._precision.mixed:
            self._precision.note_loss(loss)
            with self._precision.autocast(enabled=False):
                self._loop.minimize(loss, optimizer, weight)
            torch.clear_autocast_cache()  # which an enclosing autocast would keep, stale
        else:
            self._loop.minimize(loss, optimizer, weight)

    def run(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Make one step, or one batch of it under `accumulate`, by calling `function`.

        After a RecoverableError, a ConnectionError or a TimeoutError, the last checkpoint is
        restored and the call repeated.

        Args:
            function: Does all the work of the step, since saves are made before `run` returns.
            *args: Passed to `function`.
            **kwargs: Passed to `function`, along with `feed`.

        Returns:
            What `function` returned.

        Example:
            >>> with sw.Session(model=model, optimizer=optimizer, max_steps=3) as session:
            ...     while not session.should_stop():
            ...         session.run(lambda: session.minimize(F.cross_entropy(model(x), y)))
        """
        if self._cleanup is None:
            self._entered()
        return self._loop.run(function, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        self._entered()
        if self._loop.batches is None:
            raise StepwellError("Iterating needs a Session made with data=. Or use session.run().")
        self._iterators.add(iterator := self._loop.iterate(self._loop.batches))
        return iterator

    def __enter__(self) -> Self:
        if self._used:
            raise StepwellError("A Session can be entered only once. Make a new one.")
        self._used, self._pid = True, os.getpid()
        self._cleanup = contextlib.ExitStack()
        try:
            self._start()
        except BaseException as error:
            self._close_after(error)
            raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None = None, *_: object) -> None:
        if os.getpid() != self._pid:  # a forked child, which has neither the run nor its threads
            return
        loop = self._loop
        try:
            if error_type is None:
                loop.end()
            elif isinstance(error, Exception) and self._data is None and self._current.is_at_rest():
                loop.exit_if_signalled()  # which has killed the workers of the user's own loader
        except BaseException as later:
            self._close_after(later)
            raise
        self._close_after(error)
        if error_type is None and loop.signals.received is not None:  # it came while closing
            raise loop.signals.exit()

    def _recovery_for(self, strategy: Strategy, on_nonfinite: str) -> Recovery:
        if self.directory is None or not strategy.owns_state:
            return NoRecovery()
        hook = self._checkpointer
        return CheckpointManager(
            hook._store_for(self, self.directory, strategy.world_size),
            self._state,
            self._loop_state,
            before_save=lambda: hook._before_save(self),
            after_save=hook._after_save if strategy.rank == 0 else lambda *_: None,
            frozen=FrozenParameters(
                self.models,
                omit=hook._frozen == "omit",
                rolls_back=on_nonfinite == "rollback",
                advise=log_line if strategy.rank == 0 and hook._format != "tensorflow" else None,
            ),
        )

    def _parameters(self) -> list[torch.Tensor]:
        weights = (param for each in self.models.values() for param in each.parameters())
        return [*parameters(*self.optimizers.values()), *weights]

    def _start(self) -> None:
        loop, cleanup = self._loop, self._entered()
        cleanup.callback(loop.signals.uninstall)  # last, when no worker is left to die
        loop.consensus.setup(cleanup)
        last_step = min(loop.step_limits, default=None)
        own_state = LocalState(self._loop_state, self.models, self._state.others)
        run = Run(self.models, self.optimizers, loop.resumable, last_step, own_state)
        loop.strategy.setup(run, cleanup)
        loop.recovery.open()
        cleanup.callback(lambda: loop.recovery.close(wait=not loop.signals.impatient))
        if self._data is not None:
            cleanup.callback(self._data.close)
        loop.minimizer.setup(cleanup)
        if loop.start(self._initialise, announce=self._progress):
            evaluate_at_start(self, loop.hooks.named.values())

    def _initialise(self) -> int:
        """Call `init`, and return the step at which the run begins."""
        origin: Any = None if self._init is None else self._init()
        if isinstance(origin, Adoption):
            self._loop.log_line(str(origin))
        if getattr(origin, "resumes", False) is True and origin.step is not None:
            return integer("The step that init= returned", origin.step)
        return 0

    def _entered(self) -> contextlib.ExitStack:
        if self._cleanup is None:
            raise StepwellError("The session is not open. Use it inside `with Session(...) as s:`.")
        return self._cleanup

    def _close_after(self, error: BaseException | None) -> None:
        try:
            if error is not None and (clearer := self._loop.explain(error)) is not None:
                raise clearer from error
        finally:
            self._close()

    def _close(self) -> None:
        cleanup, self._cleanup = self._entered(), None
        self._loop.reader = None
        for iterator in list(self._iterators):  # one that was kept must not train on
            cleanup.callback(_close_iterator, iterator)
        # Told of no error, the stack would cut the one being handled out of a later one's chain.
        cleanup.__exit__(*sys.exc_info())


def _strategy_for(optimizers: Mapping[str, Optimizer], *, distributed: bool) -> Strategy:
    """A process on its own imports nothing of `stepwell.distributed`."""
    if not distributed or not dist.is_available():
        return SingleProcess()
    for optimizer in optimizers.values():
        if (replica := vars(optimizer).pop("_replica", None)) is not None:  # from `use_servers`
            from stepwell.distributed._servers.strategy import ParameterServer

            return ParameterServer(replica)
    if not dist.is_initialized() and os.environ.get("TORCHELASTIC_RUN_ID"):
        from stepwell.distributed import init

        init()  # or each of torchrun's processes would train alone
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return SingleProcess()
    from stepwell.distributed._strategy import DataParallel

    return DataParallel()


def _close_iterator(iterator: Generator[Any, None, None]) -> None:
    with contextlib.suppress(ValueError):  # it is running, in another thread
        iterator.close()


def _by_name(argument: str, given: _T | Mapping[str, _T] | None, kind: type[_T]) -> dict[str, _T]:
    named = {} if given is None else given if isinstance(given, Mapping) else {argument: given}
    for name, value in named.items():
        if not isinstance(name, str) or not isinstance(value, kind):
            raise TypeError(
                f"{argument} must be a {kind.__name__}, or a dict of them by name; "
                f"got {type(value).__name__} for {name!r}"
            )
    return dict(named)
