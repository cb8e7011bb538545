"""The protocol through which a session runs everything but the training itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwell._timer import Timer

if TYPE_CHECKING:
    # The one import that points upwards. Other hooks take their annotation from here.
    from stepwell.session import Session as Session

__all__ = ["Hook", "PeriodicHook"]


class Hook:
    """Acts at fixed moments of a run. Override the methods that you need.

    Each method takes the session. Hooks are called in the order in which they were given, and
    what `state_dict` returns is saved with the run.

    Example:
        >>> class GoodEnough(sw.Hook):
        ...     def after_step(self, session):
        ...         if session.metrics["loss"] < 0.01:
        ...             session.finish("the loss is low enough")
    """

    def begin(self, session: Session) -> None:
        """The session is being entered. Nothing is restored yet.

        Args:
            session: The session that is running.
        """

    def after_restore(self, session: Session) -> None:
        """The state was initialised or restored, and `session.step` is where training goes on.

        This is called again after a rollback.

        Args:
            session: The session that is running.
        """

    def before_step(self, session: Session) -> None:
        """A step is about to start.

        Args:
            session: The session that is running.
        """

    def before_update(self, session: Session) -> None:
        """The step's gradients are complete, and no optimizer has used them yet.

        They are means over all its batches and ranks, and no longer carry a loss scale. This is
        the place to clip across optimizers. A step that calls `minimize` for each optimizer in
        turn, as a GAN's does, calls this before each of their updates.

        Args:
            session: The session that is running.
        """

    def after_step(self, session: Session) -> None:
        """A step has finished, and `session.step` counts it.

        Args:
            session: The session that is running.
        """

    def end(self, session: Session) -> None:
        """Training is over. Not called after an exception or a signal: see `Session.on_close`.

        Args:
            session: The session that is running.
        """

    def state_dict(self) -> dict[str, Any]:
        """What the hook needs in order to go on after a restart."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state. It is filed under the name of the hook's class.

        Args:
            state: What `state_dict` returned.
        """


class PeriodicHook(Hook):
    """Calls `fire` after a step when any of its periods is up, and once more at the end.

    Steps and epochs are counted from the start of the run, so a restart does not shift them.
    A call that is made only because the run stops leaves the random generators as they were, and
    what it logs is dropped if the run goes on.

    Args:
        every_steps: The period in steps.
        every_seconds: The period in seconds, from the end of the last `fire`.
        every_epochs: The period in epochs.

    Raises:
        TypeError: If no period is given.

    Example:
        >>> class Norms(sw.hooks.PeriodicHook):
        ...     def fire(self, session):
        ...         session.log(weight_norm=sw.gradients.global_norm(model.parameters()))
        >>> hook = Norms(every_steps=1000)
    """

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        every_epochs: int | None = None,
    ) -> None:
        if every_steps is None and every_seconds is None and every_epochs is None:
            raise TypeError(
                f"{type(self).__name__} needs every_steps, every_seconds or every_epochs"
            )
        # The name is mangled, so that a subclass is free to use any name of its own.
        self.__timer = Timer(every_steps, every_seconds, every_epochs)

    def fire(self, session: Session) -> None:
        """Do the hook's work.

        Args:
            session: The session that is running.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fire(self, session)")

    def after_step(self, session: Session) -> None:
        if session._hook_context.is_due(self.__timer):
            with session._hook_context.firing(self, self.__timer):
                self.fire(session)

    def end(self, session: Session) -> None:
        if session.step != self.__timer.fired_step:
            with session._hook_context.firing(self, self.__timer, at_end=True):
                self.fire(session)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if timer_of(self) is None and "_fired_time" in state:  # as 0.1 pickled its periods
            periods = (vars(self).pop(name) for name in ("_steps", "_seconds", "_epochs"))
            self.__timer = Timer(*periods)


def timer_of(hook: Hook) -> Timer | None:
    """A periodic hook's timer; None for any other hook."""
    timer: Timer | None = vars(hook).get("_PeriodicHook__timer")
    return timer
