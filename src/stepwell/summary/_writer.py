from __future__ import annotations

from torch import Tensor


class Writer:
    """Receives what the `Summaries` hook writes. Override the methods your logger has use for.

    Example:
        >>> class Printer(sw.summary.Writer):
        ...     def scalar(self, name, value, step):
        ...         print(step, name, value)
        >>> hook = sw.hooks.Summaries(writers=[Printer()])
    """

    def scalar(self, name: str, value: float, step: int) -> None:
        """Record one number.

        Args:
            name: The curve's name.
            value: The number.
            step: Its step. Each name's steps rise until the next `rewind`.
        """

    def histogram(self, name: str, values: Tensor, step: int) -> None:
        """Record how values are spread.

        Args:
            name: The histogram's name.
            values: A tensor. It may be a live weight, so do not change or keep it.
            step: Its step.
        """

    def image(self, name: str, image: Tensor, step: int) -> None:
        """Record a picture.

        Args:
            name: The name to show it under.
            image: A session gives bytes of shape [3 or 4, height, width].
            step: The step that it belongs to.
        """

    def rewind(self, step: int) -> None:
        """Training starts, or starts again after a restart or a rollback.

        Args:
            step: Whatever was recorded from this step on is void.
        """

    def flush(self) -> None:
        """Make what was recorded so far last."""
